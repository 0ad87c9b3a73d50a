"""Carrying one sandbox's lookups and connections, where its routes allow."""

import asyncio
import contextlib
import functools
import logging
import socket
import struct
import threading
from collections.abc import Coroutine, Mapping
from concurrent.futures import CancelledError
from typing import Any

from lockgate.net import dial, guard
from lockgate.net.guard import Address
from lockgate.net.proxies import Proxy, proxy_for
from lockgate.protocol.errors import ServerError
from lockgate.protocol.text import one_line
from lockgate.upstream.egress import Egress, dns, proxying
from lockgate.upstream.egress.connects import Connects, Join
from lockgate.upstream.egress.routes import Route, Routes

log = logging.getLogger("lockgate.upstream")

_AT_ONCE = 256  # Connections and lookups. Each connection takes two of Lockgate's descriptors.
_CHUNK = 65536
_LOCAL_SECONDS = 2


class Relay:
    def __init__(self, egress: Egress, environ: Mapping[str, str]) -> None:
        """`environ` is the server's, and says which proxy it would have used."""
        self._egress, self._environ = egress, environ
        self._routes = Routes(egress, environ)
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._open = contextlib.ExitStack()
        self._closed = False

    def serve(self, channel: socket.socket) -> None:
        """Until it is closed. Takes over a launcher's channel."""
        running, stop = socket.socketpair()
        self._open.enter_context(running)
        serve = Connects(channel, self._dns_from_thread, self._route_from_thread).serve
        threading.Thread(target=serve, args=[stop], name="lockgate-egress", daemon=True).start()

    async def close(self) -> None:
        self._closed = True
        self._open.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Coroutine[Any, Any, None], *owned: socket.socket | None) -> None:
        if self._closed:
            work.close()
            _close(*owned)
            return
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: _close(*owned))

    def _spawn_from_thread(
        self, work: Coroutine[Any, Any, None], *owned: socket.socket | None
    ) -> None:
        try:
            self._loop.call_soon_threadsafe(self._spawn, work, *owned)
        except RuntimeError:  # The loop has closed.
            work.close()
            _close(*owned)

    # DNS

    def _dns_from_thread(self, names: socket.socket) -> None:
        names.setblocking(False)
        self._spawn_from_thread(self._serve_dns(names), names)

    async def _serve_dns(self, names: socket.socket) -> None:
        def read() -> None:
            with contextlib.suppress(OSError):
                packet, asker = names.recvfrom(512)
                if (question := dns.parse(packet)) and len(self._tasks) < 2 * _AT_ONCE:
                    self._spawn(answer(question, asker))

        async def answer(question: dns.Question, asker: tuple[str, int]) -> None:
            try:
                reply = await self._routes.answer(question)
            except OSError:
                reply = question.answer(code=dns.SERVER_FAILURE)
            with contextlib.suppress(OSError):
                names.sendto(reply, asker)

        self._loop.add_reader(names.fileno(), read)  # uvloop has no sock_recvfrom().
        try:
            await self._loop.create_future()
        finally:
            self._loop.remove_reader(names.fileno())

    # TCP

    def _route_from_thread(self, address: Address, port: int) -> Join | None:
        work = self._route(address, port)
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except (RuntimeError, CancelledError):  # The loop has closed.
            work.close()
            return None

    async def _route(self, address: Address, port: int) -> Join | None:
        if self._closed or len(self._tasks) > _AT_ONCE:
            return None
        if not (route := self._routes.find(address, port)):
            return None
        outer = None
        # The server's thread stands still until we answer. This machine answers at once, so the
        # server can learn that a port is closed. A distant host is dialled afterwards.
        if route.local:
            async with asyncio.timeout(_LOCAL_SECONDS):
                outer = await dial.connect(route.addresses, port)
        return functools.partial(self._join, route, outer)

    def _join(self, route: Route, outer: socket.socket | None, inner: socket.socket | None) -> None:
        if inner is None:
            _close(outer)
        else:
            self._spawn_from_thread(self._carry(route, inner, outer), inner, outer)

    async def _carry(self, route: Route, inner: socket.socket, outer: socket.socket | None) -> None:
        inner.setblocking(False)
        try:
            with contextlib.ExitStack() as opened:
                most = None
                if outer is None:
                    async with asyncio.timeout(self._egress.net().limits.handshake_seconds):
                        outer, most = await self._dial(route, inner, opened)
                async with asyncio.TaskGroup() as both:
                    both.create_task(_copy(inner, outer, most))
                    both.create_task(_copy(outer, inner))
        except* (OSError, ServerError) as errors:
            # A reset, so that a broken stream does not look complete.
            inner.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            level = logging.DEBUG if outer else logging.INFO
            name, error = one_line(self._egress.server_name), errors.exceptions[0]
            log.log(level, "%s: its connection to %s failed: %r", name, route.host, error)

    async def _dial(
        self, route: Route, inner: socket.socket, opened: contextlib.ExitStack
    ) -> tuple[socket.socket, int | None]:
        """The socket, and how many more bytes may be sent down it, if that is limited."""
        # Only web clients obey the variables. Others, such as a database's, went directly.
        may_go_direct = route.addresses and route.port not in (80, 443)
        if not (may_go_direct and guard.zone_of(route.addresses[0]) == "private"):
            try:
                if proxy := proxy_for(proxying.url_of(route.host, route.port), self._environ):
                    found = await self._egress.net().resolve(proxy.host)
                    outer = opened.enter_context(await dial.connect(found, proxy.port))
                    return outer, await self._through(proxy, route, inner, outer)
            except (OSError, ServerError):
                if not may_go_direct:
                    raise
        if not route.addresses:
            raise socket.gaierror(socket.EAI_NONAME, "The name was not found")
        return opened.enter_context(await dial.connect(route.addresses, route.port)), None

    async def _through(
        self, proxy: Proxy, route: Route, inner: socket.socket, outer: socket.socket
    ) -> int | None:
        url = proxying.url_of(route.host, route.port)
        said = await proxying.read_head(inner) if route.port == 80 else b""
        if plain := proxying.plain_request(said, url, proxy):
            await self._loop.sock_sendall(outer, plain[0])
            return plain[1]
        await self._loop.sock_sendall(inner, await dial.tunnel(outer, proxy, url))
        await self._loop.sock_sendall(outer, said)
        return None


async def _copy(source: socket.socket, sink: socket.socket, most: int | None = None) -> None:
    loop = asyncio.get_running_loop()
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while data := await loop.sock_recv(source, _CHUNK):
        if most is not None:
            data = data[:most]
            most -= len(data)
        await loop.sock_sendall(sink, data)
        await asyncio.sleep(0)  # Neither call yields while its socket is ready.
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _close(*sockets: socket.socket | None) -> None:
    for sock in filter(None, sockets):
        sock.close()
