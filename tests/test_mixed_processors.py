"""A client and workers whose vectors differ in width, as a login node's and compute nodes' may."""

import os
import pickle
import subprocess
import sys
from pkgutil import resolve_name

import dask
import numpy as np
import pytest
import zarr
from distributed import Client
from helpers import ROOT, SOLVERS, blobs, local_cluster, mixtures, schemes, squared_distances
from numpy.testing import assert_allclose, assert_array_equal

import dkcode
from dkcode.cli.main import main
from dkcode.maths.objectives import matching

WIDTH = "dkcode.backends.cpu.simd:PANEL_BYTES"


def test_a_lazy_result_carries_the_centres_and_nothing_laid_out(tmp_path):
    rows = blobs(600, 200, dtype=np.float32)
    model = dkcode.KMeans(300, init=rows[:300], max_iter=0).fit(rows)
    labels = model.predict(dkcode.write_zarr(rows, tmp_path / "x"))
    labels.compute()  # lays the centres out in this process
    assert len(pickle.dumps(dict(labels.dask))) < 1.1 * model.cluster_centers_.nbytes


def test_a_routine_travels_as_its_arguments_and_is_bound_on_arrival():
    rows, weights = blobs(40), np.ones(40)
    routine = matching(rows[:9])
    unused = pickle.dumps(routine)
    labels = routine.bound(rows, weights).labels
    assert routine.bound is routine.bound
    assert pickle.dumps(routine) == unused
    assert_array_equal(pickle.loads(unused).bound(rows, weights).labels, labels)


def check_commands(address):
    """Many wide centres near a subspace take the pruned path, and the others the screened one."""
    rng = np.random.default_rng(0)
    wide = blobs(6000, 12, 40) @ rng.normal(size=(12, 512)) + rng.normal(size=(6000, 512))
    for rows, k in ((wide.astype("f4"), 400), (blobs(30_000, 32, 50), 100)):
        dkcode.write_zarr(rows, "x.zarr", chunks=(2000, rows.shape[1]), overwrite=True)
        for line in (f"fit kmeans x.zarr -k {k} -o m.npz", "encode m.npz x.zarr -o labels.zarr"):
            assert main([*line.split(), "--overwrite", "--cluster", address]) == 0
        model = dkcode.load("m.npz")
        distances = squared_distances(rows, model.cluster_centers_)
        assert_array_equal(zarr.open_array("labels.zarr")[:], distances.argmin(axis=1))
        assert_allclose(model.loss_, distances.min(axis=1).mean(), rtol=1e-6)
        assert model.loss_ < 0.95 * squared_distances(rows, rows[:k]).min(axis=1).mean()


def check_schemes(client):
    rows = mixtures(2400, 20, 6)
    data = dkcode.write_zarr(rows, "mixtures.zarr", chunks=(600, 20))
    quick = {"max_iter": 2, "random_state": 0}
    models = [
        *(dkcode.KMeans(40, solver=solver, **quick) for solver in SOLVERS),
        dkcode.KMeans(40, spherical=True, **quick),
        *(dkcode.PCA(4, solver=solver, random_state=0) for solver in ("full", "krylov")),
        *schemes(5, solver="full", **quick),
        dkcode.NMF(5, solver="minibatch", **quick),
        dkcode.CodingScheme(40, codebook=dkcode.codebooks.OneHot(), **quick),
        *(
            dkcode.KernelKMeans(20, solver=solver, n_landmarks=40, **quick)
            for solver in ("exact", "nystroem", "minibatch")
        ),
        dkcode.KernelCoding(dkcode.PCA(3), n_landmarks=40, random_state=0),
    ]
    for model in models:
        with dask.config.set(scheduler=client):
            model.fit(data)
            codes, errors = dask.compute(model.transform(data), model.reconstruction_error(data))
        # In one process, the other tests hold these to their oracles.
        assert_allclose(codes, model.transform(rows), rtol=1e-5, atol=1e-6, err_msg=repr(model))
        assert_allclose(errors, model.reconstruction_error(rows), rtol=1e-5, atol=1e-6)
        if not isinstance(model, dkcode.PCA | dkcode.KernelCoding):  # theirs divide by n − 1
            assert_allclose(model.loss_, errors.mean(), rtol=1e-4, err_msg=repr(model))
        assert_allclose(model.loss_, model.fit(data).loss_, rtol=0.02, err_msg=repr(model))


def check_as_client(address):
    check_commands(address)
    with Client(address, set_as_default=False) as client:
        assert resolve_name(WIDTH) not in client.run(resolve_name, WIDTH).values()
        check_schemes(client)


@pytest.mark.slow
def test_every_scheme_both_ways_round(tmp_path):
    """One test, so that the narrow machine code is compiled once."""
    if resolve_name(WIDTH) == 32:
        pytest.skip("this processor's vectors are the narrowest")
    cache = str(tmp_path / "cache")
    narrow = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": cache}
    code = "import sys, test_mixed_processors as t; t.check_as_client(sys.argv[1])"
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    for name, of_client, of_workers in (("narrow-workers", {}, narrow), ("wide", narrow, {})):
        (folder := tmp_path / name).mkdir()
        settings = os.environ | of_client | {"PYTHONPATH": path}
        with local_cluster(2, env=of_workers) as client:
            command = [sys.executable, "-c", code, client.scheduler.address]
            subprocess.run(command, env=settings, cwd=folder, check=True, timeout=900)
