import pytest
from helpers import local_cluster
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("dkcode.tuning_io.READ_RETRY_PAUSES", (0.001,) * 3)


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
def lazy_memmaps(monkeypatch):
    """Treat small memmaps as large ones are treated."""
    monkeypatch.setattr("dkcode.tuning_io.SMALL_MEMMAP_BYTES", 0)
