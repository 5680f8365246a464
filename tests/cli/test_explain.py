from pathlib import Path

import pytest

from trainwire._cli.main import main
from trainwire._net.explain import codes

CODES = [value for name, value in vars(codes).items() if name.isupper()]


def text_of(code):
    return Path(codes.__file__).with_suffix(".md").read_text().partition(f"### `{code}`\n")[2].partition("\n\n")[0]


@pytest.mark.parametrize("code", CODES)
def test_every_code_is_explained(code, capsys):
    assert main(["explain", code]) == 0
    assert capsys.readouterr().out.split() == [code, *text_of(code).split()]


def test_with_no_code_all_are_listed(capsys):
    assert main(["explain"]) == 0
    assert sorted(line.split()[0] for line in capsys.readouterr().out.splitlines()) == sorted(CODES)


@pytest.mark.parametrize("typed", ["(one-way)", "ONE_WAY"])
def test_a_code_may_be_pasted_or_typed_loosely(typed, capsys):
    assert main(["explain", typed]) == 0
    assert capsys.readouterr().out.startswith("one-way\n")


def test_a_misspelt_code_leads_to_the_right_one(capsys):
    assert main(["explain", "port-blocked"]) == 2
    assert "Did you mean ports-blocked?" in capsys.readouterr().err
