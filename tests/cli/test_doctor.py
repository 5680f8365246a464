import json

import pytest

from tests.support import ROOT
from trainwire._cli.main import main

SAVED = ROOT / "tests" / "data" / "report-format-1.json"


def doctor(capsys, *arguments):
    try:
        code = main(["doctor", *map(str, arguments)])
    except SystemExit as exit:
        code = exit.code
    return code, "".join(capsys.readouterr())


def test_this_host_alone_can_train_and_its_report_holds_no_secret(capsys, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://me:hunter2@proxy.test:3128")
    monkeypatch.setenv("TRAINWIRE_SECRET", "hunter2")
    code, output = doctor(capsys, "--json")
    assert (code, json.loads(output)["format"]) == (0, 1)
    assert "https_proxy" in output
    assert "hunter2" not in output


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"trainwire: waiting\n{text}\n{text}\n".encode(),
    ],
    ids=["as written", "notepad", "powershell", "a launcher's log"],
)
def test_a_report_saved_in_format_1_is_explained(capsys, tmp_path, save):
    (tmp_path / "report").write_bytes(save(SAVED.read_text()))
    code, output = doctor(capsys, "--from", tmp_path / "report")
    assert code == 1
    assert output.startswith("Cannot train: node2 and node3 cannot reach each other.")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:900], "line"),
        (lambda text: "[]", "not written by"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "upgrade trainwire"),
        (lambda text: text.replace('"target": 2', '"target": 9'), "a host that it does not list"),
        (lambda text: text.replace('"prefix": 24', '"prefix": 99'), "10.77.0.1/99"),
    ],
)
def test_a_damaged_report_is_refused_with_the_cause(capsys, tmp_path, damage, message):
    (tmp_path / "report").write_text(damage(SAVED.read_text()))
    code, output = doctor(capsys, "--from", tmp_path / "report")
    assert code == 2
    assert message in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nnodes 2", "go together"),
        ("--nnodes 0", "--nnodes"),
        ("--nnodes 2 --node-rank 2 --master-addr 127.0.0.1", "ranks start at 0"),
        ("--address a:1 --from b", "only one of"),
        ("--from /no/such/file", "No such file"),
        ("--use 10.0.0/8", "not an address or a subnet"),
    ],
)
def test_bad_usage_exits_with_2(capsys, arguments, message):
    code, output = doctor(capsys, *arguments.split())
    assert code == 2
    assert message in output
