"""Try a codebook on small random problems."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import cloudpickle
import numpy as np
from numpy.random import Generator

from dkcode.maths.codebooks.base import Codebook, ProximalCodebook

_N_ROWS = 12
_SCALES = (0.1, 1.0, 10.0)
_TOLERANCE = 1e-6

Map = Callable[[np.ndarray], np.ndarray]


class _Unsound(Exception):
    pass


def check_codebook(codebook: Codebook, n_components: int = 5) -> None:
    """Raise a ValueError that says what is wrong with `codebook`, if a trial finds a fault.

    The trials use `n_components` atoms, among them equal ones and more atoms than columns.
    Passing them is good evidence that the codebook is sound, though no proof.
    """
    if not isinstance(codebook, Codebook):
        raise TypeError(f"Give an instance of a subclass of Codebook, not {codebook!r}.")
    rng = np.random.default_rng(0)
    try:
        _check_pickles(codebook)
        if isinstance(codebook, ProximalCodebook):
            for scale in _SCALES:
                _check_prox(codebook, scale * rng.normal(size=(_N_ROWS, n_components)), rng)
        for atoms, rows in _problems(n_components, rng):
            _check_encode(codebook, atoms, rows, rng)
    except _Unsound as fault:
        raise ValueError(f"{type(codebook).__name__} is not sound: {fault}") from fault.__cause__


def _problems(n_atoms: int, rng: Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    widths = (n_atoms + 2, max(n_atoms - 2, 1), n_atoms + 2)
    for scale, width, has_twins in zip(_SCALES, widths, (False, False, True), strict=True):
        atoms = rng.normal(size=(n_atoms, width)) / np.sqrt(width)
        rows = scale * rng.normal(size=(_N_ROWS, width))
        rows[0] = 0
        if has_twins:
            atoms[-1] = atoms[0]
        yield atoms, rows


def _check_pickles(codebook: Codebook) -> None:
    try:
        cloudpickle.dumps(codebook)
    except Exception as error:
        raise _Unsound(f"it cannot be pickled, so it cannot reach a worker ({error}).") from error


def _check_prox(codebook: ProximalCodebook, points: np.ndarray, rng: Generator) -> None:
    name = "project" if type(codebook).prox is ProximalCodebook.prox else "prox"
    points[0] = 0
    for step in (0.3, 2.0):
        prox = partial(codebook.prox, step=step)
        # The map's own results are allowed codes, so they show whether it leaves those alone.
        both = np.vstack([points, _checked(name, prox, points)])
        codes = _checked(name, prox, both)
        rivals = np.vstack([_rivals(prox, both, rng), codes])
        if _is_beaten(codebook, step, both, np.eye(both.shape[1]), codes, rivals):
            raise _Unsound(
                "project does not return the nearest allowed code."
                if name == "project" and not codebook.is_penalised
                else "prox does not minimise ½‖y − z‖² + step·penalty(y). Define both, to match."
            )
        # The proximal map of anything convex is firmly non-expansive.
        moved, apart = codes[:, None] - codes, both[:, None] - both
        if (np.sum(moved * (moved - apart), axis=2) > _TOLERANCE * np.abs(both).max() ** 2).any():
            raise _Unsound("it is not convex, so its solver can miss the best code.")


def _check_encode(codebook: Codebook, atoms: np.ndarray, rows: np.ndarray, rng: Generator) -> None:
    gram, correlations = atoms @ atoms.T, rows @ atoms.T
    unchanged = gram.copy()
    encode = codebook.encoder(gram)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        codes = _checked("encode", encode, correlations)
        rivals = np.vstack([codes, _rivals(lambda near: encode(near @ atoms.T), rows, rng)])
    if not np.array_equal(gram, unchanged):
        raise _Unsound("encode changes the Gram matrix, which tasks share.")
    if codebook.is_exact and _is_beaten(codebook, 1.0, correlations, gram, codes, rivals):
        raise _Unsound(
            "encode gave a row a worse code than one that it gave another row. "
            "If it is greedy by design, set is_exact = False."
        )


def _checked(name: str, function: Map, points: np.ndarray) -> np.ndarray:
    """Call a map of rows, and check what holds for every such map."""
    given = points.copy()
    result = np.asarray(function(given), float)
    if not np.array_equal(given, points):
        raise _Unsound(f"{name} changes its argument. Work on a copy.")
    if result.shape != points.shape:
        raise _Unsound(f"{name} must return shape {points.shape}, not {result.shape}.")
    if not np.isfinite(result).all():
        raise _Unsound(f"{name} returns NaN or infinity, perhaps for a row of zeros.")
    alone = np.vstack([function(point[None].copy()) for point in points])
    if not np.abs(alone - result).max() <= 1e-4 * np.abs(result).max():
        raise _Unsound(f"what {name} gives a row depends on the other rows, or on chance.")
    return result


def _rivals(function: Map, points: np.ndarray, rng: Generator) -> np.ndarray:
    """Allowed codes near those of `points`."""
    spreads = np.repeat([0.02, 0.1, 0.5], 8)[:, None, None] * np.abs(points).mean()
    near = points + spreads * rng.normal(size=(len(spreads), *points.shape))
    return function(near.reshape(-1, points.shape[1]))


def _is_beaten(
    codebook: Codebook,
    step: float,
    correlations: np.ndarray,
    gram: np.ndarray,
    codes: np.ndarray,
    rivals: np.ndarray,
) -> bool:
    """Whether any rival has a lower objective for a row than the row's own code has."""

    def objectives(candidates: np.ndarray) -> np.ndarray:
        penalties = np.asarray(codebook.penalty(candidates))
        if penalties.shape != (len(candidates),) or not np.isfinite(penalties).all():
            raise _Unsound("penalty must return one finite number for each code.")
        fixed = np.sum(candidates * (candidates @ gram), axis=1) / 2 + step * penalties
        return fixed - correlations @ candidates.T

    own = objectives(codes).diagonal()
    return bool((objectives(rivals).min(axis=1) < own - _TOLERANCE * np.abs(own).max()).any())
