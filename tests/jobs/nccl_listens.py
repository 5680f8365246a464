"""Has each NCCL library that it is given open its first socket, and prints where the kernel says that listens."""

import ctypes
import socket
import sys

import psutil


def listening():
    return {one.laddr for one in psutil.Process().net_connections("tcp") if one.status == psutil.CONN_LISTEN}


for path in sys.argv[1:]:
    before = listening()
    assert ctypes.CDLL(path).ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0
    ((ip, port),) = listening() - before
    print(f"LISTENS {socket.gethostname()} {ip} {port}", flush=True)
