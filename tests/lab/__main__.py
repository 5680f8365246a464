"""Opens a shell on a pretend laptop that can log in to pretend hosts. They have no link to the outside, and vanish
when the shell ends."""

import argparse
import os
import sys
from pathlib import Path

from tests.lab import Lab, unavailable
from tests.lab.networks import publish_names
from tests.lab.ssh import start_sshd


def build(lab, count):
    """The hosts' names lead to a slow network, and a fast one lies beside it, as in many clusters."""
    for number in range(1, count + 1):
        host = lab.host(f"node{number}")
        lab.plug(host, "eth0", "office", f"10.77.0.{number}/24", mbit=200)
        lab.plug(host, "data0", "rack", f"10.78.0.{number}/24", mbit=5000)
    laptop = lab.host("laptop")
    lab.plug(laptop, "eth0", "office", "10.77.0.100/24")
    publish_names(lab)
    start_sshd(lab)
    return laptop


def main():
    parser = argparse.ArgumentParser(prog="scripts/lab", description=__doc__)
    parser.add_argument("--hosts", type=int, choices=range(1, 9), default=2, help="how many hosts (default: 2)")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="run this on the laptop, in place of a shell")
    arguments = parser.parse_args()
    if reason := unavailable() or (None if os.path.exists("/usr/sbin/sshd") else "the lab needs sshd"):
        sys.exit(f"scripts/lab: {reason}. Its Debian packages are iproute2, nftables and openssh-server.")
    if Path.cwd().is_relative_to("/mnt"):
        sys.exit("scripts/lab: each host has a /mnt of its own, so move this checkout out of /mnt.")
    with Lab() as lab:
        laptop = build(lab, arguments.hosts)
        if not arguments.command:
            print(f"You are on laptop, and can ssh to {', '.join(host.name for host in lab.hosts[:-1])}.")
            print("Type exit to remove them all, with the runs that they hold.", flush=True)
        return laptop.call(arguments.command or ["bash", "--norc"], Path.cwd(), PS1=r"\h$ ")


if __name__ == "__main__":
    sys.exit(main())
