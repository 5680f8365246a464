"""What the driver tells hosts and workers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainwire._agent.protocol.events import JobCheckpoint
from trainwire._agent.protocol.requests import StartWorkers, WorkerPlace
from trainwire._agent.worker.edits import ProjectFiles
from trainwire._boot import _trainwire_hooks, _trainwire_nccl, _trainwire_torch
from trainwire._net.pin import OFF_PROXY, Pin, tf_config
from trainwire._net.ports import preload_variables, rules_variable, tunnel_variable
from trainwire._net.report import Backend

START_TIMEOUT_S = 1800.0
# Holds the TF_CONFIG that was measured, so that `connect()` can tell whether the script has set another.
DONE_VARIABLE = "TRAINWIRE_CONNECTED"


def gpu_variables(listed: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Those that show a process only these GPUs. ROCm obeys CUDA's variable unless one of its own is set."""
    has_rocms = "HIP_VISIBLE_DEVICES" in environ or "ROCR_VISIBLE_DEVICES" in environ
    return {"CUDA_VISIBLE_DEVICES": listed, **({"HIP_VISIBLE_DEVICES": listed} if has_rocms else {})}


@dataclass(frozen=True)
class JobInputs:
    """The user's objects that a host's workers get beside the job."""

    storage: bytes  # a pickled `Place`: loading a remote one imports pyarrow
    metadata: dict[str, Any]
    shards: dict[int, dict[str, bytes]] = field(default_factory=dict)  # pickled, by rank and dataset
    project_files: ProjectFiles = field(default_factory=ProjectFiles)


@dataclass(frozen=True)
class WorkerSpec(WorkerPlace):
    run_name: str
    run_path: str
    run_id: str  # of this call of fit(); empty where hosts have joined without a secret
    staging: str  # empty where this host does not see the run directory
    resume_from: str
    storage: bytes
    metadata: dict[str, Any]
    shards: dict[str, bytes]
    project_files: ProjectFiles
    job_checkpoint: JobCheckpoint | None
    state_key: bytes = field(repr=False)  # signs state that hosts send each other; empty without a secret

    @classmethod
    def of(cls, place: WorkerPlace, request: StartWorkers, inputs: JobInputs) -> WorkerSpec:
        return cls(
            **vars(place),
            run_name=os.fsdecode(request.run_name),
            run_path=os.fsdecode(request.run_path),
            run_id=request.run_id,
            staging=os.fsdecode(request.staging),
            resume_from=os.fsdecode(request.resume_from),
            storage=inputs.storage,
            metadata=inputs.metadata,
            shards=inputs.shards.get(place.rank, {}),
            project_files=inputs.project_files,
            job_checkpoint=request.job_checkpoint,
            state_key=request.state_key,
        )

    def hide_other_gpus(self) -> None:
        """Call it in the worker, before CUDA starts."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")  # unset where workers see all of their host's GPUs
        own = [listed.split(",")[index] if listed else str(index) for index in self.gpus]
        os.environ.update(gpu_variables(",".join(own), os.environ))

    def variables(self) -> dict[str, str]:
        """torchrun's variables, TensorFlow's, and the pin. Call it in the worker."""
        numbers = {
            "RANK": self.rank,
            "ROLE_RANK": self.rank,
            "WORLD_SIZE": self.world_size,
            "ROLE_WORLD_SIZE": self.world_size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_world_size,
            "NODE_RANK": self.node_rank,
            "GROUP_RANK": self.node_rank,
            "GROUP_WORLD_SIZE": self.node_count,
            "MASTER_PORT": self.store_port,
            "TORCHELASTIC_RESTART_COUNT": self.attempt,
            "TORCHELASTIC_MAX_RESTARTS": self.max_restarts,
        }
        names = {"MASTER_ADDR": self.store_ip, "ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": self.run_name}
        if config := tf_config_of(self):
            threads = os.environ.get("TF_NUM_INTRAOP_THREADS") or os.environ["OMP_NUM_THREADS"]
            names |= {"TF_CONFIG": config, "TF_NUM_INTRAOP_THREADS": threads, **OFF_PROXY}
        return (
            {name: str(number) for name, number in numbers.items()}
            | names
            | inherited_variables(self.pin, config, self.connect_error)
        )


def tf_config_of(place: WorkerPlace) -> str:
    return tf_config({"worker": list(place.servers)}, "worker", place.rank) if place.servers else ""


class Framework:
    """A framework's part in a run. It is pickled, and holding it must not import the framework.

    As it stands, it gives plain workers that are not connected to each other.
    """

    preload = ""
    has_store = False
    can_be_checked = False  # the check before training runs on its back end
    writes_tf_config = False

    def backend(self, use_gpu: bool, shares_gpu: bool) -> Backend | None:
        """None: the network is not measured."""
        return None

    def needed_module(self) -> str:
        """What a host's Python must be able to import."""
        return ""

    def default_threads(self, workers_on_host: int) -> int | None:
        """None: as many as the host has room for. 0: the job decides."""
        return None

    def prepare(self, spec: WorkerSpec, store_fd: int | None) -> None:
        """In each worker, before the user's modules are imported. One worker gets the store's listening socket."""

    def connect(self, spec: WorkerSpec, store_fd: int | None) -> None:
        """After those imports, and before the user's function or script."""

    def disconnect(self) -> None:
        """In each worker, once all have finished."""

    def blames_peer(self, error: BaseException) -> bool:
        """Whether the error is what a worker sees when another has died."""
        return False

    def count_collectives(self) -> int | None:
        """How many this worker has begun. Each report asks, so it must be quick."""
        return None


def inherited_variables(
    pin: Pin, measured_tf_config: str, connect_error: str = "", environ: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """Those that carry a pin into a process, and into every Python that it starts.

    With a `connect_error`, a process whose first Gloo group does not form in time prints it and exits.
    """
    variables = {**pin.variables, DONE_VARIABLE: measured_tf_config}
    if confinement := pin.confinement:
        variables |= rules_variable(confinement.ips, confinement.ports, confinement.detours)
        variables |= preload_variables(environ)
    if pin.tunnelled:
        variables |= tunnel_variable(pin.ips[0], pin.tunnelled) | preload_variables(environ)
    if pin.expects_fabric:
        variables[_trainwire_nccl.FABRIC_VARIABLE] = "1"
    if connect_error:
        variables[_trainwire_torch.CONNECT_ERROR_VARIABLE] = connect_error
    if interfaces := pin.variables.get("GLOO_SOCKET_IFNAME"):
        variables[_trainwire_torch.GLOO_VARIABLE] = f"{interfaces}={','.join(pin.ips)}"
    if pin.ips:
        variables[_trainwire_hooks.ADDRESS_VARIABLE] = pin.ips[0]
        search_path = [os.path.dirname(_trainwire_hooks.__file__), environ.get("PYTHONPATH", "")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    return variables
