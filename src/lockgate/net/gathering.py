"""Making one system call of all the small writes in one turn of the event loop.

Each write wakes the peer, which makes it the dearest step of a call. A response's head and body
come separately, and so do the requests of callers who share a child process.
"""

import asyncio
from typing import Any

_SMALL_BYTES = 16 * 1024  # Anything larger is not worth copying, and must feel back-pressure now.


class Gathering:
    """Stands in for a transport."""

    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self._transport = transport
        self._soon = asyncio.get_running_loop().call_soon
        self._waiting = bytearray()
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if len(self._waiting) + len(data) > _SMALL_BYTES:
            self._flush()
            self._transport.write(data)
            return
        if not self._waiting:
            self._soon(self._flush)
        self._waiting += data

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def _flush(self) -> None:
        data = bytes(self._waiting)
        self._waiting.clear()
        if data and not self._transport.is_closing():
            self._transport.write(data)
