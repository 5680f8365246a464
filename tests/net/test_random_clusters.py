"""Random real clusters, against brute force over dials that share no code with the probe."""

import itertools
import json
import random

import pytest

from tests.lab import networks
from tests.support import DOCTOR, eventually, json_in

SERVER = """
import socket, socketserver
class Answer(socketserver.StreamRequestHandler):
    def handle(self):
        self.rfile.read(20000)
        self.wfile.write(socket.gethostname().encode().ljust(20000))
class Server(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6
server = Server(("::", 40001), Answer)
print("listening", flush=True)
server.serve_forever()
"""
CLIENT = """
import concurrent.futures, json, socket, sys
def who(ip):
    try:
        with socket.create_connection((ip, 40001), 1.5) as sock:
            sock.sendall(bytes(20000))
            return sock.makefile("rb").read(20000).decode().strip()
    except OSError:
        return None
with concurrent.futures.ThreadPoolExecutor(64) as pool:
    print(json.dumps(dict(zip(sys.argv[1:], pool.map(who, sys.argv[1:])))))
"""


def build(lab, rng):
    """Returns each host's addresses. A management network carries the rendezvous, and nothing else."""
    hosts = networks.lan(lab, rng.randint(2, 4))
    addresses = [[host.address] for host in hosts]
    rules = [["tcp dport 29500 accept", "tcp sport 29500 accept", 'iifname "eth0" drop'] for _ in hosts]
    for network in range(rng.randint(1, 3)):
        six, mtu = rng.random() < 0.3, rng.choice([1500, 1500, 9000])
        ips = [f"fd0{network}::{n + 1}" if six else f"10.{network}.0.{n + 1}" for n in range(len(hosts))]
        for index, host in enumerate(hosts):
            if rng.random() < 0.08:
                continue
            name = f"{rng.choice(['ens', 'ib', 'docker', 'br'])}{network + 1}"
            own = [f"10.{100 + index}.{network}.1/32"] if rng.random() < 0.2 else []
            own.append(f"{ips[index]}/{64 if six else 24}")
            lab.plug(host, name, f"net{network}", *own, mtu=mtu, mbit=rng.choice([0, 0, 200]))
            addresses[index] += [address.partition("/")[0] for address in own]
            peer = f"{'ip6' if six else 'ip'} saddr {rng.choice(ips)}"
            faults = ["drop", f"{peer} drop", "ct state new drop", f"{peer} ct state new reject"]
            faults += ["meta length > 1500 drop"] * (mtu > 1500)
            if rng.random() < 0.25:
                rules[index].append(f'iifname "{name}" {rng.choice(faults)}')
    for index, host in enumerate(hosts):
        host.firewall(*rules[index])
        if rng.random() < 0.3:
            networks.docker_bridge(host)
            addresses[index].append("172.17.0.1")
    return addresses


@pytest.mark.parametrize(
    "seed", [seed if seed < 3 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(200)]
)
def test_agrees_with_brute_force(lab, seed):
    addresses = build(lab, random.Random(seed))
    servers = [host.start(["python", "-S", "-c", SERVER]) for host in lab.hosts]
    eventually(lambda: all("listening" in server.output for server in servers))
    clients = [host.start(["python", "-S", "-c", CLIENT, *itertools.chain(*addresses)]) for host in lab.hosts]
    doctors = lab.start_each(f"{DOCTOR} --json")
    answers = [json.loads(client.wait().output) for client in clients]
    document = json_in(doctors[0].wait().output)

    def failed(picks):
        pairs = itertools.permutations(range(len(picks)), 2)
        return {(a, b) for a, b in pairs if answers[a][picks[b]] != lab.hosts[b].name}

    def might_work(picks):
        broken = failed(picks)
        return len({b for _, b in broken}) < len(picks) and not any((b, a) in broken for a, b in broken)

    candidates = [picks for picks in itertools.product(*addresses) if len({":" in ip for ip in picks}) == 1]
    chosen = tuple(host["addresses"][0]["ip"] for host in document["choice"] or ())
    if any(not failed(picks) for picks in candidates):
        assert chosen in candidates
        assert not failed(chosen)
        assert not document["findings"]
    elif any(map(might_work, candidates)):
        assert chosen in candidates
        assert might_work(chosen)
        assert {finding["code"] for finding in document["findings"]} == {"one-way"}
    else:
        assert not document["can_train"]
        assert document["findings"]
