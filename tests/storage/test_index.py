"""A long list of checkpoints, whose older entries lie in pages while the run lasts."""

import contextlib
import itertools
import json
import math
import multiprocessing
import os
from pathlib import Path

import pyarrow.fs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.storage.test_run_directory import commit, latest
from trainwire import Result
from trainwire._run.storage import index, remote
from trainwire._run.storage.index import Entry, Index, load_index, pages_for, save_index
from trainwire._run.storage.run_directory import RunDirectory


@pytest.fixture(autouse=True)
def short_pages(monkeypatch):
    monkeypatch.setattr(index, "_PAGE_ENTRIES", 3)


@pytest.fixture(params=["local", "remote"])
def open_run(request, tmp_path, monkeypatch):
    """The run lies in `tmp_path / "all" / "run"`."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(remote, "_RACE_S", 0)
    if request.param == "local":
        return lambda: RunDirectory(tmp_path / "all", "run")
    return lambda: RunDirectory("all", "run", pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem()))


def listed(folder):
    return [metrics["text"] for _, metrics in Result.from_path(folder).best_checkpoints]


def saved(entries, before, files):
    after = Index(0, entries, pages_for(entries, before.pages))
    for name in save_index(after, before, files.__setitem__):
        del files[name]
    return after


@settings(max_examples=20, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["add", "add", "add", "change", "remove"]), st.integers(0, 20)), min_size=40))
def test_after_any_changes_the_files_hold_the_list_and_nothing_else(changes):
    files, now = {}, Index()
    for step, (change, number) in enumerate(changes):
        new = Entry(str(number), {"step": step, "loss": math.nan})
        if change == "change":
            entries = [new if entry.name == new.name else entry for entry in now.checkpoints]
        else:
            entries = [entry for entry in now.checkpoints if entry.name != new.name] + [new] * (change == "add")
        now = saved(entries, now, files)
        assert repr(load_index(files.get)) == repr(now)
        assert len(files) == 1 + len(now.pages)


@pytest.mark.parametrize("keep", [None, 20])
def test_a_checkpoint_rewrites_only_a_few_entries_and_the_end_leaves_one_file(open_run, tmp_path, keep):
    folder, written = tmp_path / "all" / "run", []
    with contextlib.closing(open_run()) as run:
        write = run.checkpoints.store.write
        run.checkpoints.store.write = lambda name, data: (written.append(data), write(name, data))
        for number in range(30):
            written.clear()
            commit(run, str(number), keep=keep)
            assert b"".join(written).count(b'"metrics"') <= 6
        assert listed(folder) == (expected := [str(number) for number in range(30 - (keep or 30), 30)])
    stored = json.loads((folder / "checkpoints.json").read_text())
    assert (stored["format"], [entry["metrics"]["text"] for entry in stored["checkpoints"]]) == (1, expected)
    assert not list(folder.glob(".checkpoints-*"))


@pytest.mark.parametrize("crash_at", range(7))
def test_a_crash_between_any_two_writes_loses_no_listed_checkpoint(open_run, tmp_path, crash_at):
    def die_midway():
        run, steps = open_run(), itertools.count()
        for number in range(6):
            commit(run, str(number))

        def dying(real):
            return lambda *args: os._exit(0) if next(steps) == crash_at else real(*args)

        store = run.checkpoints.store
        store.write, store.delete = dying(store.write), dying(store.delete)
        commit(run, "6", keep=6)  # it changes the first page, adds one, writes the index and deletes a page
        run.close()
        os._exit(1)

    (child := multiprocessing.get_context("fork").Process(target=die_midway)).start()
    child.join()
    assert child.exitcode == 0
    with contextlib.closing(open_run()) as run:
        assert latest(run) == str(5 + (crash_at > 2))
        assert all(entry.files for entry in run.checkpoints.entries)
    kept = Result.from_path(tmp_path / "all" / "run").best_checkpoints
    assert [Path(one.path, "weights").read_text() for one, _ in kept] == list("123456" if crash_at > 2 else "012345")


def test_a_reader_that_a_live_run_overtakes_gets_the_new_list():
    files, entries = {}, [Entry(str(number), {}) for number in range(6)]
    states = [saved(entries, Index(), files)]

    def read(name):
        if name != "checkpoints.json" and len(states) == 1:
            states.append(saved(entries[1:], states[0], files))
        return files.get(name)

    assert load_index(read) == states[1]


def test_the_checkpoints_of_a_lost_page_are_listed_from_the_log(tmp_path):
    with contextlib.closing(RunDirectory(tmp_path, "run")) as run:
        for number in range(8):
            commit(run, str(number))
            if number == 6:
                run.log.flush()
        next(run.path.glob(".checkpoints-*")).unlink()
        with pytest.warns(UserWarning, match="is damaged"):
            assert listed(run.path) == list("01234567")


def test_an_index_names_no_other_file_as_its_page():
    stored = json.dumps({"format": 2, "numbered": 0, "checkpoints": [], "pages": ["../checkpoints.json"]})
    assert load_index(lambda name: stored.encode()) == Index(is_damaged=True)


def test_a_driver_that_has_lost_its_lease_leaves_the_list_alone_as_it_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(RunDirectory, "_lock", lambda self: False)
    monkeypatch.setattr(remote, "_RACE_S", 0)
    with contextlib.closing(RunDirectory(tmp_path, "run")) as run:
        for number in range(4):
            commit(run, str(number))
        (run.path / ".owner").write_text("another run")
        before = (run.path / "checkpoints.json").read_bytes()
    assert (run.path / "checkpoints.json").read_bytes() == before
    assert listed(run.path) == list("0123")
