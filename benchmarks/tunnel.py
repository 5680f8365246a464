"""One stream between two workers through `--tunnel`, beside plain ssh and an open network, on links of 1 Gbit/s."""

import sys

from benchmarks.harness import HERE, Figures, compare, figures_in, output_of
from tests.lab import Lab, networks
from tests.lab.ssh import start_sshd

JOB = HERE / "stream_job.py"


def compare_with_ssh(repeats: int) -> None:
    with Lab() as closed, Lab() as clean:
        for host in networks.lan(closed, mbit=1000):
            networks.only_ports(host, "22")
        networks.lan(clean, mbit=1000)
        hosts = start_sshd(closed)
        start_sshd(clean)

        def measure(lab: Lab, command: str) -> Figures:
            output = output_of(lab.hosts[0].start(command))
            return {"Mbit/s": figures_in(output, "MBIT"), "round trip, ms": figures_in(output, "ROUND_TRIP")}

        run, python = f"trainwire run --tunnel --hosts {hosts} {JOB}", sys.executable
        plain = f"{python} {JOB} ssh {closed.hosts[1].address} {python} {JOB} serve"
        ways = {
            "trainwire run --tunnel": lambda: measure(closed, run),
            "plain ssh": lambda: measure(closed, plain),
            "open network": lambda: measure(clean, run),
        }
        compare("A tunnel", ways, repeats)
