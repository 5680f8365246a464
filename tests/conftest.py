import os

import pytest
from hypothesis import HealthCheck, settings

from tests.lab import Lab, unavailable
from tests.support import require
from trainwire import RunConfig, ScalingConfig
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
        "TRAINWIRE_ENGINE",
        "TRAINWIRE_SECRET",
        "TRAINWIRE_VERBOSITY",
        "OMP_NUM_THREADS",
        "TF_CONFIG",
        "SLURM_",
        "OMPI_",
        "PET_",
        "MASTER_",
        "RANK",
    )
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        del os.environ[name]


@pytest.fixture
def lab():
    require(not unavailable(), unavailable())
    with Lab() as lab:
        yield lab


@pytest.fixture
def fit(tmp_path):
    """Trains on the local engine, in the run directory tmp_path/run."""

    def fit(function, workers=2, config=None, **scaling):
        return TorchTrainer(
            function,
            train_loop_config=config,
            scaling_config=ScalingConfig(num_workers=workers, **scaling),
            run_config=RunConfig("run", tmp_path),
        ).fit()

    return fit
