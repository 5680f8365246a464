"""What the driver's own terminal says of a run, beside its notices and the workers' output."""

from __future__ import annotations

from trainwire._net.explain.words import count
from trainwire._view import events, words
from trainwire._view.colour import Palette
from trainwire._view.state import RunState


def panel(run: RunState, width: int, palette: Palette) -> list[str]:
    state = words.one_line(words.activity(run), width)
    rest = f"  {words.duration(run.seconds)}, {words.size_of_run(run)}, {words.progress(run)}"
    lines = [palette.state(run.state, state) + words.one_line(rest, width - len(state))]
    if run.leader and run.leader.metrics:
        lines.append(words.one_line(f"  {words.metrics(run.leader.metrics, 12)}", width))
    if run.steps and not run.stuck:
        lines.append(palette.faint(words.one_line(f"  {words.step(run.steps)}", width)))
    if saved := run.last_checkpoint:
        lines.append(palette.faint(words.one_line(f"  {words.checkpoint(saved)}, {words.ago(saved.time)}", width)))
    if run.incidents:
        last = run.last_failure or run.incidents[-1]
        text = f"  {count(run.attempt.number, 'restart')}, {words.recovery(run, last)}: {last.summary}"
        lines.append(palette.warning(words.one_line(text, width)))
    return lines


def progress_line(run: RunState) -> str:
    """The panel, for where nothing can be redrawn."""
    parts = [words.duration(run.seconds), words.progress(run), words.metrics(run.leader.metrics) if run.leader else ""]
    parts += [run.last_checkpoint.name] if run.last_checkpoint else []
    parts += [count(run.attempt.number, "restart")] if run.attempt.number else []
    return words.one_line(", ".join(filter(None, parts)))


def last_line(run: RunState) -> str:
    """Of a run that has finished. An upper bound on goodput says little unless there was a restart."""
    line = f"finished in {progress_line(run) if run.leader else words.duration(run.seconds)}"
    return f"{line}; goodput {words.goodput(run)}" if run.goodput.is_exact or run.attempt.number else line


def detail(run: RunState, event: events.Event) -> str:
    """What verbose output adds for an event that has been applied, if anything."""
    match event:
        case events.Phase():
            return f"{words.activity(run)}, after {words.duration(run.seconds)}"
        case events.WorkerPlaced():
            place = ", ".join(filter(None, [event.host, *event.addresses, event.device]))
            return f"rank {event.rank} is on {place}"
        case events.Report() if run.leader and event.rank == run.leader.rank:
            return f"rank {event.rank} reported {words.metrics(event.metrics, 50)}"
        case events.Checkpoint():
            return f"saved {words.checkpoint(event)}"
        case events.CheckpointRemoved():
            return f"removed {event.name} ({event.reason})"
    return ""


def alarm(event: events.Event) -> str:
    """What even quiet output says of an event, if anything."""
    match event:
        case events.Failure():
            return event.summary
        case events.Stall() | events.Straggler() | events.Slow() | events.Stuck() | events.Unstuck():
            return event.text
        case events.Notice() if event.is_warning:
            return event.text
    return ""
