"""In each Python below a command of `trainwire run`: finds out whether it is a rank, and then joins the run.

A rank takes a whole session if it can import the agent's trainwire. Any other is watched as under `exec`.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from . import _trainwire_launchers as launchers
from . import _trainwire_watch as watch
from ._trainwire_hooks import when_imported
from ._trainwire_trainers import FOLLOW_VARIABLE, follow_trainers

AGENT_VARIABLE = "TRAINWIRE_COMMAND_AGENT"
_OUR_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_SESSION_S = 120.0
MAX_DESCRIPTORS = 253  # Linux's limit for one message
MORE_FOLLOW = b"+"
_LASTING_S = 10.0

join_on_demand: Callable[[], None] | None = None  # for trainwire's own calls in a process that is no rank yet


class AgentHere(NamedTuple):
    outputs: list[int]  # the inodes of the command's standard output and error
    python: str  # its cache tag
    search_path: list[str]  # the folders that hold trainwire and its libraries


def find_rank() -> None:
    global join_on_demand
    if os.environ.get(watch.CLAIM_VARIABLE, str(os.getpid())) != str(os.getpid()):
        return  # a worker has started it. One that has replaced itself keeps its id
    hosts = launchers.read_hosts()
    process = _PossibleRank(hosts)
    offer = os.environ.get(launchers.OFFERED_VARIABLE)
    if offer != launchers.UNCERTAIN and (place := _place_from_launcher()):
        process.begin_below_launcher(*place)
    else:
        launchers.give_hosts_to_launchers(hosts)
        join_on_demand = process.join_on_demand
        for name in ("lightning.fabric", "lightning_fabric"):
            when_imported(name, lambda _: process.leave_launching_to_lightning())
        when_imported("pdb", process.join_at_breakpoint)
    if os.environ.get(FOLLOW_VARIABLE) == "1":
        follow_trainers(process.join_if_alone)
    when_imported("torch.distributed", lambda dist: watch.on_default_group(dist, process.hear_group))
    # PyTorch itself may be half imported now.
    when_imported("torch.optim", lambda _: when_imported("torch.compiler", process.follow_steps))


def _place_from_launcher() -> tuple[int, int] | None:
    with contextlib.suppress(KeyError, ValueError):
        return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if "LOCAL_RANK" in os.environ else None
    return None


def _local_size() -> int:
    """0 where no launcher says."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 0)


class _PossibleRank:
    def __init__(self, hosts: launchers.CommandHosts) -> None:
        self._hosts = hosts
        self._has_joined = self._is_in_world = self._has_told_all = False
        self._cause = ""  # of being alone, where that is known before the first step
        self._alone_since: float | None = None

    def begin_below_launcher(self, rank: int, size: int) -> None:
        if "TORCHELASTIC_RUN_ID" in os.environ and watch.CLAIM_VARIABLE not in os.environ:
            own = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))  # torchrun counts only its own
            os.environ["TORCHELASTIC_RESTART_COUNT"] = str(own + self._hosts.restarts)
        if self._spans_hosts(size):
            self._join(rank, size, has_group=False)
        else:
            os.environ[watch.CLAIM_VARIABLE], self._cause = str(os.getpid()), "launcher"

    def hear_group(self, group: Any) -> None:
        if self._cause != "launcher" and self._spans_hosts(group.size()) and not self._has_met_on_loopback():
            self._is_in_world = True
            self._join(group.rank(), group.size(), has_group=True)
        else:
            self._cause = self._cause or "group"
            self._tell_alone(is_lasting=False)

    def join_on_demand(self) -> None:
        if self._hosts.size == 1 or launchers.OFFERED_VARIABLE in os.environ:
            self._join(self._hosts.rank, self._hosts.size, has_group=False)

    def join_if_alone(self) -> None:
        """A pool's processes come and go, and are killed when it closes."""
        if self._hosts.size == 1 and not getattr(sys.modules.get("multiprocessing"), "parent_process", lambda: None)():
            self.join_on_demand()

    def join_at_breakpoint(self, pdb: Any) -> None:
        """Without a session, nobody would see the prompt or could answer it."""
        set_trace = pdb.Pdb.set_trace

        def join_and_trace(debugger: Any, frame: Any = None, **more: Any) -> None:
            if not self._has_joined:
                if self._hosts.size > 1 and max(self._hosts.workers) > 1:
                    print("trainwire: going on past a breakpoint, since this process is no rank yet", file=sys.stderr)
                    return
                self._join(self._hosts.rank, self._hosts.size, has_group=False)
                pdb.Pdb.__init__(debugger)
            set_trace(debugger, frame or sys._getframe(1), **more)

        pdb.Pdb.set_trace = join_and_trace

    def leave_launching_to_lightning(self) -> None:
        """With a local rank or as one of Slurm's tasks, it would take its further workers for started."""
        if not self._has_joined:
            launchers.forget_offer()
            os.environ.pop("SLURM_NTASKS", None)

    def follow_steps(self, compiler: Any) -> None:
        def hear_step(*_: object) -> None:
            if not compiler.is_compiling() and not (self._is_in_world or self._has_told_all):
                self._hear_step()

        with contextlib.suppress(AttributeError, KeyError):
            sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(hear_step)

    def _hear_step(self) -> None:
        if self._hosts.size == 1:
            self._is_in_world = True
            self.join_if_alone()
        elif self._alone_since is None:
            self._alone_since, self._cause = time.monotonic(), self._cause or self._why_no_group()
            self._tell_alone(is_lasting=False)
        elif time.monotonic() - self._alone_since >= _LASTING_S:
            self._has_told_all = True
            self._tell_alone(is_lasting=True)

    def _why_no_group(self) -> str:
        """Empty for a launcher's rank, since those may be meant to work apart."""
        state = getattr(getattr(sys.modules.get("accelerate.state"), "PartialState", None), "_shared_state", {})
        if _place_from_launcher() and state.get("num_processes") == 1:
            return "accelerate"
        if launchers.OFFERED_VARIABLE in os.environ:
            return "no-group"
        return "" if self._has_joined else "no-rank"

    def _has_met_on_loopback(self) -> bool:
        """As a script for one machine does. Through tunnels, the run's own address is on loopback too."""
        with contextlib.suppress(AttributeError, RuntimeError, ValueError):
            store = sys.modules["torch.distributed.distributed_c10d"]._get_default_store()
            while hasattr(store, "underlying_store"):
                store = store.underlying_store
            is_loopback = store.host in ("localhost", "::1") or store.host.startswith("127.")
            return bool(self._hosts.size > 1 and is_loopback and store.host != self._hosts.address)
        return False

    def _spans_hosts(self, size: int) -> bool:
        is_offered = os.environ.get(launchers.OFFERED_VARIABLE) == launchers.UNCERTAIN
        return self._hosts.size == 1 or (size >= self._hosts.size and (is_offered or size > _local_size()))

    def _tell_alone(self, is_lasting: bool) -> None:
        fields = {"cause": self._cause, "is_worker": self._has_joined, "is_lasting": is_lasting}
        if self._cause:
            with contextlib.suppress(OSError), watch.call_watcher() as sock:
                sock.sendall(watch.encode("alone", fields))

    def _join(self, rank: int, size: int, has_group: bool) -> None:
        if self._has_joined or threading.current_thread() is not threading.main_thread():
            return
        self._has_joined = True
        os.environ[watch.CLAIM_VARIABLE] = str(os.getpid())
        launchers.forget_torchrun_variables()  # for a launcher that this worker starts
        with contextlib.suppress(OSError):
            agent = AgentHere(*json.loads(os.environ[AGENT_VARIABLE]))
            if adopted := _import_session(agent):
                self._take_session(adopted, agent, {"rank": rank, "size": size, "has_group": has_group})
            else:
                watch.WatchedWorker(size != 1).introduce(rank, size, has_group)

    def _take_session(self, adopted: Any, agent: AgentHere, hello: dict[str, Any]) -> None:
        is_known = os.environ.get(launchers.OFFERED_VARIABLE) != launchers.UNCERTAIN
        local_size = (is_known and _local_size()) or max(hello["size"] // self._hosts.size, 1)
        local_rank = int((is_known and os.environ.get("LOCAL_RANK")) or hello["rank"] % local_size)
        with watch.call_watcher() as sock:
            sock.sendall(watch.encode("hello", {**hello, "dump_fd": 0, "local_place": [local_rank, local_size]}))
            sock.settimeout(_SESSION_S)
            message, fds, _, _ = socket.recv_fds(sock, 1 << 16, MAX_DESCRIPTORS)
            while message == MORE_FOLLOW:
                message, more, _, _ = socket.recv_fds(sock, 1 << 16, MAX_DESCRIPTORS)
                fds += more
            if not fds:
                return
            lasting = [sock.detach()]  # it tells the agent when this process is gone

        def close_in_child() -> None:
            while lasting:
                os.close(lasting.pop())

        os.register_at_fork(after_in_child=close_in_child)
        adopted.begin_session(message, fds, agent.outputs)


def _import_session(agent: AgentHere) -> Any:
    """The agent's trainwire, as in a forked worker. None in another version of Python, or if a library will not do."""
    if sys.implementation.cache_tag != agent.python:
        return None
    own_path = list(sys.path)
    try:
        sys.path[:] = [os.path.dirname(_OUR_PACKAGE), *own_path]
        package = importlib.import_module("trainwire")
        sys.path[:] = [*own_path, *agent.search_path]
        is_ours = os.path.samefile(package.__path__[0], _OUR_PACKAGE)  # the job may have imported another already
        return importlib.import_module("trainwire._agent.worker.adopted") if is_ours else None
    except Exception:
        return None
    finally:
        sys.path[:] = own_path
