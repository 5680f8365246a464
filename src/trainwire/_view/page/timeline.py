"""Lays out a run's phases: once to scale, and once with each start-up enlarged."""

from __future__ import annotations

from dataclasses import dataclass

from trainwire._view.state import RECOVER, START, TRAIN, Attempt, Incident, RunState, Span

PHASES = (START, "place", "measure", "import", "connect", TRAIN, RECOVER)
_START_UPS = 12


@dataclass(frozen=True)
class Bar:
    span: Span
    left: float  # per cent
    width: float

    @property
    def style(self) -> str:
        return self.span.phase if self.span.phase in PHASES else START


@dataclass(frozen=True)
class Timeline:
    whole: list[Bar]
    marks: list[tuple[float, Incident]]
    start_ups: list[tuple[Attempt, float, list[Bar]]]  # each with its seconds
    legend: list[str]


def timeline(run: RunState) -> Timeline:
    def bars(spans: list[Span], origin: float, seconds: float) -> list[Bar]:
        return [Bar(span, _share(span.start - origin, seconds), _share(span.seconds, seconds)) for span in spans]

    whole = bars([span for attempt in run.attempts for span in attempt.phases], run.start.time, run.seconds)
    attempts = list(run.attempts)[-_START_UPS:]
    lengths = [sum(span.seconds for span in attempt.start_up) for attempt in attempts]
    return Timeline(
        whole,
        marks=[(_share(incident.time - run.start.time, run.seconds), incident) for incident in run.incidents],
        start_ups=[
            (attempt, seconds, bars(attempt.start_up, attempt.phases[0].start, max(lengths)))
            for attempt, seconds in zip(attempts, lengths, strict=True)
        ],
        legend=[phase for phase in PHASES if any(bar.style == phase for bar in whole)],
    )


def _share(part: float, whole: float) -> float:
    return 100 * part / whole if whole else 0.0
