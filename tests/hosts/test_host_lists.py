import pytest

from trainwire import RunConfig
from trainwire._run.config.hosts import parse_hosts, read_hostfile


def parsed(given):
    return [(str(host), host.slots) for host in parse_hosts(given, "--hosts")]


@pytest.mark.parametrize(
    ("given", "hosts"),
    [
        ("gpu1,gpu2", ["gpu1", "gpu2"]),
        (" gpu1, gpu2 ;gpu3\n", ["gpu1", "gpu2", "gpu3"]),
        (["gpu[08-10,12]"], ["gpu08", "gpu09", "gpu10", "gpu12"]),
        ("me@rack[1-2]-n[1-2]:2222", [f"me@rack{a}-n{b}:2222" for a in (1, 2) for b in (1, 2)]),
        ("fd00::1,[fd00::2]:22,ssh://me@10.0.0.1", ["fd00::1", "[fd00::2]:22", "me@10.0.0.1"]),
    ],
)
def test_hosts_as_people_type_them(given, hosts):
    assert parsed(given) == [(host, 0) for host in hosts]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("-oProxyCommand=x", "is not a host"),
        ("gpu1:99999", "is not a host"),
        ("gpu$(x)", "is not a host"),
        ("gpu[8-1]", "is not a range"),
        ("gpu[1-99999999999]", "more than 10,000"),
        ("gpu1 slots=0", "whole number from 1"),
        (" , ", "names no host"),
    ],
)
def test_what_is_no_list_of_hosts_is_refused_by_name(given, message):
    with pytest.raises(ValueError, match=message):
        RunConfig(hosts=given)


@pytest.mark.parametrize(
    "text",
    [
        "gpu1 slots=2\ngpu2 slots=4\n",
        "\ufeff# ours\r\n\r\ngpu1\tSLOTS = 2 max_slots=8  # new\r\n  gpu2 slots=4",
        "gpu1:2\ngpu2:4\n",
        "gpu1 2\ngpu2 4\n",
        "gpu1\ngpu2\ngpu1\ngpu2 slots=3\n",
    ],
)
def test_host_files_of_open_mpi_deepspeed_mpich_and_pbs(tmp_path, text):
    (tmp_path / "hosts").write_bytes(text.encode())
    assert parsed(read_hostfile(str(tmp_path / "hosts"))) == [("gpu1", 2), ("gpu2", 4)]


@pytest.mark.parametrize(
    ("line", "hosts"),
    [
        ("me@gpu1:22", [("me@gpu1:22", 0)]),
        ("gpu1:2222", [("gpu1:2222", 0)]),
        ("ssh://gpu1:22", [("gpu1:22", 0)]),
        ("gpu1:22 slots=2", [("gpu1:22", 2)]),
        ("10.0.0.1\tgpu1.lan gpu1", [("10.0.0.1", 0)]),
        ("fd00::1 gpu1 slots=2", [("fd00::1", 2)]),
        ("; old box\ngpu1,4;", [("gpu1", 4)]),
        ("gpu[1, 3] slots=2, gpu4", [("gpu1", 2), ("gpu3", 2), ("gpu4", 0)]),
    ],
)
def test_ports_and_other_names_in_a_host_file_add_no_workers(tmp_path, line, hosts):
    (tmp_path / "hosts").write_text(line)
    assert parsed(read_hostfile(str(tmp_path / "hosts"))) == hosts


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gpu1:22", "Write ssh://gpu1:22 or gpu1 slots=22"),
        ("gpu1:443", "a port or a number of workers"),
        ("gpu1 2222", "a port or a number of workers"),
        ("gpu1 ; old box", "a comment or another host"),
        ("gpu1 old box", "one host or several"),
        ("10.0.0.1 10.0.0.2", "one host or several"),
        ("10.0.0.1 gpu1 4", "4 is no host"),
    ],
)
def test_a_line_of_a_host_file_that_has_two_meanings_is_refused_with_both(tmp_path, line, message):
    (tmp_path / "hosts").write_text(f"gpu0\n{line}\n")
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        read_hostfile(str(tmp_path / "hosts"))


def test_a_bad_line_of_a_host_file_is_named(tmp_path):
    (tmp_path / "hosts").write_text("gpu1\ngpu2 slots=many\n")
    with pytest.raises(ValueError, match="hosts, line 2: 'slots=many'"):
        read_hostfile(str(tmp_path / "hosts"))
