"""Times round trips and then one stream: between two ranks, or over a command that runs this file with `serve`."""

import os
import socket
import statistics
import subprocess
import sys
import time
from typing import IO

BLOCK = os.urandom(1 << 20)
BLOCKS = 200
ROUND_TRIPS = 200


def serve(incoming: IO[bytes], outgoing: IO[bytes]) -> None:
    for size in [1] * ROUND_TRIPS + [len(BLOCK)] * BLOCKS + [1]:
        data = incoming.read(size)
        assert len(data) == size
        if size == 1:
            outgoing.write(data)
            outgoing.flush()


def measure(incoming: IO[bytes], outgoing: IO[bytes]) -> None:
    def seconds_for(blocks: int) -> float:
        began = time.perf_counter()
        outgoing.writelines([BLOCK] * blocks + [b"."])
        outgoing.flush()
        assert incoming.read(1) == b"."
        return time.perf_counter() - began

    print(f"ROUND_TRIP {statistics.median(seconds_for(0) for _ in range(ROUND_TRIPS)) * 1000:.3f}")
    print(f"MBIT {BLOCKS * len(BLOCK) * 8 / seconds_for(BLOCKS) / 1e6:.0f}")


def connect_ranks() -> socket.socket:
    address = (os.environ["MASTER_ADDR"], 20000)
    if os.environ["RANK"] == "0":
        return socket.create_server(address).accept()[0]
    time.sleep(1)  # until rank 0 listens
    return socket.create_connection(address)


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve(sys.stdin.buffer, sys.stdout.buffer)
    elif sys.argv[1:]:
        with subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
            assert peer.stdin and peer.stdout
            measure(peer.stdout, peer.stdin)
    else:
        with connect_ranks() as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (serve if os.environ["RANK"] == "0" else measure)(sock.makefile("rb"), sock.makefile("wb"))
