"""Training through a firewall and through NAT with TRAINWIRE_PORTS, beside the plain launcher on an open network."""

import argparse

from benchmarks.step_rates import JOB, compare, tf_config
from tests.lab import Lab, networks
from tests.support import FLAGS

PORTS = "20000-20999"
FRAMEWORKS = ("torch", "tensorflow")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--framework", choices=FRAMEWORKS, help="only this one")
    parser.add_argument("--mbit", type=int, default=1000, help="the network's speed; 0 for no limit (default: 1000)")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args(argv)
    with Lab() as clean, Lab() as firewalled, Lab() as translated:
        networks.lan(clean, mbit=arguments.mbit)
        networks.few_ports_open(firewalled, PORTS, mbit=arguments.mbit)
        networks.behind_nat(translated, forwarded=PORTS, mbit=arguments.mbit)
        for framework in [arguments.framework] if arguments.framework else FRAMEWORKS:
            job = f"{JOB} {framework} 512 3 {arguments.steps}"
            command = f"torchrun {FLAGS} {job}" if framework == "torch" else f"python {job}"
            ours = f"TRAINWIRE_PORTS={PORTS} trainwire exec {FLAGS} -- {command}"
            plain = command if framework == "torch" else f"TF_CONFIG={tf_config(clean)} {command}"
            ways = {"open, plain": (clean, plain), "firewall": (firewalled, ours), "NAT": (translated, ours)}
            compare(framework, ways, arguments.repeats)


if __name__ == "__main__":
    main()
