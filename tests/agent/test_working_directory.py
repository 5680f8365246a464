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
