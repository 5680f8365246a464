"""A script: prints, as JSON, where the NCCL library that it is given listens. That needs no GPU."""

import ctypes
import json
import socket
import sys

_ID_BYTES = 128
_ADDRESS_AT = 8  # an id is a random number, followed by a sockaddr


def ask(path: str) -> dict[str, object] | None:
    library = ctypes.CDLL(None)
    if not hasattr(library, "ncclGetUniqueId"):  # or else LD_PRELOAD has chosen one
        try:
            library = ctypes.CDLL(path)
        except OSError:
            return None
    number, unique_id = ctypes.c_int(), ctypes.create_string_buffer(_ID_BYTES)
    library.ncclGetVersion(ctypes.byref(number))
    version = f"{number.value // 10000}.{number.value // 100 % 100}.{number.value % 100}"
    if code := library.ncclGetUniqueId(unique_id):
        library.ncclGetLastError.restype = library.ncclGetErrorString.restype = ctypes.c_char_p
        error = library.ncclGetLastError(None) or library.ncclGetErrorString(code)
        return {"version": version, "error": error.decode(errors="replace")}
    address = unique_id.raw[_ADDRESS_AT:]
    family, port = int.from_bytes(address[:2], sys.byteorder), int.from_bytes(address[2:4], "big")
    ip = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
    return {"version": version, "ip": ip, "port": port}


if __name__ == "__main__":
    print(json.dumps(ask(sys.argv[1])), flush=True)
