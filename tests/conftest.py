from contextlib import ExitStack
from unittest import mock

import pytest
from helpers import local_cluster
from hypothesis import HealthCheck, settings

from dkcode import tuning

_UNTUNED = dict(vars(tuning))

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def tuned(**values):
    """A context in which names of dkcode.tuning have other values, in this process."""
    return mock.patch.multiple(tuning, **values)


@pytest.fixture
def tune():
    """The same for the rest of a test: tune(BLOCK_BYTES=1000)."""
    with ExitStack() as stack:
        yield lambda **values: stack.enter_context(tuned(**values))


@pytest.fixture
def tune_workers(two_workers):
    """Give the workers the numbers that this process has now, as they train on the sample."""

    def give(values):
        from dkcode import tuning

        vars(tuning).update(values)

    def copy():
        now = vars(tuning)
        changed = [name for name, value in _UNTUNED.items() if now[name] is not value]
        two_workers.run(give, {name: now[name] for name in changed})
        given.extend(changed)

    given = []
    yield copy
    two_workers.run(give, {name: _UNTUNED[name] for name in given})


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
