"""The manual's code runs, its commands parse, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.support import ROOT, write
from trainwire._cli.main import build_parser

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
# These need a cluster, and tests/hosts/test_ray.py runs their like on one.
NEEDS_RAY = re.compile(r"^(from|import) ray\b", re.MULTILINE)
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29731"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}{number}")
        for page in PAGES
        for number, code in enumerate(blocks(page, "python"))
        if not NEEDS_RAY.search(code)
    ],
)
def test_python_runs(code, tmp_path):
    env = {**os.environ, "HOME": str(tmp_path), **(ONE_RANK if "connect()" in code else {})}
    script = write(tmp_path / "example.py", code)
    result = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_commands_parse():
    text = "\n".join(block for page in PAGES for block in blocks(page, "(?:sh|yaml)")).replace("\\\n", " ")
    commands = re.findall(r"\btrainwire ([a-z]+\b[^\n|>#)]*)", re.sub(r"\$[A-Z_]+", "0", text))
    assert len(commands) > 10
    for command in commands:
        build_parser().parse_args(shlex.split(command))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_variable_is_documented():
    used = {name for file in ROOT.glob("src/**/*.py") for name in re.findall(r"TRAINWIRE_[A-Z_]+", file.read_text())}
    assert used == set(re.findall(r"TRAINWIRE_[A-Z_]+", (ROOT / "docs" / "configuration.md").read_text()))
