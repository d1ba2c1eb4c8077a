"""Keep a broken TLS connection from ending a sound one.

After a write to a peer that has gone, Python leaves the error in OpenSSL's queue, and the thread's
next read of any connection raises it (CPython issue 148594). One lost worker could so cut the
scheduler off from another, or from the client.
"""

import ssl
from functools import cache
from typing import Any

from tornado.iostream import SSLIOStream


@cache
def contain_errors() -> None:
    """For this process. tornado closes a stream as soon as it fails."""
    close, context = SSLIOStream.close, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

    def close_and_clear(stream: SSLIOStream, exc_info: Any = False) -> None:
        # Making a connection object is the public way to empty the queue.
        context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_side=True)
        close(stream, exc_info)

    SSLIOStream.close = close_and_clear  # type: ignore[assignment]
