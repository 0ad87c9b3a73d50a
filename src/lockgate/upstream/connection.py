"""One server as the host sees it: modern, whatever it really speaks.

- A Connection is never reopened. When its child exits or its session expires, `alive` turns
  False and the host opens another.
- It resends nothing that may have run. An error says whether the request may have.
- A method outside the server's capabilities is refused without being sent.
"""

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import Coroutine
from typing import Any

from msgspec import Struct

from lockgate.config.limits import Limits
from lockgate.model.server import Handshake
from lockgate.protocol import errors, messages, versions, wire
from lockgate.protocol.errors import RpcError
from lockgate.protocol.identity import IDENTITY_KEY
from lockgate.protocol.text import one_line
from lockgate.protocol.versions import LOG_LEVELS
from lockgate.protocol.wire import Json
from lockgate.upstream import input_loop, roots, url_elicitation
from lockgate.upstream.call import RequestOptions
from lockgate.upstream.changes import Changes, Listener
from lockgate.upstream.handshake import Handshaker, modern_meta
from lockgate.upstream.multiplexer import Multiplexer
from lockgate.upstream.questions import ASKING

log = logging.getLogger("lockgate.upstream")

_ITEMS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}
_FAMILIES = ("tools", "prompts", "resources", "completion", "logging", "tasks")
_PER_HOP = frozenset(
    {
        versions.VERSION_KEY,
        versions.CAPABILITIES_KEY,
        versions.CLIENT_INFO_KEY,
        versions.LOG_LEVEL_KEY,
        "progressToken",
        IDENTITY_KEY,
    }
)
_ROOTS_TURNS, _ROOTS_PAUSE_SECONDS = 5, 0.03
_NOBODY = RequestOptions()
_NO_DEADLINE = 10**7  # Seconds. An editor has its own timeouts, and cancels calls itself.


class Listing(Struct):
    items: list[Json]
    ttl_ms: int | None = None
    public: bool = False


class Connection:
    def __init__(
        self, mux: Multiplexer, handshake: Handshake, capabilities: Json, listener: Listener | None
    ) -> None:
        self.handshake = handshake
        channel = mux.channel
        self._mux, self._channel = mux, channel
        self._opened_at = channel.loop.time()
        self._has_listed = False
        self._called = False
        self._roots = channel.target.roots
        self._capabilities = capabilities
        self._listener = listener
        self._missing = {family for family in _FAMILIES if not _offers(handshake, family)}
        self.configure(channel.limits)
        self._log_levels: tuple[str, ...] = ()  # What a legacy server has been told to send.
        self._changes = Changes(mux, handshake, capabilities, listener)
        self._closing: asyncio.Task[None] | None = None

    @classmethod
    async def open(cls, handshaker: Handshaker, listener: Listener | None = None) -> "Connection":
        mux, handshake = await handshaker.connect()
        connection = cls(mux, handshake, handshaker.capabilities, listener)
        try:
            await connection._changes.start()
            if mux.channel.ended:
                raise mux.channel.ended.never_ran()
        except BaseException:
            await connection.close()
            raise
        mux.channel.stage, mux.on_end = "call", connection._on_end
        return connection

    def configure(self, limits: Limits) -> None:
        channel = self._channel
        self._limits = channel.limits = limits
        # An idle limit that is no shorter than the usual deadline must not cut a longer one.
        shorter = limits.call_idle_seconds < limits.call_seconds
        self._idle_seconds = limits.call_idle_seconds if shorter and not channel.peer else math.inf
        self._seconds = _NO_DEADLINE if channel.peer else limits.call_seconds

    @property
    def starting(self) -> bool:
        """Whether the handshake was so recent that the server may still be setting up."""
        return self._channel.loop.time() < self._opened_at + self._limits.listing_wait_seconds

    @property
    def alive(self) -> bool:
        return self._channel.ended is None and self._closing is None

    @property
    def busy(self) -> bool:
        calls, parked = self._channel.calls.values(), self._mux.questions.parked
        return bool(parked) or any(call.method != "subscriptions/listen" for call in calls)

    @property
    def chain(self) -> tuple[str, ...]:
        return self._channel.transport.chain

    def request(
        self, method: str, params: Json, options: RequestOptions | None = None
    ) -> Coroutine[Any, Any, Json]:
        channel, options = self._channel, options or _NOBODY
        if not self._called:
            return self._first_request(method, params, options)
        if channel.peer and channel.direct:
            return self._send(method, params, options)
        if method.partition("/")[0] in self._missing:
            raise RpcError(errors.METHOD_NOT_FOUND, f"The server does not offer {method}")
        if channel.legacy:
            return self._request_legacy(method, params, options)
        if self._roots:
            return self._send_with_roots(method, params, options)
        return self._send(method, params, options)

    async def settled(self) -> None:
        """Returns once a server that asked for roots at its start has them."""
        if not self._called and self._channel.legacy and "roots" in self._capabilities:
            await self._await_roots()
        self._called = True

    async def list_all(self, method: str) -> Listing:
        if method.partition("/")[0] in self._missing:
            return Listing([])
        channel, key = self._channel, _ITEMS[method]
        limits = self._limits
        # Some local servers answer the handshake at once, and do their loading afterwards.
        first = channel.transport.name == "stdio" and not self._has_listed
        seconds = limits.first_start_seconds if channel.peer or first else limits.handshake_seconds
        deadline = channel.loop.time() + seconds
        listing = Listing([], public=not channel.legacy)
        params: Json = {}
        cursors: set[str] = set()
        while True:
            left = max(deadline - channel.loop.time(), 0.001)
            options = RequestOptions(capabilities=self._capabilities, seconds=left)
            try:
                page = await self._send(method, params, options)
            except RpcError as error:
                if error.code == errors.METHOD_NOT_FOUND and not cursors:
                    return Listing([])
                raise
            self._has_listed = True
            self._add_page(listing, page, key)
            cursor = page.get("nextCursor")
            if type(cursor) is not str or (channel.legacy and not cursor):
                return listing
            if cursor in cursors:
                self._warn(f"{method} gives a cursor twice, so its list ends there")
                listing.items = list({wire.dumps(item): item for item in listing.items}.values())
                return listing
            if channel.loop.time() > deadline:
                raise channel.malformed(f"the pages of {method} never end")
            cursors.add(cursor)
            params = {"cursor": cursor}

    async def responds(self) -> bool:
        """Whether the server answers a request that needs no work, even with an error."""
        return await self._ping(self._limits.handshake_seconds)

    def tell(self, method: str, params: Json | None) -> None:
        """Send a client's notification."""
        self._channel.post(messages.notification(method, params))

    async def watch(self, uris: frozenset[str]) -> None:
        """Set the whole set of resources whose updates go to the listener."""
        await self._changes.watch(uris)

    async def close(self) -> None:
        await asyncio.shield(self._begin_closing())

    async def _first_request(self, method: str, params: Json, options: RequestOptions) -> Json:
        await self.settled()
        return await self.request(method, params, options)

    async def _ping(self, seconds: float) -> bool:
        method = "ping" if self._channel.legacy else "server/discover"
        try:
            await self._send(method, {}, RequestOptions(seconds=seconds))
        except RpcError:
            pass
        except errors.ServerError as error:
            return error.code not in ("timeout", "server_busy")
        return True

    async def _await_roots(self) -> None:
        """Give a server that asked for roots at its start the time to apply them before a call.

        The protocol has no message for "done". The pings show that its event loop has run.
        """
        if (given := self._mux.questions.first_roots) is None:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._limits.probe_seconds):
                await given.wait()
                for _ in range(_ROOTS_TURNS):
                    await self._ping(self._limits.probe_seconds)
                    await asyncio.sleep(_ROOTS_PAUSE_SECONDS)

    async def _request_legacy(self, method: str, params: Json, options: RequestOptions) -> Json:
        if url_elicitation.is_answer(params):
            params = url_elicitation.params_for_retry(params, self._limits.json_depth)
        try:
            if params.get("requestState") is not None:
                call = self._mux.questions.resume(method, params, options)
                call.progress_token = wire.as_object(params.get("_meta")).get("progressToken")
                return await self._mux.run(call, send=False)
            if options.log_level and options.log_level not in self._log_levels:
                await self._lower_log_level(options.log_level)
            return await self._send(method, params, options)
        except RpcError as error:
            if error.code == errors.LEGACY_RESOURCE_NOT_FOUND:
                raise RpcError(errors.INVALID_PARAMS, error.message, error.data) from None
            if method in ASKING and (
                question := url_elicitation.to_input_required(error, options.capabilities)
            ):
                return question
            raise

    async def _send(self, method: str, params: Json, options: RequestOptions) -> Json:
        channel, theirs = self._channel, wire.as_object(params.get("_meta"))
        meta = {} if _PER_HOP.issuperset(theirs) else _without_per_hop(theirs)
        if not channel.legacy:
            meta |= modern_meta(options.capabilities, channel.peer)
            if self._roots:
                meta[versions.CAPABILITIES_KEY] = {**options.capabilities, "roots": {}}
            if options.log_level:
                meta[versions.LOG_LEVEL_KEY] = options.log_level
        if options.identity and channel.transport.name == "stdio":
            meta[IDENTITY_KEY] = options.identity
        sent = {**params, "_meta": meta}
        seconds = options.seconds or self._seconds
        call = self._mux.begin(method, sent, options, seconds, self._idle_seconds)
        if (token := theirs.get("progressToken")) is not None:
            call.progress_token, meta["progressToken"] = token, call.id
        elif not meta:
            del sent["_meta"]
        try:
            return await self._mux.run(call)
        except RpcError as error:
            if channel.legacy or error.code != errors.UNSUPPORTED_VERSION:
                raise
            why = channel.error("session_expired", "The server has changed its protocol version")
            self._mux.end(why, linger=True)
            raise why.never_ran().disconnected() from None

    async def _send_with_roots(self, method: str, params: Json, options: RequestOptions) -> Json:
        async def answer(result: Json) -> Json:
            return dict.fromkeys(result["inputRequests"], roots.listing(self._roots))

        params = roots.supply(params, self._roots)
        send = functools.partial(self._send, method, options=options)
        attempts = self._limits.input_rounds
        result = await input_loop.run(params, send, answer, attempts, roots.are_all_it_asks)
        if result is None:
            raise self._channel.malformed("it asks for its roots over and over")
        return roots.withhold(result) or result

    async def _lower_log_level(self, level: str) -> None:
        """A legacy server has one level for all callers: the lowest, filtered for each."""
        if level in LOG_LEVELS and "logging" not in self._missing:
            self._log_levels = LOG_LEVELS[LOG_LEVELS.index(level) :]
            options = RequestOptions(seconds=self._limits.probe_seconds)
            with contextlib.suppress(RpcError, errors.ServerError):  # Logs are not worth a call.
                await self._send("logging/setLevel", {"level": level}, options)

    def _add_page(self, listing: Listing, page: Json, key: str) -> None:
        if (items := page.get(key)) is None:
            self._warn(f'"{key}" is null or missing in a listing, which counts as empty')
            items = []
        if type(items) is not list:
            raise self._channel.malformed(f'"{key}" is not an array')
        listing.items += [item for item in items if type(item) is dict]
        if any(type(item) is dict and None in item.values() for item in items):
            self._warn(f'its "{key}" have fields that are null, which count as absent')
        if len(listing.items) > (cap := self._limits.tools_per_server):
            raise self._channel.error(
                "listing_too_long",
                f"The server lists more than {cap} {key}",
                "Raise tools_per_server under [limits].",
            )
        if not self._channel.legacy and type(ttl := page.get("ttlMs")) is int:
            listing.ttl_ms = max(0, ttl if listing.ttl_ms is None else min(ttl, listing.ttl_ms))
        listing.public = listing.public and page.get("cacheScope") == "public"

    def _warn(self, problem: str) -> None:
        declared = self._channel.target.declared
        _warn_once(declared.key, declared.name, problem)

    def _on_end(self) -> None:
        if self._closing is None:
            self._begin_closing()
            if self._listener is not None:
                self._listener.closed()

    def _begin_closing(self) -> asyncio.Task[None]:
        if self._closing is None:
            self._closing = self._channel.loop.create_task(self._close())
        return self._closing

    async def _close(self) -> None:
        try:
            await self._changes.stop()
        finally:
            await self._mux.close()


def _without_per_hop(meta: Json) -> Json:
    return {key: value for key, value in meta.items() if key not in _PER_HOP}


@functools.lru_cache(maxsize=4096)
def _warn_once(key: str, name: str, problem: str) -> None:
    log.warning("%s: %s", one_line(name), problem)


def _offers(handshake: Handshake, family: str) -> bool:
    capabilities = handshake.capabilities
    if family == "tasks":
        offered = versions.TASKS_EXTENSION in wire.as_object(capabilities.get("extensions"))
        return offered and not handshake.legacy
    if family == "completion":  # The first version had the method, but no capability for it.
        return handshake.version == "2024-11-05" or capabilities.get("completions") is not None
    return capabilities.get(family) is not None
