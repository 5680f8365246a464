"""A real sshd on each host of a lab."""

import os
import subprocess

from tests.support import eventually, require

HOME = "/mnt/home"


def start_sshd(lab, hosts=None, options=""):
    """Each host gets a home of its own, and a key that all accept. Returns their addresses as a list for --hosts."""
    require(os.path.exists("/usr/sbin/sshd"), "needs openssh-server")
    require(os.geteuid() == 0, "sshd needs root, to drop its privileges")
    hosts = hosts or lab.hosts
    key = lab.hosts[0].folder / "key"
    if not key.exists():
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    for host in hosts:
        host.etc("passwd", f"root::0:0::{HOME}:/bin/sh\nsshd:x:100:65534::/run/sshd:/usr/sbin/nologin")
        host.env["HOME"] = HOME
        host.sh(
            f"umask 077; mkdir -p {HOME}/.ssh; cd {HOME}/.ssh; cp {key} id_ed25519; cp {key}.pub authorized_keys;"
            f'echo "* $(cat {key}.pub)" >known_hosts; mount -t tmpfs tmpfs /run; mkdir /run/sshd;'
            f"/usr/sbin/sshd -f /dev/null -h {key} -o StrictModes=no -o PasswordAuthentication=no {options}"
        )
    for host in hosts:
        eventually(lambda host=host: host.sh("ss -Hltn"))
    return ",".join(host.address for host in hosts)
