"""Decides whether a run that names no hosts joins those on which its platform has started the same command."""

from __future__ import annotations

import os
import sys

from trainwire._agent.resources import visible_gpus
from trainwire._hosts.launchers.joined import HostGroup, group_from_variables
from trainwire._hosts.ray.connection import ray_is_private
from trainwire._hosts.select import ENGINE_VARIABLE, choose_engine
from trainwire._run.config import RunConfig, ScalingConfig


def platform_group(config: RunConfig, size: ScalingConfig | None) -> HostGroup | None:
    """Any other engine comes first, whether it was named or found. `size`: what the user has asked for."""
    if config.engine or os.environ.get(ENGINE_VARIABLE):
        return None
    engine = choose_engine(None, config.hosts).name
    if engine != "local" and not (engine == "ray" and ray_is_private()):
        return None
    group = group_from_variables(os.environ)
    if group and group.size > 1 and not group.is_asked_for and size and _needs_no_other_host(size):
        print("trainwire: this host runs alone, since all the workers that were asked for fit on it", file=sys.stderr)
        return None
    return group


def _needs_no_other_host(size: ScalingConfig) -> bool:
    """Joining would leave the others idle, though each may have a job of its own to do, as in a sweep."""
    if size.max_workers == 1:
        return True
    is_packed = size.placement_strategy in ("PACK", "STRICT_PACK") and not size.workers_per_host
    return size.use_gpu and is_packed and size.max_workers * size.num_gpus_per_worker <= len(visible_gpus())
