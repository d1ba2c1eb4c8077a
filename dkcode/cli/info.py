"""dkcode info"""

from argparse import Namespace
from typing import Any

import dkcode
from dkcode import places
from dkcode.cli.job import READING, given, open_table, show
from dkcode.datasets.table import Table
from dkcode.estimators.access import describe_model
from dkcode.io.formats import Reading, is_data, open_any
from dkcode.io.sources.chunked import has_regular_chunks, largest_chunk
from dkcode.io.stores import arrays_behind


def run(options: Namespace) -> None:
    if places.exists(options.data) and not is_data(options.data):
        return show(options, None, describe_model(dkcode.load(options.data)))
    if options.drop_missing:
        table = open_table(options)
    else:  # labels and weights are not matrices, so open_table would refuse them
        table = Table(open_any(options.data, Reading(**given(options, *READING))))
    show(options, table, _describe_storage(table))


def _describe_storage(table: Table) -> dict[str, Any]:
    source, layout = table.opened.source, table.layout
    facts: dict[str, Any] = {"bytes_in_memory": source.shape[0] * source.row_bytes}
    sizes = layout.sample_shape + layout.feature_shape
    if layout.dims or len(sizes) > 2:
        facts["dimensions"] = dict(zip(layout.dims or range(len(sizes)), sizes, strict=True))
    if len(stores := list(arrays_behind(source))) == 1:
        facts["zarr_format"] = stores[0].metadata.zarr_format
        if has_regular_chunks(stores[0]):
            facts["chunks"] = stores[0].chunks
            facts |= {"shards": stores[0].shards} if stores[0].shards else {}
        else:
            facts["largest_chunk"] = largest_chunk(stores[0])
    if reason := source.slowness():
        facts["slow"] = f"{reason} dkcode convert writes a faster store."
    return facts
