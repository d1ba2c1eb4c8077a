"""Follow long work: a bar in a terminal or a notebook, and plain lines in a log."""

import sys
import time
from html import escape
from typing import Any

import dask
from tqdm import tqdm

from dkcode import tuning


class Progress:
    """Follows the stages of a job. Short jobs never show it."""

    def __init__(self, title: str, link: str | None, is_silent: bool) -> None:
        self.title, self.link = title, link
        setting = not is_silent and dask.config.get("dkcode.progress", None)
        if setting is None:
            setting = _in_notebook() or sys.stderr.isatty()
        kind: Any = _Lines if setting == "log" else _Cell if _in_notebook() else _Bar
        self._display = kind() if setting else None
        #: Whether it is worth following single tasks.
        self.is_live = bool(setting) and setting != "log"
        self._draws_at = time.monotonic() + tuning.PROGRESS_DELAY_SECONDS
        self.note = ""
        self.begin("", 1)

    def begin(self, stage: str, n_blocks: int, n_rows: int = 0) -> None:
        self.stage, self._total, self._n_rows = stage, max(n_blocks, 1), n_rows
        self._done = 0.0
        self._began: float | None = time.monotonic()

    def advance(self, n_blocks: float = 1, draws: bool = True) -> None:
        self._done += n_blocks
        if draws and self._display and (now := time.monotonic()) >= self._draws_at:
            self._draws_at = now + tuning.REDRAW_SECONDS
            self._display.draw(self)

    def show(self, stage: str, share: float) -> None:
        """For work that is done elsewhere, and reports now and then."""
        if stage:
            self.begin(stage, 1)
            self._began = None
            self.advance(share)

    def log(self, text: str) -> None:
        """Write a lasting line above the bar."""
        tqdm.write(f"{self.title}: {text}", file=sys.stderr)

    @property
    def share(self) -> float:
        return min(self._done / self._total, 1)

    @property
    def details(self) -> str:
        seconds, facts = self._began and time.monotonic() - self._began, [self.note]
        if self.share and seconds:
            if self._n_rows:
                facts.append(f"{tqdm.format_sizeof(self.share * self._n_rows / seconds)} rows/s")
            facts.append(f"{tqdm.format_interval(seconds / self.share - seconds)} left")
        return ", ".join(filter(None, facts))

    def close(self) -> None:
        if self._display:
            self._display.close()


class _Bar:
    _bar: tqdm | None = None

    def draw(self, progress: Progress) -> None:
        if self._bar is None:
            if progress.link:
                progress.log(f"dashboard at {progress.link}")
            form = "{desc} {percentage:3.0f}%|{bar}| {unit}"
            self._bar = tqdm(total=1, bar_format=form, leave=False, delay=1e-9)
        self._bar.desc, self._bar.unit = f"{progress.title}: {progress.stage}", progress.details
        self._bar.n = progress.share
        self._bar.refresh()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.clear()
            self._bar.close()


class _Cell:
    """Plain HTML, which needs no widgets."""

    _handle: Any = None

    def draw(self, progress: Progress) -> None:
        title, stage, details = map(escape, (progress.title, progress.stage, progress.details))
        parts = [f"<b>{title}</b> {stage}", details]
        if progress.link:
            parts.append(f'<a href="{escape(progress.link)}" target="_blank">dashboard</a>')
        bar = f'<progress value="{progress.share:.3f}"></progress> '
        self._show(bar + " · ".join(filter(None, parts)))

    def close(self) -> None:
        if self._handle:
            self._show("")

    def _show(self, markup: str) -> None:
        from IPython.display import display

        if self._handle:
            self._handle.update({"text/html": markup}, raw=True)
        else:
            self._handle = display({"text/html": markup}, raw=True, display_id=True)


class _Lines:
    _stage, _written_at = "", -tuning.LINE_SECONDS

    def draw(self, progress: Progress) -> None:
        pause = tuning.LINE_SECONDS if progress.stage == self._stage else tuning.STAGE_LINE_SECONDS
        if time.monotonic() - self._written_at >= pause:
            self._stage, self._written_at = progress.stage, time.monotonic()
            facts = filter(None, [progress.stage, f"{progress.share:.0%}", progress.details])
            line = f"{time.strftime('%F %T')} {progress.title}: {', '.join(facts)}"
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        """A log keeps its lines."""


def _in_notebook() -> bool:
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    return hasattr(shell, "kernel")
