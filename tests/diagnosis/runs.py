"""Runs of two local ranks, named `run`."""

import subprocess


def trainwire(folder, *words, code=0):
    ended = subprocess.run(["trainwire", *map(str, words)], cwd=folder, capture_output=True, text=True, timeout=200)
    assert code in (ended.returncode, None), ended.stdout + ended.stderr
    return ended.stdout + ended.stderr


def run(folder, *words, code=0):
    return trainwire(folder, "run", "--workers=2", "--name=run", f"--storage-path={folder}", *words, code=code)
