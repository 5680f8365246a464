"""Examines a cluster's network with no job: on Ray, or on hosts that each run the doctor."""

from __future__ import annotations

import contextlib
import secrets
from dataclasses import dataclass

import msgspec

from trainwire._config import NetworkConfig
from trainwire._net.explain.examination import render_examination
from trainwire._net.explain.verdict import judge
from trainwire._net.meeting.chair import convene
from trainwire._net.meeting.member import attend
from trainwire._net.meeting.terms import MeetingError, Notify, Terms
from trainwire._net.report import Backend, Record, Report
from trainwire._net.saved import to_json
from trainwire._net.survey import Cluster, add_checkups, survey


class Answer(Record, frozen=True):
    text: str
    can_train: bool


@dataclass(frozen=True)
class Doctor:
    style: str  # "plain", "verbose" or "json"
    backend: Backend | None
    network: NetworkConfig
    notify: Notify

    def examine_ray(self, address: str | None) -> Answer:
        from trainwire._engines.ray_connection import connect_to_ray, require_ray

        require_ray("A Ray address was given")
        connect_to_ray(address)
        from trainwire._control.crew import Crew
        from trainwire._engines.ray_core import RayEngine

        with contextlib.closing(RayEngine(secrets.token_bytes(32), self.notify)) as engine:
            return self.explain(self._measure(Crew(engine, engine.visit_all(), self.notify)))

    def examine_hosts(self, terms: Terms) -> Answer:
        """`terms.note` must hold the style. Rank 0 words the answer, so that a large report need not travel."""
        try:
            if terms.rank:
                return msgspec.msgpack.decode(attend(terms, self.notify), type=Answer)
            with convene(terms, self.notify) as chair:
                report = self._measure(chair)
                answers = {
                    note: _answer(report, note.decode(errors="replace")) for note in {j.note for j in chair.joins}
                }
                encoded = {note: msgspec.msgpack.encode(answer) for note, answer in answers.items()}
                chair.conclude([encoded[join.note] for join in chair.joins])
                return answers[terms.note]
        except MeetingError as error:
            return self.explain(Report(self.backend or "gloo", (), aborted=error.finding))

    def explain(self, report: Report) -> Answer:
        return _answer(report, self.style)

    def _measure(self, cluster: Cluster) -> Report:
        return add_checkups(cluster, survey(cluster, self.backend, tuple(self.network.use), tuple(self.network.avoid)))


def _answer(report: Report, style: str) -> Answer:
    verdict = judge(report)
    text = to_json(verdict) if style == "json" else render_examination(verdict, verbose=style == "verbose")
    return Answer(text, verdict.choice is not None)
