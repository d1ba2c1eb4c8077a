import io
import re
from collections import Counter
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import dask
import dask.array
import numpy as np
import psutil
import zarr
from dask.utils import parse_bytes
from distributed import Client, LocalCluster
from distributed.protocol import pickle
from scipy.spatial.distance import cdist
from zarr.storage import LocalStore

import dkcode
from dkcode.runtime.budget import limit_for

ROOT = Path(__file__).parents[1]
SOLVERS = ["auto", "full", "minibatch"]


def blobs(n_rows=2000, width=5, n_blobs=6, spread=1.5, seed=0, dtype=np.float64):
    """Gaussian blobs that overlap, unless `spread` is large."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(n_blobs, width)) * spread
    rows = centres[rng.integers(n_blobs, size=n_rows)] + rng.normal(size=(n_rows, width))
    return rows.astype(dtype)


def squared_distances(rows, centres):
    return cdist(np.asarray(rows, float), np.asarray(centres, float), "sqeuclidean")


def true_loss(rows, centres, weights=None):
    return np.average(squared_distances(rows, centres).min(axis=1), weights=weights)


def store(path, rows, **layout):
    zarr.create_array(path, shape=rows.shape, dtype=rows.dtype, **layout)[...] = rows
    return path


def memory_limit(size):
    return dask.config.set({"dkcode.memory-limit": size})


def room_for_arrays(size):
    """The memory limit that leaves this much beside Python and its libraries."""
    return memory_limit(limit_for(parse_bytes(size)))


class CountingStore(LocalStore):
    """A real store that counts how often each chunk is read."""

    def __init__(self, root, *, read_only=True):
        super().__init__(root, read_only=read_only)
        self.reads = Counter()

    async def get(self, key, *args, **kwargs):
        if key.startswith("c/"):
            self.reads[key] += 1
        return await super().get(key, *args, **kwargs)


def counted(path):
    counting = CountingStore(path)
    return zarr.open_array(counting, mode="r"), counting.reads


@contextmanager
def local_cluster(n_workers, is_default=False, **options):
    loopback = "127.0.0.1:0"
    with (
        LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            memory_limit="2GB",
            host="127.0.0.1",
            dashboard_address=loopback,
            worker_dashboard_address=loopback,
            **options,
        ) as cluster,
        Client(cluster, set_as_default=is_default) as client,
    ):
        yield client


@contextmanager
def in_mid_fit(action, words="iteration"):
    """Call `action` once, in the middle of a fit with verbose=1, when it first logs the words."""
    calls = []

    class Log(io.StringIO):
        def write(self, text):
            if words in text and not calls:
                calls.append(text)
                action()
            return super().write(text)

    with redirect_stderr(Log()):
        yield
    assert calls, f"no fit logged {words!r}"


def gathered_sizes(client, monkeypatch):
    """A list that gains the size in bytes of all that the client fetches at once."""
    gather, sizes = client.gather, []

    async def measured(*arguments, **named):
        sizes.append(len(pickle.dumps(found := await gather(*arguments, **named))))
        return found

    monkeypatch.setattr(client, "gather", measured)
    return sizes


def no_free_memory(monkeypatch):
    """A fit then keeps no blocks between its passes."""
    full = psutil.virtual_memory()._replace(available=0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: full)


def _documented_simplex():
    page = (ROOT / "docs" / "own-schemes.md").read_text()
    names = {"__name__": "__main__"}  # as in a user's script, so that it is pickled by value
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    return names["Simplex"]


Simplex = _documented_simplex()


def mixtures(n_rows=400, width=8, n_atoms=4, noise=0.05, seed=0, dtype=np.float64):
    """Non-negative mixes of a few overlapping parts."""
    rng = np.random.default_rng(seed)
    rows = rng.exponential(size=(n_rows, n_atoms)) ** 2 @ rng.random((n_atoms, width)) ** 3 / 4
    return (rows + noise * rng.random((n_rows, width))).astype(dtype)


def schemes(n_components=3, **settings):
    """One estimator for each codebook that has a fast encoder."""
    settings = {"random_state": 0} | settings
    return [
        dkcode.NMF(n_components, **settings),
        dkcode.NMF(n_components, atoms="acute", **settings),
        dkcode.SparseCoding(n_components, **settings),
        dkcode.SparseCoding(n_components, p=2, radius=0.7, **settings),
        dkcode.SparseCoding(n_components, p=np.inf, radius=0.5, **settings),
        dkcode.DictionaryLearning(n_components, alpha=0.1, **settings),
        dkcode.DictionaryLearning(n_components, n_nonzero_coefs=2, **settings),
    ]


def assert_same_model(found, expected):
    """Every fitted attribute is equal, to the bit."""
    names = [name for name in vars(expected) if name.endswith("_")]
    for name in names:
        if name == "labels_" and name not in vars(found):  # it was loaded from a file
            continue
        ours, theirs = getattr(found, name), getattr(expected, name)
        if name == "estimator_":
            assert_same_model(ours, theirs)
        elif not isinstance(ours, dask.array.Array):
            np.testing.assert_array_equal(ours, theirs, name, strict=True)
