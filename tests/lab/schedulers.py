"""A real Slurm, and a way for mpirun to reach the hosts."""

import os

from tests.support import eventually


def start_slurm(lab):
    """Returns once srun works on the first host. The daemons end with the lab."""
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


def remote_shell(lab):
    """A stand-in for ssh: `SHELL HOST WORD...` has that host run the words, once."""
    folder = lab.hosts[0].folder
    for host in lab.hosts[1:]:
        os.mkfifo(folder / f"to-{host.name}")
        host.start(f"exec sh {folder}/to-{host.name}")
    shell = folder / "remote-shell"
    shell.write_text(f'#!/bin/sh\nhost=$1; shift; echo "$*" >{folder}/to-$host; exec sleep 300\n')
    shell.chmod(0o755)
    return shell
