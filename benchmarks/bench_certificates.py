"""True gaps beside the bounds, and how tight a held-out certificate is."""

from pathlib import Path

import numpy as np
from timing import print_table
from workloads import load

PLOT = Path(__file__).parents[1] / "docs" / "gaps.png"
_DELTA, _WIDTH = 0.05, 12
_SIZES = [(100, 4), (1000, 4), (10_000, 4), (1000, 2), (1000, 8)]  # (m, K)


def coverage(n_rounds):
    """Rows are drawn from 4,096 points in the unit ball, so every risk is known exactly."""
    import dkcode

    rng = np.random.default_rng(0)
    points = rng.exponential(size=(4096, 6)) ** 2 @ rng.random((6, _WIDTH)) ** 3
    points += rng.random(points.shape)
    points *= rng.uniform(0.5, 1, (4096, 1)) / np.linalg.norm(points, axis=1, keepdims=True)
    quick = {"solver": "full", "max_iter": 8, "init": "random", "random_state": 0}
    schemes = {
        "k-means": lambda k: dkcode.KMeans(k, **quick),
        "PCA": lambda k: dkcode.PCA(k, center=False),
        "NMF": lambda k: dkcode.NMF(k, **quick),
        "ℓ1 coding": lambda k: dkcode.SparseCoding(k, radius=1, **quick),
    }

    def trial(model, m):
        training, unseen = rng.choice(points, (2, m))
        risk = model.fit(training).reconstruction_error(points).mean()
        uniform = dkcode.certify(model, training, _DELTA, radius=1)
        held = dkcode.certify(model, unseen, _DELTA, held_out=True, radius=1)
        return risk - uniform.empirical, held.gap, risk <= uniform.upper, risk <= held.upper

    n_trials, found, table = 200 if n_rounds > 1 else 10, {}, []
    for name, make in schemes.items():
        trials = {(m, k): np.array([trial(make(k), m) for _ in range(n_trials)]) for m, k in _SIZES}
        found[name] = {
            size: _bounds(name, *size)
            | {"held out": np.median(own[:, 1]), "true gap, 95%": np.quantile(own[:, 0], 0.95)}
            for size, own in trials.items()
        }
        worst = np.min([own[:, 2:].mean(axis=0) for own in trials.values()], axis=0)
        table.append([name, *(f"{share:.1%}" for share in worst)])
    title = f"Lowest coverage among the sizes, {n_trials} trials each, delta = {_DELTA}"
    print_table(title, ["scheme", "training rows", "held-out rows"], table)
    if n_rounds > 1:
        _plot(found)


def held_out(n_rounds):
    import dkcode

    rows = load("patches")
    model = dkcode.KMeans(256, random_state=0).fit(rows[200_000:])
    table = []
    for radius in (None, 8):
        found = dkcode.certify(model, rows[:200_000], held_out=True, radius=radius)
        facts = f"{found.empirical:.5f}", f"{found.upper:.5f}", f"{found.gap / found.empirical:.2%}"
        table.append([radius, *facts, found.clipped, found.n_clipped])
    header = ["radius", "measured", "upper", "above by", "clipped", "rows clipped"]
    print_table("k-means, K = 256, on 200,000 held-out patches", header, table)


def _bounds(name, m, k):
    from dkcode import bounds

    scheme = {"k-means": "kmeans", "PCA": "pca", "NMF": "nmf"}.get(name, "sparse")
    tau, b = bounds.constants(scheme, k)
    gaps = {
        "Theorem 1.1": bounds.compact_codebook(m, k, _DELTA),
        "Theorem 1.2": bounds.general(m, k, _DELTA, tau, b),
        "Remark 1": bounds.finite_dimensional(m, k, _WIDTH, _DELTA, tau, b),
    }
    own = {"kmeans": bounds.kmeans, "pca": bounds.pca}.get(scheme)
    return gaps | ({"Theorem 3.4 or Lemma 6": own(m, k, _DELTA)} if own else {})


def _plot(found):
    from matplotlib.figure import Figure

    figure = Figure((11, 6), layout="constrained")
    grid = figure.subplots(2, len(found), sharey=True)
    colours = {label: f"C{i}" for i, label in enumerate(found["k-means"][_SIZES[0]])}
    views = [
        (0, "rows, at K = 4", _SIZES[:3]),
        (1, "K, at 1,000 rows", sorted(_SIZES[3:] + _SIZES[1:2])),
    ]
    for column, (name, gaps) in enumerate(found.items()):
        grid[0, column].set_title(name)
        for axis, label, sizes in views:
            axes, xs = grid[axis, column], [size[axis] for size in sizes]
            for curve in gaps[sizes[0]]:
                ys = [gaps[size][curve] for size in sizes]
                axes.loglog(xs, ys, "o-", color=colours[curve], label=curve)
            axes.set_xticks(xs, [f"{x:,}" for x in xs])
            axes.minorticks_off()
            axes.set(xlabel=label, ylabel="" if column else "gap, in the unit ball")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(PLOT, dpi=90)
