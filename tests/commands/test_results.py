"""What jobs write on SSH hosts that share no disk, as it comes home, is pulled, and is cleaned away."""

import re

import pytest

from tests.lab import Lab, networks, unavailable
from tests.lab.ssh import HOME, start_sshd
from tests.support import JOBS, events_of, eventually, json_in, require, write

WRITING = """
    mkdir -p out/checkpoint-1 .git/hooks
    echo "rng $NODE_RANK" >out/checkpoint-1/rng$NODE_RANK
    echo "log $NODE_RANK" >out/train.log
    [ $NODE_RANK = 1 ] && exit
    echo "weights $1" >out/model; chmod 600 out/model; ln -sfn checkpoint-1 out/latest
    ln -sfn /etc out/outside; touch .git/hooks/post-commit
"""


@pytest.fixture(scope="module")
def site():
    require(not unavailable(), unavailable())
    with Lab() as lab:
        networks.lan(lab, 3)
        start_sshd(lab)
        yield lab


class Project:
    def __init__(self, site, name, files):
        self.host, self.name, self.root = site.hosts[0], name, site.hosts[0].path(f"/mnt/{name}")
        for file, text in files.items():
            write(self.root / file, text)

    def start(self, line):
        return self.host.start(f"cd /mnt/{self.name}; {line}")

    def sh(self, line):
        return self.host.sh(f"cd /mnt/{self.name}; {line}")

    def texts(self, folder):
        files = [path for path in (self.root / folder).rglob("*") if path.is_file()]
        return {str(path.relative_to(self.root / folder)): path.read_text().strip() for path in files}

    def received(self):
        return int(self.host.sh("grep eth0 /proc/net/dev").split()[1])

    def sent(self):
        return int(self.host.sh("grep eth0 /proc/net/dev").split()[9])


def test_results_come_home_and_overwrite_nothing_of_the_users(site):
    project = Project(site, "results", {"go.sh": WRITING})
    run = "trainwire run --hosts node2,node3 --name"
    assert project.sh(f"{run} a go.sh 1").endswith("are in /mnt/results/out\n")
    first = {"checkpoint-1/rng0": "rng 0", "checkpoint-1/rng1": "rng 1", "model": "weights 1"}
    first |= {"train.log": "log 0", "train-node3.log": "log 1"}
    assert project.texts("out") == first
    assert (project.root / "out/model").stat().st_mode & 0o777 == 0o600
    assert (project.root / "out/latest").is_symlink()
    assert not (project.root / "out/outside").is_symlink() and not (project.root / ".git").exists()

    output = project.sh(f"{run} b go.sh 2")
    assert "the job's out is out-b here" in output
    assert (project.texts("out"), project.texts("out-b")) == (first, first | {"model": "weights 2"})

    project.sh(f"{run} a go.sh 3")
    assert project.texts("out") == first | {"model": "weights 3"}
    (project.root / "out/model").write_text("mine")
    project.sh(f"{run} a go.sh 4")
    assert project.texts("out") == first | {"model": "mine", "model-node2": "weights 4"}


def test_the_other_hosts_results_join_those_of_a_rank_that_works_here(site):
    project = Project(site, "joint", {"go.sh": WRITING.replace(".git/hooks", "top").replace("/etc", "model")})
    output = project.sh("trainwire run --hosts node1,node2 go.sh 1")
    assert output.endswith("(2 files, 12 B from other hosts) are in /mnt/joint: out/ and top/\n")
    assert project.texts("out/checkpoint-1") == {"rng0": "rng 0", "rng1": "rng 1"}
    assert [(project.root / "out" / name).read_text() for name in ("train.log", "train-node2.log")] == [
        "log 0\n",
        "log 1\n",
    ]


def test_results_in_a_hosts_own_clone_come_home_without_its_data(site):
    files = {"go.sh": "echo new >out/model; echo top >metrics"}
    for name in ("same", "unlike"):
        project = Project(site, name, files | {"note.py": "1"})
        for file, text in (files | {"note.py": "1" if name == "same" else "2", "out/older": "old"}).items():
            write(site.hosts[1].path(f"/mnt/{name}/{file}"), text)
        project.sh(f"trainwire run --hosts node2 --name {name} go.sh")
        write(site.hosts[1].path(f"/mnt/{name}/out/later"), "another run's")
        assert "nothing is new" in project.sh(f"trainwire pull {name}")
        assert (project.texts("out"), (project.root / "metrics").read_text()) == ({"model": "new"}, "top\n")
        project.sh(f"trainwire clean {name}")
        assert site.hosts[1].path(f"/mnt/{name}/out/model").exists()


def test_large_results_wait_for_a_pull_which_outlasts_a_break_and_fetches_no_bytes_twice(site):
    script = """
        mkdir -p out/final out/big
        echo small >out/final/model
        head -c 40M /dev/urandom | tee out/big/a >out/big/b
        sha1sum out/big/* >out/final/sums
    """
    project = Project(site, "large", {"go.sh": script})
    output = project.sh("TRAINWIRE_PULL_LIMIT=0.01 trainwire run --hosts node2 --name large go.sh")
    assert "left on the hosts for their size: out/big (80.0 MiB). `trainwire pull large` fetches" in output
    assert project.texts("out").keys() == {"final/model", "final/sums"}
    assert "has written no data. It has written out" in project.start("trainwire pull large data").wait().output

    refused = project.start("trainwire clean large").wait()
    assert (refused.code, "2 files (80.0 MiB) not home" in refused.output) == (1, True), refused.output

    there = site.hosts[1]
    there.sh("tc qdisc add dev eth0 root tbf rate 100mbit burst 64kb latency 50ms")
    pulling = project.start("echo $$ >../pid; exec trainwire pull large out/big")
    eventually(lambda: any(path.stat().st_size >= 16 << 20 for path in project.root.glob("out/big/.*.part")))
    project.host.sh("kill -9 $(cat /mnt/pid)")
    pulling.wait()
    there.sh("tc qdisc del dev eth0 root")
    before = project.received()
    project.sh("trainwire pull large")
    assert project.received() - before < 30 << 20
    assert sorted(path.name for path in (project.root / "out/big").iterdir()) == ["a", "b"]
    assert project.sh("sha1sum -c out/final/sums").count("OK") == 2

    assert re.search(r"node2 +large +80.0 MiB +its results are home", project.sh("trainwire clean"))
    assert "removed" in project.sh("trainwire clean large")
    assert "large" not in there.sh(f"ls {HOME}/.cache/trainwire/runs")


def test_a_live_run_is_pulled_from_and_not_cleaned(site):
    project = Project(
        site, "live", {"go.sh": "echo 1 >model; echo ready; until [ -e $1 ]; do sleep 0.1; done; echo 22 >model"}
    )
    run = project.start(f"trainwire run --hosts node2 --name live go.sh {project.host.folder}/end")
    eventually(lambda: "ready" in run.output)
    project.sh("trainwire pull live")
    assert (project.root / "model").read_text() == "1\n"
    assert "in use" in project.start("trainwire clean --force live").wait().output
    (project.host.folder / "end").touch()
    assert run.wait().code == 0
    assert (project.root / "model").read_text() == "22\n"

    (project.root / "model").unlink()
    assert project.start("trainwire clean live").wait().code == 1
    assert "removed" in project.sh("trainwire clean --force live")


def test_included_data_is_sent_once_and_is_no_result(site):
    project = Project(site, "data", {"go.sh": "wc -c <data/set", ".gitignore": "data"})
    project.sh("mkdir data; head -c 20M /dev/urandom >data/set")
    lacking = project.start("trainwire run --hosts node2 go.sh").wait().output
    assert "The largest: data/set (20.0 MiB). If it needs that, add --include data" in lacking
    costs = []
    for _ in range(2):
        before = project.sent()
        output = project.sh("trainwire run --hosts node2 --include data go.sh")
        costs.append((project.sent() - before) >> 20)
        assert f"] {20 << 20}" in output and "the results" not in output
    assert costs[0] >= 20 > 2 > costs[1]


def test_a_run_goes_on_where_it_was_from_attached_to_detached_and_back(site):
    script = (
        (JOBS / "obedient.py")
        .read_text()
        .replace("import trainwire\n", "import trainwire\n\nopen('model', 'a').write('.')\n")
    )
    project, orders = Project(site, "moved", {"train.py": script}), site.hosts[1].folder
    here, there = (host.path(f"{HOME}/trainwire_results/moved") for host in site.hosts[:2])

    def stop_after_a_checkpoint(folder, starts):
        eventually(lambda: folder.exists() and len(events_of(folder, "run_started")) == starts)
        began = events_of(folder, "run_started")[-1]["time"]
        eventually(lambda: [event for event in events_of(folder, "checkpoint") if event["time"] > began])
        project.sh("trainwire stop moved")

    first = project.start(f"trainwire run --hosts node2,node3 --name moved train.py {orders}")
    eventually((here / "events.jsonl").exists)
    stop_after_a_checkpoint(here, 1)
    assert "stopped; `trainwire resume moved` resumes from" in first.wait().output
    write(project.root / "train.py", "raise SystemExit('edited')")

    assert "resuming from" in project.sh("trainwire resume moved --detach")
    assert re.search(r"moved +running on node2", project.sh("trainwire status"))
    assert "is going on at node2" in project.start("trainwire resume moved").wait().output
    stop_after_a_checkpoint(there, 2)
    (listed,) = [run for run in json_in(project.sh("trainwire status --json"))["runs"] if run["name"] == "moved"]
    assert (listed["state"], listed["error"]) == ("stopped", None)

    (orders / "finish").touch()
    assert f"resuming from {HOME}/trainwire_results/moved/{listed['last_checkpoint']}" in project.sh(
        "trainwire resume moved"
    )
    assert [event["status"] for event in events_of(here, "run_ended")] == ["stopped", "stopped", "finished"]
    assert (project.root / "model").read_text() == "..."


def test_ignored_results_of_two_runs_never_mix_whichever_part_is_pulled_first(site):
    script = "mkdir -p out/$1; cat out/model; echo $1 >out/$1/log; echo $1 >out/model; echo $1 >out/hparams.yaml"
    project = Project(site, "mixed", {"go.sh": script, ".gitignore": "out*"})
    project.sh("trainwire run --hosts node2 --name first go.sh first")
    project.sh("TRAINWIRE_PULL_LIMIT=0 trainwire run --hosts node2 --name second go.sh second")
    project.sh("trainwire pull second out/second; trainwire pull second")
    assert project.texts("out-second") == dict.fromkeys(("second/log", "model", "hparams.yaml"), "second")
    assert project.texts("out")["model"] == "first"
    assert "[node3] second" in project.sh("trainwire resume second --hosts node3")

    (project.root / "out/model").write_text("overwritten here")
    assert "1 file (6 B) not home" in project.start("trainwire clean first").wait().output


def test_what_a_job_has_deleted_or_rotated_is_not_sent_back_to_it(site):
    script = (
        "ls; if [ -e last ]; then mv last previous; rm -f draft; else touch draft; fi; head -c 9 /dev/urandom >last"
    )
    project = Project(site, "rotated", {"go.sh": script})
    run = "trainwire run --hosts node2 --name rotated go.sh"
    project.sh(run)
    first = (project.root / "last").read_bytes()
    assert "warning" not in project.sh(run)
    assert (project.root / "previous").read_bytes() == first != (project.root / "last").read_bytes()
    assert (project.root / "draft").exists() and "] draft" not in project.sh(run)
