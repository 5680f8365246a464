"""The job that runs is the one that was asked for: its size, its hosts and its variables, under each engine."""

import os
import re
import shutil

import pytest

from tests.lab import Lab, networks, unavailable
from tests.lab.schedulers import BatchJob, start_slurm
from tests.lab.ssh import HOME, start_sshd
from tests.support import eventually, json_in, require, write

SHOW = """
    import os, socket, sys
    print("SEEN", socket.gethostname(), *(os.environ.get(name, "-") for name in sys.argv[1:]))
"""
RUN = "mkdir -p /mnt/work; cd /mnt/work; cp {script} .; trainwire run {options} show.py {names}"


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return write(tmp_path_factory.mktemp("asked") / "show.py", SHOW)


@pytest.fixture(scope="module")
def laptop():
    require(not unavailable(), unavailable())
    with Lab() as lab:
        first, *_ = networks.lan(lab, 3)
        networks.publish_names(lab, own="127.0.1.1")
        start_sshd(lab)
        profile = "echo Welcome; export SITE=rack2 NCCL_ALGO=Ring WANDB_API_KEY=theirs HIP_VISIBLE_DEVICES=4,5\n"
        lab.hosts[1].path(f"{HOME}/.profile").write_text(profile)
        lab.hosts[2].path(f"{HOME}/.profile").write_text("export WANDB_API_KEY=theirs HIP_VISIBLE_DEVICES=6,7\n")
        lab.hosts[2].path(f"{HOME}/.nccl.conf").write_text("NCCL_ALGO=Ring\n")
        yield first


def output_of(host, script, options, names, **env):
    result = host.run(RUN.format(script=script, options=options, names=names), **env)
    assert result.code == 0, result.output
    return result.output


def seen(output):
    return sorted(re.findall(r"SEEN (.*)", output))


def test_over_ssh_settings_travel_the_hosts_own_stay_and_a_missing_token_is_named(laptop, script):
    exported = {"NCCL_DEBUG": "WARN", "FI_PROVIDER": "efa", "OMP_NUM_THREADS": "3", "NCCL_ALGO": "Tree", "SITE": "home"}
    exported |= {"HF_TOKEN": "hf_private", "WANDB_API_KEY": "ours", "HF_HOME": "/mnt/hf"}
    output = output_of(laptop, script, "--hosts node2,node3 --workers-per-host 1", " ".join(exported), **exported)
    assert seen(output) == ["node2 WARN efa 3 Ring rack2 - theirs -", "node3 WARN efa 3 - - - theirs -"]
    assert re.search(r"HF_TOKEN.* set here but not on node2 and node3\. To send yours, use --env ", output)
    assert "NCCL_ALGO is set otherwise on node2 and node3" in output
    assert ("WANDB" in output, "hf_private" in output) == (False, False)

    options = "--hosts node2 --workers 1 --env HF_TOKEN --env NCCL_ALGO --env HIP_VISIBLE_DEVICES=1"
    output = output_of(laptop, script, options, "HF_TOKEN NCCL_ALGO HIP_VISIBLE_DEVICES", **exported)
    assert (seen(output), "HF_TOKEN" in output, "NCCL_ALGO" in output) == (["node2 hf_private Tree 1"], False, False)


def test_a_detached_run_gets_the_settings_too(laptop, script):
    options, names = "--detach --name left --hosts node2,node3 --gpus 0", "NCCL_DEBUG TRAINWIRE_COMPRESS SITE"
    output_of(laptop, script, options, names, NCCL_DEBUG="WARN", TRAINWIRE_COMPRESS="fp16")
    logged = eventually(lambda: len(lines := seen(laptop.run("trainwire logs left").output)) == 2 and lines)
    assert logged == ["node2 WARN fp16 rack2", "node3 WARN fp16 -"]


@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ("--nproc-per-node gpu", ["node2 4 4,5", "node2 4 4,5", "node3 4 6,7", "node3 4 6,7"]),
        ("--nnodes 1 --nproc-per-node 1", ["node2 1 4,5"]),
    ],
)
def test_torchruns_sizes_go_with_a_list_of_hosts(laptop, script, options, workers):
    assert (
        seen(output_of(laptop, script, f"--hosts node2,node3 {options}", "WORLD_SIZE HIP_VISIBLE_DEVICES")) == workers
    )


def test_two_names_for_one_machine_are_one_host_and_containers_on_one_kernel_are_not(laptop):
    output = laptop.sh("trainwire plan --hosts node2,10.77.0.3,root@10.77.0.2:22 --gpus 0 --json")
    assert [(host["name"], host["ranks"]) for host in json_in(output)["hosts"]] == [("node2", [0]), ("node3", [1])]
    assert "root@10.77.0.2:22 is the same machine as node2" in output


def test_an_upload_that_a_script_starts_as_it_ends_is_completed(laptop, tmp_path):
    upload = "while [ ! -e /mnt/ended ]; do sleep 0.1; done; touch /mnt/uploaded"
    script = write(tmp_path / "show.py", f"import subprocess; subprocess.Popen({upload!r}, shell=True)")
    output_of(laptop, script, "", "")
    laptop.sh("touch /mnt/ended")
    eventually(laptop.path("/mnt/uploaded").exists, 10)


def test_in_a_slurm_job_nproc_per_node_uses_every_node_unless_one_is_asked_for(lab, script):
    networks.lan(lab)
    networks.publish_names(lab, own="127.0.1.1")
    start_slurm(lab)
    cases = ["--nproc-per-node 2 --master-port 1234", "--nnodes 2", "--nnodes 1 --nproc-per-node 2", "--standalone"]
    lines = [f"CASE={case} trainwire run {options} {script} CASE WORLD_SIZE" for case, options in enumerate(cases)]
    on_first, on_second = ["0 4", "0 4", "1 2", "2 2", "2 2", "3 1"], ["0 4", "0 4", "1 2"]
    output = BatchJob(lab, "\n".join(lines)).wait().output
    assert seen(output) == [f"node1 {one}" for one in on_first] + [f"node2 {one}" for one in on_second], output


def test_on_ray_nproc_per_node_uses_every_node_and_settings_travel(lab, script):
    head, other = networks.lan(lab)
    other.env["NCCL_ALGO"] = "Ring"
    lab.start_ray(cpus=1, gpus=2)
    exported = {"NCCL_DEBUG": "WARN", "NCCL_ALGO": "Tree", "HF_TOKEN": "hf_private"}
    names = f"WORLD_SIZE CUDA_VISIBLE_DEVICES {' '.join(exported)}"
    output = output_of(head, script, "--nproc-per-node 1", names, **exported)
    assert seen(output) == ["node1 2 0,1 WARN Tree -", "node2 2 0,1 WARN Ring -"]
    assert re.search(r"HF_TOKEN.* set here but not on node1 and node2\. To send yours, use --env ", output)
    assert "NCCL_ALGO is set otherwise on node2" in output
    assert "local engine" in output_of(head, script, "--standalone --nproc-per-node 1", "")
    assert seen(output_of(head, script, "", "CUDA_VISIBLE_DEVICES")) in (["node1 0"], ["node1 1"])


def test_another_users_ray_is_used_only_when_asked_for(lab, script):
    host = networks.lan(lab, 1)[0]
    require(os.geteuid() == 0, "needs root, to be another user")
    host.sh("mkdir /mnt/ray; echo 10.77.0.1:6379 >/mnt/ray/ray_current_cluster; cp /bin/sleep /mnt/raylet")
    host.start("exec setpriv --reuid 65534 /mnt/raylet 600")
    eventually(lambda: host.pids("^/mnt/ray[l]et"))
    assert "is another user's" in output_of(host, script, "", "", RAY_TMPDIR="/mnt")


def test_a_ray_that_the_script_starts_for_itself_does_not_replace_the_jobs_hosts(lab, tmp_path):
    script = """
        import os, ray, trainwire
        from trainwire._hosts.select import choose_engine
        from trainwire._supervisor.platform import platform_group

        ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100_000_000)
        print("SEEN alone", choose_engine(None).name)
        os.environ.update(PET_NNODES="2", PET_MASTER_ADDR="node1")
        print("SEEN joined", platform_group(trainwire.RunConfig(), None).size)
        os.environ.update(SLURM_JOB_ID="7", SLURM_JOB_NODELIST="node[1-2]")
        print("SEEN slurm", choose_engine(None).name)
    """
    require(shutil.which("srun"), "needs Slurm")
    host = networks.lan(lab, 1)[0]
    host.allow_ray()
    assert seen(host.sh(f"python {write(tmp_path / 'a.py', script)}")) == ["alone ray", "joined 2", "slurm slurm"]
