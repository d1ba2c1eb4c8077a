"""A progress bar for long work in a terminal."""

import sys
import time
from typing import Self

import dask
from tqdm import tqdm

_DELAY_SECONDS = 1.0
_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


class Progress:
    """One line on stderr that follows the stages of a job. Short jobs never show it."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.enabled = bool(dask.config.get("dkcode.progress", sys.stderr.isatty()))
        self._shows_at = time.monotonic() + _DELAY_SECONDS
        self._bar: tqdm | None = None
        self._stage, self._total, self._done, self._note = "", 1, 0, ""

    def begin(self, stage: str, n_blocks: int) -> None:
        self._stage, self._total, self._done = stage, n_blocks, 0
        if self._bar is not None:
            self._bar.set_description_str(self._description(), refresh=False)
            self._bar.initial = 0  # reset() keeps it, which would make the rate negative
            self._bar.reset(n_blocks)

    def advance(self) -> None:
        self._done += 1
        if self._bar is not None:
            self._bar.update()
        elif self.enabled and time.monotonic() >= self._shows_at:
            self._bar = tqdm(
                desc=self._description(),
                total=self._total,
                initial=self._done,
                postfix=self._note,
                bar_format=_FORMAT,
                miniters=1,
                leave=False,
            )

    def note(self, text: str) -> None:
        self._note = text
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)

    def log(self, text: str) -> None:
        """Write a lasting line above the bar."""
        tqdm.write(f"{self.title}: {text}", file=sys.stderr)

    def _description(self) -> str:
        return f"{self.title}: {self._stage}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
