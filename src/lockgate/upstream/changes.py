"""Learning that a server's lists or resources have changed.

A modern server is sent `subscriptions/listen`; a legacy one notifies on its GET stream or on the
shared one. A stream that breaks is reopened, and the listener is then told of everything that might
have changed meanwhile. A stream that is refused stays closed, and calls go on without it.
"""

import asyncio
import contextlib
import functools
import math
import random
from collections.abc import Awaitable, Callable
from typing import Protocol

from lockgate.model.server import Handshake
from lockgate.net.polling import wait_until_set
from lockgate.protocol.errors import INTERNAL_ERROR, LockgateError, RpcError
from lockgate.protocol.wire import Json
from lockgate.upstream.call import RequestOptions
from lockgate.upstream.handshake import modern_meta
from lockgate.upstream.http import HttpTransport, is_temporary
from lockgate.upstream.multiplexer import Multiplexer

_KINDS = ("tools", "prompts", "resources")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
_HEALTHY_SECONDS = 10

# Runs a stream until it ends, calling back once it is open. Returns the least pause before the
# next try, or None if there should be none.
Stream = Callable[[Callable[[], None]], Awaitable[float | None]]


class Listener(Protocol):
    def notified(self, method: str, params: Json) -> None:
        """A list has changed, or a watched resource has."""

    def closed(self) -> None:
        """The connection died by itself."""


class Changes:
    def __init__(
        self, mux: Multiplexer, handshake: Handshake, capabilities: Json, listener: Listener | None
    ) -> None:
        self._mux, self._channel = mux, mux.channel
        self._offered = handshake.capabilities
        self._capabilities = capabilities
        self._listener = listener
        self._uris: frozenset[str] = frozenset()
        self._watching = asyncio.Lock()
        self._streams: set[asyncio.Task[None]] = set()
        self._resource_stream: asyncio.Task[None] | None = None
        mux.channel.on_change = listener.notified if listener is not None else None

    async def start(self) -> None:
        transport = self._channel.transport
        if not self._channel.legacy:
            wanted = {f"{k}ListChanged": True for k in _KINDS if self._offers(k, "listChanged")}
            if wanted and self._listener is not None:
                await self._open(functools.partial(self._listen, wanted), self._lists_missed)
        elif isinstance(transport, HttpTransport) and (
            self._listener is not None or self._capabilities
        ):
            await self._open(transport.listen, self._all_missed)  # Questions may come this way too.

    async def watch(self, uris: frozenset[str]) -> None:
        async with self._watching:
            if uris == self._uris or not self._offers("resources", "subscribe"):
                return
            if self._channel.legacy:
                await self._subscribe(uris)
                return
            old, new = self._resource_stream, None
            if uris:  # The new stream opens before the old one closes, so that nothing is missed.
                stream = functools.partial(self._listen, {"resourceSubscriptions": sorted(uris)})
                new = await self._open(stream, self._resources_missed)
            self._resource_stream, self._uris = new, uris
            if old:
                old.cancel()

    async def stop(self) -> None:
        self._channel.on_change = None
        for task in self._streams:
            task.cancel()
        await asyncio.gather(*self._streams, return_exceptions=True)

    async def _subscribe(self, uris: frozenset[str]) -> None:
        channel = self._channel
        for uri in sorted(uris ^ self._uris):
            method = "resources/subscribe" if uri in uris else "resources/unsubscribe"
            call = self._mux.begin(
                method, {"uri": uri}, RequestOptions(), channel.limits.handshake_seconds
            )
            with contextlib.suppress(RpcError):  # One unknown URI must not cost the others.
                await self._mux.run(call)
            self._uris ^= {uri}

    async def _open(self, stream: Stream, missed: Callable[[], None]) -> asyncio.Task[None]:
        """Returns once the stream is open or has failed, or after probe_seconds."""
        settled = asyncio.Event()
        task = asyncio.create_task(self._keep(stream, settled, missed))
        self._streams.add(task)
        task.add_done_callback(self._streams.discard)
        try:
            await wait_until_set(settled, self._channel.limits.probe_seconds)
        except asyncio.CancelledError:
            task.cancel()
            raise
        settled.set()
        return task

    async def _keep(
        self, stream: Stream, settled: asyncio.Event, missed: Callable[[], None]
    ) -> None:
        clock, pause, opened_at = self._channel.loop.time, _FIRST_PAUSE, math.inf

        def opened() -> None:
            nonlocal opened_at
            opened_at = clock()
            if settled.is_set():
                missed()
            settled.set()

        while not self._channel.ended:
            opened_at = math.inf
            try:
                least = await stream(opened)
            except LockgateError:
                least = 0
            settled.set()
            if least is None:
                return
            if clock() - opened_at > _HEALTHY_SECONDS:
                pause = _FIRST_PAUSE
            await asyncio.sleep(max(least, pause * random.uniform(0.75, 1)))
            pause = min(pause * 2, _LONGEST_PAUSE)

    async def _listen(self, wanted: Json, opened: Callable[[], None]) -> float | None:
        params = {"notifications": wanted, "_meta": modern_meta(self._capabilities)}
        options = RequestOptions(notify=lambda method, params: opened())
        call = self._mux.begin("subscriptions/listen", params, options)
        try:
            await self._mux.run(call)
        except RpcError as error:
            return 0 if error.code == INTERNAL_ERROR or is_temporary(call.status) else None
        except LockgateError:
            return None if call.status >= 400 and not is_temporary(call.status) else 0
        return 0

    def _offers(self, kind: str, feature: str) -> bool:
        capability = self._offered.get(kind)
        return type(capability) is dict and capability.get(feature) is True

    def _lists_missed(self) -> None:
        for kind in _KINDS:
            if self._listener is not None and self._offered.get(kind) is not None:
                self._listener.notified(f"notifications/{kind}/list_changed", {})

    def _resources_missed(self) -> None:
        for uri in sorted(self._uris):
            if self._listener is not None:
                self._listener.notified("notifications/resources/updated", {"uri": uri})

    def _all_missed(self) -> None:
        self._lists_missed()
        self._resources_missed()
