"""Has real NCCL open its log, and adds the lines that only a GPU would bring, in the format of NCCL's debug.cc.

Arguments: the library, the network that it takes, and `torch` to start by making a group.
"""

import ctypes
import os
import socket
import sys
import threading
from pathlib import Path

library, network, *with_torch = sys.argv[1:]
if with_torch:
    import torch.distributed as dist

    dist.init_process_group("gloo")
else:
    from trainwire._boot._trainwire_nccl import watch_network

    watch_network()
if late := os.environ.get("SET_LATE"):
    os.environ["NCCL_DEBUG"] = late

assert ctypes.CDLL(library).ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0
libc = ctypes.CDLL(None)
libc.fflush(None)
libc.getenv.restype = ctypes.c_char_p
lines = ["NET/IB : No device found."] if network == "Socket" else []
lines += [f"Using network {network}", "comm 0x55 rank 0 nranks 2 cudaDev 0 nvmlDev 0 busId 1b000 - Init COMPLETE"]
text = "".join(f"{socket.gethostname()}:{os.getpid()}:{os.getpid()} [0] NCCL INFO {line}\n" for line in lines)
if (libc.getenv(b"NCCL_DEBUG") or b"").upper() == b"INFO":
    path = (libc.getenv(b"NCCL_DEBUG_FILE") or b"").decode().replace("%p", str(os.getpid()))
    # Through NCCL's own descriptor, the last that was opened on the file, or its next line would overwrite these.
    on_log = [int(fd.name) for fd in Path("/proc/self/fd").iterdir() if path and fd.exists() and fd.samefile(path)]
    os.write(max(on_log) if path else 1, text.encode())

for thread in threading.enumerate():
    if thread.name == "trainwire-nccl-log":
        thread.join(2 if late else 30)
os.system('echo "a child sees: $NCCL_DEBUG $NCCL_DEBUG_FILE."')
