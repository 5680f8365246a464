"""DDP with many gradient buckets, on hosts that share two networks: `trainwire exec` beside plain torchrun."""

import argparse

from benchmarks.step_rates import JOB, compare
from tests.lab import Lab, networks
from tests.support import FLAGS

FIRST_MBIT = 500
SECOND_MBIT = {"alike": 500, "slower": 400}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--second", choices=SECOND_MBIT, help="only this kind of second network")
    arguments = parser.parse_args(argv)
    job = f"{FLAGS} {JOB} torch 512 16 8"
    commands = {"torchrun": f"torchrun {job}", "trainwire": f"trainwire exec -- torchrun --master-port 29501 {job}"}
    for kind in [arguments.second] if arguments.second else SECOND_MBIT:
        with Lab() as lab:
            networks.lan(lab, mbit=FIRST_MBIT)
            networks.second_network(lab, "eth1", mbit=SECOND_MBIT[kind])
            ways = {way: (lab, command) for way, command in commands.items()}
            compare(f"{FIRST_MBIT} and {SECOND_MBIT[kind]} Mbit/s", ways, arguments.repeats)


if __name__ == "__main__":
    main()
