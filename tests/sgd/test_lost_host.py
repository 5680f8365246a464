import pytest

from tests.lab import networks
from tests.support import eventually, write

HANGS_UP_AND_WAITS = """
    import os, socket, time, psutil, ray, torch, torch.distributed as dist, trainwire
    from trainwire.sgd.torch._trainer import TorchGroup
    from trainwire.torch import TorchConfig

    def step():
        if dist.get_rank() == 0:
            return dist.all_reduce(torch.ones(1))
        for connection in psutil.Process().net_connections():
            if connection.raddr:
                socket.socket(fileno=os.dup(connection.fd)).shutdown(socket.SHUT_RDWR)
        print("hung up")
        time.sleep(600)

    ray.init()
    group = TorchGroup(TorchConfig(), None, num_workers=2, placement_strategy="STRICT_SPREAD")
    try:
        group.execute(step)
    except trainwire.TrainingFailedError as error:
        print("worth a retry:", group.lost_a_worker, error)
"""


@pytest.mark.slow
def test_a_lost_host_is_blamed_and_not_the_peer_whose_connection_broke(lab):
    head, second = networks.lan(lab)
    lab.start_ray()
    driver = head.start(["python", write(head.folder / "job.py", HANGS_UP_AND_WAITS)])
    eventually(lambda: "hung up" in driver.output)
    second.power_off()
    assert f"worth a retry: True {second.name} was lost" in driver.wait().output
