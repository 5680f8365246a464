"""Stands in for NCCL's flight recorder, which needs GPUs. Entries have the form that PyTorch's source gives them."""

import pickle
import sys
from types import SimpleNamespace
from unittest import mock

from trainwire._agent.protocol.events import Frame, recorded_from
from trainwire._boot._trainwire_records import read_records
from trainwire._diagnosis.stuck import RankState, StallSnapshot


class Gpu:
    """One rank. `groups` has each group's members by its description, and gets the default group too."""

    def __init__(self, rank, size, **groups):
        self.rank, self.size = rank, size
        self.groups = {"default_pg": range(size), **groups}
        self.entries = []
        self._begun = dict.fromkeys(self.groups, 0)

    def call(self, op, shape=(4,), line=10, group="default_pg", is_done=True, is_part=False):
        """`is_part`: of a coalesced call, which has no number of its own."""
        is_transfer = op.startswith(("send", "recv"))
        self._begun[group] += not (is_transfer or is_part)
        index = list(self.groups).index(group)
        frames = [
            {"name": op.split()[0], "filename": "/lib/site-packages/torch/distributed/distributed_c10d.py", "line": 1},
            {"name": "step", "filename": "/job/train.py", "line": line},
        ]
        entry = {
            "record_id": len(self.entries),
            "pg_id": index,
            "process_group": (self._name(group), group),
            "collective_seq_id": self._begun[group],
            "p2p_seq_id": 0,
            "is_p2p": is_transfer,
            "profiling_name": f"nccl:{op}",
            "time_created_ns": len(self.entries),
            "state": "completed" if is_done else "scheduled",
            "retired": is_done,
            "frames": frames,
        }
        for side in ("input", "output"):
            entry |= {f"{side}_sizes": [list(shape)], f"{side}_dtypes": ["BFloat16"]}
        self.entries.append(entry)
        return self

    def dump(self, *_):
        config = {
            self._name(group): {"name": self._name(group), "desc": group, "ranks": str(list(members))}
            for group, members in self.groups.items()
        }
        return pickle.dumps({"version": "2.10", "pg_config": config, "entries": self.entries})

    def state(self, line=99):
        """Its main thread has run ahead of its GPU, to a line that waits for a result."""
        world = SimpleNamespace(
            pg_names={group: self._name(group) for group in self.groups}, pg_group_ranks=self.groups
        )
        dist = SimpleNamespace(
            is_initialized=lambda: True, get_rank=lambda: self.rank, get_world_size=lambda: self.size
        )
        modules = {
            "torch": SimpleNamespace(__getattr__=None),
            "torch.distributed": dist,
            "torch.distributed.distributed_c10d": SimpleNamespace(_world=world),
            "torch._C._distributed_c10d": SimpleNamespace(_dump_nccl_trace=self.dump),
            "_trainwire_ddp": None,
        }
        with mock.patch.dict(sys.modules, modules):
            fields = read_records("still", [])
        frames = (Frame("/job/train.py", line, "step", True),)
        return RankState(f"gpu{self.rank // 8 + 1}", "running", frames, recorded_from(fields).records, still_s=30)

    def _name(self, group):
        return "0" if group == "default_pg" else f"{group}-{self.groups[group][0]}"


def snapshot_of(gpus):
    return StallSnapshot(seconds=30, link_fault="", ranks=tuple(gpu.state() for gpu in gpus))
