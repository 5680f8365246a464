"""What a command under `trainwire run` says of its own hosts and workers, in the words of torchrun's options."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trainwire._hosts.launchers import accelerate, deepspeed, torchrun

SIZES = ("nnodes", "nproc-per-node")
_VARIABLES = ("NNODES", "NODE_RANK", "NPROC_PER_NODE", "MASTER_ADDR", "MASTER_PORT")


def launchers_options(words: Sequence[str], environ: Mapping[str, str]) -> dict[str, str] | None:
    """None unless the command is torchrun, Accelerate or DeepSpeed itself. DeepSpeed's may include a `hostfile`."""
    for read in (torchrun.host_options, accelerate.host_options, deepspeed.host_options):
        if (options := read(words, environ)) is not None:
            return {name: value for name, value in options.items() if value}
    return None


def options_in_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """As they are set for LLaMA-Factory, and for many a shell script."""
    return {name.lower().replace("_", "-"): environ[name] for name in _VARIABLES if environ.get(name)}
