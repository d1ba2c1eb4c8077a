import dask.array as da
import pytest
from helpers import SOLVERS, blobs, store
from numpy.testing import assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from dkcode import (
    NMF,
    PCA,
    CodingScheme,
    DictionaryLearning,
    KernelCoding,
    KernelKMeans,
    KMeans,
    SparseCoding,
)

ESTIMATORS = [
    *(KMeans(3, solver=solver) for solver in SOLVERS),
    KMeans(),
    PCA(),
    PCA(2, solver="krylov", whiten=True),
    PCA(2, center=False),
    NMF(),
    NMF(2, atoms="acute", solver="full", max_iter=5),
    SparseCoding(2),
    DictionaryLearning(2, alpha=0.1, solver="minibatch"),
    DictionaryLearning(3, n_nonzero_coefs=2, solver="full", max_iter=5),
    CodingScheme(2),
    KernelKMeans(3, n_landmarks=20),
    KernelKMeans(3, n_landmarks=20, solver="full"),
    KernelCoding(PCA(2), n_landmarks=20),
]


@pytest.mark.filterwarnings("ignore")
@estimator_checks.parametrize_with_checks(ESTIMATORS)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        KMeans(2),
        PCA(2),
        SparseCoding(2, solver="full", max_iter=2),
        KernelKMeans(2),
        KernelCoding(PCA(2)),
    ],
)
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_global_output_transform_pandas,
    ],
)
def test_names_and_output_checks(estimator, check):
    check(type(estimator).__name__, estimator)


def test_a_pipeline_stays_lazy(tmp_path):
    rows = blobs()
    path = store(tmp_path / "x", rows, chunks=(300, 5))
    pipeline = make_pipeline(PCA(3), KMeans(4, solver="full", init=rows[:4, :3]))
    labels = pipeline.fit(path).predict(path)
    assert isinstance(labels, da.Array)
    assert_array_equal(labels, pipeline.fit(rows).predict(rows))


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: da.from_array(rows, 500)])
def test_grid_search(wrap):
    pipeline = make_pipeline(PCA(3), KMeans(random_state=0))
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [2, 6]}, cv=2, error_score="raise")
    assert search.fit(wrap(blobs())).best_params_ == {"kmeans__n_clusters": 6}
