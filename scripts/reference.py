"""Writes the manual's pages on commands and error codes from the code. They are committed, to be read as files too."""

import argparse
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from trainwire._cli.main import build_parser

ROOT = Path(__file__).parent.parent
NOTICE = "<!-- Written by scripts/docs from {}. Edit that, not this page. -->\n"


def commands_page() -> str:
    commands = next(action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    lines = [
        NOTICE.format("the help texts in src/trainwire/_cli"),
        "# Commands\n",
        "`trainwire COMMAND --help` prints the same text. Every command also takes `--debug`, which prints a",
        "[log for a bug report](doctor.md#report-a-bug).\n",
        "| Command | What it does |",
        "|---|---|",
    ]
    for entry in commands._choices_actions:
        lines.append(f"| [`{entry.dest}`](#trainwire-{entry.dest}) | {_sentence(entry.help or '')} |")
    first_with: dict[str, str] = {}  # by table, so that one which commands share is printed once
    for name, command in commands.choices.items():
        description = textwrap.fill(" ".join(command.description.split()), 120, break_on_hyphens=False)
        usage = " ".join(command.format_usage().split()[1:])
        lines += [f"\n## trainwire {name}\n", f"{description}\n", f"```text\n{usage}\n```"]
        for title, table in _option_tables(command):
            if first_with.setdefault(table, name) == name or title == "Options":
                lines.append(f"\n| {title} | Meaning |\n|---|---|\n{table}")
            else:
                lines.append(f"\n{title}: as for [`{first_with[table]}`](#trainwire-{first_with[table]}).")
    return "\n".join(lines) + "\n"


def errors_page() -> str:
    source = "src/trainwire/_net/explain/codes.md"
    return NOTICE.format(source) + "\n" + (ROOT / source).read_text()


PAGES = {ROOT / "docs" / "commands.md": commands_page, ROOT / "docs" / "errors.md": errors_page}


def _option_tables(command: argparse.ArgumentParser) -> Iterator[tuple[str, str]]:
    """Each group's title and rows. The first two are argparse's own, for arguments and for other options."""
    arguments, options, *named = command._action_groups
    groups = {"Options": arguments._group_actions + options._group_actions}
    groups |= {_capitalised(group.title or ""): group._group_actions for group in named}
    for title, actions in groups.items():
        rows = [
            f"| `{_spelling(action)}` | {_sentence((action.help or '') % vars(action))} |"
            for action in actions
            if action.help != argparse.SUPPRESS and action.dest not in ("help", "debug")
        ]
        if rows:
            yield title, "\n".join(rows)


def _spelling(action: argparse.Action) -> str:
    flags = ", ".join(flag for flag in action.option_strings if "_" not in flag)
    if action.nargs == 0:
        return flags
    value = action.metavar or ("{" + ",".join(action.choices) + "}" if action.choices else action.dest.upper())
    return f"{flags} {value}".strip()


def _sentence(text: str) -> str:
    return re.sub(r"([*|])", r"\\\1", _capitalised(text)) + "."


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


if __name__ == "__main__":
    for path, page in PAGES.items():
        path.write_text(page())
