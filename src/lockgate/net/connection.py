"""One HTTP/1.1 socket, and the pool in which it waits between requests.

A connection carries one request at a time. It returns to the pool only after a whole response with
no bytes after it, so that no caller can get another's answer.
"""

import asyncio
import ssl
import time
from typing import cast

import httptools

from lockgate.net import tls
from lockgate.net.coalescing import CoalescingTransport
from lockgate.net.proxies import Proxy
from lockgate.net.response import Response
from lockgate.protocol.errors import ServerError

_HEADER_BYTES = 128 * 1024


class HttpConnection(asyncio.Protocol):
    transport: CoalescingTransport
    idle_until = 0.0
    received = False  # Whether any byte has come since the last request.

    def __init__(self, pool: "Pool", origin: str, proxy: Proxy | None) -> None:
        self.origin = origin
        self.proxy = proxy
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        # Space may precede a chunk's extensions (RFC 9112, section 7.1.1).
        self._parser.set_dangerous_leniencies(lenient_spaces_after_chunk_size=True)
        self._response: Response | None = None
        self._overhead = 0  # Bytes since the last that were body.
        self._reusable = False
        self._paused = False
        self._refused: ServerError | None = None

    def send(self, request: bytes) -> Response:
        if self.transport.is_closing():
            raise self._refused or self._broken("closed before the request was sent").never_ran()
        self.received, self._overhead = False, 0
        self._response = response = Response(self, self.origin, self._loop.create_future())
        self.transport.write(request)
        return response

    def pause(self, paused: bool) -> None:
        if paused != self._paused and not self.transport.is_closing():
            self._paused = paused
            (self.transport.pause_reading if paused else self.transport.resume_reading)()

    def abort(self, error: ServerError | None = None) -> None:
        self._end(error or self._broken("was closed"))
        self.transport.abort()

    # asyncio.Protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = CoalescingTransport(cast(asyncio.Transport, transport))
        self._pool.connections.add(self)
        # While paused, a TLS transport reads ahead, and uvloop's drops what it has not decrypted
        # when it meets the end of the stream. So it must stop at the first such byte.
        if limit_read_ahead := getattr(transport, "set_read_buffer_limits", None):
            limit_read_ahead(high=1, low=0)

    def data_received(self, data: bytes) -> None:
        self.received = True
        self._overhead += len(data)
        if not self._response:
            return self.abort()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self.abort(self._invalid("is not valid HTTP/1.1"))
        if self._response:
            if self._overhead > _HEADER_BYTES:
                self.abort(self._invalid(f"has over {_HEADER_BYTES} bytes of headers"))
        elif self._reusable and not self.transport.get_write_buffer_size():
            if self._paused:
                self.pause(False)
            self._pool.put(self)
        else:
            self.abort()
        return None

    def connection_lost(self, error: Exception | None) -> None:
        self._pool.connections.discard(self)
        del self._parser  # It refers back, so only the cycle collector would free the two.
        # In TLS 1.3 a server refuses a client's certificate only after the handshake.
        if isinstance(error, ssl.SSLError) and not self.received:
            self._refused = tls.alert(error, self.origin)
        if self._refused:
            self._end(self._refused)
        elif response := self._response:
            headers = response.headers
            framed = "content-length" in headers or "transfer-encoding" in headers
            whole = response.status and not framed and error is None
            self._end(None if whole else self._broken("closed before the answer was complete"))

    # The parser's callbacks. An exception in one comes out of feed_data as a parser error.

    def on_message_begin(self) -> None:
        if not self._response:
            raise ValueError("a response that nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        assert self._response
        if not self._response.status:  # Else it is a trailer.
            headers = self._response.headers
            key, text = name.decode("latin-1").lower(), value.decode("latin-1").rstrip(" \t")
            headers[key] = f"{headers[key]}, {text}" if key in headers else text
            if key == "set-cookie":
                self._response.cookies.append(text)

    def on_headers_complete(self) -> None:
        assert self._response
        status, headers = self._parser.get_status_code(), self._response.headers
        if coding := headers.get("transfer-encoding"):
            # We offer no other coding, and HTTP/1.0 has none at all (RFC 9112, section 6.1).
            codings = {name.strip() for name in coding.lower().split(",")}
            if codings != {"chunked"} or self._parser.get_http_version() == "1.0":
                raise ValueError("a body whose end or coding is in doubt")
        if status >= 200:
            self._response.start(status)
        elif status >= 100:
            headers.clear()
        else:
            raise ValueError("no such status")

    def on_body(self, data: bytes) -> None:
        assert self._response
        self._overhead = 0
        self._response.feed(data)

    def on_message_complete(self) -> None:
        assert self._response
        if self._response.status:  # Else it was a 1xx, and the real one follows.
            self._reusable = self._parser.should_keep_alive()
            self._end(None)

    def _end(self, error: ServerError | None) -> None:
        if response := self._response:
            self._response = None
            response.end(error)

    def _broken(self, how: str) -> ServerError:
        by = f" through {self.proxy}" if self.proxy else ""
        problem = f"The connection{by} {how}"
        error = ServerError("disconnected", problem, endpoint=self.origin).disconnected()
        return error.never_ran() if self.transport.unsent else error

    def _invalid(self, how: str) -> ServerError:
        return ServerError("bad_response", f"The answer {how}", endpoint=self.origin)


class Pool:
    """Idle connections by origin. They expire before a server's own idle timer could fire."""

    def __init__(self, idle_seconds: float) -> None:
        self.connections: set[HttpConnection] = set()  # Busy ones too.
        self._idle: dict[str, list[HttpConnection]] = {}
        self._idle_seconds = idle_seconds
        self._timer: asyncio.TimerHandle | None = None

    def take(self, origin: str) -> HttpConnection | None:
        idle = self._idle.get(origin)
        while idle:
            connection = idle.pop()  # The newest, so that the surplus after a burst expires.
            if connection.idle_until > time.monotonic() and not connection.transport.is_closing():
                return connection
            connection.abort()
        return None

    def put(self, connection: HttpConnection) -> None:
        connection.idle_until = time.monotonic() + self._idle_seconds
        self._idle.setdefault(connection.origin, []).append(connection)
        if not self._timer:
            self._schedule_sweep()

    def close(self) -> None:
        for connection in list(self.connections):
            connection.abort()
        self._idle.clear()
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _schedule_sweep(self) -> None:
        if self._idle and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(self._idle_seconds, self._sweep)

    def _sweep(self) -> None:
        now, idle = time.monotonic(), self._idle
        self._timer, self._idle = None, {}
        for connection in (
            connection for connections in idle.values() for connection in connections
        ):
            if connection.idle_until > now:
                self._idle.setdefault(connection.origin, []).append(connection)
            else:
                connection.abort()
        self._schedule_sweep()
