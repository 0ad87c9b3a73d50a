"""A response whose body is still arriving.

Memory is bounded in two ways: the socket is paused while the reader lags, and a compressed body is
inflated only as it is read, a piece at a time.
"""

import asyncio
import zlib
from collections.abc import Awaitable, Callable
from typing import Protocol

from msgspec import Struct

from lockgate.config.limits import SMALL_MESSAGE_BYTES
from lockgate.net import flight
from lockgate.protocol.errors import ServerError

_PIECE = 256 * 1024
_UNREAD = 128 * 1024  # Past this the socket is paused.


class Source(Protocol):
    """The socket under an unfinished response."""

    def pause(self, paused: bool) -> None: ...
    def abort(self) -> None: ...


class Response(Struct, eq=False):
    """Read it to the end, or `close` it."""

    _source: Source | None
    _endpoint: str
    started: asyncio.Future[None]  # Done once the headers have come, or cannot.
    headers: dict[str, str] = {}  # In lower case; repeated ones joined by commas.
    cookies: list[str] = []  # Set-Cookie headers, which cannot be joined.
    status: int = 0
    _error: ServerError | None = None
    _waiter: asyncio.Future[None] | None = None
    _inflater: "zlib._Decompress | None" = None
    _release_timer: asyncio.TimerHandle | None = None
    _buffered: int = 0
    _pieces: list[bytes] = []

    def whole(self, max_bytes: int) -> bytes | None:
        """The rest of the body, if it is small and all here."""
        if self._source or self._error or self._inflater:
            return None
        small = self._buffered <= max_bytes and self._buffered <= SMALL_MESSAGE_BYTES
        return self._take() if small else None

    async def chunk(self) -> bytes:
        """What has arrived, once something has; b"" at the end."""
        while True:
            if self._inflater and (data := self._inflate(self._inflater)):
                return data
            if self._pieces:
                if not self._inflater:
                    return self._take()
            elif self._source:
                await self._change()
            elif self._error:
                raise self._error
            elif self._inflater and not self._inflater.eof:
                raise self._damaged()
            else:
                return b""

    async def read(
        self,
        max_bytes: int,
        too_large: Callable[[int], ServerError] | None = None,
        hold: Callable[[int], Awaitable[None]] | None = None,
    ) -> bytes:
        """The rest of the body. `hold` waits until there is room for so many bytes of a large one.
        On any failure the response is closed."""
        if (data := self.whole(max_bytes)) is not None:
            return data
        pieces, size = [], 0
        try:
            if hold and (length := self.headers.get("content-length", "")).isdecimal():
                await hold(min(int(length), max_bytes))  # First, or the socket is read once more.
            while data := await self.chunk():
                pieces.append(data)
                if (size := size + len(data)) > max_bytes:
                    raise too_large(size) if too_large else self._too_large(size, max_bytes)
                if hold and size > SMALL_MESSAGE_BYTES:
                    await hold(size)
        finally:
            self.close()
        return await flight.current().work(b"".join, pieces) if hold else b"".join(pieces)

    def close(self) -> None:
        """Close the socket unless the body has ended. That tells a server of a cancellation."""
        if self._source and not self._release_timer:
            self._source.abort()

    def release(self) -> None:
        """Like `close`, but gives the body a second to end, so that the socket can be reused."""
        if self._source and not self._release_timer:
            self._take()
            self._release_timer = asyncio.get_running_loop().call_later(1, self._source.abort)

    # What follows is for the connection that feeds this response.

    def start(self, status: int) -> None:
        self.status = status
        if not self.started.done():
            self.started.set_result(None)

    def feed(self, data: bytes) -> None:
        if self._release_timer:
            return
        coding = self.headers.get("content-encoding")
        if coding and not self._inflater and coding.lower() in _ZIPPED:
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Either header.
        self._pieces.append(data)
        self._buffered += len(data)
        if self._buffered > _UNREAD and self._source:
            self._source.pause(True)
        if self._waiter:
            self._wake()

    def end(self, error: ServerError | None = None) -> None:
        self._source, self._error = None, error
        if self._release_timer:
            self._release_timer.cancel()
        if error and not self.started.done():
            self.started.set_exception(error)
        if self._waiter:
            self._wake()

    def _change(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)

    def _take(self) -> bytes:
        data = b"".join(self._pieces)
        self._pieces.clear()
        if self._buffered > _UNREAD and self._source:
            self._source.pause(False)
        self._buffered = 0
        return data

    def _inflate(self, inflater: "zlib._Decompress") -> bytes:
        data = b"" if inflater.eof else inflater.unconsumed_tail
        data = data or self._take()
        try:
            if not inflater.eof:
                return inflater.decompress(data, _PIECE)
            if not data and not inflater.unused_data:
                return b""
        except zlib.error:
            pass
        self.close()
        raise self._damaged()

    def _damaged(self) -> ServerError:
        problem = "The compressed body is damaged or cut short"
        return ServerError("bad_response", problem, endpoint=self._endpoint)

    def _too_large(self, seen: int, max_bytes: int) -> ServerError:
        length = self.headers.get("content-length")
        size = length if length and not self._inflater else f"at least {seen}"
        problem = f"The response is {size} bytes, over the limit of {max_bytes}"
        remedy = "Ask for less, or raise the limit under [limits]."
        return ServerError("message_too_large", problem, endpoint=self._endpoint, remedy=remedy)


_ZIPPED = ("gzip", "x-gzip", "deflate")
