"""What a host makes of a snapshot. The host's own folder lies at another path, since here it shares the disk."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.support import ROOT, write
from trainwire._agent import workspace
from trainwire._agent.protocol import requests
from trainwire._net.explain.words import Names
from trainwire._run.storage.files import FolderWriter, read_pieces
from trainwire._supervisor.checkpoints.transfer import FileTransfer
from trainwire._supervisor.project import listing
from trainwire._supervisor.project.sending import Project

KEY = f"-----BEGIN OPENSSH {'PRIVATE'} KEY-----\n{'A' * 70}\n"


class Site:
    """Carries a project's requests to one host, as its `Agents` would."""

    hosts, names, writes = [SimpleNamespace(node=SimpleNamespace(id="host"))], Names([SimpleNamespace(name="host")]), 0

    def __init__(self, folder):
        self.project, self.clone, self.cache = folder / "project", folder / "host" / "clone", folder / "cache"
        self.edit({"train.py": "print(1)"})

    def edit(self, files, folder=None):
        for name, text in files.items():
            write((folder or self.project) / name, text)

    def launch(self, name="run", shared_copy=b""):
        self._shared_copy, self.said, self.sent = shared_copy, [], set()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.project)
            self.driver = Project(str(self.project), name, self.said.append, False, False)
        self._opened = None
        self.driver.send(self, FileTransfer(self))
        self.withheld = self.driver.snapshots[0].withheld
        return self._opened

    def call_all(self, asked, returns):
        return {0: self.call(0, asked[0])}

    def call(self, host, request):
        match request:
            case requests.OpenWorkspace():
                there = {"root": os.fsencode(self.clone), "root_in_home": None, "shared_copy": self._shared_copy}
                manifest = replace(request.manifest, **there)
                self._opened = self._opened or workspace.Workspace(manifest)
                needed = self._opened.open(manifest)
                self.sent = {entry.name for entry in manifest.entries if entry.digest in needed.digests}
                self.before_sending(needed)
                return needed
            case requests.WritePieces():
                self.writes += 1
                writer = FolderWriter(Path(os.fsdecode(request.folder)))
                for piece in request.pieces:
                    writer.write(piece)
            case requests.FillWorkspace():
                self.layout = self._opened.fill()
                return self.layout
        return False

    def before_sending(self, needed):
        pass

    def check_cancelled(self):
        pass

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
    workspace.cache_folder.cache_clear()
    yield Site(tmp_path.resolve())
    workspace.cache_folder.cache_clear()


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
    assert (site.layout.lacking, site.layout.differing) == ([b"scratch", b"src/images", b"weights"], [b"other"])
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


def test_a_file_that_changes_or_goes_while_it_is_sent_harms_no_other(site):
    site.edit({"a.bin": "", "pkg/__init__.py": "", "z.log": "", "best.pt": "1", "last.pt": "1", "old.pt": "0"})

    def train_here(needed):
        site.edit({"z.log": "output", "a.bin": "output", "last.pt": "22"})
        (site.project / "old.pt").unlink()

    site.before_sending = train_here
    seen = site.run()
    assert (seen["pkg/__init__.py"], seen["best.pt"], "old.pt" in seen) == ("", "1", False)


def test_half_a_file_from_an_attempt_that_was_cut_short_or_from_a_power_cut_is_sent_again(site):
    def cut_short(needed):
        write(Path(os.fsdecode(needed.inbox), needed.digests[0]), "pri")
        raise ConnectionError

    site.before_sending = cut_short
    with pytest.raises(ConnectionError):
        site.launch()
    del site.before_sending
    site.driver.send(site, FileTransfer(site))
    assert files_in(site._opened.folder) == {"train.py": "print(1)"}
    site._opened.close()
    next(site.cache.glob("trainwire/files/*")).write_text("")
    assert site.run("next") == {"train.py": "print(1)"}


def test_what_the_job_has_deleted_or_renamed_stays_so_until_the_user_changes_it(site):
    site.edit({"out/step-1/weights": "1", "todo.csv": "a", "data.bin": "d" * (2 << 20)})
    opened = site.launch()
    (opened.folder / "out/step-1").rename(opened.folder / "out/step-2")
    for name in ("todo.csv", "train.py"):
        (opened.folder / name).unlink()
    opened.close()
    for _ in range(2):
        assert sorted(site.run()) == ["data.bin", "out/step-2/weights", "train.py"]
    assert os.listdir(opened.folder / "out") == ["step-2"]
    site.edit({"todo.csv": "b"})
    assert site.run()["todo.csv"] == "b"


def test_a_run_leaves_no_copy_of_a_data_set_behind(site):
    site.edit({f"images/{number}": str(number) * 100_000 for number in range(20)})
    opened = site.launch()
    site.edit({"images/3": "the job's"}, opened.folder)
    opened.close()
    assert files_in(opened.folder) == {"train.py": "print(1)", "images/3": "the job's"}
    assert len(site.run()) == 21


def test_code_that_only_a_hosts_clone_has_is_hidden_unless_git_ignores_it(site):
    site.edit({"model.py": "new", "data.py": "", ".gitignore": "paths.yaml"})
    shutil.copytree(site.project, site.clone)
    kept = {"paths.yaml": "", "secrets.yaml": "", "data/part": "", "out/hparams.yaml": "", "last.ckpt": ""}
    site.edit(kept | {"override.yaml": "lr: 9", "model/__init__.py": "old"}, site.clone)
    seen = site.run(writes={"state.yaml": ""})
    assert seen.keys() == {"train.py", "model.py", "data.py", ".gitignore", *kept}
    assert "the job does not see model, override.yaml, which only a host's own folder has" in site.said
    assert "warning: on host, the job gets the host's own paths.yaml, and not what is here" in site.said
    assert (site.clone / "override.yaml").exists()
    assert "state.yaml" in site.run()


def test_settings_that_the_job_makes_in_a_hosts_clone_keep_it_there(site):
    shutil.copytree(site.project, site.clone)
    site.run(writes={"state.yaml": "1" * (1 << 20)})
    os.utime(site.clone / "state.yaml")
    assert "state.yaml" in site.run()
    assert site.layout.folder == os.fsencode(site.clone)


def test_an_absolute_path_or_an_editable_install_does_not_lead_to_a_clones_old_code(site, tmp_path):
    site.edit({"src/model.py": "RATE = 0.5", "config.yaml": "new", "result.csv": "ours"})
    site.edit({"src/model.py": "RATE = 0.1", "config.yaml": "old", "result.csv": "theirs"}, site.clone)
    site.run()
    worker = f"""
import pathlib, pickle, sys
from trainwire._agent.worker.edits import keep_to_snapshot
keep_to_snapshot(pickle.load(sys.stdin.buffer), pathlib.Path({str(tmp_path)!r}), print)
sys.path.append({str(site.clone / "src")!r})
import model
print(model.RATE, *(pickle.loads(pickle.dumps(open))(path).read() for path in sys.argv[1:]))
"""
    command = [sys.executable, "-c", worker, site.clone / "config.yaml", site.clone / "result.csv"]
    files = pickle.dumps(site.driver.files_for_workers((), is_restart=False))
    assert subprocess.check_output(command, input=files) == b"0.5 new theirs\n"


def test_an_absolute_path_that_a_host_lacks_is_named_and_an_editable_package_is_found(site, monkeypatch):
    site.edit({"config.yaml": "", "pkg/__init__.py": ""})
    words = ["run", "--hostfile", f"{site.project}/pkg", "train.py", f"--config={site.project}/config.yaml"]
    monkeypatch.setattr(sys, "argv", ["trainwire", *words])
    site.run()
    (warning,) = [line for line in site.said if "warning" in line]
    assert warning.endswith("/config.yaml, which the command names. Write config.yaml.")
    finder = SimpleNamespace(MAPPING={"pkg": str(site.project / "lib/pkg"), "other": "/elsewhere/other"})
    before = site.driver.sources().search_path
    monkeypatch.setitem(sys.modules, "__editable___pkg_0_1_finder", finder)
    assert site.driver.sources().search_path == [*before, bytes(site.project / "lib")]


def test_a_host_without_the_project_gives_the_data_that_it_has_beside_it_and_behind_links(site, monkeypatch):
    monkeypatch.setattr(listing, "MAX_BYTES", 1000)
    site.edit({"datasets/large": "x" * 2000, "datasets/small": "y", "host/data/part": "z"}, site.project.parent)
    for name in ("large", "small"):
        (site.project / name).symlink_to(site.project.parent / "datasets" / name)
    seen = site.run()
    assert (len(seen["large"]), seen["small"], site.sent) == (2000, "y", {"train.py"})
    assert Path(os.fsdecode(site.layout.folder), "../data/part").read_text() == "z"


def test_files_that_are_named_as_secrets_do_not_outlast_the_run(site):
    names = ["credentials", "hf_token.txt", "conf/api-key.json", "secrets/db", "tls.key"]
    site.edit({name: f"made-up {name}" for name in names} | {"special_tokens_map.json": "{}", "token.py": "pass"})
    assert site.run().keys() >= set(names)
    left = files_in(site.cache / "trainwire/files")
    assert sorted(left.values()) == ["pass", "print(1)", "{}"]
    assert not [text for text in files_in(site.cache).values() if "made-up" in text]


def test_code_is_found_behind_more_data_than_is_looked_through(site, monkeypatch):
    monkeypatch.setattr(listing, "MAX_FILES", 20)
    monkeypatch.setattr(listing, "_MAX_VISITED", 30)
    site.edit({f"data{part}/{n}": "" for part in "ab" for n in range(25)} | {"src/pkg/model.py": ""})
    assert sorted(site.run()) == ["src/pkg/model.py", "train.py"]


def test_a_gitignore_that_lists_what_is_wanted_keeps_the_commit_and_the_tracked_files(site):
    site.edit({".gitignore": "*\n!*.py\n", "rate.json": "0.1"})
    git = "git init -q; git add -f .; git -c user.name=a -c user.email=a@b commit -qm one"
    subprocess.run(git, shell=True, cwd=site.project, check=True)
    listed = listing.list_project(site.project)
    assert (len(listed.commit), listed.entries["rate.json"].is_private) == (40, False)


def test_a_longer_number_is_an_edit_and_more_lines_are_a_log(site):
    site.edit({"rate.txt": "0.1", "log.txt": "one\n"})
    site.run()
    site.edit({"rate.txt": "0.15", "log.txt": "one\ntwo\n"})
    assert list(site.driver.files_for_workers((), is_restart=True).edits) == [str(site.project / "rate.txt")]


def test_a_run_on_another_host_with_this_home_keeps_its_files_where_locks_are_each_hosts_own(site, monkeypatch):
    site.edit({".env": "s"})
    opened = site.launch("first")
    opened._in_use.close()  # as this host sees that lock
    with monkeypatch.context() as patch:
        patch.setattr(workspace.socket, "gethostname", lambda: "another")
        site.run("second")
    assert (opened.folder / ".env").exists()
    site.run("after a power cut")
    assert not (opened.folder / ".env").exists()
    opened.close()


def test_a_folder_that_a_host_with_this_home_has_linked_is_named_where_it_is_not_right(site):
    site.edit({"labels/all": "new"})
    site.edit({"labels/all": "new"}, site.clone)
    site.edit({"labels/all": "old"}, other_disk := site.clone.with_name("other"))
    first = site.launch()
    second = workspace.Workspace(first._manifest)
    second.open(replace(first._manifest, root=os.fsencode(other_disk)))
    assert second.fill().differing == [b"labels"]
    first.close()
    second.close()


def test_with_a_home_that_cannot_be_written_a_run_still_finds_what_it_wrote(site, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(write(tmp_path / "no-folder", "")))
    monkeypatch.setattr(workspace.tempfile, "tempdir", str(tmp_path))
    site.run(writes={"last.ckpt": "200"})
    workspace.cache_folder.cache_clear()
    assert site.run()["last.ckpt"] == "200"


def test_a_workspace_of_format_1_opens(site):
    home = site.launch().folder.parent
    site._opened.close()
    shutil.rmtree(home / "project")
    site.edit({"old.py": "old", "last.ckpt": "200"}, home / "project")
    os.utime(home / "project/old.py", (1, 1))
    shutil.copy(ROOT / "tests/data/workspace-format-1.json", home / ".record.json")
    site.edit({"last.ckpt": "100", "todo.csv": "a"})
    for name in ("last.ckpt", "todo.csv"):
        (site.project / name).chmod(0o644)
    assert site.run() == {"train.py": "print(1)", "last.ckpt": "200"}


def test_many_small_files_take_few_round_trips(site):
    site.edit({f"labels/{number}": str(number) for number in range(300)})
    assert len(site.run()) == 301
    assert site.writes == 1
