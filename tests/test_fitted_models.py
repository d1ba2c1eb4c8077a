"""The frozen model behind each estimator, which is what travels to the workers."""

import pickle
from dataclasses import FrozenInstanceError, fields

import numpy as np
import pytest
from helpers import mixtures, schemes
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_clusterer

from dkcode import NMF, PCA, CodingScheme, KernelCoding, KernelKMeans, KMeans
from dkcode.codebooks import OneHot
from dkcode.estimators.access import model_of
from dkcode.matrices import Block, dense

ROWS = mixtures(60)
BLOCK = Block(ROWS, np.ones(len(ROWS)), 0)
QUICK = {"solver": "full", "max_iter": 2, "random_state": 0}


@pytest.mark.filterwarnings("ignore:The loss")
@pytest.mark.parametrize(
    "estimator",
    [
        KMeans(3, **QUICK),
        KMeans(3, spherical=True, **QUICK),
        PCA(3, whiten=True),
        *schemes(**QUICK),
        CodingScheme(3, codebook=OneHot(), **QUICK),
        KernelKMeans(3, n_landmarks=12, **QUICK),
        KernelKMeans(3, n_landmarks=12, **QUICK | {"solver": "exact"}),
        KernelCoding(PCA(3), n_landmarks=12, random_state=0),
        KernelCoding(NMF(3, atoms="acute", **QUICK), n_landmarks=12, random_state=0),
    ],
    ids=repr,
)
def test_a_model_is_frozen_portable_and_agrees_with_its_estimator(estimator):
    model = model_of(estimator.fit(ROWS))
    for field in fields(model):
        with pytest.raises(FrozenInstanceError):
            setattr(model, field.name, None)
    for _ in ("as it is made", "pickled after use"):
        assert_allclose(dense(model.encode(BLOCK)), dense(estimator.transform(ROWS)), rtol=1e-12)
        assert_allclose(model.errors(BLOCK), estimator.reconstruction_error(ROWS), rtol=1e-12)
        assert model.is_clustering == is_clusterer(estimator)
        if model.is_clustering:
            assert_array_equal(model.labels(BLOCK), estimator.predict(ROWS))
        model = pickle.loads(pickle.dumps(model))
