"""The iterative encoders, each beside the nearest scheme that has a direct one."""

from functools import partial

import numpy as np
from timing import race, report
from workloads import load

import dkcode
from dkcode.codebooks import ProximalCodebook

_BALL_ROWS = 5000


class Simplex(ProximalCodebook):
    """As in docs/own-schemes.md."""

    def project(self, codes):
        largest_first = -np.sort(-codes, axis=1)
        counts = np.arange(1, codes.shape[1] + 1)
        levels = (np.cumsum(largest_first, axis=1) - 1) / counts
        return np.maximum(codes - levels.max(axis=1, keepdims=True), 0)


def balls(n_rounds):
    learner = dkcode.SparseCoding(128, radius=1, random_state=0)
    atoms = learner.fit(_first("unit_patches", 20_000)).components_
    exponents = 1, 1.01, 1.1, 1.5, 3, 10, np.inf
    systems = {f"p = {p}": partial(_encode_in_ball, p, atoms) for p in exponents}
    title = f"Encoding {_BALL_ROWS:,} unit patches in a ball of radius 1, K = 128"
    report(title, race(systems, n_rounds), gap=partial(_largest_gap, atoms))


def simplex(n_rounds):
    for name, n_rows, n_atoms in (("patches", 100_000, 8), ("images", 10_000, 32)):
        fit = partial(_fit, name, n_rows, n_atoms)
        runs = race({"NMF": partial(fit, False), "simplex": partial(fit, True)}, n_rounds)
        report(f"A user's simplex codebook, {n_rows:,} {name}, K = {n_atoms}", runs, loss=float)


def _first(name, n_rows):
    return np.array(load(name, "r")[:n_rows])


def _encode_in_ball(p, atoms, seed, warm_up):
    rows = _first("unit_patches", _BALL_ROWS).astype(np.float64)
    model = dkcode.SparseCoding(init=atoms, p=p, radius=1, max_iter=0).fit(rows[:1])
    return lambda: (p, model.transform(rows))


def _largest_gap(atoms, result):
    """No code in the ball has half a squared error that is lower by more than this."""
    (p, codes), atoms = result, atoms.astype(np.float64)
    slopes = (_first("unit_patches", _BALL_ROWS) - codes @ atoms) @ atoms.T
    dual = np.inf if p == 1 else 1 if p == np.inf else p / (p - 1)
    largest = np.abs(slopes).max(axis=1) + 1e-300
    reaches = largest * np.linalg.norm(slopes / largest[:, None], dual, axis=1)
    return (reaches - np.sum(slopes * codes, axis=1)).max()


def _fit(name, n_rows, n_atoms, on_simplex, seed, warm_up):
    rows, model = _first(name, n_rows), dkcode.NMF(n_atoms, random_state=seed)
    if on_simplex:
        free = dkcode.operators.FreeNonNegativeAtoms()
        model = dkcode.CodingScheme(n_atoms, codebook=Simplex(), operators=free, random_state=seed)
    return lambda: model.fit(rows).loss_
