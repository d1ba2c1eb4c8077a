import threading
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from helpers import Simplex, mixtures
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import sparse_encode
from sklearn.preprocessing import normalize

import dkcode
from dkcode import CodingScheme, codebooks
from dkcode.codebooks import Codebook, ProximalCodebook, check_codebook
from dkcode.operators import FreeAtoms, OperatorClass, UnitAtoms
from dkcode.storage.model_file import read_model, write_model

ROWS = mixtures(60)
QUICK = {"solver": "full", "max_iter": 2, "random_state": 0}


@dataclass
class Shrink(ProximalCodebook):
    alpha: float = 0.1

    def prox(self, codes, step):
        return np.sign(codes) * np.maximum(np.abs(codes) - step * self.alpha, 0)

    def penalty(self, codes):
        return self.alpha * np.abs(codes).sum(axis=1)


class Small(OperatorClass):
    def project(self, atoms):
        return np.clip(atoms, -1, 1)


def own(base=ProximalCodebook, **members):
    return type("Mine", (base,), members)()


@pytest.mark.parametrize(
    ("codebook", "oracle"),
    [
        (codebooks.Linear(), lambda rows, atoms: np.linalg.lstsq(atoms.T, rows.T, None)[0].T),
        (codebooks.OMP(2), partial(sparse_encode, algorithm="omp", n_nonzero_coefs=2)),
        (Shrink(0.1), partial(sparse_encode, algorithm="lasso_lars", alpha=0.1)),
    ],
)
def test_a_codebook_encodes_on_its_own(codebook, oracle):
    atoms = normalize(np.random.default_rng(0).normal(size=(4, ROWS.shape[1])))
    codes = codebook.encode(ROWS @ atoms.T, atoms @ atoms.T)
    assert_allclose(codes, oracle(ROWS, atoms), atol=1e-4)


def test_a_users_lasso_equals_the_built_in_one():
    theirs = CodingScheme(4, codebook=Shrink(0.1), **QUICK).fit(ROWS)
    ours = dkcode.DictionaryLearning(4, alpha=0.1, **QUICK).fit(ROWS)
    assert_allclose(theirs.components_, ours.components_, atol=1e-6)
    assert theirs.objective_ == pytest.approx(ours.objective_)


@pytest.mark.parametrize(
    "codebook",
    [
        *(Simplex(), Shrink(), own(project=lambda self, y: np.maximum(y, 0))),
        *(codebooks.Linear(), codebooks.NonNegative(), codebooks.OneHot(), codebooks.OMP(2)),
        *(codebooks.Lasso(0.2), *(codebooks.LpBall(p) for p in (1, 1.5, 2, np.inf))),
    ],
    ids=lambda codebook: type(codebook).__name__,
)
def test_sound_codebooks_pass_the_check(codebook):
    assert check_codebook(codebook) is None


def scaled_into_l1_ball(self, codes):
    return codes / np.maximum(np.abs(codes).sum(axis=1, keepdims=True), 1)


def largest_entry(self, codes):
    return codes * (np.abs(codes) == np.abs(codes).max(axis=1, keepdims=True))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("codebook", "fault"),
    [
        (own(project=scaled_into_l1_ball), "not return the nearest"),
        (own(project=largest_entry), "not convex"),
        (own(project=lambda self, y: np.maximum(y, 0, out=y)), "changes its argument"),
        (own(project=lambda self, y: y / max(np.linalg.norm(y), 1)), "depends on the other rows"),
        (own(project=lambda self, y: y / np.linalg.norm(y, axis=1)[:, None]), "NaN"),
        (own(project=lambda self, y: y[:, :2]), "must return shape"),
        (own(prox=Shrink.prox, alpha=0.1), "prox does not minimise"),
        (own(Shrink, prox=lambda self, y, step: Shrink.prox(self, y, 1)), "prox does not minimise"),
        (own(Shrink, penalty=lambda self, y: np.abs(y).sum()), "one finite number for each"),
        (own(Simplex, lock=threading.Lock()), "cannot be pickled"),
        (own(Codebook, encode=lambda self, correlations, gram: correlations), "a worse code"),
    ],
)
def test_the_check_names_the_fault(codebook, fault):
    with pytest.raises(ValueError, match=f"Mine is not sound: .*{fault}"):
        check_codebook(codebook)


@pytest.mark.parametrize(
    ("base", "method"),
    [
        *[(codebooks.NonNegative, name) for name in ("summariser", "summarise", "recode")],
        *[(codebooks.OneHot, name) for name in ("summariser", "recode")],
    ],
)
def test_a_fit_calls_what_a_codebook_overrides(base, method):
    calls = []

    def noting(self, *arguments, **named):
        calls.append(method)
        return getattr(base, method)(self, *arguments, **named)

    unused = np.full(8, -9 if base is codebooks.OneHot else 0)  # which calls for `recode`
    init = np.vstack([ROWS[:2], unused])
    theirs, ours = (
        CodingScheme(3, codebook=codebook, operators=FreeAtoms(), init=init, **QUICK).fit(ROWS)
        for codebook in (own(base, **{method: noting}), base())
    )
    assert calls
    assert_array_equal(theirs.components_, ours.components_)


@pytest.mark.parametrize("project", [lambda self, y: y * np.nan, lambda self, y: y[:, :1]])
def test_a_fit_refuses_codes_that_are_not_finite_or_of_another_shape(project):
    with pytest.raises(ValueError, match="check_codebook"):
        CodingScheme(2, codebook=own(project=project)).fit(ROWS)


@pytest.mark.parametrize("codebook", [None, codebooks.LpBall(np.inf, 0.3), codebooks.OMP(2)])
def test_built_in_parts_are_saved_whole(codebook, tmp_path):
    model = CodingScheme(3, codebook=codebook, operators=UnitAtoms(), **QUICK).fit(ROWS)
    model.save(tmp_path / "m")
    loaded = dkcode.load(tmp_path / "m")
    assert loaded.get_params() == model.get_params()
    assert_array_equal(loaded.transform(ROWS), model.transform(ROWS))


def test_own_parts_are_passed_to_load(tmp_path):
    model = CodingScheme(3, codebook=Shrink(0.2), operators=Small(), **QUICK).fit(ROWS)
    model.save(path := tmp_path / "m")
    codes, bare = model.transform(ROWS), dkcode.load(path)
    assert_array_equal(bare.inverse_transform(codes), model.inverse_transform(codes))
    with pytest.raises(ValueError, match=r"Shrink\(alpha=0.2\).*load\(path, codebook="):
        bare.transform(ROWS)
    bare.save(path)
    assert_array_equal(dkcode.load(path, codebook=Shrink(0.2)).transform(ROWS), codes)
    with pytest.raises(ValueError, match=r"with Shrink\(alpha=0.2\), not Shrink\(alpha=0.1\)"):
        dkcode.load(path, codebook=Shrink(0.1))
    with pytest.raises(ValueError, match="operators="):
        dkcode.load(path, codebook=Shrink(0.2)).fit(ROWS)


def test_a_users_class_is_not_taken_for_a_built_in_one_of_its_name(tmp_path):
    namesake = type("Linear", (Simplex,), {})()
    CodingScheme(3, codebook=namesake, operators=FreeAtoms(), **QUICK).fit(ROWS).save(
        tmp_path / "m"
    )
    with pytest.raises(ValueError, match="not in the file"):
        dkcode.load(tmp_path / "m").transform(ROWS)


def test_loading_imports_nothing_that_the_file_names(tmp_path, monkeypatch):
    (tmp_path / "named_in_a_model.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    CodingScheme(2, **QUICK).fit(ROWS).save(tmp_path / "m")
    record = read_model(tmp_path / "m")
    record.parameters["codebook"] = "named_in_a_model.Codebook"
    write_model(tmp_path / "m", record, is_private=False)
    with pytest.raises(ValueError, match="not in the file"):
        dkcode.load(tmp_path / "m").transform(ROWS)


def test_a_one_hot_subclass_is_fitted_with_its_own_codes():
    class ByProduct(dkcode.codebooks.OneHot):
        def encode(self, correlations, gram):
            return np.eye(len(gram))[correlations.argmax(axis=1)]

    rows = np.random.default_rng(0).normal(size=(300, 4)) + 1
    free = dkcode.operators.FreeAtoms()
    model = CodingScheme(3, codebook=ByProduct(), operators=free, random_state=0).fit(rows)
    chosen = model.components_[(rows @ model.components_.T).argmax(axis=1)]
    assert model.loss_ == pytest.approx(np.square(rows - chosen).sum(axis=1).mean())
