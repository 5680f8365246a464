"""A real Slurm, the launchers that scripts/launchers installs, and a way for them to reach the hosts."""

import contextlib
import os
import re
import secrets
import shlex
import shutil
import sys
from pathlib import Path

import psutil

from tests.lab.hosts import Finished
from tests.support import eventually, require, write


def start_slurm(lab, gpus=0, tracking="pgid", binds=False):
    """Returns once srun works on the first host. The daemons end with the lab.

    Up to three device files stand in for each host's GPUs.
    """
    require(shutil.which("srun"), "needs Slurm")
    require(os.geteuid() == 0, "slurmd needs root")
    head = lab.hosts[0]
    gres = f" Gres=gpu:lab:{gpus}" if gpus else ""
    settings = [
        "ClusterName=lab",
        f"SlurmctldHost={head.name}({head.address})",
        "AuthType=auth/none",
        "CredType=cred/none",
        "SlurmUser=root",
        f"ProctrackType=proctrack/{tracking}",
        "TaskPlugin=task/affinity" if binds else "TaskPlugin=task/none",
        "MpiDefault=none",
        *(["SelectType=select/cons_tres", "GresTypes=gpu"] if gpus else ["SelectType=select/linear"]),
        "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
        "SlurmdParameters=config_overrides",
        "StateSaveLocation=/mnt",
        "SlurmdSpoolDir=/mnt/spool",
        "SlurmctldPidFile=/mnt/slurmctld.pid",
        "SlurmdPidFile=/mnt/slurmd.pid",
        *(f"NodeName={host.name} NodeAddr={host.address} CPUs=2{gres}" for host in lab.hosts),
        "PartitionName=all Nodes=ALL Default=YES State=UP",
    ]
    (head.folder / "slurm.conf").write_text("\n".join(settings) + "\n")
    if gpus:
        for index in range(gpus):
            (head.folder / f"gpu{index}").symlink_to(("/dev/null", "/dev/zero", "/dev/full")[index])
        write(
            head.folder / "gres.conf", f"Name=gpu Type=lab File={head.folder}/gpu[0-{gpus - 1}] Flags=nvidia_gpu_env\n"
        )
    for host in lab.hosts:
        host.env["SLURM_CONF"] = str(head.folder / "slurm.conf")
    head.start("exec slurmctld -D")
    eventually(lambda: "6817" in head.sh("ss -ltn"))
    for host in lab.hosts:
        host.start("mkdir /mnt/spool; exec slurmd -D")
    eventually(lambda: head.sh("sinfo --noheader --format='%D %t'").strip() == f"{len(lab.hosts)} idle")


class BatchJob:
    """A command that sbatch runs on the first `nodes` hosts, after `start_slurm`. It has the calls of `Started`."""

    def __init__(self, lab, command, nodes=2, options="", **env):
        """`command` is a list, or a line for the shell. It is the batch script's last, and outlives Slurm's SIGTERM."""
        self._head = head = lab.hosts[0]
        line = command if isinstance(command, str) else shlex.join(map(str, command))
        self._files = files = head.folder / f"job-{secrets.token_hex(4)}"
        script = write(
            files / "script", f"#!/bin/sh\necho $$ >{files}/pid\ntrap : TERM\n{line}\necho $? >{files}/code\n"
        )
        names = ",".join(host.name for host in lab.hosts[:nodes])
        where = f"--nodes {nodes} --nodelist {names} --output {files}/output --open-mode append"
        submitted = head.run(f"sbatch --parsable {where} {options} {script}", **env)
        assert submitted.code == 0, submitted.output
        self.id = submitted.output.split()[-1]
        self.process = self

    def poll(self):
        """As a process's: None while the command runs."""
        return int(code) if (code := self._read("code")) else None

    @property
    def output(self):
        return self._read("output")

    @property
    def driver(self):
        """The command's process, once it runs."""

        def find():
            shell = self._read("pid").strip()
            for process in psutil.Process(self._head.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError):
                    if re.search(rf"NSpid:.*\s{shell}\n", Path(f"/proc/{process.pid}/status").read_text()):
                        return next(iter(process.children()), None)
            return None

        return eventually(lambda: self._read("pid") and find())

    def wait(self, seconds=120):
        """The code is the shell's: 128 and the number, for a signal. After a requeue, it waits for the next end."""
        try:
            code = int(eventually(lambda: self._read("code"), seconds))
        except AssertionError:
            raise AssertionError(f"still running after {seconds} s:\n{self.output}") from None
        (self._files / "code").unlink()
        return Finished(code, self.output)

    def _read(self, name):
        path = self._files / name
        return path.read_text(errors="replace") if path.exists() else ""


def installed(path):
    """A program in one of the folders that scripts/launchers makes."""
    program = Path(sys.prefix, path)
    require(program.exists(), f"needs {path}; run scripts/launchers")
    return program


def remote_shell(lab):
    """A stand-in for ssh. As after a login, the words run with none of the caller's variables or processes."""
    folder = lab.hosts[0].folder / "remote"
    folder.mkdir()
    for host in lab.hosts:
        os.mkfifo(folder / host.name)
        serve = "(set +e; sh $call/words >$call/output 2>&1 </dev/null; echo $? >$call/code) &"
        host.start(f"exec 3<>{folder / host.name}; while read call <&3; do {serve} done")
    shell = write(
        folder / "ssh",
        f"""\
        #!/bin/sh
        while case $1 in -[lop]) shift ;; -*) ;; *) false ;; esac; do shift; done
        host=$1; shift
        call=$(mktemp -d -p {folder}); mkfifo $call/output $call/code
        printf '%s\\n' "$*" >$call/words; echo $call >{folder}/$host
        cat $call/output; exit $(cat $call/code)
        """,
    )
    shell.chmod(0o755)
    for host in lab.hosts:
        host.env["PATH"] = f"{folder}:{host.env['PATH']}"
    return shell
