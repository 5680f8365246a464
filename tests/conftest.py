import importlib.util
import os
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from tests.lab import Lab, unavailable
from tests.support import require
from trainwire import RunConfig, ScalingConfig
from trainwire._supervisor.trainer import Trainer
from trainwire.torch import TorchTrainer

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    """The developer's own cluster and settings must not reach the tests."""
    prefixes = (
        "RAY_",
        "GLOO_",
        "NCCL_",
        "TRAINWIRE_NET",
        "TRAINWIRE_PORT",
        "TRAINWIRE_OUTSIDE",
        "TRAINWIRE_DEBUG",
        "TRAINWIRE_ENGINE",
        "TRAINWIRE_FAST_DDP",
        "TRAINWIRE_COMPRESS",
        "TRAINWIRE_SYNC_EVERY",
        "TRAINWIRE_HOSTS",
        "TRAINWIRE_SECRET",
        "TRAINWIRE_VERBOSITY",
        "OMP_NUM_THREADS",
        "TF_CONFIG",
        "SLURM_",
        "OMPI_",
        "PET_",
        "SKYPILOT_",
        "SM_",
        "TRAINING_JOB_NAME",
        "JOB_COMPLETION_INDEX",
        "NODE_RANK",
        "PMI_",
        "PMIX_",
        "PBS_",
        "LSB_",
        "LSF_",
        "JSM_",
        "PALS_",
        "WORLD_SIZE",
        "MASTER_",
        "RANK",
    )
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        del os.environ[name]
    os.environ["RAY_TMPDIR"] = tempfile.mkdtemp(prefix="no-ray-")  # or a cluster that runs here would be found
    # A shell's background job ignores Ctrl-C, and so would every process that a test sends it to.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def lab():
    require(not unavailable(), unavailable())
    with Lab() as lab:
        yield lab


def fitter(trainer, tmp_path):
    def fit(function, workers=2, config=None, run=None, **scaling):
        return trainer(
            function,
            train_loop_config=config,
            scaling_config=ScalingConfig(num_workers=workers, **scaling),
            run_config=RunConfig("run", tmp_path, **(run or {})),
        ).fit()

    return fit


@pytest.fixture
def fit(tmp_path):
    """Trains with PyTorch on the local engine, in the run directory tmp_path/run."""
    require(importlib.util.find_spec("torch"), "needs PyTorch")
    return fitter(TorchTrainer, tmp_path)


@pytest.fixture
def plain_fit(tmp_path):
    """The same with no framework, which saves seconds."""
    return fitter(Trainer, tmp_path)
