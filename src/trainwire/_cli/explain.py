"""Says what the code in an error or a warning means, and what to do about it. With no code, lists them all."""

from __future__ import annotations

import argparse
import difflib
import re
import textwrap
from pathlib import Path

NAME = "explain"
HELP = "say what an error's code means"

_TEXTS = Path(__file__).parent.parent / "_net" / "explain" / "codes.md"
_WIDTH = 100


def add_to(parser: argparse.ArgumentParser) -> None:
    code = parser.add_argument("code", nargs="?", metavar="CODE", help="the code from a message, such as ports-blocked")
    code.completer = lambda **_: list(read_texts())  # type: ignore[attr-defined]
    parser.set_defaults(run=run)


def read_texts() -> dict[str, str]:
    sections = re.findall(r"^### `(.+)`\n((?:.+\n)+)", _TEXTS.read_text(encoding="utf-8"), re.MULTILINE)
    return {code: " ".join(text.split()) for code, text in sections}


def run(arguments: argparse.Namespace) -> int:
    texts = read_texts()
    if arguments.code is None:
        margin = max(map(len, texts)) + 2
        for code, text in texts.items():
            print(code.ljust(margin) + textwrap.shorten(text.partition(". ")[0], _WIDTH - margin, placeholder=" ..."))
        return 0
    code = arguments.code.strip(" ().").lower().replace("_", "-")
    if code not in texts:
        guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(code, texts, 1))
        raise ValueError(f"there is no code {arguments.code!r}.{guess} `trainwire explain` lists them all.")
    print(code, textwrap.fill(texts[code], _WIDTH, break_on_hyphens=False, break_long_words=False), sep="\n\n")
    return 0
