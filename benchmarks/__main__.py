"""Runs trainwire beside torchrun, Ray Train and plain TensorFlow, on hosts made of network namespaces."""

import argparse

from benchmarks import (
    check,
    cluster,
    faster,
    gpu_costs,
    line_up,
    one_machine,
    port_range,
    progress,
    recovery,
    resuming,
    sharding,
    spares,
    tunnel,
    two_networks,
    watch_cost,
    watching,
)

ROWS = {
    "steps": cluster.steps,
    "start-up": cluster.start_up,
    "ssh": cluster.over_ssh,
    "slow-and-fast": cluster.slow_and_fast,
    "watch-cost": watch_cost.cost,
    "wrong-cost": watch_cost.wrong_cost,
    "shard-within-host": sharding.within_host,
    "gpu-costs": gpu_costs.beside_torchrun,
    "one-host-estimate": watch_cost.one_host_estimate,
    "run": one_machine.run,
    "local-trainer": one_machine.local_trainer,
    "reports": one_machine.reports,
    "long-log": watching.long_log,
    "many-checkpoints": watching.many_checkpoints,
    "ddp-one-host": faster.one_host,
    "ddp-two-hosts": faster.two_hosts,
    "ddp-time-to-accuracy": faster.time_to_accuracy,
    "ddp-final-accuracy": faster.final_accuracy,
    "worker-death": recovery.worker_death,
    "host-and-link": recovery.host_and_link,
    "spare": spares.main,
    "line-up": line_up.main,
    "check": check.main,
    "checkpoint": recovery.checkpoint,
    "goodput": progress.goodput,
    "progress-cost": progress.cost,
    "resume-cost": resuming.cost,
    "resume-restart": resuming.restart,
    "hand-over": progress.hand_over,
    "two-networks": lambda repeats: two_networks.main([f"--repeats={repeats}"]),
    "tunnel": tunnel.compare_with_ssh,
    "port-range": lambda repeats: port_range.main([f"--repeats={repeats}"]),
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: all of {', '.join(ROWS)}")
parser.add_argument("--repeats", type=int, default=5)
arguments = parser.parse_args()
if unknown := set(arguments.rows) - ROWS.keys():
    parser.error(f"there is no row {unknown.pop()}; there are {', '.join(ROWS)}")
for row in arguments.rows or ROWS:
    ROWS[row](arguments.repeats)
