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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dkcode", description=dkcode.__doc__)
    parser.add_argument("--version", action="version", version=f"dkcode {dkcode.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    fit = command("fit", "fit a model to a zarr array")
    fit.add_argument(
        "scheme", choices=["kmeans", "pca", "nmf", "sparse", "dictionary", "kernel-kmeans"]
    )
    fit.add_argument("data", metavar="DATA", help="a zarr array of shape (rows, columns)")
    fit.add_argument(
        "-k",
        type=_count_or_fraction,
        help="clusters, components or atoms (needed without --init); for pca, also a fraction",
    )
    fit.add_argument("-o", "--output", metavar="MODEL", required=True, help="the file to write")
    fit.add_argument(
        "--solver",
        help="auto (default), full, minibatch; pca: krylov; kernel-kmeans: exact, nystroem",
    )
    fit.add_argument("--seed", type=int, default=0, metavar="N", help="random seed (default: 0)")
    fit.add_argument("--max-iter", type=int, metavar="N", help="the most training passes")
    fit.add_argument("--tol", type=float, metavar="T", help="the tolerance for stopping")
    fit.add_argument("--weights", metavar="PATH", help="a zarr array with a weight for each row")
    fit.add_argument("--spherical", **_SETS_TRUE, help="kmeans: cluster by cosine")
    fit.add_argument("--whiten", **_SETS_TRUE, help="pca: give codes unit variance")
    fit.add_argument("--no-center", **_UNSETS_CENTER, help="pca: do not subtract the mean")
    fit.add_argument(
        "--init", metavar="PATH", help="a model or a zarr array of atoms to start from"
    )
    fit.add_argument("--atoms", choices=["nonnegative", "acute"], help="nmf: acute allows signs")
    fit.add_argument("-p", type=float, help="sparse: the codes' norm, from 1 (default) to inf")
    fit.add_argument("--radius", type=_radius, help="sparse: its bound (default: the rows' length)")
    fit.add_argument("--alpha", type=float, help="dictionary: the lasso's penalty (default: 1)")
    fit.add_argument("--n-nonzero-coefs", type=int, metavar="N", help="dictionary: use OMP")
    fit.add_argument("--kernel", metavar="NAME", help=f"kernel-kmeans: {_KERNELS}")
    fit.add_argument("--gamma", type=float, help="its inverse width (default: from the data)")
    fit.add_argument("--degree", type=int, help="of the poly kernel (default: 3)")
    fit.add_argument("--coef0", type=float, help="the poly kernel's constant (default: 1)")
    fit.add_argument("--n-landmarks", type=int, metavar="N", help="for Nyström (default: 512)")
    fit.add_argument("-v", "--verbose", action="store_true", help="print each pass's loss")

    encode = command("encode", "write each row's code (for clusters, its label) to a zarr array")
    encode.add_argument("model", metavar="MODEL", help="a file written by dkcode fit")
    encode.add_argument("data", metavar="DATA", help="a zarr array of shape (rows, columns)")
    encode.add_argument("-o", "--output", metavar="CODES", required=True, help="the store to write")

    info = command("info", "describe a model file or a zarr array")
    info.add_argument("path", metavar="MODEL|DATA")

    demo = command("demo", "fit and encode patches of two photographs; needs no network")
    demo.add_argument("-o", "--output", metavar="FOLDER", help="default: a new temporary folder")

    for job in (fit, encode):
        job.add_argument("--cluster", metavar="ADDRESS", help="a running dask scheduler")
        job.add_argument("--memory-limit", metavar="SIZE", help="for each process, such as 2GB")
    for writer in (fit, encode, demo):
        writer.add_argument("--overwrite", action="store_true", help="replace existing output")
    for reporter in (fit, encode, info):
        reporter.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser
