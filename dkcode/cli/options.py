"""The command line's grammar. It imports nothing slow, so that --help is quick."""

import argparse
from typing import Any

import dkcode

SCHEMES = {
    "kmeans": "KMeans",
    "pca": "PCA",
    "nmf": "NMF",
    "sparse": "SparseCoding",
    "dictionary": "DictionaryLearning",
    "kernel-kmeans": "KernelKMeans",
}
_SCALES = "standardise columns, only divide them by their deviations, or normalise rows"
_SOLVERS = "auto (default), full, minibatch; pca: gram, krylov; kernel-kmeans: exact, nystroem"
_KERNELS = "rbf (default), linear, poly, laplacian, cosine, chi2 or precomputed"
# Options that were not given stay None, so that a scheme can refuse those of another.
_SETS_TRUE: dict[str, Any] = {"action": "store_const", "const": True}
_UNSETS_CENTER: dict[str, Any] = {"action": "store_const", "const": False, "dest": "center"}
_OUTPUT = ("-o", "--output")
_DATA = "a file, folder or URL: zarr, .npy, HDF5, NetCDF, AnnData, Parquet or CSV"


def _count_or_fraction(text: str) -> int | float:
    try:
        return int(text) if text.lstrip("-").isdigit() else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None


def _radius(text: str) -> float | str:
    return text if text == "auto" else _count_or_fraction(text)


def _counts(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 8,16,32") from None


def _names(text: str) -> list[str]:
    return text.split(",")


def _axes(text: str) -> list[int | str]:
    return [int(part) if part.lstrip("-").isdigit() else part for part in _names(text)]


def _add_reading(parser: argparse.ArgumentParser, has_model: bool, scales: bool) -> None:
    default = "by default as for the fit" if has_model else ""
    add = parser.add_argument_group("reading the data", default).add_argument
    add("--key", metavar="NAME", help="the array, where there are several")
    add("--columns", type=_names, metavar="A,B", help="of a table (default: all)")
    add("--sample-dims", type=_axes, metavar="A,B", help="that count rows (default: the first)")
    add("--header", action=argparse.BooleanOptionalAction, help="whether a CSV file has one")
    add("--decimal", choices=[".", ","], metavar="MARK", help="of a CSV file: . or ,")
    drops = ["rows"] if has_model else ["columns", "rows"]
    add("--drop-missing", choices=drops, help="leave out those with missing values")
    if scales:
        add("--scale", choices=["standard", "deviation", "unit"], help=_SCALES)


def _add_scheme(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("scheme", choices=SCHEMES)
    add("data", metavar="DATA", help=_DATA)
    add("--solver", help=_SOLVERS)
    add("--seed", type=int, default=0, metavar="N", help="random seed (default: 0)")
    passes = "the most training passes; for minibatch, also a fraction"
    add("--max-iter", type=_count_or_fraction, metavar="N", help=passes)
    add("--batch-size", type=int, metavar="ROWS", help="default: from K and the width")
    add("--tol", type=float, metavar="T", help="the tolerance for stopping")
    add("--spherical", **_SETS_TRUE, help="kmeans: cluster by cosine")
    add("--whiten", **_SETS_TRUE, help="pca: give codes unit variance")
    add("--no-center", **_UNSETS_CENTER, help="pca: do not subtract the mean")
    add("--atoms", choices=["nonnegative", "acute"], help="nmf: acute allows signs")
    add("-p", type=float, help="sparse: the codes' norm, from 1 (default) to inf")
    add("--radius", type=_radius, help="sparse: its bound (default: the rows' length)")
    add("--alpha", type=float, help="dictionary: the lasso's penalty (default: 1)")
    add("--n-nonzero-coefs", type=int, metavar="N", help="dictionary: use OMP")
    add("--kernel", metavar="NAME", help=f"kernel-kmeans: {_KERNELS}")
    add("--gamma", type=float, help="its inverse width (default: from the data)")
    add("--degree", type=int, help="of the poly kernel (default: 3)")
    add("--coef0", type=float, help="the poly kernel's constant (default: 1)")
    add("--n-landmarks", type=int, metavar="N", help="for Nyström (default: 512)")
    add("-v", "--verbose", action="store_true", help="print each pass's loss")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dkcode", description=dkcode.__doc__)
    parser.add_argument("--version", action="version", version=f"dkcode {dkcode.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    def model_command(name: str, purpose: str) -> argparse.ArgumentParser:
        own = command(name, purpose)
        own.add_argument("model", metavar="MODEL", help="a file written by dkcode fit")
        return own

    fit = command("fit", "fit a model; run it again to resume")
    _add_scheme(fit)
    counted = "clusters, components or atoms (needed without --init); for pca, also a fraction"
    fit.add_argument("-k", type=_count_or_fraction, help=counted)
    fit.add_argument("--init", metavar="PATH", help="a model to start from, or K rows like DATA's")
    fit.add_argument("--max-time", type=float, metavar="SECONDS", help="then keep the best so far")
    fit.add_argument("--dry-run", action="store_true", help="print the plan, and fit nothing")
    keeping = fit.add_mutually_exclusive_group()
    keeping.add_argument("--checkpoint", metavar="PATH", help="default: MODEL.checkpoint")
    keeping.add_argument("--no-checkpoint", action="store_true", help="keep none")

    update = model_command("update", "continue a model on the rows that a store has gained")
    update.add_argument("data", metavar="DATA", help=_DATA)
    update.add_argument(
        "--from-row", type=int, metavar="N", help="the first new row (default: the rows seen)"
    )
    for add in (fit.add_argument, update.add_argument):
        add(*_OUTPUT, metavar="MODEL", required=True, help="the file to write")
        add("--weights", metavar="PATH", help="an array with a weight for each row")
        add("--half-life", type=float, metavar="ROWS", help="after which a row counts for half")

    encode = model_command("encode", "write each row's code, or its cluster, to a zarr array")
    encode.add_argument("data", metavar="DATA", help=_DATA)
    encode.add_argument(*_OUTPUT, metavar="CODES", required=True, help="the store to write")

    certify = model_command("certify", "bound a model's expected error on new rows")
    certify.add_argument("data", metavar="DATA", help="its training rows, or held-out ones")
    certify.add_argument("--held-out", action="store_true", help="DATA had no part in the fit")
    certify.add_argument("--radius", type=float, help="a length that no row can exceed")
    certify.add_argument("--cap", type=float, help="with --held-out: the error at which to clip")
    certify.add_argument("--two-sided", action="store_true", help="give a lower bound too")

    select = command("select", "fit several K, compare them on held-out rows, and recommend one")
    _add_scheme(select)
    select.add_argument("-k", type=_counts, required=True, help="the values of K, such as 8,16,32")
    select.add_argument("--target", type=float, help="a mean squared error that is good enough")
    select.add_argument("--held-out", type=float, default=0.2, metavar="SHARE", help="default: 0.2")
    select.add_argument(*_OUTPUT, metavar="MODEL", help="save the recommended model here")

    info = command("info", "describe a model or data")
    info.add_argument("data", metavar="MODEL|DATA")

    convert = command("convert", "write any data as a well-chunked, checksummed zarr array")
    convert.add_argument("data", metavar="SOURCE", help=_DATA)
    convert.add_argument("output", metavar="DEST", help="the store to write")

    report = model_command("report", "write one HTML page with a model's pictures and certificate")
    report.add_argument("data", metavar="DATA", nargs="?", help="its training rows, or others")
    report.add_argument(*_OUTPUT, metavar="PAGE", required=True, help="the file to write")
    report.add_argument("--held-out", action="store_true", help="DATA had no part in the fit")

    demo = command("demo", "fit and encode patches of two photographs; needs no network")
    demo.add_argument(*_OUTPUT, metavar="FOLDER", help="default: a new temporary folder")

    for add in (fit.add_argument, update.add_argument, select.add_argument):
        add("--keep-rows", action="store_true", help="let the model hold a sample of the rows")
    for judge in (certify, select):
        judge.add_argument("--delta", type=float, default=0.05, help="the risk (default: 0.05)")
    jobs = (fit, update, encode, certify, select, convert, report)
    for reader in (*jobs, info):
        has_model = reader in (update, encode, certify, report)
        _add_reading(reader, has_model, scales=not has_model and reader is not info)
    for job in jobs:
        job.add_argument("--cluster", metavar="FILE|ADDRESS", help="a cluster file or a scheduler")
        job.add_argument("--memory-limit", metavar="SIZE", help="for each process, such as 2GB")
    for writer in (fit, update, encode, select, convert, report, demo):
        writer.add_argument("--overwrite", action="store_true", help="replace existing output")
    for reporter in (*jobs, info):
        reporter.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser
