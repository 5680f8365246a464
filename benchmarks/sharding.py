"""`--shard-within-host` beside plain FSDP2 under torchrun, and how well `why` foresees its gain."""

import re

from benchmarks.harness import HERE, ONE_THREAD, figures_in, in_turns, output_of
from benchmarks.step_rates import print_rates
from tests.lab import Lab, networks
from tests.support import FLAGS

PLAIN, HYBRID, ASKED = "torchrun", "--shard-within-host", "trainwire"
_RUN = "trainwire run --name job --storage-path ."
_LAUNCHERS = {PLAIN: "torchrun", HYBRID: f"{_RUN} {HYBRID}", ASKED: _RUN}


def within_host(repeats: int, mbit: int = 200) -> None:
    for batches in (1, 4):
        rates: dict[str, list[float]] = {PLAIN: [], HYBRID: []}
        weights = {}
        with Lab() as lab:
            networks.lan(lab, mbit=mbit)
            for way in in_turns(rates, repeats):
                output = _train(lab, way, batches, 6)
                rates[way] += figures_in(output, "STEPS_PER_S")
                weights[way] = figures_in(output, "WEIGHTS")
            print_rates(f"FSDP2 on 2 hosts of 2 at {mbit} Mbit/s, with {batches} batches a step", rates)
            apart = max(abs(one - other) for one, other in zip(*weights.values(), strict=True))
            print(f"  after three steps, the weights differ by at most {apart:.1g}\n  {_advice(lab, batches, 25)}")
    with Lab() as lab:
        networks.lan(lab, mbit=10_000)
        print(f"At 10 Gbit/s, {_advice(lab, 1, 12)}")


def _train(lab: Lab, way: str, batches: int, seconds: int) -> str:
    line = f"{_LAUNCHERS[way]} {FLAGS} --nproc-per-node 2 {HERE / 'sharding_job.py'} {batches} {seconds}"
    return output_of(*lab.start_each(line, **ONE_THREAD))


def _advice(lab: Lab, batches: int, seconds: int) -> str:
    _train(lab, ASKED, batches, seconds)
    why = lab.hosts[0].sh("trainwire why job")
    gain = re.search(r"within each host would make it about ([\d.]+)", why)
    return f"why predicts a ratio of {gain[1]}" if gain else f"why advises no other layout: {why}"
