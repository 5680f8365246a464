"""The real NCCL libraries that `scripts/nccl` installs."""

from tests.support import ROOT, require


def wheels():
    """Their folders, the oldest first. One on PYTHONPATH is the installed NCCL."""
    folders = sorted(ROOT.glob(".venv/nccl/*"), key=lambda folder: [int(part) for part in folder.name.split(".")])
    require(len(folders) >= 2, "needs the libraries that scripts/nccl installs")
    return folders[0], folders[-1]


def libraries():
    return [folder / "nvidia/nccl/lib/libnccl.so.2" for folder in wheels()]
