"""What a host's sampler measures. Stand-ins replace a GPU's driver, and a cgroup, which a test may not make."""

import json
import shutil
import subprocess

import pytest

from tests.lab import networks
from tests.support import require, write

SAMPLE = """
    import msgspec, os, socket, sys, time
    from trainwire._agent.resources import UsageSampler

    sampler, sock = UsageSampler(os.environ["GPUS"]), socket.socket(type=socket.SOCK_DGRAM)
    while not (usage := sampler.poll()):
        sock.sendto(bytes(1400), (sys.argv[1], 9))
    print(msgspec.json.encode(msgspec.structs.asdict(usage)).decode())
"""
NVML = """
    typedef struct { unsigned gpu, memory; } Rates;
    typedef struct { unsigned long long total, free, used; } Memory;
    int nvmlInitWithFlags(unsigned flags) { return 0; }
    int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { *device = index + 1; return index < 4 ? 0 : 2; }
    int nvmlDeviceGetHandleByUUID(char *uuid, long *device) { *device = 5; return 0; }
    int nvmlDeviceGetUtilizationRates(long device, Rates *to) { to->gpu = 20 * device; return device == 5 ? 3 : 0; }
    int nvmlDeviceGetMemoryInfo(long device, Memory *to) { to->total = 1000; to->used = 100 * device; return 0; }
    int nvmlDeviceGetIndex(long device, unsigned *index) { *index = device - 1; return 0; }
    int nvmlDeviceGetCurrentClocksThrottleReasons(long device, long *to) { *to = device == 4 ? 0x44 : 4; return 0; }
"""
# A job's limit lies above the step's own cgroup, as under Slurm.
CGROUP = """
    mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup
    if grep -q :memory: /proc/self/cgroup; then
        mkdir memory; cd memory; echo 900000 >memory.limit_in_bytes; echo 700000 >memory.usage_in_bytes
    else
        echo 900000 >memory.max; echo 700000 >memory.current
    fi
    printf 'inactive_file 200000\\ntotal_inactive_file 200000\\n' >memory.stat
"""


def test_it_measures_traffic_the_workers_gpus_and_memory_against_a_cgroups_limit(lab):
    require(shutil.which("cc"), "needs a C compiler")
    host, peer = networks.lan(lab, mbit=50)
    source = write(host.folder / "nvml.c", NVML)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", host.folder / "libnvidia-ml.so.1", source], check=True)
    host.sh(CGROUP)
    command = ["python", write(host.folder / "sample.py", SAMPLE), peer.address]
    usage = json.loads(host.run(command, GPUS="1,3,7,MIG-a", LD_LIBRARY_PATH=str(host.folder)).output)
    assert usage["traffic"].keys() == {"eth0"}
    sent, received = usage["traffic"]["eth0"]
    assert received < 1e5 < sent < 1.2 * 50e6 / 8
    assert usage["throttled"] == ["GPU 3 (too hot)"]
    assert 0 < usage["cpus_busy"] <= usage["cpus"]
    assert (usage["memory"], usage["memory_limit"]) == (500_000, 900_000)
    assert (usage["gpus"], usage["gpus_busy"]) == (3, pytest.approx(0.6))
    assert (usage["gpu_memory"], usage["gpu_memory_limit"]) == (500, 1000)
