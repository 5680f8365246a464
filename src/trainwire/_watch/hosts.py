"""The first host's questions to every host's watcher."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence

from trainwire._agent.worker.heartbeat import StackDump
from trainwire._net.explain.verdict import NetworkVerdict
from trainwire._net.explain.words import Names
from trainwire._net.messages import Reply, Request
from trainwire._net.survey import Contact
from trainwire._net.timing import broken_links, describe_broken
from trainwire._watch.messages import Examine, Examined, Frame, WatchConnection

_EXAMINE_S = 3.0
_PROBE_S = 15.0


class SilentHostError(Exception):
    pass


class Hosts:
    """Also a `Cluster`, for a thread that checks the links."""

    contacts: Sequence[Contact] = ()

    def __init__(self, connections: Sequence[WatchConnection], verdict: NetworkVerdict) -> None:
        self.connections = connections
        self.names = Names(verdict.report.hosts)
        self._verdict = verdict
        self._loop = asyncio.get_running_loop()
        self._unanswered: list[list[asyncio.Future[Frame]]] = [[] for _ in connections]

    def hear_answer(self, host: int, frame: Frame) -> None:
        """A host answers in order, however late."""
        if self._unanswered[host] and not (answer := self._unanswered[host].pop(0)).done():
            answer.set_result(frame)

    async def examine(self, pids: Mapping[int, Sequence[int]]) -> dict[tuple[int, int], StackDump]:
        """By host and process. A host that does not answer is left out."""
        answers = await self._ask({host: Examine(tuple(group)) for host, group in pids.items()}, _EXAMINE_S)
        return {
            (host, pid): finding
            for host, answer in answers.items()
            if isinstance(answer, Examined)
            for pid, finding in answer.findings.items()
        }

    async def check_links(self) -> str:
        """What is broken, if anything."""
        report, choice = self._verdict.report, self._verdict.choice
        assert choice
        try:
            broken = await asyncio.to_thread(broken_links, self, report, choice)
        except SilentHostError as error:
            return str(error)
        return describe_broken(broken, self.names)

    def exchange(self, requests: Mapping[int, Request]) -> Mapping[int, Reply]:
        answers = asyncio.run_coroutine_threadsafe(self._ask(requests, _PROBE_S), self._loop).result()
        replies = {host: answer for host, answer in answers.items() if isinstance(answer, Reply)}
        if silent := requests.keys() - replies.keys():
            raise SilentHostError(f"{self.names[0]} no longer hears from {self.names.of(silent)}")
        return replies

    async def _ask(self, questions: Mapping[int, Frame], seconds: float) -> dict[int, Frame]:
        answers: dict[int, asyncio.Future[Frame]] = {host: self._loop.create_future() for host in questions}
        for host, question in questions.items():
            self._unanswered[host].append(answers[host])
            self.connections[host].send(question)
        if answers:
            await asyncio.wait(answers.values(), timeout=seconds)
        return {host: answer.result() for host, answer in answers.items() if not answer.cancel()}
