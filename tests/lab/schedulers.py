"""A real Slurm, the launchers that scripts/launchers installs, and a way for them to reach the hosts."""

import os
import shutil
import sys
from pathlib import Path

from tests.support import eventually, require, write


def start_slurm(lab):
    """Returns once srun works on the first host. The daemons end with the lab."""
    require(shutil.which("srun"), "needs Slurm")
    require(os.geteuid() == 0, "slurmd needs root")
    head = lab.hosts[0]
    settings = [
        "ClusterName=lab",
        f"SlurmctldHost={head.name}({head.address})",
        "AuthType=auth/none",
        "CredType=cred/none",
        "SlurmUser=root",
        "ProctrackType=proctrack/pgid",
        "TaskPlugin=task/none",
        "MpiDefault=none",
        "SelectType=select/linear",
        "SlurmdParameters=config_overrides",
        "StateSaveLocation=/mnt",
        "SlurmdSpoolDir=/mnt/spool",
        "SlurmctldPidFile=/mnt/slurmctld.pid",
        "SlurmdPidFile=/mnt/slurmd.pid",
        *(f"NodeName={host.name} NodeAddr={host.address} CPUs=2" for host in lab.hosts),
        "PartitionName=all Nodes=ALL Default=YES State=UP",
    ]
    (head.folder / "slurm.conf").write_text("\n".join(settings) + "\n")
    for host in lab.hosts:
        host.env["SLURM_CONF"] = str(head.folder / "slurm.conf")
    head.start("exec slurmctld -D")
    eventually(lambda: "6817" in head.sh("ss -ltn"))
    for host in lab.hosts:
        host.start("mkdir /mnt/spool; exec slurmd -D")
    eventually(lambda: head.sh("sinfo --noheader --format='%D %t'").strip() == f"{len(lab.hosts)} idle")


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
