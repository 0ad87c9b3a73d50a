"""Putting the gateway on a socket, and taking it off again without losing a call."""

import asyncio
import contextlib
import functools
import os
import re
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any, cast

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from lockgate.gateway.app import App
from lockgate.net.gathering import Gathering
from lockgate.protocol.errors import LockgateError

_UPGRADE = re.compile(rb"\nupgrade: h2c", re.IGNORECASE)
_BACKLOG = 2048
# Longer than balancers keep a connection, so that they are the ones to close it.
_IDLE_SECONDS = 90


def bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        problem = f"Cannot listen on {host} port {port}: {reason}"
        raise LockgateError(
            "cannot_listen", problem, remedy="Choose with --host and --port."
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.asynccontextmanager
async def listening(app: App, listener: socket.socket) -> AsyncIterator[str]:
    """Serve for the length of the block, then drain and close the app. Yields the local URL."""
    core, limits = app.core, app.core.config.limits
    url = url_of(listener)
    core.public_url = core.public_url or url
    # asyncio's own loop leaves Nagle's algorithm on for this socket, and each body waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Connections inherit this too: the kernel drops a peer that has vanished or stopped reading.
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):
        listener.setsockopt(socket.IPPROTO_TCP, option, int(limits.stall_seconds * 1000))
    # Behind a balancer, a moment in which each response closes its connection, so that no request
    # is sent down one that is about to close.
    lame_duck = 1 if core.config.settings.gateway.public_url or core.store.shared else 0
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=functools.partial(_Protocol, limits.header_bytes),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_lame_duck=lame_duck,
    )
    server = _Server(config)
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield url
        app.ready, server.should_exit = False, True
        while not running.done() and listener.fileno() != -1:
            await asyncio.sleep(0.02)
        await asyncio.sleep(lame_duck)
        if not core.store.shared:  # The port has closed, and no replica can pass an answer on.
            app.endpoint.sessions.pending.give_up_questions("the gateway is stopping")
        # Only now, so that clients reopen their streams elsewhere.
        await asyncio.gather(app.drain(), core.drain())
    finally:
        server.should_exit = True
        await app.close()
        await asyncio.wait([running], timeout=limits.stop_seconds)
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await running


class _Protocol(HttpToolsProtocol):
    """uvicorn's own would keep a request's headers however long they grow or take."""

    def __init__(self, max_header_bytes: int, **options: Any) -> None:
        super().__init__(**options)
        self._max = self._room = max_header_bytes

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, Gathering(transport)))
        self._close_if_idle()

    def data_received(self, data: bytes) -> None:
        if (self.cycle is None or self.cycle.response_complete) and b"h2c" in data:
            # Java's client offers HTTP/2 unasked, and the parser would then skip the body.
            head, gap, body = data.partition(b"\r\n\r\n")
            data = _UPGRADE.sub(b"\nIgnored: h2c", head) + gap + body
        super().data_received(data)
        if self.cycle is not None and self.cycle.scope is self.scope:  # The headers are in.
            self._room = self._max
        elif not self.transport.is_closing():
            self._room -= len(data)
            if self._room < 0:
                self.send_400_response(f"The headers are over the limit of {self._max} bytes.")
            self._close_if_idle()

    def _close_if_idle(self) -> None:
        close = self.timeout_keep_alive_handler
        self.timeout_keep_alive_task = self.loop.call_later(_IDLE_SECONDS, close)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Whoever holds the block decides when it ends.

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Close the port first, and serve whoever had got in.

        A balancer tries elsewhere when it is refused, but cannot resend a POST that was reset,
        as are those in the accept queue when a socket closes.
        """
        [listener] = sockets or []
        queued: list[socket.socket] = []
        with listener.dup() as spare, contextlib.suppress(OSError):
            self.servers[0].close()
            listener.close()
            spare.setblocking(False)
            while len(queued) < _BACKLOG:
                queued.append(spare.accept()[0])
        protocol = functools.partial(  # type: ignore[call-arg]
            self.config.http_protocol_class,
            config=self.config,
            server_state=self.server_state,
            app_state=self.lifespan.state,
        )
        for connection in queued:
            await asyncio.get_running_loop().connect_accepted_socket(protocol, connection)
        await super().shutdown(sockets)
