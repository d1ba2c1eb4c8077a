"""CSV and TSV. DuckDB finds the dialect, and copies the numbers once to a file with blocks."""

import atexit
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import dask

from dkcode import places
from dkcode.data.formats.columns import choose_columns
from dkcode.data.formats.layout import Opened, Reading
from dkcode.data.formats.parquet import open_parquet
from dkcode.extras import require

_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"]
# Whole numbers are no type of their own: later rows would be rounded to fit. No line is a comment.
_OPTIONS = f"auto_type_candidates=['BOOLEAN', 'DOUBLE', 'VARCHAR'], comment='', nullstr={_MISSING}"
_GROUP_BYTES = 2**23
_EXAMINED_CELLS = 200_000


def open_csv(path: str, reading: Reading) -> Opened:
    duckdb = require("duckdb", "Reading CSV", "io")
    folder = tempfile.mkdtemp(prefix="dkcode-", dir=dask.config.get("temporary-directory", None))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)  # lazy results read it until then
    copy, name = str(Path(folder).absolute() / "rows.parquet"), places.shown(path)
    settings = {"temp_directory": folder, "threads": 1, "autoinstall_known_extensions": False}
    # DuckDB reads * ? [ in a name as a pattern.
    pattern = re.sub(r"[*?[]", r"[\g<0>]", path)
    options = _OPTIONS + ("" if reading.header is None else f", header={bool(reading.header)}")
    try:
        with duckdb.connect(config=settings) as database:
            database.execute("SET enable_progress_bar = false; SET memory_limit = '256MB'")
            columns = _columns(database, pattern, options, name, reading)
            rows = database.sql(f"FROM read_csv($1, {options})", params=[pattern])
            size = max(_GROUP_BYTES // (8 * len(columns)), 2048)
            quoted = (column.replace('"', '""') for column in columns)
            rows.select(", ".join(f'"{column}"' for column in quoted)).write_parquet(
                copy, row_group_size=size
            )
    except duckdb.Error as error:
        cause = " ".join(str(error).split("Possible", 1)[0].split("The search space", 1)[0].split())
        raise ValueError(
            f"{name} is not a table of numbers with the same columns on every line. {cause}"
        ) from error
    opened = open_parquet(copy, Reading(), name)
    is_named = not all(re.fullmatch(r"column\d+", column) for column in columns)
    return Opened(
        opened.source,
        opened.layout._replace(feature_names=columns if is_named else None),
        Reading(columns=reading.columns, header=reading.header),
    )


def _columns(database: Any, pattern: str, options: str, name: str, reading: Reading) -> list[str]:
    query = f"SELECT SkipRows, HasHeader, Columns FROM sniff_csv($1, {options})"
    n_skipped, has_header, found = database.execute(query, [pattern]).fetchall()[0]
    if n_skipped:
        raise ValueError(
            f"The first {n_skipped} line(s) of {name} do not have the columns of the others. "
            "Remove any title or blank lines above the table, or mend those rows."
        )
    names, rows = [column["name"] for column in found], f"read_csv($1, {options})"
    head = database.execute(
        f"FROM {rows} LIMIT {_EXAMINED_CELLS // len(names) + 1}", [pattern]
    ).fetchall()
    if reading.header is None:
        numbered = tuple(range(len(names)))
        is_numbered = len(names) > 1 and head[:1] in ([numbered], [(None, *numbered[:-1])])
        if any(map(_is_number, names)) if has_header else is_numbered:
            raise ValueError(
                f"The first line of {name} may be a header or a row. "
                "Say which, with header=True or False (--header, --no-header)."
            )
    kinds = {}
    for place, column in enumerate(found):
        cells = [row[place] for row in head if row[place] is not None]
        # pandas and R write the rows' labels first, under no name. A last separator adds a blank.
        is_spare = (has_header and place == 0) or (place == len(names) - 1 and not cells)
        if is_spare and reading.columns is None and re.fullmatch(r"column\d+", column["name"]):
            continue
        kinds[column["name"]] = "number" if column["type"] != "VARCHAR" else _as_text(cells)
    if "number" not in kinds.values() and head:
        raise ValueError(
            f"{name} has columns that are not numbers, and no others. Its rows begin with "
            f"{str(head[0])[:60]}. Look for a title, a second header, a line of spaces, or "
            "decimal commas."
        )
    return choose_columns(name, kinds, reading.columns)


def _as_text(cells: list[str]) -> str:
    odd = next((cell for cell in cells if not _is_number(cell)), None)
    return "empty" if not cells else "text" if odd is None else f"text, such as {odd[:30]!r}"


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?\s*", text))
