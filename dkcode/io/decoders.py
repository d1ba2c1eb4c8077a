"""Decompress a chunk with the codec's own library, if possible straight into its place.

numcodecs fills only the start of a buffer that is too large, and says nothing. So it is given one
only if the chunk's header declares that very size.
"""

import gzip
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numcodecs
import numpy as np
from numcodecs import blosc, zstd
from zarr.codecs import BloscCodec, GzipCodec, ZstdCodec

from dkcode.io.fetching import Content

#: From a chunk, the bytes that it should give, and perhaps a place for them, to those bytes.
#: The result is that place only if it was filled. Any other may have the wrong size.
Decoder = Callable[[Content, int, np.ndarray | None], Any]


def decoder_for(compressors: Sequence[Any]) -> Decoder | None:
    if not compressors:
        return _uncompressed
    return _DECODERS.get(type(compressors[0])) if len(compressors) == 1 else None


def _uncompressed(content: Content, n_bytes: int, out: np.ndarray | None) -> Any:
    return content


def _zstd(content: Content, n_bytes: int, out: np.ndarray | None) -> Any:
    if _size_in_frame(content) != n_bytes:
        return zstd.decompress(content)
    return _filled(zstd.decompress, content, n_bytes, out)


def _size_in_frame(content: Content) -> int:
    """See RFC 8878, section 3.1.1.1. It is 0 if the frame does not say."""
    if len(content) < 5 or content[:4] != b"\x28\xb5\x2f\xfd":
        return 0
    flags = content[4]
    is_one_segment = flags >> 5 & 1
    start, width = (
        6 - is_one_segment + (0, 1, 2, 4)[flags & 3],
        (is_one_segment, 2, 4, 8)[flags >> 6],
    )
    return int.from_bytes(content[start : start + width], "little") + 256 * (width == 2)


def _blosc(content: Content, n_bytes: int, out: np.ndarray | None) -> Any:
    # blosc trusts its header, and would read past the end.
    if len(content) < max(int.from_bytes(content[12:16], "little"), 16):
        raise EOFError("the chunk is shorter than its header says")
    if int.from_bytes(content[4:8], "little") != n_bytes:
        return blosc.decompress(content)
    return _filled(blosc.decompress, content, n_bytes, out)


def _filled(decompress: Any, content: Content, n_bytes: int, out: np.ndarray | None) -> np.ndarray:
    out = np.empty(n_bytes, np.uint8) if out is None else out
    decompress(content, out)
    return out


def _gzip(content: Content, n_bytes: int, out: np.ndarray | None) -> Any:
    """The file ends with the checksum and the size of its last member, and may have several."""
    if int.from_bytes(content[-4:], "little") == n_bytes:
        first = zlib.decompress(content, 16 + zlib.MAX_WBITS, n_bytes)  # in one buffer
        if int.from_bytes(content[-8:-4], "little") == zlib.crc32(first):
            return first
    return gzip.decompress(content)


# By exact type, as a subclass may decode otherwise.
_DECODERS: dict[type, Decoder] = {
    **dict.fromkeys((ZstdCodec, numcodecs.Zstd), _zstd),
    **dict.fromkeys((BloscCodec, numcodecs.Blosc), _blosc),
    **dict.fromkeys((GzipCodec, numcodecs.GZip), _gzip),
}
