import pytest

from tests.conformance.conftest import PROGRAMS
from tests.lab import networks, schedulers
from tests.lab.ssh import start_sshd
from tests.support import json_in


@pytest.mark.slow
@pytest.mark.parametrize("library", ["accelerate", "deepspeed"])
def test_a_librarys_own_loop_resumes_across_hosts_and_ends_with_the_weights_of_one_process(lab, library):
    packages = schedulers.installed("deepspeed/bin/deepspeed").parent.parent
    first, _ = networks.hostile(lab)
    hosts = start_sshd(
        lab, options=f"-o 'SetEnv=PYTHONPATH={packages} DS_ACCELERATOR=cpu'" if library == "deepspeed" else ""
    )
    finished = first.run(["python", PROGRAMS / "library_loops.py", library], TRAINWIRE_HOSTS=hosts)
    assert finished.code == 0, finished.output
    assert json_in(finished.output) == {"resumed_at": 2, "distance": pytest.approx(0, abs=1e-5)}
