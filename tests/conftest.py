import pytest
from helpers import local_cluster
from hypothesis import HealthCheck, settings

from dkcode import tuning

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture
def tune(monkeypatch):
    """Change names of dkcode.tuning for one test, in this process: tune(BLOCK_BYTES=1000)."""

    def change(**values):
        for name, value in values.items():
            monkeypatch.setattr(tuning, name, value)

    return change


@pytest.fixture(autouse=True)
def quick_retries(tune):
    tune(READ_RETRY_PAUSES=(0.001,) * 3)


@pytest.fixture(scope="session")
def two_workers():
    with local_cluster(2) as client:
        yield client


@pytest.fixture
def cluster(two_workers):
    """Two worker processes, as the active scheduler for one test."""
    import dask

    with dask.config.set(scheduler=two_workers):
        yield two_workers


@pytest.fixture
def lazy_memmaps(tune):
    """Treat small memmaps as large ones are treated."""
    tune(SMALL_MEMMAP_BYTES=0)
