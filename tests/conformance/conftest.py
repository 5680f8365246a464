import json
from pathlib import Path

import pytest

from tests.lab import Lab, networks, unavailable
from tests.support import require

PROGRAMS = Path(__file__).with_name("programs")


class Cluster:
    """Two hosts, with room for two workers and for one. A `seat` holds a worker to that without taking a whole CPU."""

    def __init__(self, lab, *head_options):
        self.head, self.second = networks.lan(lab)
        networks.link_local_names(lab)
        self.head.ray_options = ["--num-cpus=2", '--resources={"seat": 2}', *head_options]
        self.second.ray_options = ['--resources={"seat": 1}']
        lab.start_ray()

    def run(self, program, *arguments, **env):
        """Returns what the program wrote to result.json. It runs in a folder that only the head sees."""
        folder = f"/mnt/{program}-{len(list(self.head.path('/mnt').iterdir()))}"
        self.head.path(folder).mkdir()
        self.head.path(f"{folder}/main.py").write_text((PROGRAMS / f"{program}.py").read_text())
        finished = self.head.start(["env", "-C", folder, "python", "main.py", *arguments], **env).wait(240)
        assert finished.code == 0, finished.output
        return json.loads(self.head.path(f"{folder}/result.json").read_text())


@pytest.fixture(scope="package")
def cluster():
    require(not unavailable(), unavailable())
    with Lab() as lab:
        yield Cluster(lab)
