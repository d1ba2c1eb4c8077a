"""Find where chunks lie within their shards."""

from collections.abc import Sequence
from math import prod
from operator import floordiv, mod
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.codecs import BytesCodec, Crc32cCodec

from dkcode.io.fetching import Request, fetch

_ABSENT = 2**64 - 1


def has_usual_index(sharding: Any) -> bool:
    return bool(sharding.index_codecs == (BytesCodec(endian="little"), Crc32cCodec()))


def locate(array: Any, places: Sequence[tuple[int, ...]]) -> list[Request | None]:
    """The request for the chunk at each place of the grid, or None if it is not stored."""
    counts = tuple(map(floordiv, array.shards, array.chunks, strict=True))
    keys = [
        array.metadata.encode_chunk_key(tuple(map(floordiv, at, counts, strict=True)))
        for at in places
    ]
    tables = _tables(array, list(dict.fromkeys(keys)), counts)
    requests: list[Request | None] = []
    for key, place in zip(keys, places, strict=True):
        table = tables.get(key)
        start, n_bytes = (
            (_ABSENT, 0)
            if table is None
            else table[tuple(map(mod, place, counts, strict=True))].tolist()
        )
        requests.append(
            None if start == _ABSENT else (key, RangeByteRequest(start, start + n_bytes))
        )
    return requests


def _tables(array: zarr.Array, keys: list[str], counts: tuple[int, ...]) -> dict[str, np.ndarray]:
    """For each shard that is stored, the offset and the length of each chunk."""
    sharding: Any = array.metadata.codecs[0]  # type: ignore[union-attr]
    n_bytes = 16 * prod(counts) + 4
    is_at_end = sharding.index_location == "end"
    part = SuffixByteRequest(n_bytes) if is_at_end else RangeByteRequest(0, n_bytes)
    contents = zip(keys, fetch(array, [(key, part) for key in keys]), strict=True)
    checksum = numcodecs.CRC32C(location="end")
    return {
        key: np.frombuffer(checksum.decode(content), "<u8").reshape(*counts, 2)
        for key, content in contents
        if content is not None
    }
