"""Draws the README's picture: it runs a job with a common bug on two lab hosts, and keeps what `trainwire why` says.

Run it as root, with `python -m scripts.picture`.
"""

import html
import re
from pathlib import Path

from tests.lab import Lab
from tests.lab.__main__ import build
from tests.support import eventually

JOB = """\
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def save_checkpoint():
    torch.save(model.state_dict(), "model.pt")
    dist.barrier()


for step in range(100):
    optimizer.zero_grad()
    model(torch.randn(32, 512)).square().mean().backward()
    optimizer.step()
    if step == 40 and dist.get_rank() == 0:
        save_checkpoint()
"""
COMMAND = "trainwire why resnet"
COLUMN, ROW, MARGIN = 8.5, 20, 18  # in pixels, for a font of 14


def diagnose() -> str:
    with Lab() as lab:
        laptop = build(lab, 2)
        (laptop.folder / "job").mkdir()
        (laptop.folder / "job" / "train.py").write_text(JOB)
        job = laptop.start("cd job; trainwire run --name resnet --hosts node1,node2 --workers 4 train.py")
        eventually(lambda: "Cause" in job.output, 150)
        return laptop.sh(COMMAND)


def draw(output: str) -> str:
    lines = [f"$ {COMMAND}", *output.splitlines()]
    width, height = round(max(map(len, lines)) * COLUMN) + 2 * MARGIN, len(lines) * ROW + 2 * MARGIN
    rows = []
    for number, line in enumerate(lines):
        text = re.sub(r"^(Cause|Fix|Details)\b", r'<tspan fill="#79c0ff">\1</tspan>', html.escape(line))
        colour = {0: "#8b949e", 1: "#ffa657"}.get(number, "#e6edf3")
        rows.append(
            f'<text x="{MARGIN}" y="{MARGIN + 14 + number * ROW}" fill="{colour}" xml:space="preserve">{text}</text>'
        )
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"',
            ' font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="14">',
            '<rect width="100%" height="100%" rx="8" fill="#0d1117"/>',
            *rows,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs" / "diagnosis.svg").write_text(draw(diagnose()))
