"""The nodes of a Slurm allocation. Each has a job step of its own, so that it can end and start again alone."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent import futures
from dataclasses import replace
from typing import Literal

from trainwire._agent.worker.slurm import AS_TASKS_VARIABLE, WARNING_SIGNALS
from trainwire._background import Notify, in_background
from trainwire._errors import ControllerError
from trainwire._hosts import slurm_allocation as slurm
from trainwire._hosts.local import LocalProvider, this_machine
from trainwire._hosts.placement import Cluster, Node, Request, plan
from trainwire._hosts.provider import EngineChoice, Needs
from trainwire._hosts.remote.provider import RemoteProvider, Shares
from trainwire._net.explain.words import listing, printable
from trainwire._run.config import ScalingConfig

_STEPS_AT_ONCE = 32
_PING_S = 0.75
# Slurm signals every step. The driver decides what follows, so the agents must live on.
_TRAP = "trap '' {}".format(" ".join(number.name.removeprefix("SIG") for number in WARNING_SIGNALS))
_REPLACED_BY_STEP = {"SLURM_JOB_NAME", "SLURM_TASKS_PER_NODE"}
_SLINGSHOT = ("SLINGSHOT_VNIS", "SLINGSHOT_DEVICES", "SLINGSHOT_SVC_IDS", "SLINGSHOT_TCS")
_STEP_START_S = 60.0
_STEP_END_S = 1.0


class SlingshotStep:
    """Holds one Slingshot network for all nodes.

    Slurm gives each step a network (a VNI) that no other step is on, and by default none to a step of one node. It
    admits any process of the same user to it. So one idle step spans the nodes, and the agents take its variables.
    """

    def __init__(self) -> None:
        self.variables: dict[str, list[str]] = {}  # by node, as NAME=VALUE
        self._process: subprocess.Popen[str] | None = None
        self._last_words = ""

    def start(self, nodes: Sequence[str], notify: Notify) -> None:
        values = " ".join(f"{name}=${name}" for name in _SLINGSHOT)
        script = f'{_TRAP}; echo "NODE $SLURMD_NODENAME {values}"; read line'
        outlives_a_node = ["--no-kill", "--kill-on-bad-exit=0", "--wait=0"]
        self._process = subprocess.Popen(
            [*slurm.srun(nodes, "trainwire-network", {}), *outlives_a_node, "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env=slurm.srun_environment(),
            start_new_session=True,
        )
        all_heard: futures.Future[None] = futures.Future()
        reading = in_background(self._read, len(nodes), all_heard)
        futures.wait([all_heard, reading], _STEP_START_S, futures.FIRST_COMPLETED)
        if not all_heard.done():
            reason = printable(self._last_words) or f"its step did not start within {_STEP_START_S:g} s"
            notify(f"warning: the nodes have no Slingshot network in common: {reason}")

    def close(self) -> None:
        if (process := self._process) and process.stdin:
            process.stdin.close()
            try:
                process.wait(_STEP_END_S)
            except subprocess.TimeoutExpired:  # it waits for a dead node
                process.terminate()

    def _read(self, count: int, all_heard: futures.Future[None]) -> None:
        assert self._process and self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                match line.split():
                    case ["NODE", node, *pairs]:
                        self.variables[node] = [pair for pair in pairs if not pair.endswith("=")]
                        if len(self.variables) == count:
                            all_heard.set_result(None)
                    case [_, *_]:
                        self._last_words = line.strip()


class SlurmProvider(RemoteProvider):
    decides_size = True
    default_python = sys.executable

    def __init__(self, choice: EngineChoice, needs: Needs, notify: Notify) -> None:
        allocation = choice.allocation
        assert allocation
        super().__init__(dict.fromkeys(allocation.shares, 0), _as_tasks(needs), notify)
        self._allocation = allocation
        self._request: Request | None = None
        self._turns = threading.Semaphore(_STEPS_AT_ONCE)
        self._slurmd_address = functools.cache(_read_slurmd_address)
        self._checked: frozenset[object] = frozenset()
        self._slingshot = SlingshotStep()

    def command(self, host: str) -> Sequence[str]:
        step = slurm.srun([host], "trainwire", self._allocation.shares[host].gres)
        return [*step, "sh", "-c", f'{_TRAP}; exec env "$@" sh', "sh", *self._slingshot.variables.get(host, ())]

    def command_environment(self) -> Mapping[str, str]:
        return slurm.srun_environment()

    def turn_to_log_in(self, host: str) -> threading.Semaphore:
        return self._turns

    def open(self, scaling: ScalingConfig, unspecified: Collection[str] = ()) -> ScalingConfig:
        self._leave_out(scaling, {node: [node] for node in self._slots})
        if "workers" in unspecified and not scaling.workers_per_host:
            usable = replace(self._allocation, shares={node: self._allocation.shares[node] for node in self._slots})
            scaling = usable.fill_in(scaling, unspecified)
            self._shares = Shares(usable.workers_by_node(scaling.num_gpus_per_worker))
            unspecified = ()
        if len(self._slots) > 1 and _has_slingshot():
            self._slingshot.start(list(self._slots), self.notify)
        try:
            scaling = super().open(scaling, unspecified)
        except ControllerError as error:
            raise ControllerError(f"{error}\nTo use this host alone, set TRAINWIRE_ENGINE=local.") from None
        self._request = Request.of(scaling)
        return scaling

    def close(self) -> None:
        super().close()
        self._slingshot.close()

    def look(self) -> Cluster:
        """Slurm never gives a node back to a job, so there is no use in waiting for one that it has taken."""
        failed = frozenset(login for login in self._logins.values() if login.done() and login.exception())
        cluster = super().look()
        if failed - self._checked and self._request and not plan(self._request, cluster.nodes):
            self._checked = failed
            taken, missing = self._taken_nodes(), self._slots.keys() - {node.id for node in cluster.nodes}
            if taken and taken >= missing:
                raise ControllerError(
                    f"Slurm has taken {listing(sorted(taken))} from job {self._allocation.job_id}, and the workers do "
                    "not fit on the rest. Requeue the job, or give the number of workers as a range."
                )
        return cluster

    def ping(self, node: Node) -> Literal["up", "silent", "refused"]:
        """Slurm itself takes minutes to call a node down. A step outlives its slurmd, so a refusal is no proof."""
        if self.is_fresh(node.id):
            return "up"
        try:
            socket.create_connection(self._slurmd_address(node.id), _PING_S).close()
        except (slurm.SlurmError, ValueError):
            return "up"
        except OSError:
            return "silent"
        return "up"

    def _taken_nodes(self) -> set[str]:
        with contextlib.suppress(slurm.SlurmError):
            return self._slots.keys() - slurm.read_allocation(self._allocation.job_id).shares.keys()
        return set()


class OneNodeProvider(LocalProvider):
    """The driver already has the CPUs and GPUs of a job of one node, so only a script's size comes from Slurm."""

    def __init__(self, choice: EngineChoice, needs: Needs, notify: Notify) -> None:
        super().__init__(choice, _as_tasks(needs), notify)

    def open(self, scaling: ScalingConfig, unspecified: Collection[str] = ()) -> ScalingConfig:
        if "workers" not in unspecified:
            return scaling
        gpus = 0
        if os.environ.get("SLURM_GPUS_ON_NODE") or os.environ.get("SLURM_JOB_GPUS"):
            self._node = this_machine(with_gpus=True)
            gpus = int(self._node.total["GPU"])
        return slurm.allocation_of_this_node(gpus).fill_in(scaling, unspecified)


def _as_tasks(needs: Needs) -> Needs:
    """Scripts read the job's variables, such as SLURM_CPUS_PER_TASK, which a step of one task would hide or replace."""
    names = (os.environ.keys() - slurm.srun_environment().keys()) | (os.environ.keys() & _REPLACED_BY_STEP)
    variables = {name: os.environ[name] for name in names}
    variables |= {"SLURM_STEP_NODELIST": os.environ["SLURM_JOB_NODELIST"], AS_TASKS_VARIABLE: "1"}
    return replace(needs, runtime_env={**needs.runtime_env, "env_vars": {**variables, **needs.variables}})


def _has_slingshot() -> bool:
    with contextlib.suppress(slurm.SlurmError):
        return "slingshot" in slurm.field_of(slurm.scontrol("show", "config"), "SwitchType")
    return False


def _read_slurmd_address(node: str) -> tuple[str, int]:
    record = slurm.scontrol("show", "node", node)
    port = slurm.field_of(record, "Port") or slurm.field_of(slurm.scontrol("show", "config"), "SlurmdPort")
    return slurm.field_of(record, "NodeAddr"), int(port)
