"""These fail when PyTorch moves what trainwire leans on."""

import os
import subprocess
import sys

from tests.lab import networks
from tests.support import write

PINNED = """
    import os, psutil, torch, torch.distributed as dist, warnings, weakref
    from trainwire._net.names import resolve
    from trainwire._boot._trainwire_hooks import pin_frameworks

    warnings.simplefilter("error")
    os.environ.update(GLOO_SOCKET_IFNAME="ens1", TRAINWIRE_GLOO_PIN="ens1=10.77.0.1")
    os.environ["TRAINWIRE_FABRIC"] = "1"
    pin_frameworks()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.new_group(backend="gloo")
    import threading
    assert [thread.name for thread in threading.enumerate()].count("trainwire-nccl-log") == 1
    print([c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"])
    reducer = dist.Reducer([torch.zeros(1, requires_grad=True)], [[0]], [4], dist.new_group())
    assert weakref.getweakrefs(reducer), "nothing keeps its group from being freed under the GIL"
    store = dist.TCPStore("10.77.0.1", 0, is_master=True)
    import subprocess
    print("before:", subprocess.getoutput("nft list table inet dns"))
    resolve("example.test", 0.5)
    print("after:", subprocess.getoutput("nft list table inet dns"))
"""


def test_every_gloo_group_gets_the_second_address_and_the_store_asks_no_dns(lab):
    (host,) = networks.hostile(lab, 1)
    networks.silent_dns(lab)
    before, _, after = host.sh(f"python {write(host.folder / 'pinned.py', PINNED)}").partition("after:")
    assert before.startswith("['10.77.0.1', '10.77.0.1']")
    assert "counter packets 0 " in before
    assert "counter packets 0 " not in after  # the user's own look-ups still go out


ENDS_WHILE_GLOO_WANTS_THE_GIL = """
    import ctypes, os, sys, torch, torch.distributed as dist
    from trainwire._boot._trainwire_hooks import pin_frameworks

    pin_frameworks()
    codes = []
    while len(codes) < 5 and os.fork():  # it is a race, and forks share the import
        codes.append(os.wait()[1])
    if len(codes) == 5:
        sys.exit(print(codes))
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    sys.setswitchinterval(1)
    dist.all_gather([torch.empty(5_000_000)], torch.ones(5_000_000), async_op=True)
    ctypes.PyDLL(None).usleep(200_000)  # keeps the GIL
"""


def test_a_script_that_leaves_its_group_alive_does_not_abort_at_exit(tmp_path):
    command = [sys.executable, write(tmp_path / "job.py", ENDS_WHILE_GLOO_WANTS_THE_GIL)]
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=100, check=True)
    assert done.stdout == "[0, 0, 0, 0, 0]\n", done.stderr
