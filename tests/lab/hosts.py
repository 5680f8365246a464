"""Hosts made of namespaces. They have no link to the outside, and end when this process does."""

import contextlib
import functools
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

import psutil

RAY_PORT = 6379
_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
_IS_ROOT = os.geteuid() == 0
# It lives until its standard input closes, and as process 1 it reaps orphans.
_HOLDER = ["bash", "-c", "echo; read"]


@functools.cache
def unavailable():
    """Why there can be no lab here, or None."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "tc", "nft") if not shutil.which(tool, path=_PATH)]:
        return f"the lab needs {', '.join(missing)}"
    user = [] if _IS_ROOT else ["--map-root-user"]
    command = ["unshare", *user, "--net", "--pid", "--fork", "--mount-proc", "true"]
    trial = subprocess.run(command, capture_output=True, text=True)
    return f"namespaces are not allowed here: {trial.stderr.strip()}" if trial.returncode else None


def _enter(pid, *namespaces):
    user = [] if _IS_ROOT else ["--user", "--preserve-credentials"]
    return ["nsenter", f"--target={pid}", *user, *namespaces]


@dataclass
class Finished:
    code: int
    output: str


class Started:
    """A command on a host. Its output goes to a file, so that it never blocks on a pipe."""

    def __init__(self, command, env, log):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file)

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @contextlib.contextmanager
    def paused(self):
        command = psutil.Process(self.process.pid).children()[0]
        command.suspend()
        try:
            yield
        finally:
            command.resume()
            self.process.send_signal(signal.SIGCONT)  # nsenter stops when its child does

    def wait(self, seconds=120):
        try:
            return Finished(self.process.wait(seconds), self.output)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {seconds} s:\n{self.output}") from None


class Host:
    def __init__(self, name, pid, folder):
        self.name = name
        self.pid = pid
        self.folder = folder
        self.address = ""
        self.env = {"HOME": str(folder), "PATH": _PATH, "TMPDIR": "/mnt"}
        self.ray_options = []

    def start(self, command, **env):
        """`command` is a list, or a line for the shell."""
        words = ["sh", "-ec", command] if isinstance(command, str) else list(map(str, command))
        log = self.folder / f"{secrets.token_hex(4)}.log"
        return Started([*self._way_in(self.folder), *words], self._environment(env), log)

    def call(self, words, folder, **env):
        """Runs a command in `folder` on the caller's own terminal, and returns its exit code."""
        return subprocess.call([*self._way_in(folder), *words], env=self._environment(env))

    def run(self, command, **env):
        return self.start(command, **env).wait()

    def sh(self, script):
        finished = self.run(script)
        assert finished.code == 0, f"{self.name}: {script}\n{finished.output}"
        return finished.output

    def path(self, absolute):
        """This host's view of a file, as reached from outside."""
        return Path(f"/proc/{self.pid}/root{absolute}")

    def etc(self, name, text):
        own = self.folder / name
        is_mounted = own.exists()
        own.write_text(text + "\n")
        if not is_mounted:
            self.sh(f"mount --bind {own} /etc/{name}")

    def allow_ray(self, token=None):
        # Without this file, a head asks the cloud metadata services where it runs.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        self.env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": "/mnt", "RAY_AUTH_MODE": "token"}
        self.env["RAY_AUTH_TOKEN"] = token or secrets.token_hex(32)

    def power_off(self):
        """No peer hears a goodbye."""
        self.sh("for link in $(ip -brief link | cut -d' ' -f1 | cut -d@ -f1); do ip link set $link down; done")
        os.kill(self.pid, signal.SIGKILL)

    def crash(self):
        """Every process ends, but the kernel closes their connections, and refuses new ones."""
        network = os.open(f"/proc/{self.pid}/ns/net", os.O_RDONLY)  # it would go with its last process
        weakref.finalize(self, os.close, network)
        os.kill(self.pid, signal.SIGKILL)

    def pids(self, pattern):
        """As this host numbers them. Put a letter of the pattern in brackets, or the search finds itself."""
        found = self.run(f"grep -ls '{pattern}' /proc/[0-9]*/cmdline").output
        return [int(line.split("/")[2]) for line in found.split()]

    def firewall(self, *rules):
        """Input rules. Loopback and neighbour discovery stay open."""
        always = ["iif lo accept", "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept"]
        body = "\n".join(["type filter hook input priority 0;", *always, *rules])
        (self.folder / "rules.nft").write_text(f"table inet guard {{\nchain incoming {{\n{body}\n}}\n}}\n")
        self.sh("nft -f rules.nft")

    def _way_in(self, folder):
        return _enter(self.pid, "--net", "--uts", "--mount", "--pid", f"--wdns={folder}")

    def _environment(self, more):
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        return inherited | self.env | more


class Lab(contextlib.AbstractContextManager):
    def __init__(self):
        self.hosts = []
        self._folder = Path(tempfile.mkdtemp(prefix="lab-"))
        self._holders = []
        self._switches = set()
        self._cables = 0
        self._wiring = self._hold(["unshare", *([] if _IS_ROOT else ["--map-root-user"]), "--net"]).pid

    def __exit__(self, *_):
        for holder in self._holders:
            holder.stdin.close()
        for holder in self._holders:
            holder.wait(30)
            holder.stdout.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def host(self, name, member=True):
        """A host with only loopback. Its /mnt and /dev/shm are its own, and other files are shared."""
        own = ["--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        holder = self._hold([*_enter(self._wiring, "--net"), "unshare", *own])
        folder = self._folder / f"host{len(self._holders)}"
        folder.mkdir()
        host = Host(name, psutil.Process(holder.pid).children()[0].pid, folder)
        (folder / "hosts").write_text("127.0.0.1 localhost\n")
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        host.sh(
            f"hostname {name}; ip link set lo up; mount -t tmpfs tmpfs /mnt; mount -t tmpfs tmpfs /dev/shm;"
            "for file in hosts nsswitch.conf; do mount --bind $PWD/$file /etc/$file; done"
        )
        if member:
            self.hosts.append(host)
        return host

    def plug(self, host, interface, switch, *addresses, mtu=1500, mbit=0, switch_mtu=None):
        self._cables += 1
        port = f"port{self._cables}"
        steps = [] if switch in self._switches else [f"ip link add {switch} type bridge", f"ip link set {switch} up"]
        self._switches.add(switch)
        steps += [
            f"ip link add {port} mtu {switch_mtu or mtu} type veth peer name {interface} mtu {mtu} netns {host.pid}",
            f"ip link set {port} master {switch} up",
        ]
        subprocess.run([*_enter(self._wiring, "--net"), "sh", "-ec", ";".join(steps)], check=True, env={"PATH": _PATH})

        steps = [f"echo 0 >/proc/sys/net/ipv6/conf/{interface}/accept_dad"]
        steps += [f"ip addr add {address} dev {interface}" for address in addresses]
        if mbit:
            shape = f"rate {mbit}mbit burst {max(mbit // 4, 64)}kb latency 50ms"
            steps.append(f"tc qdisc add dev {interface} root tbf {shape}")
        host.sh(";".join([*steps, f"ip link set {interface} up"]))
        host.address = host.address or (addresses[0].partition("/")[0] if addresses else "")

    def start_each(self, command, **env):
        """On every host, with NODE_RANK, NNODES and HEAD_ADDR set."""
        shared = {"NNODES": str(len(self.hosts)), "HEAD_ADDR": self.hosts[0].address, **env}
        return [host.start(command, NODE_RANK=str(rank), **shared) for rank, host in enumerate(self.hosts)]

    def run_each(self, command, **env):
        return [started.wait() for started in self.start_each(command, **env)]

    def start_ray(self, cpus=1, gpus=0):
        """The first host is the head, and gets RAY_ADDRESS. Afterwards, `join_ray(host)` adds a node."""
        head = self.hosts[0]
        gcs = f"[{head.address}]:{RAY_PORT}" if ":" in head.address else f"{head.address}:{RAY_PORT}"
        token = secrets.token_hex(32)
        size = [f"--num-cpus={cpus}", f"--num-gpus={gpus}", "--object-store-memory=300000000"]

        def start(host, *role):
            host.allow_ray(token)
            return host.start(["ray", "start", *role, f"--node-ip-address={host.address}", *size, *host.ray_options])

        def join(*hosts):
            results = [started.wait() for started in [start(host, f"--address={gcs}") for host in hosts]]
            assert all(result.code == 0 for result in results), results

        result = start(head, "--head", f"--port={RAY_PORT}", "--include-dashboard=false").wait()
        assert result.code == 0, result.output
        join(*self.hosts[1:])
        self.join_ray = join
        head.env["RAY_ADDRESS"] = gcs

    def _hold(self, prefix):
        holder = subprocess.Popen([*prefix, *_HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holders.append(holder)
        assert holder.stdout.readline(), f"{prefix} failed"
        return holder
