"""An unchanged TRL fine-tune that resumes by itself, beside the same under torchrun with its own checkpoints."""

import functools
import statistics

from huggingface_hub import constants

from benchmarks.harness import HERE, ONE_THREAD, Figures, compare, figures_in, output_of
from tests.lab import Lab, networks

STEPS, KILL_AT = 60, 25
ENV = {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "1", **ONE_THREAD}
LAUNCHERS = {
    "trainwire": "trainwire run --workers 2 --max-restarts 3",
    # Its best case: one agent sees the death at once. Without the variable, Gloo meets the last attempt's keys.
    "torchrun and checkpoints": "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 "
    "torchrun --standalone --nproc-per-node 2 --max-restarts 3",
}


def cost(repeats: int) -> None:
    def once(launcher: str) -> Figures:
        output = _output(launcher, STEPS, -1)
        began, averaged, ended = (figures_in(output, label) for label in ("BEGAN", "AVERAGED", "ENDED"))
        step_s = (ended[-1] - began[0]) / STEPS
        passes_s = statistics.mean(end - start for start, end in zip(began, averaged, strict=True))
        figures = {"a step, ms": 1000 * step_s, "of that outside the two passes, ms": 1000 * (step_s - passes_s)}
        size = figures_in(output, "SNAPSHOT")[0]
        return figures | ({"a snapshot over the trainable state": size} if size else {})

    compare("With no fault", {name: functools.partial(once, line) for name, line in LAUNCHERS.items()}, repeats)


def restart(repeats: int) -> None:
    def once(launcher: str) -> Figures:
        output = _output(launcher, KILL_AT + 1, KILL_AT)
        killed = figures_in(output, "KILLED")[0]
        first = next(then for then in figures_in(output, "ENDED") if then > killed)
        return {
            "from the kill to the end of the next step, s": first - killed,
            "to the end of the step that failed, s": figures_in(output, "CAUGHT-UP")[0] - killed,
        }

    compare(
        "One of two workers is killed",
        {name: functools.partial(once, line) for name, line in LAUNCHERS.items()},
        repeats,
    )


def _output(launcher: str, steps: int, kill_at: int) -> str:
    with Lab() as lab:
        (host,) = networks.lan(lab, 1)
        return output_of(host.start(f"cd /mnt; {launcher} {HERE / 'resuming_job.py'} {steps} {kill_at}", **ENV))
