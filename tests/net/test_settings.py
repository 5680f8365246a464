import pytest

from tests.net.clusters import address
from trainwire._boot._trainwire_nccl import read_conf
from trainwire._net.report import NetworkSettings
from trainwire._net.settings import nccl_allows, read_settings


@pytest.mark.parametrize(
    ("setting", "allowed"),
    [
        ("eth1", {"eth1", "eth10"}),
        ("=eth1", {"eth1"}),
        ("^eth", {"ib0"}),
        ("^=eth1", {"eth10", "ib0"}),
        ("=eth1, ib0", {"eth1", "ib0"}),
    ],
)
def test_nccl_interface_syntax(setting, allowed):
    settings = NetworkSettings(nccl_ifname=setting)
    assert {name for name in ("eth1", "eth10", "ib0") if nccl_allows(settings, address("10.0.0.1", name))} == allowed


@pytest.mark.parametrize(
    "content",
    [
        b"NCCL_SOCKET_IFNAME==eth1",
        b"# NCCL_SOCKET_IFNAME=lo\r\nNCCL_SOCKET_IFNAME==eth1\r\n",
        b'\xef\xbb\xbfexport NCCL_SOCKET_IFNAME="=eth1"  # the fast one\n',
        "NCCL_SOCKET_IFNAME = =eth1\n".encode("utf-16"),
    ],
)
def test_nccl_conf_as_people_save_it(tmp_path, content):
    (tmp_path / "conf").write_bytes(content)
    assert read_conf(tmp_path / "conf") == {"NCCL_SOCKET_IFNAME": "=eth1"}


def test_the_environment_overrides_nccl_conf(tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_SOCKET_IFNAME=ib\n")
    assert read_settings({"HOME": str(tmp_path)}).nccl_ifname == "ib"
    assert read_settings({"HOME": str(tmp_path), "NCCL_SOCKET_IFNAME": "eth"}).nccl_ifname == "eth"
