import pytest
from accelerate.commands.config.config_args import load_config_from_file

from tests.support import write
from trainwire._hosts.launchers.discover import discover
from trainwire._hosts.launchers.schedulers import Flags

START = "distributed_type: MULTI_GPU\nnum_processes: 4\n"
HOSTS = "num_machines: 2\nmachine_rank: 1\nmain_process_ip: gpu07\nmain_process_port: 1234\n"


def read(path, *options):
    return discover(Flags(), ["accelerate", "launch", "--config_file", str(path), *options, "a.py"], {})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", START + HOSTS.replace("\n", "  # as agreed\r\n")),
        ("a.yaml", START + HOSTS.replace(": gpu07", ":\n  gpu07")),
        ("a.yaml", START + HOSTS.replace(": gpu07", ": >-\n  gpu07")),
        ("a.yaml", START + HOSTS.replace(": 1\n", ": &one 1\n")),
        ("a.yaml", START + HOSTS + "# was: {num_machines: 8, machine_rank: 5}\n"),
        ("a.yaml", START + HOSTS + "dynamo_config: {num_machines: 9}\n"),
        (
            "a.json",
            '{\n\t"distributed_type": "MULTI_GPU", "num_machines": 2, "machine_rank":\n\t1,'
            '\n\t"main_process_ip": "gpu07", "main_process_port": 1234}',
        ),
    ],
    ids=["comments", "next line", "folded", "anchor", "settings in a comment", "nested", "json"],
)
def test_the_config_file_means_what_it_means_to_accelerate(tmp_path, name, text):
    rendezvous, theirs = read(write(tmp_path / name, text)).rendezvous, load_config_from_file(str(tmp_path / name))
    assert (rendezvous.size, rendezvous.rank, rendezvous.place) == (2, 1, "gpu07:1234")
    assert (theirs.num_machines, theirs.machine_rank, theirs.main_process_ip) == (2, 1, "gpu07")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("num_machines: 2\n\tmachine_rank: 1\n", "line 2"),
        ("- a list\n", "must hold settings"),
        ("num_machines: [2]\n", "num_machines must be a single value"),
        ("[" * 600, "Cannot read"),
        ("#" * 2_000_000, "longer than"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_config_file_names_its_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(write(tmp_path / "a.yaml", text))


def test_no_host_is_awaited_where_accelerate_starts_the_others_itself(tmp_path):
    text = f"distributed_type: DEEPSPEED\n{HOSTS}deepspeed_config:\n  deepspeed_multinode_launcher: pdsh\n"
    with pytest.raises(ValueError, match="starts the other hosts itself, through pdsh"):
        read(write(tmp_path / "a.yaml", text))
    job = read(tmp_path / "a.yaml", "--deepspeed_multinode_launcher", "standard")
    assert job.rendezvous.size == 2
