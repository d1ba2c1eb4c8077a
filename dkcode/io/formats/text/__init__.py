"""CSV and its relatives.

`file` cuts the text into pieces of whole lines, `heading` finds the table in the first piece, and
`parser` turns a piece into rows. `opening` runs them over the file once, and `source` reads again.
"""

from dkcode.extras import require
from dkcode.io.formats.layout import Opened, Reading


def open_csv(place: str, reading: Reading) -> Opened:
    """`place` is a path or a URL."""
    for library in ("pyarrow", "chardet", "clevercsv"):
        require(library, "Reading CSV", "io")
    from dkcode.io.formats.text.opening import open_text

    return open_text(place, reading)
