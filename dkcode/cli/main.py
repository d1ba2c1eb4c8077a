"""Run a command, and turn users' mistakes into one message each."""

import atexit
import gc
import signal
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import CancelledError
from importlib import import_module

from dkcode.cli.options import make_parser
from dkcode.signals import Stopped, stopping_on_signals


def main(argv: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    atexit.register(gc.freeze)  # Python's last look for garbage takes a fifth of a small fit
    advice = " Run it again to go on." if options.command in ("fit", "encode") else ""
    try:
        with stopping_on_signals(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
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
        return 128 + signal.SIGINT  # as a shell reports a signal
    except Stopped as stopped:
        print(f"dkcode: stopped by {stopped.signal.name}.{advice}", file=sys.stderr)
        return 128 + stopped.signal
    return 0


def _say(text: str) -> None:
    from dkcode.places import shown

    print(f"dkcode: {shown(text)}", file=sys.stderr)
