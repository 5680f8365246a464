"""The loops and branches that a line of the user's lies in.

It goes by indentation. Parsing would be exact, but Python 3.11's parser can fail when two threads use it at once.
"""

from __future__ import annotations

import functools
import linecache
import re

_LOOP = re.compile(r"(async\s+)?(for|while)\b")
_BATCHES = re.compile(r"batch|loader", re.IGNORECASE)
_BRANCH = re.compile(r"(if|elif|else)\b")
_RANK = re.compile(r"rank|is_(main|master|chief|leader|global_zero)|main_process", re.IGNORECASE)
_FUNCTION = re.compile(r"(async\s+)?def\b|class\b")


@functools.lru_cache(maxsize=1024)
def blocks_around(file: str, line: int) -> list[tuple[str, int]]:
    """Within its function, outermost first. Each is a `records.Block`."""
    blocks = []
    statements = _statements_upwards(file, line)
    depth = statements[0][1] if statements else 0
    for index, (number, indent, text) in enumerate(statements):
        if indent >= depth and index > 0:
            continue
        depth = indent
        if _FUNCTION.match(text):
            break
        if _LOOP.match(text):
            blocks.append(("batches" if _BATCHES.search(text) else "loop", number))
        elif _BRANCH.match(text):
            blocks.append(("rank" if _tests_rank(statements[index:]) else "branch", number))
    return blocks[::-1]


def _statements_upwards(file: str, line: int) -> list[tuple[int, int, str]]:
    """Each with its number and indentation."""
    found = []
    for number, whole in enumerate(linecache.getlines(file)[:line], start=1):
        text = whole.lstrip()
        if text and text[0] not in "#)]}":
            found.append((number, len(whole) - len(text), text.partition("#")[0]))
    return found[::-1]


def _tests_rank(upwards: list[tuple[int, int, str]]) -> bool:
    """An `else` also depends on the tests before it."""
    for _, indent, text in upwards:
        if indent == upwards[0][1]:
            if _RANK.search(text):
                return True
            if not text.startswith(("elif", "else")):
                break
    return False
