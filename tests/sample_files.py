"""Write a small file, and return its name."""

import pyarrow as pa
import pyarrow.parquet as pq


def written(name, write):
    write(name)
    return name


def lists(name, rows, **options):
    pq.write_table(pa.table({"v": rows}), name, **options)
    return name
