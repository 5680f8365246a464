"""Reports a checkpoint that a library saved, whether or not the ranks wrote it to the same disk."""

from __future__ import annotations

import os
import shutil
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from trainwire._agent.worker.context import report
from trainwire._run.storage.checkpoint import Checkpoint

_Value = TypeVar("_Value")
_Listing = Mapping[str, int]  # when each file was written, by its relative path


def report_saved(metrics: Mapping[str, Any], folder: Path, inside: str = "", **options: Any) -> None:
    """Every rank must call it. The checkpoint holds, under `inside`, each file that any rank finds in its `folder`.

    Each file travels once. On return, no rank needs `folder` any more.
    """
    _gather(None)  # a peer may still be writing
    listings = _gather(_list(folder))
    if not any(listings):  # an empty checkpoint would displace a real one
        warnings.warn(f"No rank finds a file in {folder}, so only the metrics are reported.", stacklevel=2)
        report(metrics)
        return
    own = files_to_send(listings)[dist.get_rank() if dist.is_initialized() else 0]
    share = Path(tempfile.mkdtemp(prefix="trainwire-saved-"))
    try:
        for name in own:
            _link_or_copy(folder / name, share / inside / name)
        _gather(None)
        # Even an empty share, so that get_checkpoint() follows on every rank.
        report(metrics, Checkpoint(share), delete_local_checkpoint_after_upload=True, **options)
    except BaseException:
        shutil.rmtree(share, ignore_errors=True)
        raise


def files_to_send(listings: Sequence[_Listing]) -> list[list[str]]:
    """By rank. The newest copy wins, since an earlier run may have left one on another host; then the lowest rank."""
    shares: list[list[str]] = [[] for _ in listings]
    newest: dict[str, tuple[int, int]] = {}
    for rank, listing in enumerate(listings):
        for name, written in listing.items():
            if name not in newest or written > newest[name][0]:
                newest[name] = (written, rank)
    for name, (_, rank) in newest.items():
        shares[rank].append(name)
    return shares


def _list(folder: Path) -> _Listing:
    return {str(path.relative_to(folder)): path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def _link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)


def _gather(value: _Value) -> list[_Value]:
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
