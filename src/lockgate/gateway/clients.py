"""Clients' connections: HTTP/1.1 on httptools, for an ASGI application.

1. Only the parser, in its strict mode, says where a request ends. After anything that it refuses,
   and after an offer to upgrade, nothing more on that connection is read as a request.
2. Requests are answered one at a time and in order. While one waits its turn, reading pauses.
3. Headers, trailers, waiting requests and silence are all bounded. Trailers are dropped.
4. While a client may still be sending, only our side is closed at first. A full close would reset
   the connection, and the client could lose its answer (RFC 9112, section 9.6).
"""

import asyncio
import contextvars
import logging
import re
from collections import deque
from collections.abc import Awaitable, Callable
from email.utils import formatdate
from typing import cast

import httptools

from lockgate.gateway import asgi, descriptors, head
from lockgate.gateway.exchange import Exchange
from lockgate.net.coalescing import CoalescingTransport

log = logging.getLogger(__name__)

# Longer than balancers keep a connection, so that they are the ones to close it.
IDLE_SECONDS = 90
_LINGER_SECONDS = 5
_MOST_WAITING = 64  # One read can hold ten thousand requests, from a client that nobody knows.
_LENGTH = frozenset((b"Content-Length", b"content-length"))
_LENGTH_BYTES = len(b"content-length:\r\n")
_UPGRADE = re.compile(rb"\nupgrade: h2c", re.IGNORECASE)
_REFUSAL = (
    b"HTTP/1.1 %b\r\n%bcontent-type: text/plain; charset=utf-8\r\n"
    b"content-length: %d\r\nconnection: close\r\n\r\n%b"
)

Application = Callable[[asgi.Scope, asgi.Receive, asgi.Send], Awaitable[None]]


class _TooMuch(Exception):
    """Stops the parser."""


class Clients:
    """All the connections of one port."""

    def __init__(self, app: Application, max_header_bytes: int) -> None:
        self.app, self.max_header_bytes = app, max_header_bytes
        self.connections: set[ClientConnection] = set()
        self.tasks: dict[Exchange, asyncio.Task[None]] = {}
        self.keep_alive = True
        self.tick()

    def accept(self) -> "ClientConnection":
        return ClientConnection(self)

    def tick(self) -> None:
        """A second has passed."""
        self.date = f"date: {formatdate(usegmt=True)}\r\n".encode()
        for connection in list(self.connections):
            connection.tick()

    def retire(self, *, close_idle: bool) -> None:
        """From now on, each response closes its connection."""
        self.keep_alive = False
        for connection in list(self.connections):
            connection.retire(close_idle=close_idle)


class ClientConnection(asyncio.Protocol):
    transport: CoalescingTransport

    def __init__(self, clients: Clients) -> None:
        self.date = clients.date
        self.writable: asyncio.Event | None = None
        self._clients = clients
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()  # No request inherits from the one before.
        self._parser: httptools.HttpRequestParser | None = None  # None: nothing more is read.
        self._scope: dict[str, object] = {}
        self._target = b""
        self._fields: list[bytes] = []  # Names and values, apart from the length.
        self._length = b""
        self._arriving: Exchange | None = None  # From its headers until the end of its body.
        self._unanswered: deque[Exchange] = deque()
        self._overhead = 0  # Bytes since the last that were body, or ended the headers.
        self._idle_seconds = 0
        self._paused = False

    @property
    def sending(self) -> bool:
        """A response is complete once it is buffered, long before a slow client has read it."""
        return bool(self.transport.get_write_buffer_size())

    def tick(self) -> None:
        """A request counts only once all its headers are in."""
        self.date = self._clients.date
        if not (self._unanswered or self.sending):
            self._idle_seconds += 1
            if self._idle_seconds > IDLE_SECONDS:
                self.transport.close()

    def retire(self, *, close_idle: bool) -> None:
        if not self._unanswered:
            if close_idle:
                self.transport.close()
        elif close_idle or not self._unanswered[-1].started:
            self._unanswered[-1].keep_alive = False

    def pause(self, paused: bool) -> None:
        paused = paused or len(self._unanswered) > 1
        if paused != self._paused and not self.transport.is_closing():
            self._paused = paused
            (self.transport.pause_reading if paused else self.transport.resume_reading)()

    def answered(self) -> None:
        self._idle_seconds = 0
        if not self._unanswered.popleft().keep_alive:
            self._close()
            return
        if self._paused:
            self.pause(False)
        if self._unanswered:
            self._begin(self._unanswered[0])

    # asyncio.Protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport = cast(asyncio.Transport, transport)
        if not descriptors.admits_client(transport.get_extra_info("socket").fileno()):
            descriptors.reject(transport)
            return
        self.transport = CoalescingTransport(transport)
        self._parser = httptools.HttpRequestParser(self)
        own, peer = (transport.get_extra_info(it) for it in ("sockname", "peername"))
        self._scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "scheme": "http",
            "root_path": "",
            "server": own and own[:2],
            "client": peer and peer[:2],
        }
        self._clients.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._clients.connections.discard(self)
        self._forget_requests()
        self.resume_writing()

    def pause_writing(self) -> None:
        self.writable = self.writable or asyncio.Event()

    def resume_writing(self) -> None:
        if writable := self.writable:
            self.writable = None
            writable.set()

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            return
        if self._arriving is None and data.find(b"h2c") >= 0:
            # Java's client offers HTTP/2 by default, and the parser would then skip the body.
            lines, gap, body = data.partition(b"\r\n\r\n")
            data = _UPGRADE.sub(b"\nIgnored: h2c", lines) + gap + body
        self._overhead += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            valid = type(error.__context__) is _TooMuch
        else:
            if self._overhead <= self._clients.max_header_bytes:
                return
            valid = True
        over = f"The headers are over the limit of {self._clients.max_header_bytes} bytes."
        self._stop_reading(over if valid else "The request is not valid HTTP/1.1.")

    # The parser's callbacks. An exception in one comes out of feed_data as a parser error.

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if name in _LENGTH:
            self._length = value
        else:
            self._fields += name, value

    def on_headers_complete(self) -> None:
        parser, clients, length = self._parser, self._clients, self._length
        assert parser
        text = head.SEPARATOR.join((parser.get_method(), self._target, *self._fields))
        # On the wire a header has one byte more than here, and the length has a name.
        size = len(text) + len(self._fields) // 2 + (len(length) + _LENGTH_BYTES if length else 0)
        self._target, self._fields, self._length, self._overhead = b"", [], b"", 0
        if len(self._unanswered) >= _MOST_WAITING:  # The client sends the rest again.
            raise _TooMuch
        if size > clients.max_header_bytes:
            raise _TooMuch
        it = head.read(text, version := parser.get_http_version())
        fields, headers = it.fields.copy(), it.headers.copy()
        if length := length.rstrip():
            fields.append((b"content-length", length))
            headers["content-length"] = length.decode()
        scope = self._scope | it.line
        scope["headers"], scope[asgi.HEADERS] = fields, headers
        keep_alive = version == "1.1" and clients.keep_alive and parser.should_keep_alive()
        self._arriving = exchange = Exchange(self, scope, keep_alive, it.waits)
        self._unanswered.append(exchange)
        if len(self._unanswered) == 1:
            self._begin(exchange)
        else:
            self.pause(True)

    def on_body(self, data: bytes) -> None:
        assert self._arriving
        self._overhead = 0
        self._arriving.feed(data)

    def on_message_complete(self) -> None:
        exchange, self._arriving = self._arriving, None
        assert exchange
        if self._fields or self._length:  # Its trailers.
            self._fields, self._length = [], b""
        exchange.whole = True
        if exchange.waiters:
            exchange.wake()

    def _begin(self, exchange: Exchange) -> None:
        work = self._loop.create_task(self._answer(exchange), context=self._context.copy())
        self._clients.tasks[exchange] = work

    async def _answer(self, exchange: Exchange) -> None:
        try:
            if not exchange.over:
                await self._clients.app(exchange.scope, exchange.receive, exchange)
        except Exception:
            log.exception("A request failed")
        finally:
            del self._clients.tasks[exchange]
            if not exchange.over:
                self._refuse(b"500 Internal Server Error", "Lockgate failed. Its log says why.")

    def _stop_reading(self, problem: str) -> None:
        """The requests that came whole before this are still answered."""
        self._parser, unanswered = None, self._unanswered
        if len(unanswered) > 1 and unanswered[-1] is self._arriving:
            unanswered.pop()
        if unanswered and unanswered[-1].whole:
            unanswered[-1].keep_alive = False
        elif self._arriving and self._arriving.over:  # It has had its answer.
            self._close()
        else:
            self._refuse(b"400 Bad Request", problem)

    def _refuse(self, status: bytes, problem: str) -> None:
        if not (self._unanswered and self._unanswered[0].started):
            self.transport.write(_REFUSAL % (status, self.date, len(problem), problem.encode()))
        self._close()

    def _close(self) -> None:
        more_may_come = self._arriving or self._parser is None or self._unanswered
        self._forget_requests()
        if more_may_come and self._clients.keep_alive:
            self._idle_seconds = IDLE_SECONDS - _LINGER_SECONDS
            self.pause(False)
            self.transport.write_eof()
        else:
            self.transport.close()

    def _forget_requests(self) -> None:
        self._parser = None
        while self._unanswered:
            exchange = self._unanswered.pop()
            exchange.over = True
            exchange.wake()
