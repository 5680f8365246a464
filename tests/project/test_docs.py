"""The manual builds, its code runs, its commands parse, its links lead somewhere, and its reference is whole."""

import importlib.util
import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest

from tests.support import ROOT, require, write
from trainwire._cli.main import build_parser

README, TUTORIAL = ROOT / "README.md", ROOT / "docs" / "tutorial.md"
PAGES = sorted([README, *ROOT.glob("docs/*.md")])
# These need a cluster, and tests/hosts/test_ray.py runs their like on one.
NEEDS_RAY = re.compile(r"^(from|import) ray\b", re.MULTILINE)
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29731"}
CHECKPOINTS = ROOT / "docs" / "checkpoints.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def transcript(page):
    """Each command of the page's console blocks, with the output that is shown for it."""
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks(page, "console")), re.MULTILINE)


def test_the_site_builds_with_no_warning(tmp_path):
    require(importlib.util.find_spec("mkdocs"), "needs the docs extra")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert 'id="trainwire.torch.TorchTrainer.fit"' in (tmp_path / "api.html").read_text()


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}{number}")
        for page in PAGES
        for number, code in enumerate(blocks(page, "python"))
        if page != TUTORIAL and (page, number) != (CHECKPOINTS, 0)  # those have tests of their own
        if not NEEDS_RAY.search(code)
    ],
)
def test_python_runs(code, tmp_path):
    env = {**os.environ, "HOME": str(tmp_path), **(ONE_RANK if "connect()" in code else {})}
    script = write(tmp_path / "example.py", code)
    result = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_script_in_the_guide_to_checkpoints_resumes_as_shown(tmp_path):
    write(tmp_path / "train.py", blocks(CHECKPOINTS, "python")[0])
    env = {**os.environ, "HOME": str(tmp_path)}
    for command, shown in transcript(CHECKPOINTS):
        assert (
            subprocess.check_output([sys.executable, "-m", *command.split()], cwd=tmp_path, env=env, text=True) == shown
        )


def test_commands_parse():
    text = "\n".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    text += "\n".join(command for page in PAGES for command, _ in transcript(page))
    commands = re.findall(r"\btrainwire ([a-z]+\b[^\n|>#)&]*)", re.sub(r"\$[A-Z_]+", "0", text))
    assert len(commands) > 10
    for command in commands:
        build_parser().parse_args(shlex.split(command))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere_on_a_code_host(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_generated_pages_are_up_to_date():
    for path, page in runpy.run_path(str(ROOT / "scripts" / "reference.py"))["PAGES"].items():
        assert path.read_text() == page(), "run scripts/docs"


def test_pages_that_the_code_names_exist():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("benchmarks/*.py"), *ROOT.glob("examples/*.*")]
    named = {page for file in files for page in re.findall(r"\bdocs/[\w-]+\.md", file.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_every_variable_is_documented():
    used = {name for file in ROOT.glob("src/**/*.py") for name in re.findall(r"TRAINWIRE_[A-Z_]+", file.read_text())}
    assert used == set(re.findall(r"TRAINWIRE_[A-Z_]+", (ROOT / "docs" / "configuration.md").read_text()))


def public_modules(module):
    """Those that name their exports. The others only lead to these, under Ray's paths."""
    if module.exports:
        yield module
    for name, member in module.members.items():
        if not name.startswith("_") and not member.is_alias and member.is_module:
            yield from public_modules(member)


def needs_no_docstring(owner, member):
    """A class's docstring covers its fields, and a base class's covers the hooks that it overrides."""
    if member.is_attribute:
        return "property" not in member.labels
    return any(member.name in base.members and base[member.name].docstring for base in owner.mro())


def test_every_public_name_has_a_docstring():
    require(importlib.util.find_spec("griffe"), "needs the docs extra")
    import griffe

    missing = set()
    for module in public_modules(griffe.load("trainwire", search_paths=[ROOT / "src"])):
        for public in (module[name] for name in module.exports):
            if not public.docstring:
                missing.add(public.path)
            # The hooks of these are called, and described, by Lightning, Transformers and Ray.
            if public.is_class and not re.search(r"\.(lightning|transformers|ray)$", module.path):
                members = [member for name, member in public.all_members.items() if not name.startswith("_")]
                missing |= {m.path for m in members if not m.docstring and not needs_no_docstring(public, m)}
    assert missing == set()
