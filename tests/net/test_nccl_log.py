"""Reading NCCL's log changes nothing that the user has set, and prints none of it."""

import mmap
import os
import subprocess
import sys

import pytest

from tests import nccl
from tests.lab import networks
from tests.lab.joined import Pods
from tests.net.test_fabric import write_card
from tests.support import JOBS, write

WARNING = "NCCL uses TCP sockets"


@pytest.fixture
def output_of(tmp_path):
    def run(network="Socket", library=1, **variables):
        command = [sys.executable, JOBS / "nccl_logs.py", nccl.libraries()[library], network]
        env = {**os.environ, "HOME": str(tmp_path), "NCCL_SOCKET_IFNAME": "=lo", **variables}
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert done.returncode == 0, done.stdout
        return done.stdout

    return run


@pytest.mark.parametrize("library", [0, 1], ids=["oldest", "newest"])
def test_a_fall_back_to_sockets_gets_one_line_and_children_inherit_nothing(output_of, library):
    warning, child = output_of(library=library).splitlines()
    assert WARNING in warning and '"NET/IB : No device found."' in warning
    assert child == "a child sees:  ."


@pytest.mark.parametrize(("network", "variables"), [("AWS Libfabric", {}), ("Socket", {"NCCL_IB_DISABLE": "1"})])
def test_a_fabric_and_sockets_that_were_asked_for_get_none(output_of, network, variables):
    assert output_of(network, **variables) == "a child sees:  .\n"


def test_the_users_own_log_file_is_read_and_kept(output_of, tmp_path):
    assert WARNING in output_of(NCCL_DEBUG="info", NCCL_DEBUG_FILE=f"{tmp_path}/nccl.%p.log")
    (log,) = tmp_path.glob("nccl.*.log")
    assert "Using lo:127.0.0.1" in log.read_text()


def test_a_level_in_nccl_conf_stays(output_of, tmp_path):
    write(tmp_path / ".nccl.conf", "# from the administrator\r\nNCCL_DEBUG=WARN\r\n")
    output = output_of()
    assert "a child sees: WARN ." in output and "NCCL INFO" not in output


@pytest.mark.parametrize("variables", [{"NCCL_DEBUG": "INFO"}, {"SET_LATE": "INFO"}], ids=["before", "after the group"])
def test_a_log_that_the_user_wants_on_the_terminal_gets_there(output_of, variables):
    assert "NCCL INFO Using network Socket" in output_of(**variables)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--env", "NCCL_DEBUG=INFO"]], ids=["unasked", "on the terminal"])
def test_a_run_on_hosts_with_rdma_warns_of_sockets(lab, tmp_path, options):
    write_card(tmp_path, 0)
    for host in networks.lan(lab):
        host.sh(f"mount --bind {tmp_path}/sys/class /sys/class")
    pods = Pods(lab)
    job = [JOBS / "nccl_logs.py", nccl.libraries()[1], "Socket", "torch"]
    pods.start(["--backend", "nccl", "--storage-path", tmp_path / "runs", *options, *job])
    output = pods.wait()[0].output
    assert "(rdma-no-access)" in output
    assert output.count(WARNING) == (1 if options else 2), output
    assert ("NCCL INFO" in output) == bool(options)


@pytest.mark.parametrize("library", [0, 1], ids=["oldest", "newest"])
def test_the_real_libraries_have_the_words_that_trainwire_looks_for(library):
    phrases = [b"Using network %s", b"NET/IB : No device found.", b"- Init COMPLETE", b"set by environment to"]
    phrases += [b"unhandled system error", b"failed to extend %s", b"Got completion from peer"]
    phrases += [[b"Duplicate GPU detected", b"Multiple Ranks are using the same GPU"][library]]
    with nccl.libraries()[library].open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        assert [phrase for phrase in phrases if data.find(phrase) < 0] == []
