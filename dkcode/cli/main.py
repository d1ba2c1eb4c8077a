"""Parse the command line, and turn users' mistakes into one message each."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import dkcode

_INTERRUPTED = 130
_KERNELS = "rbf (default), linear, poly, laplacian, cosine, chi2 or precomputed"
# Options that were not given stay None, so that a scheme can refuse those of another.
_SETS_TRUE: dict[str, Any] = {"action": "store_const", "const": True}
_UNSETS_CENTER: dict[str, Any] = {"action": "store_const", "const": False, "dest": "center"}


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        # Imported only now: dask and scikit-learn take seconds, and --help needs neither.
        command = import_module(f"dkcode.cli.{options.command}")
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            command.run(options)
    except (ValueError, OSError, MemoryError) as error:
        print(f"dkcode: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("dkcode: interrupted", file=sys.stderr)
        return _INTERRUPTED
    return 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"dkcode: warning: {message}", file=sys.stderr)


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


def _add_scheme(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "scheme", choices=["kmeans", "pca", "nmf", "sparse", "dictionary", "kernel-kmeans"]
    )
    parser.add_argument("data", metavar="DATA", help="a zarr array of shape (rows, columns)")
    parser.add_argument(
        "--solver",
        help="auto (default), full, minibatch; pca: krylov; kernel-kmeans: exact, nystroem",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="random seed (default: 0)")
    parser.add_argument("--max-iter", type=int, metavar="N", help="the most training passes")
    parser.add_argument("--tol", type=float, metavar="T", help="the tolerance for stopping")
    parser.add_argument("--spherical", **_SETS_TRUE, help="kmeans: cluster by cosine")
    parser.add_argument("--whiten", **_SETS_TRUE, help="pca: give codes unit variance")
    parser.add_argument("--no-center", **_UNSETS_CENTER, help="pca: do not subtract the mean")
    parser.add_argument("--atoms", choices=["nonnegative", "acute"], help="nmf: acute allows signs")
    parser.add_argument("-p", type=float, help="sparse: the codes' norm, from 1 (default) to inf")
    parser.add_argument(
        "--radius", type=_radius, help="sparse: its bound (default: the rows' length)"
    )
    parser.add_argument("--alpha", type=float, help="dictionary: the lasso's penalty (default: 1)")
    parser.add_argument("--n-nonzero-coefs", type=int, metavar="N", help="dictionary: use OMP")
    parser.add_argument("--kernel", metavar="NAME", help=f"kernel-kmeans: {_KERNELS}")
    parser.add_argument("--gamma", type=float, help="its inverse width (default: from the data)")
    parser.add_argument("--degree", type=int, help="of the poly kernel (default: 3)")
    parser.add_argument("--coef0", type=float, help="the poly kernel's constant (default: 1)")
    parser.add_argument("--n-landmarks", type=int, metavar="N", help="for Nyström (default: 512)")
    parser.add_argument("-v", "--verbose", action="store_true", help="print each pass's loss")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dkcode", description=dkcode.__doc__)
    parser.add_argument("--version", action="version", version=f"dkcode {dkcode.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    fit = command("fit", "fit a model to a zarr array")
    _add_scheme(fit)
    fit.add_argument(
        "-k",
        type=_count_or_fraction,
        help="clusters, components or atoms (needed without --init); for pca, also a fraction",
    )
    fit.add_argument("-o", "--output", metavar="MODEL", required=True, help="the file to write")
    fit.add_argument("--weights", metavar="PATH", help="a zarr array with a weight for each row")
    fit.add_argument(
        "--init", metavar="PATH", help="a model or a zarr array of atoms to start from"
    )

    encode = command("encode", "write each row's code (for clusters, its label) to a zarr array")
    encode.add_argument("model", metavar="MODEL", help="a file written by dkcode fit")
    encode.add_argument("data", metavar="DATA", help="a zarr array of shape (rows, columns)")
    encode.add_argument("-o", "--output", metavar="CODES", required=True, help="the store to write")

    certify = command("certify", "bound a model's expected error on new rows")
    certify.add_argument("model", metavar="MODEL", help="a file written by dkcode fit")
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
    select.add_argument("-o", "--output", metavar="MODEL", help="save the recommended model here")

    info = command("info", "describe a model file or a zarr array")
    info.add_argument("path", metavar="MODEL|DATA")

    demo = command("demo", "fit and encode patches of two photographs; needs no network")
    demo.add_argument("-o", "--output", metavar="FOLDER", help="default: a new temporary folder")

    for judge in (certify, select):
        judge.add_argument("--delta", type=float, default=0.05, help="the risk (default: 0.05)")
    for job in (fit, encode, certify, select):
        job.add_argument("--cluster", metavar="ADDRESS", help="a running dask scheduler")
        job.add_argument("--memory-limit", metavar="SIZE", help="for each process, such as 2GB")
    for writer in (fit, encode, select, demo):
        writer.add_argument("--overwrite", action="store_true", help="replace existing output")
    for reporter in (fit, encode, certify, select, info):
        reporter.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser
