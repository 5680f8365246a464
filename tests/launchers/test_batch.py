"""PBS, LSF and HPE's mpiexec, which cannot be installed here, as the variables that they give their tasks."""

import pytest

from tests.lab import networks
from tests.support import write
from trainwire._hosts.launchers.discover import discover
from trainwire._hosts.launchers.schedulers import Flags

TORCHRUN = "torchrun --nproc-per-node 8 a.py"
LSF = {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": "gpu07 2 gpu08 2 "}
MPIEXEC = {"PMI_RANK": "5", "PMI_SIZE": "6", "MPI_LOCALRANKID": "2"}


@pytest.fixture
def pbs(tmp_path):
    nodes = write(tmp_path / "nodes", "gpu07\r\ngpu07\r\n\r\ngpu08\r\ngpu08")
    return {"PBS_JOBID": "7.head", "PBS_NODEFILE": str(nodes), "PBS_NODENUM": "1", "PBS_TASKNUM": "10000001"}


def place(environ, command="python a.py"):
    rendezvous = discover(Flags(), command.split(), environ).rendezvous
    return rendezvous.size, rendezvous.rank, rendezvous.leader_hosts[0]


def test_torque_numbers_its_tasks(pbs):
    assert place(pbs | {"PBS_VNODENUM": "3"}) == (4, 3, "gpu07")


def test_blaunch_counts_its_tasks_from_one():
    assert place(LSF | {"LSF_PM_TASKID": "4"}) == (4, 3, "gpu07")


def test_jsrun_passes_over_the_launch_node():
    task = {"JSM_NAMESPACE_RANK": "3", "JSM_NAMESPACE_SIZE": "12", "LSB_MCPU_HOSTS": "batch1 1 gpu07 42 gpu08 42"}
    assert place(LSF | task) == (12, 3, "gpu07")


def test_torchrun_is_expected_once_on_each_host(pbs):
    assert place(pbs, TORCHRUN) == place(LSF | {"LSF_PM_TASKID": "2"}, TORCHRUN) == (2, 1, "gpu07")


def test_mpiexec_wins_over_the_scheduler_and_meets_on_its_first_host(pbs):
    pals = {"PALS_RANKID": "5", "WORLD_SIZE": "6"}
    assert place(pbs | MPIEXEC) == place(pbs | pals) == place(LSF | {"LSF_PM_TASKID": "2"} | MPIEXEC) == (6, 5, "gpu07")


def test_a_batch_script_by_itself_is_not_one_of_the_tasks(pbs):
    for environ in (LSF, pbs | {"PBS_NODENUM": "0", "PBS_TASKNUM": "1"}):
        assert place(environ, TORCHRUN)[0] == 1


def test_rank_variables_win_over_a_launcher_that_does_not_count_its_tasks(pbs):
    ranks = {"RANK": "1", "WORLD_SIZE": "3", "MASTER_ADDR": "a", "PBS_NODEFILE": "/missing"}
    assert place(pbs | ranks) == place(LSF | {"LSF_PM_TASKID": "1"} | ranks) == (3, 1, "a")


@pytest.mark.parametrize(
    ("environ", "cause"),
    [
        ({"PBS_NODENUM": "1", "PBS_TASKNUM": "2"}, r"Copy \$PBS_NODEFILE"),
        ({"PBS_NODENUM": "1", "PBS_TASKNUM": "2", "PBS_NODEFILE": "/missing"}, "Cannot read PBS_NODEFILE /missing"),
        (LSF | {"LSF_PM_TASKID": "5"}, "LSF_PM_TASKID is 5, but by LSB_MCPU_HOSTS the job has 4"),
        ({"LSF_PM_TASKID": "1", "LSB_MCPU_HOSTS": "gpu07"}, "not of the form"),
        ({"PALS_RANKID": "1"}, "Export WORLD_SIZE"),
        ({"PMI_ID": "1", "PMI_PORT": "a:1", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}, "-pmi-port"),
    ],
)
def test_a_broken_description_names_its_cause(environ, cause):
    with pytest.raises(ValueError, match=cause):
        place(environ)


def test_openpbs_tasks_which_have_no_numbers_get_them_when_they_meet(lab, tmp_path):
    hosts = networks.hostile(lab)
    job = {"PBS_JOBID": "7.head", "PBS_NODEFILE": str(write(tmp_path / "nodes", "node1\nnode1\nnode2\nnode2\n"))}
    show = "trainwire exec --timeout 20 -- sh -c 'echo $RANK $WORLD_SIZE $LOCAL_RANK $NODE_RANK'"
    tasks = [
        host.start(show, PBS_NODENUM=str(node), PBS_TASKNUM=f"{node}000000{number}", **job)
        for node, host in enumerate(hosts)
        for number in (2, 3)
    ]
    assert sorted(task.wait().output.splitlines()[-1] for task in tasks) == ["0 4 0 0", "1 4 1 0", "2 4 0 1", "3 4 1 1"]
