"""What a model that is sharded across hosts would gain, and need, if it were sharded only within each."""

from __future__ import annotations

from collections import Counter

from trainwire._diagnosis.time_split import Observed

_WORTHWHILE_GAIN = 1.15
_USABLE = 0.95  # of the memory
_GIB = 1 << 30
_SETTINGS = {
    "fsdp2": (
        "Pass --shard-within-host, or give fully_shard the mesh "
        'init_device_mesh(device, ({hosts}, {workers}), mesh_dim_names=("replicate", "shard")).'
    ),
    "accelerate": (
        "Pass --shard-within-host, or set Accelerate's parallelism_config_dp_replicate_size to {hosts}, "
        "and its parallelism_config_dp_shard_size to {workers}."
    ),
    "transformers": (
        "Pass --shard-within-host, or use DistributedConfig(dp_replicate_size={hosts}, fsdp_size={workers})."
    ),
    "deepspeed": "Set zero_hpz_partition_size to {workers} in DeepSpeed's zero_optimization.",
}


def better_layout(observed: Observed) -> str | None:
    """The advice for a job whose link is full."""
    use, link, step_s = observed.uses[0], observed.link, observed.step_s
    sizes = Counter(observed.hosts)
    hosts, workers = len(sizes), max(sizes.values())
    if not ((model := use.sharding) and link and link.mbit_in_use and step_s) or min(sizes.values()) < workers:
        return None
    wire_s = min(link.mbit_in_use / link.mbit, 1.0) * step_s
    if model.stack == "deepspeed":  # of three crossings, it saves the backward pass's
        new_wire_s, more = wire_s * 2 / 3, model.state_bytes * hosts
    else:
        sent = model.gradient_bytes * model.reductions * 2 * (hosts - 1) / hosts
        new_wire_s, more = sent * 8e-6 / link.mbit, (model.state_bytes + model.optimizer_bytes) * (hosts - 1)
    gain = step_s / max(step_s - wire_s + new_wire_s, 1e-6)
    if gain < _WORTHWHILE_GAIN or (workers == 1 and model.stack == "deepspeed"):
        return None
    spare = _USABLE * model.capacity / (1 if use.on_gpu else workers) - model.memory_used
    # A GPU computes while its bytes travel, and it is not known for how long.
    text = f"Sharding only within each host would make it {'up to' if use.on_gpu else 'about'} {gain:.1f} times as fast"
    memory = f"each worker would need {more / _GIB:.2f} GiB more, and has {max(spare, 0) / _GIB:.1f} GiB to spare."
    if more > spare:
        return f"{text}, but does not fit: {memory} Larger batches send less for each sample."
    setting = _SETTINGS[model.stack].format(hosts=hosts, workers=workers)
    return f"{text}, and fits: {memory} {setting}"
