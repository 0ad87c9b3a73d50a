"""One HTTP/1.1 request and its response, as ASGI's `receive` and `send`.

- Little more than `_BUFFER_BYTES` of a body is read before the application asks for it.
- A response is framed by its Content-Length, which it must meet, or else in chunks.
- `send` waits while the client's socket is full.
"""

import asyncio
import functools
import re
from collections.abc import MutableMapping
from http import HTTPStatus
from typing import Any, Protocol

from msgspec import Struct

from lockgate.config.limits import SMALL_MESSAGE_BYTES
from lockgate.gateway.asgi import Scope, encoded
from lockgate.net.coalescing import CoalescingTransport

_BUFFER_BYTES = SMALL_MESSAGE_BYTES
_STATUS_LINES = {it.value: f"HTTP/1.1 {it.value} {it.phrase}\r\n".encode() for it in HTTPStatus}
_NAME = re.compile(rb"[!#$%&'*+.^_`|~0-9a-z-]+")  # ASGI has names in lower case.
_VALUE = re.compile(rb"[\t -~\x80-\xff]*")
_NO_BODY = (204, 304)


class Socket(Protocol):
    transport: CoalescingTransport
    date: bytes  # The Date header's line.
    writable: asyncio.Event | None  # While the socket is full.

    def pause(self, paused: bool) -> None: ...
    def answered(self) -> None: ...


class Exchange(Struct, eq=False):
    _socket: Socket
    scope: Scope
    keep_alive: bool
    _waits: bool  # The client sends its body only after a 100 Continue.
    whole: bool = False  # All of the request has arrived.
    started: bool = False  # The response has begun.
    over: bool = False  # The response has ended, or the client has left.
    waiters: list[asyncio.Future[None]] = []
    _body: bytes = b""
    _handed_over: bool = False
    _head: bytes = b""  # Written with the first of the body.
    _left: int | None = None  # Of the Content-Length.
    _chunked: bool = False
    _bodiless: bool = False

    def feed(self, data: bytes) -> None:
        if not self.over:
            self._body += data
            if len(self._body) > _BUFFER_BYTES:
                self._socket.pause(True)
            if self.waiters:
                self.wake()

    def wake(self) -> None:
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_result(None)

    def whole_body(self, max_bytes: int) -> bytes | None:
        """In one step, before any `receive`. None unless all of it is here, and it is small."""
        body = self._body
        if not self.whole or self.over or len(body) > max_bytes or len(body) > _BUFFER_BYTES:
            return None
        self._body, self._handed_over = b"", True
        return body

    async def receive(self) -> MutableMapping[str, Any]:
        while not self.over:
            if self._body or (self.whole and not self._handed_over):
                body, self._body, self._handed_over = self._body, b"", self.whole
                if len(body) > _BUFFER_BYTES:
                    self._socket.pause(False)
                return {"type": "http.request", "body": body, "more_body": not self.whole}
            if self._waits and not self.started:
                self._waits = False
                self._socket.transport.write(_STATUS_LINES[100] + b"\r\n")
            self.waiters.append(waiter := asyncio.get_running_loop().create_future())
            try:
                await waiter
            finally:
                self.waiters.remove(waiter)
        return {"type": "http.disconnect"}

    def respond(self, status: int, headers: dict[str, str], body: bytes) -> bool:
        """A whole response in one step. False, and nothing is done, unless it is a usual one."""
        socket = self._socket
        usual = status == 200 and self.whole and self.scope["method"] != "HEAD"
        if not usual or socket.writable or self.started or self.over:
            return False
        fields = b"%bcontent-length: %d\r\n" % (_lines(*headers.items()), len(body))
        socket.transport.write(self._begin(status, fields) + body)
        self._end()
        return True

    async def __call__(self, message: MutableMapping[str, Any]) -> None:
        """ASGI's `send`."""
        socket = self._socket
        if socket.writable:
            await socket.writable.wait()
        if self.over:
            return
        if not self.started:
            self._start(message["status"], message.get("headers", ()))
            return
        data, more = message.get("body", b""), message.get("more_body")
        if self._bodiless:
            data = b""
        elif self._left is not None:
            self._left -= len(data)
            if self._left < 0 or (self._left and not more):
                raise RuntimeError("A response does not have its Content-Length")
        elif self._chunked:
            data = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
            data += b"" if more else b"0\r\n\r\n"
        head, self._head = self._head, b""
        if len(data) > _BUFFER_BYTES:  # Not worth copying.
            socket.transport.write(head)
            socket.transport.write(data)
        else:
            socket.transport.write(head + data)
        if not more:
            self._end()

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        fields = b"".join(map(_line, headers))
        self._bodiless = status in _NO_BODY or self.scope["method"] == "HEAD"
        if (length := dict(headers).get(b"content-length")) is not None:
            self._left = int(length)
        elif not self._bodiless and self.scope["http_version"] == "1.1":
            self._chunked, fields = True, fields + b"transfer-encoding: chunked\r\n"
        self._head = self._begin(status, fields)

    def _begin(self, status: int, fields: bytes) -> bytes:
        self.started = True
        if self._waits and not self.whole:  # Nobody can tell whether its body will still come.
            self.keep_alive = False
        ending = b"\r\n" if self.keep_alive else b"connection: close\r\n\r\n"
        line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        return b"".join((line, self._socket.date, fields, ending))

    def _end(self) -> None:
        self.over = True
        if self.waiters:
            self.wake()
        self._socket.answered()


@functools.lru_cache(64)
def _lines(*fields: tuple[str, str]) -> bytes:
    return b"".join(map(_line, encoded(dict(fields))))


@functools.lru_cache(1024)
def _line(field: tuple[bytes, bytes]) -> bytes:
    if not (_NAME.fullmatch(field[0]) and _VALUE.fullmatch(field[1])):
        raise RuntimeError("A response's header has a character that it may not have")
    return b"%b: %b\r\n" % field
