"""A run owns its files, on hosts that share no disk. The command is typed on the first of them."""

import re

import pytest

from tests.lab import Lab, networks, unavailable
from tests.lab.joined import SECRET
from tests.lab.schedulers import BatchJob, start_slurm
from tests.lab.ssh import HOME, start_sshd
from tests.support import FLAGS, events_of, eventually, require, write

WAITING = """
    import os, pathlib, sys, time
    import helper

    step = pathlib.Path("step.txt")
    print("sees", helper.WORD, open("config.yaml").read(), pathlib.Path(".env").read_text(), step.read_text())
    step.write_text(str(int(step.read_text()) + 1))
    pathlib.Path("result-" + os.environ["RANK"]).touch()
    print("waits")
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
"""
FILES = {"train.py": WAITING, "helper.py": "WORD = 'old'", "config.yaml": "0.1", ".env": "made-up", "step.txt": "0"}


@pytest.fixture(scope="module")
def site():
    require(not unavailable(), unavailable())
    with Lab() as lab:
        networks.lan(lab, 2)
        start_sshd(lab)
        yield lab


def project(host, name, files):
    for file, text in files.items():
        write(host.path(f"/mnt/{name}/{file}"), text)
    return lambda command: host.start(f"cd /mnt/{name}; {command}")


def secrets_on(host):
    return host.run(f"grep -rl made-up {HOME}").output


def test_a_run_keeps_to_its_own_files_through_an_edit_a_second_run_and_a_kill(site):
    here, there = site.hosts
    start, go = project(here, "edited", FILES), here.folder / "go"
    first = start(f"trainwire run --hosts node1,node2 --name first --max-restarts 1 train.py {go}")
    eventually(lambda: first.output.count("] waits") == 2)
    assert "sent privately, and removed when the run ends: .env" in first.output

    project(here, "edited", {"helper.py": "WORD = 'new'", "config.yaml": "0.5", "train.py": WAITING + "    print(1)"})
    second = start("trainwire run --hosts node2 --name second train.py /").wait()
    assert "sees new 0.5 made-up 1" in second.output

    started = events_of(here.path(f"{HOME}/trainwire_results/first"), "worker_started")
    there.sh(f"kill -9 {next(one['pid'] for one in started if one['rank'] == 1)}")
    eventually(lambda: first.output.count("] waits") == 4)
    go.touch()
    result = first.wait()
    assert result.code == 0, result.output
    assert sorted(re.findall("] sees (.*)", result.output)) == ["old 0.1 made-up 0"] * 2 + ["old 0.1 made-up 1"] * 2
    assert "the run keeps to its own config.yaml, helper.py, train.py," in result.output
    assert "] 1\n" not in result.output
    assert here.path("/mnt/edited/result-0").exists()
    assert not secrets_on(there)

    again = start("trainwire run --hosts node2 --name first train.py /").wait().output
    assert "sees new 0.5 made-up 2" in again
    assert "the code differs in config.yaml, helper.py and train.py\n" in again


def test_private_files_go_when_the_agent_is_killed_and_stay_while_a_detached_run_lasts(site):
    here, there = site.hosts
    start, go = project(here, "private", FILES), here.folder / "finish"
    killed = start(f"trainwire run --hosts node2 train.py {go}")
    eventually(lambda: "waits" in killed.output)
    there.sh(f"kill -9 {there.pids('_agent.[s]tdio')[0]}")
    assert killed.wait().code == 1
    eventually(lambda: not secrets_on(there))

    assert "detached." in start(f"trainwire run --detach --name left --hosts node2 train.py {go}").wait().output
    eventually(lambda: events_of(there.path(f"{HOME}/trainwire_results/left"), "output"))
    assert secrets_on(there).endswith("/.env\n")
    go.touch()
    eventually(lambda: not there.run(f"find {HOME} -name .env").output)


def test_a_host_is_told_what_it_lacks_before_the_job_starts_and_a_script_may_lie_elsewhere(site):
    here, there = site.hosts
    script = "import beside, os; print('finds', beside.WORD, sorted(os.listdir()))"
    project(here, "tools", {"main.py": script, "beside.py": "WORD = 'it'", "unrelated.txt": ""})
    project(there, "large", {"own/file": ""})
    start = project(here, "large", {"id_rsa": ""})
    output = start("truncate -s 501M weights; trainwire run --hosts node2 ../tools/main.py").wait().output
    assert output.index("warning: on node2, the job lacks weights: at most 500 MiB") < output.index("finds it ['own']")
    assert "not sent, since keys and credentials never are: id_rsa" in output
    assert not there.run(f"find {HOME} -name unrelated.txt").output


COUNTING = """
    import os, pathlib
    saved = pathlib.Path("last.ckpt")
    seen = [pathlib.Path(name).read_text() for name in ("rate.json", "local.cfg", "data/part", saved)]
    print("sees", *seen, os.path.exists(".netrc"))
    print("rate", os.environ.get("LR", 0.1))
    if os.environ["RANK"] == "1":
        saved.write_text(str(int(seen[-1]) + 100))
"""


@pytest.mark.parametrize("engine", ["ray", "slurm", "joined"])
def test_every_kind_of_host_sees_this_project_beside_its_own_data_and_finds_what_it_wrote(lab, engine):
    here, there = networks.lan(lab, 2)
    networks.publish_names(lab)
    ours = {"train.py": COUNTING, "rate.json": "0.1", "last.ckpt": "100", ".gitignore": "local.cfg\ndata"}
    project(here, "project", ours | {"local.cfg": "made-up", ".netrc": "made-up", "data/part": "here"})
    here.sh("truncate -s 501M /mnt/project/data/large")
    project(there, "project", {"rate.json": "0.9", "data/part": "there"})("touch -d tomorrow rate.json").wait()
    run = "cd /mnt/project; LR=0.5 trainwire run --name run --workers 2 --strategy STRICT_SPREAD train.py"
    if engine == "ray":
        lab.start_ray()
    elif engine == "slurm":
        start_slurm(lab)

    for step in (100, 200):
        if engine == "joined":
            joining = f"trainwire run {FLAGS} --name run train.py"
            result, _ = lab.run_each(f"cd /mnt/project; LR=0.5 {joining}", TRAINWIRE_SECRET=SECRET)
        else:
            result = (BatchJob(lab, run) if engine == "slurm" else here.start(run)).wait()
        assert result.code == 0, result.output
        assert "[rank 0] sees 0.1 made-up here 100 True" in result.output
        assert f"[rank 1] sees 0.1 made-up there {step} False" in result.output
        assert "[rank 1] rate 0.5" in result.output
        assert "changed since" not in result.output
        assert not there.run(f"grep -rls made-up {here.folder}/.cache {there.folder}/.cache /mnt/project").output


OWN_VARIABLES = "import os; print('rate', os.environ.get('LR', 0.1), os.environ.get('DATA'), open('conf.yaml').read())"


def test_over_ssh_a_scripts_own_variables_travel_and_a_detached_run_names_what_has_changed(site):
    here, there = site.hosts
    start = project(here, "own", {"train.py": OWN_VARIABLES, "conf.yaml": "1"})
    output = start("LR=0.5 DATA=/mnt/data trainwire run --hosts node2 train.py").wait().output
    assert "rate 0.5 None 1" in output
    assert re.search(r"DATA\b.* set here but not on node2", output)

    commit = start("git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm a; git rev-parse HEAD")
    commit, folder = commit.wait().output.strip(), there.path(f"{HOME}/trainwire_results/own")
    for number, (rate, text) in enumerate([(0.5, 1), (0.5, 1), (0.7, 2)], 1):
        start(f"echo {text} >conf.yaml; LR={rate} trainwire run --detach --name own --hosts node2 train.py").wait()
        eventually(lambda number=number: len(events_of(folder, "run_ended")) == number)
    assert [event["commit"] for event in events_of(folder, "launch")] == [commit] * 3
    assert [event["text"] for event in events_of(folder, "notice") if "changed since" in event["text"]] == [
        "changed since this run was last started: set to another value: LR; the code differs in conf.yaml"
    ]
    assert "rate 0.7 None 2" in [event["text"] for event in events_of(folder, "output")]


def test_joined_hosts_whose_own_copies_differ_are_told(site):
    for host, rate in zip(site.hosts, "12", strict=True):
        project(host, "joined", {"train.py": "", "model/__init__.py": rate, "conf.yaml": rate, f"only{rate}.py": ""})
    result, _ = site.run_each(f"cd /mnt/joined; trainwire run {FLAGS} train.py")
    assert "conf.yaml and model/__init__.py on host 1 is not as on host 0" in result.output
    assert result.code == 0
