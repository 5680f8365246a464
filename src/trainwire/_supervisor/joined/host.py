"""What one host's command asks for, and tells the others."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
import re
import secrets
import zlib

from trainwire._agent.protocol.requests import HostFacts
from trainwire._agent.resources import count_xpus
from trainwire._agent.stdio import describe_host
from trainwire._agent.worker.jobs import Job
from trainwire._hosts.joined.agent import OwnSetup
from trainwire._hosts.joined.messages import MAX_WORKERS_ON_HOST, RunHello, RunId
from trainwire._hosts.launchers.job import ANY_RANK, Rendezvous, whole_number
from trainwire._hosts.launchers.joined import HostGroup
from trainwire._hosts.provider import workers_on_host
from trainwire._run.config import RENDEZVOUS_TIMEOUT_S, RunConfig, ScalingConfig
from trainwire._run.config.checks import spell
from trainwire._supervisor.context import Inputs
from trainwire._supervisor.project.sending import code_checksums

TO_RUN_ALONE = "For a run on each host alone, set TRAINWIRE_ENGINE=local."


@dataclasses.dataclass(frozen=True)
class HostCommand:
    group: HostGroup
    identity: str  # what tells this job from another: the script and its arguments
    job: Job | None  # None: the script is not here, and comes from host 0
    scaling: ScalingConfig
    config: RunConfig
    inputs: Inputs

    @property
    def timeout_s(self) -> float:
        return self.scaling.placement_timeout_s or RENDEZVOUS_TIMEOUT_S

    @property
    def rendezvous(self) -> Rendezvous:
        group, advice = self.group, "Start the same command on every host, and let that port through."
        return Rendezvous(
            group.size,
            ANY_RANK if group.rank is None else group.rank,
            (group.address,),
            group.port,
            self.timeout_s,
            spell("placement_timeout_s"),
            job=group.job,
            enough=group.enough,
            how_to_start=f"{advice} {TO_RUN_ALONE}" if group.source else advice,
            noun="host",
            keeps_port=True,
            may_return=group.may_return,
            secret=group.secret,
        )

    @property
    def _digest(self) -> str:
        return hashlib.sha256(os.fsencode(self.identity)).hexdigest()

    @functools.cached_property
    def _code(self) -> dict[str, int]:
        return code_checksums(self.job.script_folder) if self.job and self.group.size > 1 else {}

    def code_unlike(self, hello: RunHello) -> list[str]:
        """The files that both hosts have, in different versions."""
        return [name for name, own in self._code.items() if hello.code.get(_checksum(name), own) != own]

    def name_of(self, run: RunId) -> str:
        """A platform's job may run several commands, and none must resume from another's checkpoint."""
        if self.config.name or not self.group.names_run:
            return self.config.name or run.name
        job = re.sub(r"[^\w.-]+", "-", self.group.job)[:150].lstrip(".")
        return f"{job}-{self._digest[:6]}"

    def own_setup(self, job: Job | None) -> OwnSetup:
        return OwnSetup(
            job,
            self.config.worker_runtime_env.get("env_vars") or {},
            sees_all_gpus=bool(self.group.workers) and "gpus" in self.inputs.unspecified,
            metadata=self.inputs.metadata,
            storage_path=self.config.storage_path,
        )

    def hello(self, rendezvous: Rendezvous) -> RunHello:
        group, facts = self.group, describe_host(variables=self.config.worker_runtime_env.get("env_vars"))
        is_open = "workers" in self.inputs.unspecified and not self.scaling.workers_per_host
        return RunHello(
            size=rendezvous.size,
            rank=rendezvous.rank,
            job=rendezvous.job,
            name=facts.name,
            process=secrets.token_hex(8),
            command="" if group.is_asked_for else self._digest,
            facts=facts,
            slots=_slots(group.workers, facts) if is_open else 0,
            has_job=bool(self.job),
            code={_checksum(name): checksum for name, checksum in self._code.items()},
        )


def _checksum(name: str) -> int:
    return zlib.crc32(os.fsencode(name))


def _slots(workers: str, facts: HostFacts) -> int:
    """0: as many as suit the host."""
    word = workers.strip().lower()
    if word == "xpu" or (word == "auto" and not facts.gpus):
        if xpus := count_xpus():
            return xpus
        if word == "xpu":
            raise ValueError("--nproc-per-node is xpu, but PyTorch finds no XPU on this host.")
    count = workers_on_host(word, len(facts.gpus), facts.cpus)
    return whole_number(str(count), "--nproc-per-node", 1, MAX_WORKERS_ON_HOST) if word else 0
