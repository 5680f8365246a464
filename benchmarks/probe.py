"""Times the whole probe on real hosts, and the pure choice on a made-up cluster of 1,000."""

import argparse
import json
import statistics
import time
from collections.abc import Callable

from tests.lab import Lab, networks
from tests.net.clusters import drop_if, measured, on_networks
from trainwire._net.choose import choose

# The doctor in one process, followed by that process's peak memory.
DOCTOR = """
import os, re, sys
from trainwire._cli.main import main
size, rank, head = (os.environ[name] for name in ("NNODES", "NODE_RANK", "HEAD_ADDR"))
main(["doctor", "--nnodes", size, "--node-rank", rank, "--master-addr", head, *["--json"] * (rank == "0")])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def dead_and_slow(lab: Lab) -> None:
    networks.lan(lab, mbit=200)
    networks.second_network(lab, mbit=5000)
    networks.second_network(lab, "dead0", "10.79.0")
    networks.second_network(lab, "jumbo0", "10.80.0", mtu=9000, switch_mtu=1500)
    for host in lab.hosts:
        networks.docker_bridge(host)
        host.firewall('iifname "dead0" drop')


CLUSTERS: dict[str, Callable[[Lab], object]] = {
    "2 clean hosts": networks.lan,
    "2 hosts, dead and slow candidates": dead_and_slow,
    "64 hosts": lambda lab: networks.lan(lab, 64),
}


def spread(samples: list[float]) -> str:
    return f"{statistics.median(samples):.3f} s ({min(samples):.3f}-{max(samples):.3f})"


def probe(build: Callable[[Lab], object], repeats: int) -> str:
    seconds, kibibytes = [], []
    with Lab() as lab:
        build(lab)
        for _ in range(repeats):
            outputs = [result.output for result in lab.run_each(["python", "-c", DOCTOR])]
            document, _ = json.JSONDecoder().raw_decode(outputs[0][outputs[0].index("{") :])
            assert document["can_train"] and not document["findings"], document["findings"]
            seconds.append(document["measured"]["seconds"])
            kibibytes += [int(output.split()[-1]) for output in outputs]
    return f"{spread(seconds)}, at most {max(kibibytes) * 1024 / 1e6:.0f} MB a host"


def pure_choice(repeats: int) -> str:
    hosts = on_networks(1000, {f"eth{number}": f"10.{number}" for number in range(8)})
    report = measured(
        hosts,
        drop_if(lambda source, target, to: to.interface == "eth0" and target % 7 == 0),
        lambda source, target, to: 500.0 * int(to.interface[3:]) + 100 if (target - source) % 1000 in (1, 2) else None,
    )
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        assert choose(report)
        seconds.append(time.perf_counter() - started)
    return f"{spread(seconds)}, {len(report.links):,} links"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    for name, build in CLUSTERS.items():
        print(f"probe, {name}: {probe(build, repeats)}", flush=True)
    print(f"choice, 1,000 hosts with 8 addresses: {pure_choice(repeats)}")
