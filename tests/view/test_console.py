"""The driver's own output, on an emulated terminal and in a pipe."""

import contextlib
import io
import os
import subprocess
import sys

import pyte
import pytest

from tests.support import eventually
from tests.view.runs import MadeUpRun
from trainwire._agent.protocol.events import Output
from trainwire._run.view import console as console_module
from trainwire._run.view.console import Console
from trainwire._run.view.screen import Footer


class Terminal(io.StringIO):
    def isatty(self):
        return True

    @property
    def screen(self):
        screen = pyte.Screen(80, 24)
        pyte.Stream(screen).feed(self.getvalue().replace("\n", "\r\n"))
        return screen

    @property
    def lines(self):
        return [line.rstrip() for line in self.screen.display if line.strip()]


@pytest.fixture
def watched(tmp_path, monkeypatch):
    @contextlib.contextmanager
    def watched(stream, **variables):
        for name, value in {"TERM": "xterm", "NO_COLOR": "", **variables}.items():
            monkeypatch.setenv(name, value)
        with (
            contextlib.redirect_stdout(stream),
            contextlib.redirect_stderr(stream),
            contextlib.closing(Console()) as console,
            contextlib.closing(MadeUpRun(tmp_path, follower=console.follow)) as run,
        ):
            yield console, run.start()

    monkeypatch.setattr(console_module, "_REDRAW_EVERY_S", 0)
    return watched


def test_the_view_stays_below_all_output_and_erases_none_of_it(watched):
    terminal = Terminal()
    with watched(terminal) as (console, run):
        run.kill(1).start().add("recovered", seconds=6.5).add("checkpoint", name="best", metrics={}, bytes=2048)
        run.train(range(4), lambda step: {"loss": 0.25, "\x1b[2J" + "幅" * 39: 1})
        for number in range(30):
            console.show("rank 0", Output("stdout", f"line {number}", False))
            console.show("rank 1", Output("stderr", f"{number}%", True))
            console.refresh()
        print("from a callback,\nin", end="")
        console.refresh()
        print(" parts")
        console.refresh()
        terminal.write("from a library\n")
        run.train([4])
        console.refresh()
        *_, bar, state, metrics, checkpoint, restarts = terminal.lines
        assert (bar, metrics) == ("[rank 1] 29%", "  loss=0.2")
        assert state.startswith("training")
        assert "2 workers on 2 hosts, 5 reports since the restart" in state
        assert checkpoint.startswith("  best (2.0 KiB)")
        assert restarts == "  1 restart, recovered in 6.5 s: Rank 1 on node1 was killed by SIGKILL."
        console.close()
        assert sys.stdout is terminal
    assert terminal.lines[-5:] == [
        "[rank 0] line 28",
        "[rank 0] line 29",
        "from a callback,",
        "in parts",
        "from a library",
    ]


def test_the_view_does_not_show_through_lines_that_come_by_tee():
    terminal, (reader, writer) = Terminal(), os.pipe()
    with (
        open(reader) as tee,
        open(writer, "w", buffering=1) as pipe,
        contextlib.redirect_stdout(pipe),
        contextlib.redirect_stderr(terminal),
        contextlib.closing(Footer()) as footer,
    ):
        footer.draw(["training  1.5 s"])
        print("first\nsecond")
        footer.draw(["training  1.6 s"])
        terminal.write(tee.readline() + tee.readline())
        eventually(lambda: footer.draw(["training  1.7 s"]) or footer.is_drawn)
        assert terminal.lines == ["first", "second", "training  1.7 s"]


def test_a_job_in_the_background_draws_nothing():
    job = f"{sys.executable} -c 'import sys, {Footer.__module__} as s; s.Footer().draw(sys.argv[1:])'"
    script = f"set -m; {job} front; {job} back & wait"
    ours, theirs = os.openpty()
    subprocess.run(["setsid", "-cw", "bash", "-c", script], stdin=theirs, stdout=theirs, stderr=theirs, check=True)
    drawn = os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert (b"\nfront" in drawn, b"\nback" in drawn) == (True, False)


def test_a_line_may_colour_itself_but_cannot_steer_the_terminal(watched):
    terminal = Terminal()
    with watched(terminal) as (console, _):
        console.show("rank 0", Output("stdout", "\x1b[31mred\x1b(B", False))
        console.show("rank 1", Output("stdout", "\x1b[H\x1b[2J\x1bc\x1b]0;title\x07plain", False))
        console.notify("node\x1b[2J1 is slow")
    assert terminal.lines == ["[rank 0] red", "[rank 1] plain", "trainwire: node1 is slow"]
    assert [terminal.screen.buffer[row][9].fg for row in (0, 1)] == ["red", "default"]
    assert terminal.screen.title == ""


def test_a_pipe_gets_a_line_as_it_is_and_may_be_closed(watched):
    pipe, line = io.StringIO(), Output("stdout", "a\0\x1b[2Jb", False)
    with watched(pipe) as (console, _):
        console.show("rank 0", line)
        assert pipe.getvalue() == f"[rank 0] {line.text}\n"
        pipe.close()
        console.show("rank 0", line)


@pytest.mark.parametrize(("no_color", "colours"), [("", {"default", "cyan"}), ("1", {"default"})])
def test_no_color_is_honoured(watched, no_color, colours):
    terminal = Terminal()
    with watched(terminal, NO_COLOR=no_color):
        assert terminal.lines[0].startswith("training")
        assert {cell.fg for row in terminal.screen.buffer.values() for cell in row.values()} == colours


@pytest.mark.parametrize(
    ("verbosity", "said"),
    [
        ("quiet", {"[rank 0] hello", "killed by SIGKILL"}),
        ("normal", {"[rank 0] hello", "a notice", "2 reports (1.0/s), loss=0.5"}),
        ("verbose", {"[rank 0] hello", "a notice", "2 reports (1.0/s), loss=0.5", "rank 0 reported loss=1", "cuda:0"}),
    ],
)
def test_a_pipe_gets_plain_lines_as_many_as_were_asked_for(watched, monkeypatch, verbosity, said):
    monkeypatch.setattr(console_module, "_PROGRESS_EVERY_S", 0)
    pipe = io.StringIO()
    with watched(pipe, TRAINWIRE_VERBOSITY=verbosity) as (console, run):
        run.train([0])
        console.refresh()
        run.train([1])
        console.show("rank 0", Output("stdout", "hello", False))
        console.notify("a notice")
        console.refresh()
        run.kill(1)
    everything = said | {"a notice", "killed by SIGKILL", "rank 0 reported loss=1", "cuda:0", "\x1b"}
    assert {text for text in everything if text in pipe.getvalue()} == said
    assert pipe.getvalue().count("2 reports") <= 1


def test_quiet_output_keeps_warnings(watched):
    pipe = io.StringIO()
    with watched(pipe, TRAINWIRE_VERBOSITY="quiet") as (_, run):
        run.add("notice", text="warning: best is damaged").add("notice", text="restarting")
    assert pipe.getvalue() == "trainwire: warning: best is damaged\n"


def test_a_misspelt_verbosity_is_refused(monkeypatch):
    monkeypatch.setenv("TRAINWIRE_VERBOSITY", "quite")
    with pytest.raises(ValueError, match="Did you mean 'quiet'"):
        Console()
