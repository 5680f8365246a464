"""Run this file as a script to print the diagram for docs/contributing.md."""

from collections import defaultdict
from pathlib import Path

from trainwire._supervisor.lifecycle.table import TABLE


def diagram():
    events = defaultdict(dict)
    for phases, event, _, targets in TABLE:
        for phase in phases:
            for target in set(targets) - {phase}:
                events[phase, target][event.__name__] = None
    order = list(type(TABLE[0][0][0]))
    moves = sorted(events, key=lambda move: [order.index(phase) for phase in move])
    lines = [f"{one.name.lower()} --> {to.name.lower()}: {', '.join(events[one, to])}" for one, to in moves]
    return "\n    ".join(["stateDiagram-v2", "[*] --> backing_off", *lines, "ended --> [*]"])


def test_the_manuals_diagram_is_the_table():
    assert f"```mermaid\n{diagram()}\n```" in (Path(__file__).parents[3] / "docs" / "contributing.md").read_text()


if __name__ == "__main__":
    print(diagram())
