import io
import re

import pytest
from helpers import blobs

from dkcode import KMeans


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "delay", "shown"),
    [(Terminal, 0, True), (Terminal, 60, False), (io.StringIO, 0, False)],
)
def test_a_bar_shows_only_for_long_work_in_a_terminal(stream, delay, shown, monkeypatch, tune):
    monkeypatch.setattr("sys.stderr", stderr := stream())
    tune(PROGRESS_DELAY_SECONDS=delay, REDRAW_SECONDS=0)
    KMeans(50, solver="full", max_iter=3).fit(blobs(300_000))
    text = stderr.getvalue()
    assert (
        ("KMeans: pass 3" in text and re.search(r"loss .* rows/s, [\d:]+ left", text))
        if shown
        else not text
    )
