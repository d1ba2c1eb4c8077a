"""Measure dkcode beside its peers, and print Markdown tables. Run nothing else meanwhile."""

import argparse
import platform
from importlib.metadata import version

import fair_blas  # noqa: F401  sets the environment that NumPy and the peers read on import

# isort: split
import bench_bounds
import bench_calls
import bench_certificates
import bench_cluster
import bench_costs
import bench_curves
import bench_encoders
import bench_formats
import bench_kernels
import bench_kmeans
import bench_memory
import bench_optima
import bench_overheads
import bench_pca
import bench_reading
import bench_scaling
import bench_schemes
import bench_sparse
import bench_streaming
import bench_sweep
from dask.system import CPU_COUNT

BENCHMARKS = {
    "lloyd": bench_kmeans.lloyd,
    "kmeans": bench_kmeans.default,
    "kmeans-sklearn": bench_kmeans.default_beside_scikit_learn,
    "curves": bench_curves.curves,
    "sipu": bench_kmeans.sipu,
    "pca": bench_pca.pca,
    "nmf": bench_schemes.nmf,
    "encode": bench_schemes.encode,
    "dictionary": bench_schemes.dictionary,
    "wide-pca": bench_pca.wide,
    "wide-store": bench_pca.wide_store,
    "sparse-pca": bench_pca.sparse,
    "wide-kmeans": bench_optima.wide_kmeans,
    "nmf-shapes": bench_optima.nmf_shapes,
    "small-kmeans": bench_optima.small_kmeans,
    "nmf-convergence": bench_optima.nmf_convergence,
    "batches": bench_calls.batches,
    "calls": bench_calls.calls,
    "balls": bench_encoders.balls,
    "simplex": bench_encoders.simplex,
    "sweep": bench_sweep.sweep,
    "startup": bench_overheads.startup,
    "small": bench_overheads.small,
    "streamed": bench_overheads.streamed,
    "growth": bench_overheads.growth,
    "sparse": bench_sparse.sparse,
    "tiles": bench_kernels.tiles,
    "exact": bench_kernels.exact,
    "exact-workers": bench_kernels.exact_on_workers,
    "nystroem": bench_kernels.nystroem,
    "pendigits": bench_kernels.pendigits,
    "coverage": bench_certificates.coverage,
    "held-out": bench_certificates.held_out,
    "minibatch": bench_streaming.minibatch,
    "order": bench_streaming.order,
    "partial-fit": bench_streaming.partial_fit,
    "long-stream": bench_streaming.long_stream,
    "threads": bench_scaling.threads,
    "workers": bench_scaling.on_workers,
    "busy": bench_scaling.busy,
    "terabyte": bench_costs.terabyte,
    "reading": bench_reading.reading,
    "latency": bench_reading.latency,
    "many-threads": bench_bounds.many_threads,
    "many-workers": bench_bounds.many_workers,
    "many-readers": bench_bounds.many_readers,
    "checkpoints": bench_cluster.checkpoints,
    "kills": bench_cluster.kills,
    "many-blocks": bench_cluster.many_blocks,
    "formats": bench_formats.formats,
    "small-chunks": bench_formats.small_chunks,
    "memory": bench_memory.memory,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; by default, all")
    parser.add_argument("--quick", action="store_true", help="one round, and no data over 1 GB")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark named {', '.join(unknown)}")
    packages = (
        "dkcode",
        "scikit-learn",
        "dask",
        "dask-ml",
        "faiss-cpu",
        "spams-bin",
        "tslearn",
        "numba",
        "zarr",
    )
    print(f"{CPU_COUNT} cores ({platform.machine()}), Python {platform.python_version()},")
    print(", ".join(f"{name} {version(name)}" for name in packages))
    print("superkmeans", version("superkmeans") if bench_kmeans.HAS_SUPERKMEANS else "is absent")
    for name in options.names or BENCHMARKS:
        BENCHMARKS[name](1 if options.quick else 3)


if __name__ == "__main__":
    main()
