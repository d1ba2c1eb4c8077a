"""Draw k-means' loss against time, as each system is given a larger budget."""

from functools import partial
from importlib import import_module
from pathlib import Path

from bench_kmeans import HAS_SUPERKMEANS, e_means, lloyd_by_faiss, lloyd_by_superkmeans
from timing import print_table, race
from workloads import load, mean_loss, rows_for

PICTURE = Path(__file__).parents[1] / "docs" / "loss-against-time.png"
_K, _DATA = 256, ("images", "patches")


def curves(n_rounds):
    table = []
    for data in _DATA:
        iterations = (3, 10, 30) if data == "images" else (2, 6, 15)
        budgets = {
            "dkcode": (_dkcode, (1, 2, None) if data == "images" else (0.1, 0.3, 1, None)),
            "faiss e-means": (e_means, (1, 2, 5, 10) if data == "images" else (0.3, 1, 2, 5)),
            "faiss Kmeans": (lloyd_by_faiss, iterations),
            "faiss Kmeans, default (samples)": (_faiss, (None,)),
            "SuperKMeans": (lloyd_by_superkmeans, iterations),
            "SuperKMeans, default": (_superkmeans, (None,)),
            "scikit-learn KMeans": (_scikit_learn, iterations),
        }
        if not HAS_SUPERKMEANS:
            del budgets["SuperKMeans"], budgets["SuperKMeans, default"]
        for name, (system, amounts) in budgets.items():
            for amount in amounts if n_rounds > 1 else amounts[:2]:
                (runs,) = race({name: partial(system, data, _K, amount)}, 1).values()
                point = runs.seconds[0], mean_loss(load(data), runs.results[0])
                table.append([data, name, amount or "default", *(f"{v:.5g}" for v in point)])
    print_table("Loss against time", ["data", "system", "passes", "seconds", "loss"], table)
    if n_rounds > 1:
        draw(table)


def draw(table):
    from matplotlib.figure import Figure

    figure = Figure((10, 4.4), layout="constrained")
    for axes, data in zip(figure.subplots(1, 2), _DATA, strict=True):
        for name in dict.fromkeys(row[1] for row in table):
            points = [map(float, row[3:]) for row in table if row[:2] == [data, name]]
            axes.plot(*zip(*points, strict=True), "o-", label=name)
        axes.set(title=f"{data}, K = {_K}", xlabel="seconds", ylabel="mean loss", xscale="log")
        axes.set_xticks(ticks := [0.5, 1, 2, 5, 10], map(str, ticks))
        axes.minorticks_off()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(PICTURE, dpi=80)


def _dkcode(data, k, n_passes, seed, warm_up):
    budget = {"solver": "minibatch", "max_iter": n_passes} if n_passes else {}
    rows = rows_for(data, warm_up)
    model = import_module("dkcode").KMeans(k, random_state=seed, **budget)
    return lambda: model.fit(rows).cluster_centers_


def _faiss(data, k, _, seed, warm_up):
    rows = rows_for(data, warm_up)
    model = import_module("faiss").Kmeans(rows.shape[1], k, seed=seed)
    return lambda: (model.train(rows), model.centroids)[1]


def _superkmeans(data, k, _, seed, warm_up):
    rows = rows_for(data, warm_up)
    return partial(import_module("superkmeans").SuperKMeans(k, rows.shape[1]).train, rows)


def _scikit_learn(data, k, n_iterations, seed, warm_up):
    settings = {"init": "random", "n_init": 1, "max_iter": n_iterations, "random_state": seed}
    rows, model = rows_for(data, warm_up), import_module("sklearn.cluster").KMeans(k, **settings)
    return lambda: model.fit(rows).cluster_centers_
