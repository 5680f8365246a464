"""Remote storage as a pyarrow file system over a folder, whose calls a test can hold up."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.fs
import pytest

from tests.storage.test_run_directory import commit, latest
from tests.support import eventually
from trainwire import Result
from trainwire._run.storage import remote
from trainwire._run.storage.run_directory import RunDirectory


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(remote, "_RACE_S", 0)
    (tmp_path / "bucket").mkdir()
    return tmp_path / "bucket"


def opened(bucket):
    filesystem = pyarrow.fs.SubTreeFileSystem(str(bucket), pyarrow.fs.LocalFileSystem())
    return contextlib.closing(RunDirectory("all", "run", filesystem))


def copies(run):
    return sorted(path.read_text() for path in run.path.glob(".cache/**/weights"))


def test_a_copy_that_was_handed_out_outlasts_later_commits(bucket):
    with opened(bucket) as run:
        commit(run, "first")
        copy = run.checkpoints.store.local_copy(run.checkpoints.entries[0])
        commit(run, "second")
        resumed_from = run.checkpoints.latest_intact(print)
        commit(run, "third")
        assert (resumed_from / "weights").read_text() == "second"
        assert not copy.exists()  # it was an earlier attempt's
        copy = run.checkpoints.store.local_copy(run.checkpoints.entries[0])
        commit(run, "fourth")
        assert (copy / "weights").read_text() == "first"
        commit(run, "fifth", keep=1)
        assert copies(run) == ["fifth"]


def test_a_download_survives_a_commit_and_serves_every_reader(bucket, monkeypatch):
    downloads, committed = [], threading.Event()

    def slow_download(source, target, mode, real=remote.download_file):
        real(source, target, mode)
        downloads.append(source)
        assert committed.wait(30)

    with opened(bucket) as run, ThreadPoolExecutor() as pool:
        commit(run, "first")
        commit(run, "second")
        monkeypatch.setattr(remote, "download_file", slow_download)
        readers = [pool.submit(run.checkpoints.store.local_copy, run.checkpoints.entries[0]) for _ in range(3)]
        eventually(lambda: downloads)
        commit(run, "third")
        committed.set()
        assert [(reader.result() / "weights").read_text() for reader in readers] == ["first"] * 3
        assert len(downloads) == 1


def test_opening_a_checkpoint_while_its_commit_clears_the_cache_fails_neither(bucket, monkeypatch):
    opened_copies = []

    def remove_and_open(folder, real=shutil.rmtree, **options):
        monkeypatch.setattr(shutil, "rmtree", real)
        real(folder, **options)
        opened_copies.append(run.checkpoints.store.local_copy(run.checkpoints.entries[-1]))

    with opened(bucket) as run:
        commit(run, "first")
        monkeypatch.setattr(shutil, "rmtree", remove_and_open)
        commit(run, "second")
        assert (opened_copies[0] / "weights").read_text() == "second"
        assert copies(run) == ["second"]


def test_a_reader_keeps_its_copy_past_retention_and_then_frees_the_room(bucket):
    with opened(bucket) as run:
        commit(run, "first", "n")
        with run.checkpoints.reading(run.checkpoints.entries[0]) as folder:
            for text in ("second", "third"):  # the third lies where the first did
                commit(run, text, "n")
            assert (folder / "weights").read_text() == "first"
            assert latest(run) == "third"
        assert copies(run) == ["third"]


def test_a_reader_on_a_disk_is_told_when_a_commit_took_its_files(tmp_path):
    with contextlib.closing(RunDirectory(tmp_path, "run")) as run:
        commit(run, "first", "n")
        reading = run.checkpoints.reading(run.checkpoints.entries[0])
        with pytest.raises(FileNotFoundError, match="n is no longer kept"), reading:
            commit(run, "second", "n")


def test_a_run_that_was_copied_from_a_bucket_to_a_disk_opens_and_goes_on(bucket, tmp_path):
    with opened(bucket) as run:
        commit(run, "first", "n")
        commit(run, "second", "n")
    shutil.copytree(bucket / "all", tmp_path / "disk")
    assert Path(Result.from_path(tmp_path / "disk" / "run").checkpoint.path, "weights").read_text() == "second"
    with contextlib.closing(RunDirectory(tmp_path / "disk", "run")) as run:
        commit(run, "third", "n")
    assert [path.read_text() for path in run.path.glob("*/weights")] == ["third"]


def contents(bucket):
    """Without the lock file, whose rewriting only shows that someone lives."""
    return {path: path.is_file() and path.read_bytes() for path in bucket.rglob("*") if path.name != ".lock"}


def pause():
    os.kill(os.getpid(), signal.SIGSTOP)


def before_a_commit(run):
    pause()
    commit(run, "late", keep=1)


def before_a_small_file(run):
    pause()
    run.checkpoints.store.write("trainer.json", b"late")


def between_the_list_and_retention(run):
    def remove(entry, real=run.checkpoints.store.remove):
        pause()
        real(entry)

    run.checkpoints.store.remove = remove
    commit(run, "second", keep=1)
    commit(run, "late")


def between_two_tries_of_the_list(run):
    def fail_once(place, data, real=remote.write_bytes):
        if place.path.endswith("checkpoints.json"):
            remote.write_bytes = real
            pause()
            raise OSError("connection reset")
        real(place, data)

    remote.write_bytes = fail_once
    commit(run, "late")


def in_a_renewal(run):
    renewed = threading.Event()

    def pause_once(place, data, real=remote.write_bytes):
        remote.write_bytes = real
        pause()
        real(place, data)
        renewed.set()

    remote.write_bytes = pause_once
    renewed.wait()
    commit(run, "late")


@contextlib.contextmanager
def paused_driver(bucket, monkeypatch, act):
    """Yields a function that wakes it, and returns how it fared."""
    monkeypatch.setattr(remote, "_RENEW_S", 0.1)
    monkeypatch.setattr(remote, "_EXPIRY_S", 0.4)
    outcome = bucket.with_name("outcome")

    def drive():
        os.environ["HOME"] = str(bucket.with_name("another machine"))
        with opened(bucket) as run:
            commit(run, "first")
            try:
                act(run)
                outcome.write_text("went on")
            except OSError as error:
                outcome.write_text(str(error))

    def wake():
        os.kill(driver.pid, signal.SIGCONT)
        driver.join(30)
        return outcome.read_text()

    (driver := multiprocessing.get_context("fork").Process(target=drive)).start()
    try:
        os.waitid(os.P_PID, driver.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        yield wake
    finally:
        driver.kill()
        driver.join()


@pytest.mark.parametrize("has_ended", [False, True], ids=["other run lives", "other run has ended"])
@pytest.mark.parametrize(
    "moment",
    [before_a_commit, before_a_small_file, between_the_list_and_retention, between_two_tries_of_the_list, in_a_renewal],
)
def test_a_driver_that_was_replaced_while_paused_changes_nothing(bucket, monkeypatch, moment, has_ended):
    with paused_driver(bucket, monkeypatch, moment) as wake, contextlib.ExitStack() as other:
        run = other.enter_context(opened(bucket))
        commit(run, "other")
        if has_ended:
            other.close()
        before = contents(bucket)
        outcome = wake()
        assert contents(bucket) == before
        assert "another run has taken the directory" in outcome
        if not has_ended:
            commit(run, "other goes on")


def test_a_paused_driver_that_nobody_replaced_goes_on(bucket, monkeypatch):
    with paused_driver(bucket, monkeypatch, before_a_commit) as wake:
        time.sleep(2 * remote._EXPIRY_S)
        assert wake() == "went on"
    with opened(bucket) as run:
        assert latest(run) == "late"
