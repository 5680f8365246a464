import os

from tests.support import write
from trainwire._agent.working_directory import list_working_directory
from trainwire._storage.files import FolderWriter, read_files


def test_an_old_checkout_with_a_setting_of_the_same_length_is_not_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings, log = write(tmp_path / "settings.yaml", "lr: 0.9"), write(tmp_path / "log", "")
    listing = list_working_directory()
    log.write_text("a log on shared storage grows")
    assert listing.is_here()
    settings.write_text("lr: 0.1")
    os.utime(settings, (0, 0))
    assert not listing.is_here()


def test_a_copy_keeps_empty_folders_links_and_programs_but_no_environment(tmp_path, monkeypatch):
    write(tmp_path / "a" / "env" / "pyvenv.cfg", "")
    write(tmp_path / "a" / "bin" / "tool", "").chmod(0o755)
    (tmp_path / "a" / "out").mkdir()
    (tmp_path / "a" / "data").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path / "a")
    for piece in read_files(tmp_path / "a", list_working_directory().entries):
        FolderWriter(tmp_path / "b").write(piece)
    assert sorted(os.listdir(tmp_path / "b")) == ["bin", "data", "out"]
    assert (tmp_path / "b" / "data").readlink() == tmp_path
    assert os.access(tmp_path / "b" / "bin" / "tool", os.X_OK)


def test_keys_and_settings_in_a_home_folder_are_not_sent(tmp_path, monkeypatch):
    for name in (".ssh/id_ed25519", ".netrc", "train.py", "data/events.jsonl", "data/.aws/credentials"):
        write(tmp_path / name, "")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert sorted(list_working_directory(is_kept=True).entries) == ["data", "data/events.jsonl", "train.py"]


def test_a_link_that_leads_nowhere_on_the_host_is_sent_only_once(tmp_path, monkeypatch):
    (target := tmp_path / "only-here").mkdir()
    monkeypatch.chdir(write(tmp_path / "project" / "train.py", "").parent)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "project" / "data").symlink_to(target)
    listing = list_working_directory(is_kept=True)
    target.rmdir()
    (listing.kept_copy() / "data").symlink_to(target)
    assert listing.lacking_in(listing.kept_copy()) == ["train.py"]
