"""The place that a command gets under real launchers, alone and inside each other."""

import json
import re
import shutil

import pytest

from tests.lab import networks, schedulers
from tests.support import JOBS, assert_all_print, eventually, require, write

TORCH = JOBS / "torch_sum.py"
SHOW = "echo PLACE $(hostname) $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $NODE_RANK $MASTER_ADDR"
TWO_ON_EACH_HOST = [
    "node1 0/4 0/2 0 10.77.0.1",
    "node1 1/4 1/2 0 10.77.0.1",
    "node2 2/4 0/2 1 10.77.0.1",
    "node2 3/4 1/2 1 10.77.0.1",
]
ONE_ON_EACH_HOST = ["node1 0/2 0/1 0 10.77.0.1", "node2 1/2 0/1 1 10.77.0.1"]
MPI = {
    "MPICH": ("mpich/bin/mpiexec", "-n 4 -ppn 2", "-hosts node1,node2"),
    "Intel MPI": ("impi_rt/bin/mpiexec", "-n 4 -ppn 2", "-hosts node1,node2"),
    "Open MPI": ("openmpi/bin/mpirun", "--allow-run-as-root -n 4 --bind-to none", "-H node1:2,node2:2"),
}


@pytest.fixture
def head(lab):
    head, _ = networks.lan(lab)
    networks.publish_names(lab, own="127.0.1.1")
    return head


@pytest.fixture
def show(tmp_path):
    return f"trainwire exec --timeout 20 -- sh {write(tmp_path / 'show.sh', SHOW)}"


def places(output):
    return sorted(re.findall(r"^PLACE (.*)", output, re.MULTILINE))


@pytest.mark.parametrize("name", MPI)
def test_mpi_over_ssh_needs_no_address(lab, head, show, name):
    program, ranks, hosts = MPI[name]
    schedulers.remote_shell(lab)
    output = head.sh(f"{schedulers.installed(program)} {ranks} {hosts} {show}")
    assert places(output) == TWO_ON_EACH_HOST
    assert f"4 members on 2 hosts by {name}" in output


@pytest.mark.parametrize("name", MPI)
def test_mpi_inside_slurm_wins_over_slurm(lab, head, show, name):
    program, ranks, _ = MPI[name]
    schedulers.start_slurm(lab)
    script = f"{schedulers.installed(program)} {ranks} {show} >output 2>&1; touch ended"
    head.sh(f"sbatch --nodes 2 --ntasks 4 --wrap '{script}'")
    eventually((head.folder / "ended").exists)
    assert places((head.folder / "output").read_text()) == TWO_ON_EACH_HOST


def test_mpich_trains_when_started_on_a_host_that_runs_no_rank(lab):
    login, *_ = networks.lan(lab, 3)
    networks.publish_names(lab, own="127.0.1.1")
    schedulers.start_slurm(lab)
    mpiexec = schedulers.installed("mpich/bin/mpiexec")
    output = login.sh(f"salloc --nodes 2 --exclude node1 {mpiexec} -ppn 2 -n 3 trainwire exec -- python {TORCH}")
    assert output.count("SUM 6 of 3") == 3


def test_srun_inside_other_launchers_wins_over_them(lab, head, show):
    schedulers.start_slurm(lab)
    outer = [
        f"{schedulers.installed('mpich/bin/mpiexec')} -n 1",
        f"{schedulers.installed('openmpi/bin/mpirun')} --allow-run-as-root -n 1",
        "env RANK=0 WORLD_SIZE=2 LOCAL_RANK=0",  # as a batch script exports them
        "env RANK=0 WORLD_SIZE=1",  # as an image does
    ]
    found = {launcher: places(head.sh(f"{launcher} srun --nodes 2 {show}")) for launcher in outer}
    assert found == dict.fromkeys(outer, ONE_ON_EACH_HOST)


def test_one_mpi_inside_another_wins_either_way(head, show):
    mpich = schedulers.installed("mpich/bin/mpiexec")
    open_mpi = f"{schedulers.installed('openmpi/bin/mpirun')} --allow-run-as-root --oversubscribe"
    for outer, inner in [(mpich, open_mpi), (open_mpi, mpich)]:
        found = places(head.sh(f"{outer} -n 1 {inner} -n 2 {show}"))
        assert found == ["node1 0/2 0/2 0 127.0.0.1", "node1 1/2 1/2 0 127.0.0.1"]


def test_mpiexec_inside_a_worker_of_torchrun_trains(lab, head):
    schedulers.remote_shell(lab)
    mpiexec = f"{schedulers.installed('mpich/bin/mpiexec')} -hosts node1,node2"
    output = head.sh(f"torchrun --no-python {mpiexec} trainwire exec --timeout 20 -- python {TORCH}")
    assert output.count("SUM 3 of 2") == 2


def test_ranks_that_a_wrapper_sets_for_each_task_stand(lab, head, show, tmp_path):
    schedulers.start_slurm(lab)
    reverse = f"export RANK=$((1 - SLURM_PROCID)) WORLD_SIZE=2 MASTER_ADDR=node2; {show}; true"
    output = head.sh(f"srun --nodes 2 sh {write(tmp_path / 'wrapper.sh', reverse)}")
    assert places(output) == ["node1 1/2 0/1 1 10.77.0.2", "node2 0/2 0/1 0 10.77.0.2"]


def test_torchrun_inside_srun_wins_in_a_script_that_connects(lab, head):
    schedulers.start_slurm(lab)
    torchrun = "torchrun --nnodes 2 --node-rank $SLURM_PROCID --master-addr 10.77.0.1 --nproc-per-node 2"
    assert head.sh(f"srun --nodes 2 sh -c '{torchrun} {TORCH} --connect'").count("SUM 10 of 4") == 4


def test_slurm_tells_which_task_of_tf_config_a_process_is(lab, head):
    schedulers.start_slurm(lab)
    head.env["TF_CONFIG"] = json.dumps({"cluster": {"worker": ["node2:2222", "node1:2222", "node1:2223"]}})
    output = head.sh("srun --nodes 2 --ntasks 3 trainwire exec -- sh -c 'echo PLACE $SLURM_PROCID $TF_CONFIG'")
    assert [json.loads(place[2:])["task"]["index"] for place in places(output)] == [1, 2, 0]


@pytest.fixture
def deepspeed(lab):
    program = schedulers.installed("deepspeed/bin/deepspeed")
    hosts = networks.hostile(lab)
    for host in hosts:
        host.env |= {"PYTHONPATH": str(program.parent.parent), "DS_ACCELERATOR": "cpu"}
    hostfile = write(hosts[0].folder / "hostfile", "node1 slots=1\nnode2 slots=1\n")
    return f"{program} --hostfile {hostfile}"


def test_deepspeed_started_once_trains_though_its_master_address_is_dead(lab, deepspeed, tmp_path):
    require(shutil.which("pdsh"), "needs pdsh")
    schedulers.remote_shell(lab)
    script = write(tmp_path / "train.py", f"{TORCH.read_text()}\nprint(sys.argv[1:])")
    output = lab.hosts[0].sh(f"trainwire exec --timeout 60 -- {deepspeed} {script} --epochs 3")
    assert "--master_addr=10.77.0.1" not in output
    assert "2 hosts by deepspeed" in output
    assert output.count("SUM 3 of 2") == output.count("['--local_rank=0', '--epochs', '3']") == 2


@pytest.mark.slow
def test_deepspeed_started_on_each_host_trains(lab, deepspeed):
    options = "--no_ssh --node_rank $NODE_RANK --master_addr node1"
    results = lab.run_each(f"trainwire exec -- {deepspeed} {options} {TORCH}")
    assert_all_print(results, "SUM 3 of 2")
