"""What every way into trainwire does with a report: go ahead, try with a warning, or stop."""

from __future__ import annotations

from dataclasses import dataclass

from trainwire._errors import NetworkError
from trainwire._net.choose import Choice, choose
from trainwire._net.explain.advice import advise
from trainwire._net.explain.collectives import has_failed
from trainwire._net.explain.diagnose import Diagnosis, diagnose
from trainwire._net.explain.render import describe_choice, render_diagnosis, render_warning
from trainwire._net.explain.words import count
from trainwire._net.report import Finding, Report


@dataclass(frozen=True)
class NetworkVerdict:
    report: Report
    choice: Choice | None
    diagnosis: Diagnosis
    advice: tuple[Finding, ...]

    @property
    def can_train(self) -> bool:
        return self.choice is not None and not has_failed(self.report.collectives)

    @property
    def headline(self) -> str:
        if self.choice is None:
            return f"Cannot train: {self.diagnosis.findings[0].headline}."
        lead = "May train" if self.choice.one_way else "Can train"
        if self.report.nccl_failure:
            lead += " with Gloo only"
        if not self.can_train:
            lead = "Cannot train, since the check failed"
        return f"{lead}: {count(len(self.report.hosts), 'host')}, {describe_choice(self.report, self.choice)}."

    def error(self) -> NetworkError:
        return NetworkError(
            render_diagnosis(self.report, self.diagnosis, "Cannot train"), self.diagnosis.findings[0].code
        )

    def connect_error(self) -> str:
        """What to say if a job that is only tried does not start. Empty for any other."""
        return str(self.error()) if self.choice and self.choice.one_way else ""

    def warnings(self) -> list[str]:
        texts = [render_warning(self.report, finding) for finding in self.advice]
        if self.choice and self.choice.one_way:
            texts.insert(0, render_diagnosis(self.report, self.diagnosis, "Warning, the job may not start"))
        return texts


def judge(report: Report) -> NetworkVerdict:
    choice = choose(report)
    diagnosis = Diagnosis(()) if choice and not choice.one_way else diagnose(report)
    return NetworkVerdict(report, choice, diagnosis, tuple(advise(report, choice)))
