"""One server as it shows itself, for the one client of `lockgate wrap`.

1. The client sees the server's own names, order, capabilities and era, but only definitions that
   were approved. Calls take the same path as any other.
2. What a server offers depends on its client, so a listing is kept for each kind of client. The
   client is answered from that, or from the review's, while the server starts. With neither, it
   waits.
3. Until the server is approved, Lockgate answers in its own name and starts nothing.
"""

import asyncio
import contextlib
import hashlib
import json
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from lockgate.host.calls import sending
from lockgate.host.calls.pipeline import Pipeline
from lockgate.host.calls.routes import Router
from lockgate.host.connections.pool import Pool
from lockgate.host.inventory import confinement, pages, wrapped
from lockgate.host.inventory.catalog import STATUS_TOOL, Item
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.inventory.server import Server
from lockgate.host.listings import status
from lockgate.host.listings.lists import Listings
from lockgate.host.pins import first_start
from lockgate.host.pins.notices import Notices
from lockgate.host.request import Notify, Request
from lockgate.host.resources.resources import Resources
from lockgate.host.runtime import Runtime
from lockgate.model.caller import LOCAL_USER, Caller
from lockgate.model.server import UNLISTED, Handshake
from lockgate.policy import permissions
from lockgate.protocol import questions, versions
from lockgate.protocol.errors import (
    METHOD_NOT_FOUND,
    NeedsLogin,
    RpcError,
    StoreUnavailable,
    TrustError,
)
from lockgate.protocol.wire import Json, as_object
from lockgate.trust import resource_text
from lockgate.upstream.peer import Hello

Ask = Callable[[str, Json], Awaitable[Json]]

_LISTS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/templates/list": "resourceTemplates",
}
# These change nothing outside the session, so they need neither consent nor a record.
_HOUSEKEEPING = ("logging/setLevel", "tasks/list", "tasks/get", "tasks/cancel")
_UNCACHED = {"ttlMs": 0}  # A definition can be held at any moment, and asking again costs little.
_RECORD_SECONDS = 7 * 24 * 3600


@dataclass(eq=False)
class Mirror:
    runtime: Runtime
    inventory: Inventory
    notices: Notices
    pool: Pool
    resources: Resources
    router: Router
    pipeline: Pipeline
    listings: Listings
    server: Server
    ask_client: Ask
    notify_client: Notify
    hello: Hello = field(init=False)

    def __post_init__(self) -> None:
        self._in_service = False
        self._needs_review: bool | None = None
        self._state = ""
        self.inventory.view_changed.connect(self._changed)
        self.inventory.note_client(self.server, self, "")

    @property
    def handshake(self) -> Handshake | None:
        """The server's, with this kind of client. None while Lockgate answers in its place."""
        seen = self.server.seen_by(LOCAL_USER) if self.server.usable else None
        return seen.handshake if seen else None

    @property
    def met(self) -> bool:
        return bool(self.server.profile)

    @property
    def _gives_roots(self) -> bool:
        return self.hello.legacy and "roots" in self.hello.capabilities

    def meet(self, hello: Hello) -> None:
        """The client has said who it is, so the server can be started for it."""
        kind = json.dumps(
            [hello.version, hello.capabilities, hello.info.get("name")], sort_keys=True
        )
        profile = "\n" + hashlib.sha256(kind.encode()).hexdigest()[:16]
        if profile != self.server.profile:
            self.hello, self._in_service = hello, False
            server = self.server
            self.inventory.note_client(server, self, profile)
            if not server.seen_by(LOCAL_USER) and (listing := first_start.expected(server, hello)):
                self.inventory.note_listing(server, server.credential_owner(LOCAL_USER), listing)
                self.inventory.changed(catalog=True)

    def _changed(self) -> None:
        server = self.server
        in_service = server.usable and self.met
        if in_service and not self._in_service:
            self.runtime.spawn(self._start())
        self._in_service = in_service
        blocked = server.state in ("pending", "changed")
        failing = server.credential_owner(LOCAL_USER) in server.health  # It may need a sign-in.
        needs_review = blocked or failing or bool(server.held(LOCAL_USER))
        if blocked and server.state != self._state:
            self.notices.blocked(server)
        self._state = server.state
        if server.declared.wrapped and needs_review != self._needs_review:
            self._needs_review = needs_review
            self.runtime.spawn(self._store_launch(needs_review))

    def answer(self, request: Request) -> Awaitable[Json] | None:
        """None for a request that the dispatcher handles as usual."""
        method, handshake = request.method, self.handshake
        if "inputResponses" in request.params:
            for answer in as_object(request.params["inputResponses"]).values():
                self._note_roots(answer)
        if method == "server/discover":
            return self._discover(request)
        if method in _LISTS:
            return self._list(request)
        if handshake is None or method in self.router.by_method:
            return None
        if method == "resources/list":
            return self._resources(request)
        if method.startswith("tasks/") and not handshake.legacy:
            return None
        if method in _HOUSEKEEPING:
            return self._forward(request)
        return self.pipeline.handle(request, self.router.other)

    def tell(self, method: str, params: Json | None) -> None:
        """A client's notification, such as that its roots have changed."""
        if (pooled := self.pool.running(self.server, Caller())) and self.server.usable:
            pooled.connection.tell(method, params)

    # upstream.Peer

    async def ask(self, method: str, params: Json) -> Json:
        server, kind = self.server, questions.CAPABILITY.get(method)
        trusted = server.state == "trusted"
        allowed = kind in permissions.may_ask(server.entry, trusted) if kind else trusted
        if not allowed:
            raise RpcError(METHOD_NOT_FOUND, f"This server may not send {method[:200]}")
        answer = await self.ask_client(method, self.runtime.masker.result(params))
        if method == "roots/list":
            self._note_roots(answer)
        return answer

    def notify(self, method: str, params: Json) -> None:
        self.notify_client(method, self.runtime.masker.result(params))

    def log(self, text: str) -> None:
        with contextlib.suppress(OSError):
            print(self.runtime.masker.text(text), file=sys.stderr, flush=True)

    async def _start(self) -> None:
        await asyncio.sleep(0)  # Not before the inventory has been updated.
        await self.pool.get(self.server, Caller())
        if confinement.asks_for_roots_late(self.server) and self._gives_roots:
            with contextlib.suppress(RpcError):
                await self.ask("roots/list", {})

    def _note_roots(self, answer: object) -> None:
        """A sandbox's folders are fixed, so its server is started again for other roots."""
        if type(roots := as_object(answer).get("roots")) is list:
            uris = [as_object(root).get("uri") for root in roots]
            self.inventory.note_editor_roots(self.server, confinement.lacking(self.server, uris))

    async def _await_handshake(self) -> Handshake | None:
        if self.server.usable and self.handshake is None:
            with contextlib.suppress(NeedsLogin, TrustError):  # The status tool says what to do.
                await self.pool.get(self.server, Caller())
        return self.handshake

    async def _discover(self, request: Request) -> Json:
        handshake = await self._await_handshake()
        result = await self.listings.discover(request) | _UNCACHED
        if handshake:
            result["capabilities"] = handshake.capabilities
            result["supportedVersions"] = list(handshake.supported_versions or [versions.MODERN])
        return result

    async def _list(self, request: Request) -> Json:
        caller, kind = request.caller, _LISTS[request.method]
        catalog = self.inventory.catalog(caller)
        self.pool.note_use(catalog.servers, caller)
        listed = []
        if handshake := await self._await_handshake():
            if kind != "tools" and request.method.partition("/")[0] not in handshake.capabilities:
                raise RpcError(METHOD_NOT_FOUND, "Method not found")
            await self._await_comparison()
            listed = [item.approved.definition for item in self._items(caller, kind)]
        if kind == "tools" and status.troubles(self.inventory.catalog(caller), caller):
            listed.append({"name": STATUS_TOOL, **status.TOOL})
        return self.listings.cacheable({kind: listed}) | _UNCACHED

    async def _await_comparison(self) -> None:
        """Wait for a change that the server has announced to be compared with the pin."""
        pooled = self.pool.running(self.server, Caller())
        if pooled and pooled.digests and not pooled.fresh_until and pooled.work:
            await asyncio.wait([pooled.work])

    def _items(self, caller: Caller, kind: str) -> list[Item]:
        catalog, seen = self.inventory.catalog(caller), self.server.seen_by(LOCAL_USER)
        kinds = {"tools": catalog.tools.values(), "prompts": catalog.prompts.values()}
        shown = {it.key: it for it in catalog.shown(kinds.get(kind, catalog.templates), caller)}
        return [shown[key] for key in (seen.digests if seen else ()) if key in shown]

    async def _resources(self, request: Request) -> Json:
        """The server's own list, page by page and however long, without what may be an attack."""
        server, result = self.server, await self._forward(request)
        if type(items := result.get("resources")) is not list:
            return result
        shown, reasons = resource_text.screened(items, server.state == "trusted")
        if reasons or not (request.params.get("cursor") or result.get("nextCursor")):
            await self.resources.lists.note_withheld(server, LOCAL_USER, reasons)
        return result | {"resources": [pages.as_listed(server, it) for it in shown.values()]}

    async def _forward(self, request: Request) -> Json:
        server = self.server
        pooled = await self.pool.get(server, Caller())
        exchange = sending.exchange(self.runtime, request, server, ())
        result: Json = self.runtime.masker.result(
            await pooled.connection.request(request.method, request.params, exchange)
        )
        return result

    async def _store_launch(self, needs_review: bool) -> None:
        """Keep the editor's variables only for as long as a review may need them."""
        store, declared = self.runtime.store, self.server.declared
        assert declared.wrapped
        key = f"{self.runtime.config.main_file}\n{declared.key}"
        record = replace(declared, name=declared.wrapped.names[0])
        bare = replace(declared.wrapped, launch=None)
        with contextlib.suppress(StoreUnavailable):
            if needs_review:
                await store.put(wrapped.STARTED, key, record, expires=time.time() + _RECORD_SECONDS)
            elif (stored := await store.get(wrapped.STARTED, key)) and declared.source != UNLISTED:
                await store.delete(wrapped.STARTED, key)
            elif declared.source == UNLISTED and (not stored or stored.wrapped != bare):
                await store.put(wrapped.STARTED, key, replace(record, wrapped=bare))
