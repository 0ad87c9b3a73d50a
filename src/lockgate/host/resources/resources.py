"""Routing resources: by page, then by listing, by template, and by links returned to that caller.

URIs stay as they are. Only one that several servers claim is qualified, and then for all of them,
so that no server can take over another's.
"""

import asyncio
import contextlib
from collections import Counter
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from lockgate.host.connections.pooled import PooledConnection
from lockgate.host.inventory import listing, pages, shadowing
from lockgate.host.inventory.catalog import Catalog, Item
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.inventory.server import Server
from lockgate.host.pins.comparison import Comparer
from lockgate.host.request import Refusal, Request
from lockgate.host.resources.cache import ReadCache
from lockgate.host.resources.links import ResourceLinks
from lockgate.host.resources.lists import ResourceLists
from lockgate.host.resources.opened_pages import OpenedPages
from lockgate.host.runtime import Runtime
from lockgate.host.signals import Signal
from lockgate.model.caller import Caller
from lockgate.policy import apps, permissions, uris
from lockgate.policy.permissions import Permissions
from lockgate.protocol.errors import INVALID_PARAMS, RpcError, ServerError
from lockgate.protocol.wire import Json
from lockgate.trust import definitions
from lockgate.upstream.call import RequestOptions


class Location(Struct, frozen=True):
    server: Server
    uri: str  # The server's own.
    template: Item | None = None

    @property
    def permissions(self) -> Permissions:
        if self.template:
            return self.template.permissions
        server, key = self.server, pages.key_of(self.uri)
        if page := server.approved.get(key):
            page = shadowing.definition(server, key, page)
        trusted = server.state == "trusted"
        return permissions.of_read(server.entry, "trusted" if trusted else "restricted", page)


@dataclass(eq=False)
class Resources:
    runtime: Runtime
    inventory: Inventory
    comparer: Comparer
    lists: ResourceLists

    def __post_init__(self) -> None:
        self.links = ResourceLinks(self.runtime)
        self.updated: Signal[[PooledConnection, Json]] = Signal()
        self.cache = ReadCache()
        self.opened = OpenedPages(self.runtime.limits.sessions)

    def forget(self) -> None:
        self.lists.clear()
        self.cache.clear()

    def noticed(self, pooled: PooledConnection, method: str, params: Json) -> None:
        if method == "notifications/resources/list_changed":
            self.lists.outdate(pooled.server)
            self.lists.changed.emit(pooled.server, pooled.slot)
        elif method == "notifications/resources/updated" and type(params.get("uri")) is str:
            self.cache.drop(pooled.server.key, params["uri"])
            self.updated.emit(pooled, params)

    async def listed(self, caller: Caller) -> list[Json]:
        lists = await self._lists(caller, fresh=True)
        named = self.inventory.catalog(caller).pages
        claims = Counter(uri for items in lists.values() for uri in items)
        for server, own in named.items():
            claims.update(it for it in own.values() if it not in lists.get(server, ()))
        return [
            {**pages.as_listed(server, item), "uri": page}
            if (page := named.get(server, {}).get(uri))
            else {**item, "uri": _known_as(server, uri, claims)}
            for server, items in lists.items()
            for uri, item in items.items()
        ]

    def templates(self, caller: Caller) -> dict[str, Item]:
        catalog = self.inventory.catalog(caller)
        shown = catalog.shown(catalog.templates, caller)
        claims = Counter(item.name for item in shown)
        return {_known_as(item.server, item.name, claims): item for item in shown}

    async def locate(self, caller: Caller, asked: str) -> Location:
        place = await self._locate(caller, asked)
        if place.permissions.policy == "deny":
            raise RpcError(INVALID_PARAMS, "Resource not found", {"uri": asked})
        return place

    async def _locate(self, caller: Caller, asked: str) -> Location:
        if (catalog := self.inventory.catalog(caller)).verbatim:
            return _only_place(catalog, asked)
        name, uri = uris.unqualified(asked)
        for server, own in catalog.pages.items():
            if own.get(uri) == asked and caller.holds(server.entry.caller_scopes):
                return Location(server, uri)
        places = await self._claims(caller, name, uri, fresh=False)
        if len(places) != 1:
            places = await self._claims(caller, name, uri, fresh=True)
            linked = await self.links.servers(caller, uri)
            servers = self.inventory.catalog(caller).open_to(caller)
            by_link = [s for s in servers if s.key in linked and name in (None, s.name)]
            if not places:
                places = [Location(server, uri) for server in by_link]
            elif len(chosen := [place for place in places if place.server in by_link]) == 1:
                places = chosen
        if not places:
            raise RpcError(INVALID_PARAMS, "Resource not found", {"uri": asked})
        if len(places) > 1:
            choices = " or ".join(uris.qualified(place.server.name, uri) for place in places)
            problem = f"Several servers have this resource. Ask for {choices}"
            raise RpcError(INVALID_PARAMS, problem, {"uri": asked, "code": "resource_ambiguous"})
        return places[0]

    async def read(
        self,
        request: Request,
        rights: Permissions,
        pooled: PooledConnection,
        params: Json,
        options: RequestOptions,
    ) -> Json:
        """An admitted read, from the cache for as long as the server's hints allow."""
        caller, server, uri = request.caller, pooled.server, params["uri"]
        plain = params.keys() <= {"uri", "_meta"}  # A later round depends on its answers.
        if is_page := uri in self.inventory.catalog(caller).pages.get(server, ()):
            self.opened.note(caller, server, called=False)
        result = self.cache.get(server.key, uri, caller.id) if plain else None
        if result is None:
            drops = self.cache.drops
            result = await pooled.connection.request("resources/read", params, options)
            if result["resultType"] != "complete":
                return result
            if is_page:
                await self._check_page(caller, pooled, uri, result)
            ttl_ms = result.get("ttlMs")
            ttl_ms = ttl_ms if plain and type(ttl_ms) is int and ttl_ms > 0 else 0
            personal = server.entry.per_user or server.entry.forward_identity
            public = result.get("cacheScope") == "public" and not personal
            result = result | {"ttlMs": ttl_ms, "cacheScope": "public" if public else "private"}
            if ttl_ms and drops == self.cache.drops:
                reader = "" if public else caller.id
                self.cache.put(server.key, uri, reader, result, self.runtime.limits)
        if caller.agent or rights.scopes or rights.labels:
            result = result | {"cacheScope": "private"}  # A shared cache knows none of our rules.
        if request.params["uri"] != uri and type(contents := result.get("contents")) is list:
            result = result | {"contents": [_qualified(server, part) for part in contents]}
        return result

    async def _check_page(
        self, caller: Caller, pooled: PooledConnection, uri: str, result: Json
    ) -> None:
        """Raises Refusal unless the page is the approved one."""
        server = pooled.server
        pinned = server.approved.get(key := pages.key_of(uri))
        page = apps.page(uri, result, pinned and pinned.definition.get("listed"))
        digest = definitions.digest(page)
        if pinned:
            unchanged = pinned.covers(digest)
        else:
            unchanged = await pages.matches_first_read(
                self.runtime.store, self.runtime.audit, server, page
            )
        if not unchanged or (pinned and key in server.held_from(caller)):
            # It goes the way of any definition: held, or let in by `changes` or a signature.
            live = await listing.read(pooled.connection, server.entry)
            with contextlib.suppress(ServerError):
                entries = (await listing.listed(pooled.connection, "resources/list")).items
                page = apps.page(uri, result, pages.listed_ui(entries).get(uri))
                digest = definitions.digest(page)
            live = replace(live, definitions=live.definitions | {key: page})
            pooled.digests = await self.comparer.compare(
                server, pooled.owner, live, pooled.own_user
            )
        if not (unchanged or ((now := server.approved.get(key)) and now.covers(digest))):
            held = server.holding(f"The page {uri[:200]}", "has changed")
            raise Refusal(held.code, held.message, stage=held.stage, remedy=held.remedy)

    async def _lists(self, caller: Caller, *, fresh: bool) -> dict[Server, dict[str, Json]]:
        servers = self.inventory.catalog(caller).open_to(caller)
        found = await asyncio.gather(*(self.lists.of(s, caller, fresh=fresh) for s in servers))
        return dict(zip(servers, found, strict=True))

    async def _claims(
        self, caller: Caller, name: str | None, uri: str, fresh: bool
    ) -> list[Location]:
        lists, catalog = await self._lists(caller, fresh=fresh), self.inventory.catalog(caller)
        owners = [
            server
            for server, items in lists.items()
            if name in (None, server.name)
            and (uri in items or (uris.is_page(uri) and uri in catalog.pages.get(server, ())))
        ]
        if owners:
            return [Location(server, uri) for server in owners]
        fits = [
            (fit, item)
            for item in catalog.shown(catalog.templates, caller)
            if name in (None, item.server.name) and (fit := uris.fit(item.name, uri)) is not None
        ]
        best = max((fit for fit, _ in fits), default=None)
        closest = {item.server: item for fit, item in fits if fit == best}
        return [Location(server, uri, item) for server, item in closest.items()]


def _only_place(catalog: Catalog, uri: str) -> Location:
    """With one server, it is for the server to say whether it has the resource."""
    (server,) = catalog.servers
    for key, approved in server.approved.items():
        kind, _, template = key.partition(":")
        narrowed = kind == "template" and approved.level != "trusted"
        if narrowed and uris.fit(template, uri) is not None:
            if item := catalog.item(server.key, key):
                return Location(server, uri, item)
            raise RpcError(INVALID_PARAMS, "Resource not found", {"uri": uri})
    return Location(server, uri)


def _known_as(server: Server, uri: str, claims: Counter[str]) -> str:
    uncontested = claims[uri] == 1 and uris.unqualified(uri)[0] is None
    return uri if uncontested else uris.qualified(server.name, uri)


def _qualified(server: Server, part: object) -> object:
    if type(part) is dict and type(part.get("uri")) is str:
        return {**part, "uri": uris.qualified(server.name, part["uri"])}
    return part
