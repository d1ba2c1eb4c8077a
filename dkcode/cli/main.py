"""Run a command, and turn users' mistakes into one message each."""

import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import CancelledError
from importlib import import_module
from typing import Any

from dkcode.cli.options import make_parser
from dkcode.signals import Stopped, stopping_on_signals

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    advice = " Run it again to go on." * (options.command in ("fit", "encode"))
    try:
        with stopping_on_signals(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            # Imported only now: dask and scikit-learn take seconds, and --help needs neither.
            import_module(f"dkcode.cli.{options.command}").run(options)
    except (ValueError, TypeError, OSError, MemoryError, ImportError) as error:
        _say(f"error: {error}")
        return 1
    except CancelledError:
        _say(f"error: the connection to the scheduler was lost.{advice}")
        return 1
    except KeyboardInterrupt:
        print(f"dkcode: interrupted.{advice}", file=sys.stderr)
        return _INTERRUPTED
    except Stopped as stopped:
        print(f"dkcode: stopped by {stopped.signal.name}.{advice}", file=sys.stderr)
        return 128 + stopped.signal
    return 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say(f"warning: {message}")


def _say(text: str) -> None:
    from dkcode.places import shown

    print(f"dkcode: {shown(text)}", file=sys.stderr)
