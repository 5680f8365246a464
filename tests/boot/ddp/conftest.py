import importlib.util
import socket
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from tests.lab import Lab, unavailable
from tests.support import require


@pytest.fixture(scope="session")
def on_ranks():
    """Runs a function of scenarios.py on one rank for each letter of `layout`. Returns the lines that they print."""
    require(importlib.util.find_spec("torch"), "needs PyTorch")
    require(not unavailable(), unavailable())
    with Lab() as lab, socket.socket(socket.AF_UNIX) as listener:
        host = lab.host("node1")
        listener.bind(str(host.folder / "requests"))
        listener.listen()
        listener.settimeout(120)
        command = [sys.executable, "-u", Path(__file__).with_name("ranks.py"), listener.getsockname()]
        server = host.start(command, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
        try:
            connection = Connection(listener.accept()[0].detach())
        except TimeoutError:
            pytest.fail(server.output)

        def run(scenario, layout, shm=None, without_trainwire=(), killed=(), **arguments):
            request = {"scenario": scenario, "layout": layout, "arguments": arguments}
            connection.send({**request, "shm": shm or {}, "without_trainwire": without_trainwire})
            codes, outputs, blocks_left = connection.recv()
            assert codes == [-9 if rank in killed else 0 for rank in range(len(layout))], "\n".join(outputs)
            assert blocks_left == 0, "shared memory has outlived the job"
            return "".join(outputs).splitlines()

        with connection:
            yield run
            connection.send(None)
