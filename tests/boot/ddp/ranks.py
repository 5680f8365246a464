"""ranks.py SOCKET: imports PyTorch once, and forks a job's ranks for each request. It runs as root on a lab host.

Ranks with the same letter in the layout share a /dev/shm, and the others really cannot.
"""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import Client
from pathlib import Path

import scenarios
import torch.distributed as dist

from trainwire._boot._trainwire_hooks import pin_frameworks

CLONE_NEWNS, MS_BIND = 0x20000, 4096
LIMIT_S = 120


def be_rank(rank, request, folder):
    signal.alarm(LIMIT_S)
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        libc = ctypes.CDLL(None)
        assert libc.unshare(CLONE_NEWNS) == 0
        assert libc.mount(bytes(folder / request["layout"][rank]), b"/dev/shm", None, MS_BIND, None) == 0
        if rank not in request["without_trainwire"]:
            os.environ["TRAINWIRE_FAST_DDP"] = "1"
            pin_frameworks()
        size, timeout = len(request["layout"]), timedelta(seconds=LIMIT_S / 2)
        dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
        getattr(scenarios, request["scenario"])(**request["arguments"])
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def serve(request):
    with tempfile.TemporaryDirectory() as name:
        folder, pids = Path(name), []
        hosts = [folder / letter for letter in set(request["layout"])]
        for host in hosts:
            size = request["shm"].get(host.name, "1g")
            subprocess.run(["mount", "--mkdir", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", host], check=True)
        for rank in range(len(request["layout"])):
            pids.append(os.fork() or be_rank(rank, request, folder))
        codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        used = sum(os.statvfs(host).f_blocks - os.statvfs(host).f_bfree for host in hosts)
        subprocess.run(["umount", *hosts], check=True)
        return codes, [(folder / f"{rank}.log").read_text() for rank in range(len(pids))], used


with Client(sys.argv[1]) as connection:
    while request := connection.recv():
        connection.send(serve(request))
