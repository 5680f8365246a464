"""What a host makes of a snapshot. The host's own folder lies at another path, since here it shares the disk."""

import os
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import write
from trainwire._agent import workspace
from trainwire._agent.protocol.project import ProjectManifest
from trainwire._run.storage.files import FolderWriter, read_pieces
from trainwire._supervisor.project import listing
from trainwire._supervisor.project.snapshot import ProjectSnapshot

KEY = f"-----BEGIN OPENSSH {'PRIVATE'} KEY-----\n{'A' * 70}\n"


class Site:
    def __init__(self, folder):
        self.project, self.clone, self.cache = folder / "project", folder / "host" / "clone", folder / "cache"
        self.edit({"train.py": "print(1)"})

    def edit(self, files, folder=None):
        for name, text in files.items():
            write((folder or self.project) / name, text)

    def launch(self, name="run", shared_copy=b""):
        snapshot = ProjectSnapshot(listing.list_project(self.project))
        entries = snapshot.entries()
        manifest = ProjectManifest(os.fsencode(self.clone), None, name, secrets.token_hex(4), entries, shared_copy)
        opened = workspace.Workspace(manifest)
        needed = opened.open(manifest)
        sent = [entry for entry in entries if entry.digest in needed.digests]
        writer = FolderWriter(Path(os.fsdecode(needed.inbox)))
        for piece in snapshot.pieces(sent):
            writer.write(piece)
        self.sent, self.layout, self.withheld = {entry.name for entry in sent}, opened.fill(), snapshot.withheld
        return opened

    def run(self, name="run", writes=None):
        """What the job saw."""
        opened = self.launch(name)
        seen = files_in(opened.folder)
        self.edit(writes or {}, opened.folder)
        opened.close()
        return seen


def files_in(folder):
    walk = os.walk(folder, followlinks=True)
    paths = [Path(parent, name) for parent, _, names in walk for name in names]
    return {str(path.relative_to(folder)): path.read_text() for path in paths if path.exists()}


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    workspace._cache.cache_clear()
    yield Site(tmp_path.resolve())
    workspace._cache.cache_clear()


def test_a_second_run_is_sent_only_what_differs_and_leaves_the_first_alone(site):
    site.edit({"rate.txt": "0.1", "old.txt": "old"})
    first = site.launch("first")
    site.edit({"rate.txt": "0.5"})
    (site.project / "old.txt").unlink()
    assert site.run("second") == {"train.py": "print(1)", "rate.txt": "0.5"}
    assert site.sent == {"rate.txt"}
    assert files_in(first.folder) == {"train.py": "print(1)", "rate.txt": "0.1", "old.txt": "old"}
    first.close()
    assert site.run("first") == {"train.py": "print(1)", "rate.txt": "0.5"}
    assert site.sent == set()


@pytest.mark.parametrize("is_ignored", [False, True])
@pytest.mark.parametrize("has_clone", [False, True])
def test_what_the_job_wrote_is_found_again_whatever_happens_to_that_file_here(site, is_ignored, has_clone):
    site.edit({"out/last.ckpt": "100", ".gitignore": "out/" if is_ignored else ""})
    if has_clone:
        shutil.copytree(site.project, site.clone)
    assert site.run(writes={"out/last.ckpt": "200", "model.pt": "new"})["out/last.ckpt"] == "100"
    for change in ({}, {"train.py": "print(2)"}, {"out/last.ckpt": "150", "model.pt": "stale"}):
        site.edit(change)
        seen = site.run()
        assert (seen["out/last.ckpt"], seen["model.pt"]) == ("200", "new")
        assert b"out/last.ckpt" in site.layout.kept
    shutil.rmtree(site.project / "out")
    assert site.run()["out/last.ckpt"] == "200"
    assert site.run()["train.py"] == "print(2)"


def test_a_setting_that_changed_on_both_sides_takes_effect_and_the_jobs_is_kept_beside_it(site):
    site.edit({"config.yaml": "lr: 0.1"})
    site.run(writes={"config.yaml": "lr: 0.1\nresumed: yes"})
    assert site.run()["config.yaml"] == "lr: 0.1\nresumed: yes"
    site.edit({"config.yaml": "lr: 0.5"})
    seen = site.run()
    assert (seen["config.yaml"], seen[site.layout.set_aside[0].decode()]) == ("lr: 0.5", "lr: 0.1\nresumed: yes")


def test_a_hosts_own_clone_is_compared_by_content_and_keeps_giving_its_data(site):
    site.edit({"rate.json": "0.1", "big/x": "x" * (2 << 20), ".gitignore": "big/", "out/.keep": ""})
    shutil.copytree(site.project, site.clone)
    site.edit({"big/x": "theirs", "ckpt/last": "7", "../beside/y": "near"}, site.clone)
    site.run("same", writes={"result": "1"})
    assert (site.clone / "result").exists()

    site.edit({"train.py": "print(1)  # a comment"})
    os.utime(write(site.clone / "rate.json", "0.9"), (2**32, 2**32))
    before, opened = files_in(site.clone), site.launch("edited")
    seen = files_in(opened.folder)
    assert (seen["rate.json"], seen["big/x"], seen["ckpt/last"]) == ("0.1", "theirs", "7")
    assert (opened.folder / "../beside/y").read_text() == "near"
    assert (site.sent, site.layout.lacking) == ({"train.py", "rate.json"}, [])
    site.edit({"out/model": "2", "ckpt/last": "8"}, opened.folder)
    opened.close()
    assert files_in(site.clone) == before | {"out/model": "2", "ckpt/last": "8"}


def test_what_is_too_large_is_left_out_whole_and_named_where_the_host_lacks_it(site, monkeypatch):
    monkeypatch.setattr(listing, "MAX_FILES", 20)
    monkeypatch.setattr(listing, "MAX_BYTES", 1000)
    site.edit({f"src/images/{kind}/{n}": "" for kind in "ab" for n in range(15)})
    site.edit({"src/deep/model.py": "", "weights": "w" * 2000, "other": "o" * 2000, "labels/all": "small"})
    (site.project / "scratch").symlink_to(write(site.project.parent / "gone" / "file", "").parent)
    (site.project / "alias").symlink_to(site.project / "labels")
    site.edit({"other": "shorter"}, site.clone)
    listed = listing.list_project(site.project)
    shutil.rmtree(site.project.parent / "gone")
    assert listed.entries["scratch"].kind == "link"
    assert sorted(site.run()) == ["alias/all", "labels/all", "other", "src/deep/model.py", "train.py"]
    assert (site.layout.lacking, site.layout.of_other_size) == ([b"scratch", b"src/images", b"weights"], [b"other"])
    site.edit({"scratch/own": "1"}, site.clone)
    assert site.run()["scratch/own"] == "1"


def test_a_link_of_an_earlier_start_never_leads_a_write_to_the_hosts_own_files(site):
    theirs = write(site.project.parent / "datasets" / "train.csv", "precious")
    (site.project / "data").symlink_to(theirs.parent)
    assert site.run()["data/train.csv"] == "precious"
    (site.project / "data").unlink()
    site.edit({"data/train.csv": "sent"})
    assert site.run()["data/train.csv"] == "sent"
    shutil.rmtree(site.project / "data")
    (site.project / "data").symlink_to(theirs.parent)
    assert site.run()["data/train.csv"] == theirs.read_text() == "precious"


@pytest.mark.parametrize("is_repository", [False, True])
def test_credentials_never_travel_and_private_files_go_when_the_run_ends(site, tmp_path, is_repository):
    stores = {".netrc": "s", ".kube/config": "s", "id_rsa": "s", "deploy": KEY, "gcp.json": f'{{"k": {KEY!r}}}'}
    private = {".env": "s1", "local.cfg": "s2", "mine.py": "s3", "everywhere.txt": "s4"}
    site.edit(stores | private | {".gitignore": "\ufefflocal.cfg\r\nmine.py\r\n", "scan.py": KEY[:35]})
    site.edit({"config/git/ignore": "everywhere.txt", "outside/key": KEY, "home/.aws/credentials": "s"}, tmp_path)
    (site.project / "linked").symlink_to(tmp_path / "outside/key")
    (site.project / "cloud").symlink_to(tmp_path / "home/.aws/credentials")
    if is_repository:
        subprocess.run(["git", "init", "-q"], cwd=site.project, check=True)
        site.edit({".git/info/exclude": "excluded", "excluded": "s5"})
        private["excluded"] = "s5"
    opened = site.launch()
    seen = files_in(opened.folder)
    assert seen.keys() == {"train.py", "scan.py", ".gitignore", *private}
    assert site.withheld == {".netrc", ".kube", "id_rsa", "deploy", "gcp.json", "linked", "cloud"}
    assert opened.folder.parent.stat().st_mode & 0o077 == 0
    site.edit({"__pycache__/mine.cpython-311.pyc": "s3"}, opened.folder)
    opened.close()
    assert not set(files_in(site.cache).values()) & set(private.values())


def test_hosts_that_share_a_home_keep_the_private_files_until_the_last_has_left(site):
    site.edit({".env": "s"})
    first = site.launch()
    second = workspace.Workspace(first._manifest)
    assert second.open(first._manifest).digests == []
    second.fill()
    first.close()
    assert (second.folder / ".env").exists()
    second.close()
    assert not (second.folder / ".env").exists()


def test_a_name_that_is_in_use_on_the_host_is_refused(site, monkeypatch):
    monkeypatch.setattr(workspace, "_OTHER_LAUNCH_S", 0)
    first = site.launch()
    with pytest.raises(OSError, match="another run of this name still works in"):
        site.launch()
    first.close()


def test_a_run_that_began_in_the_folders_shared_copy_finds_what_it_wrote_there(site):
    site.edit({"train.py": "old", "out/last.ckpt": "200"}, site.cache / "trainwire" / "project-0123")
    site.launch(shared_copy=b"project-0123").close()
    assert site.run() == {"train.py": "print(1)", "out/last.ckpt": "200"}


def test_modes_empty_folders_and_odd_names_are_kept_but_no_environment(site):
    site.edit({"env/pyvenv.cfg": "", "bin/tool": "1", "closed": "2", os.fsdecode(b"caf\xe9"): "3", ":(x) *": "4"})
    (site.project / "bin/tool").chmod(0o750)
    (site.project / "closed").chmod(0o600)
    (site.project / "out").mkdir()
    (site.project / "latest").symlink_to(site.project / "closed")
    opened = site.launch()
    assert os.readlink(opened.folder / "latest") == "closed"
    assert set(os.listdir(opened.folder)) == set(os.listdir(site.project)) - {"env"}
    FolderWriter(checkpoint := site.cache / "checkpoint").write(next(pieces := read_pieces(opened.folder)))
    for piece in pieces:
        FolderWriter(checkpoint).write(piece)
    for folder in (opened.folder, checkpoint):
        assert [(folder / name).stat().st_mode & 0o777 for name in ("bin/tool", "closed")] == [0o750, 0o600]
    opened.close()


def test_of_a_home_folder_no_settings_are_sent_and_of_a_large_one_only_modules(site, monkeypatch):
    site.edit({".bash_history": "", "notes.txt": "", "photos/a": "x" * 100})
    monkeypatch.setenv("HOME", str(site.project))
    assert sorted(site.run("small")) == ["notes.txt", "photos/a", "train.py"]
    monkeypatch.setattr(listing, "MAX_BYTES", 50)
    assert sorted(site.run("large")) == ["train.py"]
    assert site.layout.lacking == [b"notes.txt", b"photos"]
