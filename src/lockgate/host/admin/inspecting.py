"""Finding all that a server offers, for a review. Nothing is called and nothing is stored.

1. A wrapped server is listed in each of its eras, with the widest capabilities and with none. If
   it adapts to them, it is also listed with those that editors commonly declare.
2. A kind of client that saw something else is listed again, in that client's own words.
3. What no new connection lists is still offered if it is a further definition, or if the
   connection that listed it still runs. Any other is a change that the server took back.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import time
from dataclasses import dataclass

from msgspec.structs import replace

from lockgate.host.admin import locking
from lockgate.host.admin.locking import Code, Locker
from lockgate.host.connections.connector import Connector
from lockgate.host.inventory import confinement, listing, pages
from lockgate.host.inventory.listing import LiveListing
from lockgate.host.inventory.records import LastListing
from lockgate.host.inventory.server import Server
from lockgate.host.pins import clients, first_start, observing
from lockgate.model.caller import LOCAL_USER
from lockgate.model.permissions import Permissions
from lockgate.model.pin import Approved, ApprovedLevel, Definitions
from lockgate.model.server import Declared
from lockgate.policy import apps, permissions
from lockgate.protocol import versions, wire
from lockgate.protocol.errors import ConfigError, LockgateError, ServerError
from lockgate.protocol.wire import Json
from lockgate.trust import definitions, resource_text, state, variants
from lockgate.trust.definitions import Change
from lockgate.upstream.connection import Connection, Listing
from lockgate.upstream.peer import Hello

_Versions = list[tuple[str, Approved]]
_AsClient = tuple[Hello, LiveListing]


@dataclass(frozen=True)
class Inspection:
    server: Server
    declared: Declared
    origin: str | None
    launch: str | None
    user: str
    live: LiveListing
    offered: dict[str, Approved]  # What approving would pin.
    broken: dict[str, str]
    resources: Listing | None
    # What each kind of client lists now, by its place in `Server.seen`.
    listings: dict[str, LiveListing]
    failure: LockgateError | None = None  # If it was not reached, and this is from the records.
    as_editors: tuple[_AsClient, ...] = ()  # A wrapped server's listings.
    code: Code = dataclasses.field(default_factory=Code)  # What ran.
    permissions: Permissions | None = None  # See Pin.permissions.

    @property
    def definitions(self) -> Definitions:
        """Without their variants."""
        return {key: it.definition for key, it in self.offered.items()}

    @property
    def drift(self) -> list[Change]:
        """How it differs from the present pin."""
        return variants.changes(self.server.approved, self.offered)

    @property
    def changes(self) -> list[Change]:
        """What to show a reviewer. A definition that came in unreviewed counts as new."""
        shown = {
            key: it
            for key, it in self.server.approved.items()
            if it.reviewed or it.level == "denied"
        }
        return variants.changes(shown, self.offered)

    @property
    def runs_as_pinned(self) -> bool:
        pin = self.server.pin
        return pin is not None and (pin.launch, pin.code) == (self.launch, self.code.tree)

    @property
    def tls(self) -> tuple[str, ...]:
        """The key to pin."""
        chain = self.live.chain
        return chain[:1] if self.declared.entry.tls_pin == "leaf" else chain[-1:]

    @property
    def digest(self) -> str:
        """For a face that shows an inspection now and approves a second one later."""
        digests = sorted((key, it.digest) for key, it in _apart(self.offered))
        what = [state.pinned_entry(self.declared.entry), self.launch, self.tls, digests]
        what.append(self.code.tree.digest if self.code.tree else None)
        return hashlib.sha256(wire.dumps([what, wire.builtins(self.permissions)])).hexdigest()


@dataclass(eq=False)
class Inspector:
    connector: Connector
    locker: Locker

    async def inspect(
        self,
        server: Server,
        *,
        user: str = LOCAL_USER,
        level: ApprovedLevel = "trusted",
        with_pages: bool = True,
        code: Code | None = None,
    ) -> Inspection:
        """What new connections list. Without `code`, it runs what an approval would lock."""
        code = code or await self.locker.prepare(server)
        lister = _Lister(self.connector, server, code, user, level, with_pages=with_pages)
        return await lister.inspect()

    async def inspect_with_held(
        self,
        server: Server,
        *,
        user: str = LOCAL_USER,
        level: ApprovedLevel = "trusted",
        any_certificate: bool = False,
        code: Code | None = None,
    ) -> Inspection:
        """That, and what other clients and running connections have listed.

        The pinned TLS keys apply, unless the person has agreed to `any_certificate` that verifies.
        """
        try:
            code = code or await self.locker.prepare(server)
            lister = _Lister(self.connector, server, code, user, level, any_certificate)
            inspection = await lister.inspect()
        except (ServerError, ConfigError) as error:
            other_code = code is not None and code.tree != server.code
            if other_code or server.state not in ("trusted", "restricted") or not server.held():
                raise
            return _from_records(server, user, error)
        if server.entry.per_user or not inspection.runs_as_pinned:
            return inspection
        found, listings = _apart(inspection.offered), dict(inspection.listings)
        usual = {(key, it.digest) for key, it in found}
        others = {place: it for place, it in server.seen.items() if not usual >= it.digests.items()}
        for place, seen in others.items():
            if seen.client and (live := await lister.again(seen.client)):
                listings[place] = live
                found += _versions(server, live, conditional=True)
        fresh = {key for key, _ in found}
        for place, seen in others.items():
            # Where the client could not be listed again, its record is all that is known.
            unlisted = place not in listings and not server.is_users_place(place)
            stands = unlisted or clients.is_running(seen.process)
            kept = [
                (key, it)
                for key, it in _recorded(server, seen)
                if not key.startswith("page:")  # Each is read anew.
                and (place not in listings or it.conditional)
                and (stands or (key not in fresh and _is_further(server, key)))
            ]
            found += kept
            if live := listings.get(place):
                more = {key: it.definition for key, it in kept}
                listings[place] = replace(live, definitions=live.definitions | more)
        offered = variants.joined(found)
        for key, it in server.approved.items():
            if _is_further(server, key) and not key.startswith("page:"):
                offered.setdefault(key, it.versions[0])  # It may come back with the next call.
        for uri in apps.pages((key, it.definition) for key, it in _apart(offered)):
            if page := lister.pages.get(key := pages.key_of(uri)):
                offered.setdefault(key, Approved(page, definitions.digest(page), conditional=True))
        return dataclasses.replace(inspection, offered=offered, listings=listings)


class _Lister:
    def __init__(
        self,
        connector: Connector,
        server: Server,
        code: Code,
        user: str,
        level: ApprovedLevel,
        any_certificate: bool = False,
        with_pages: bool = True,
    ) -> None:
        server.located()
        # A copy, since the entry may change between two connections.
        self._connector, self._server, self._fixed = connector, server, dataclasses.replace(server)
        self.pages: Definitions = {}  # Also those of tools that only other connections list.
        self._code, self._user, self._with_pages = code, user, with_pages
        self._may_ask = permissions.may_ask(server.entry, level == "trusted")
        self._tls = () if any_certificate else server.tls_at(server.origin)
        self._seconds = connector.runtime.limits.handshake_seconds

    async def inspect(self) -> Inspection:
        server, fixed, started = self._server, self._fixed, time.monotonic()
        wrapped = fixed.declared.wrapped is not None
        live, resources = await self._list(_hello(versions.MODERN) if wrapped else None)
        self._seconds += time.monotonic() - started
        as_editors = await self._as_editors(live) if wrapped else ()
        lives = [it for _, it in as_editors] or [live]
        offered = variants.joined(it for one in lives for it in _versions(server, one))
        if fixed.entry.per_user and server.pin and server.pin.launch == fixed.launch:
            # Other users' listings hold what this user's does not.
            held = {key: Approved(it, definitions.digest(it)) for key, it in server.held().items()}
            offered = dict(server.approved) | held | offered
        broken = observing.observe(server, live, server.pin).broken
        listings = {server.credential_owner(self._user): live}
        where = fixed.declared, fixed.origin, fixed.launch
        found = Inspection(server, *where, self._user, live, offered, broken, resources, listings)
        granted = confinement.to_pin(fixed, self._code.tree is not None)
        return dataclasses.replace(
            found, as_editors=as_editors, code=self._code, permissions=granted
        )

    async def again(self, hello: Hello) -> LiveListing | None:
        """None if the server does not serve that kind of client."""
        with contextlib.suppress(ServerError, TimeoutError):
            async with asyncio.timeout(self._seconds):
                return (await self._list(hello))[0]
        return None

    async def _as_editors(self, first: LiveListing) -> tuple[_AsClient, ...]:
        """One after the other, since a server may hold a port or a lock."""
        found = [(_hello(versions.MODERN), first)]
        if not first.handshake.legacy:
            older = await self.again(hello := _hello(versions.LEGACY[0]))
            found += [(hello, older)] if older and older.handshake.legacy else []
        for widest in list(found):
            found += await self._narrower(widest)
        return tuple(found)

    async def _narrower(self, widest: _AsClient) -> list[_AsClient]:
        """In the same era. A client is left out if the listings so far show what it gets."""
        server, found = self._server, [widest]
        for capabilities in ({}, *clients.COMMON):
            known = [observing.as_listed_to(server, *it, server.pin) for it in found]
            if first_start.between(known, capabilities) is None:
                hello = Hello(widest[1].handshake.version, capabilities, {})
                if (live := await self.again(hello)) is None:
                    break
                found.append((hello, live))
        return found[1:]

    async def _list(self, hello: Hello | None) -> tuple[LiveListing, Listing | None]:
        server, kinds = self._fixed, self._may_ask
        able = (
            permissions.narrowed(hello.capabilities, kinds) if hello else permissions.offered(kinds)
        )
        if self._with_pages and not hello:
            able = apps.offering(able)
        owner = server.credential_owner(self._user)
        peer = clients.Reviewer(hello) if hello else None
        try:
            connection = await self._connector.connect(
                server, owner, able, self._tls, peer=peer, code=self._code.tree
            )
            try:
                return await self._read(connection, able)
            finally:
                await connection.close()
        except LockgateError as error:
            raise self._connector.with_context(error, server) from None

    async def _read(self, connection: Connection, able: Json) -> tuple[LiveListing, Listing | None]:
        server = self._fixed
        live = await listing.read(connection, server.entry)
        try:
            resources = await listing.listed(connection, "resources/list")
            withheld = resource_text.screened(resources.items, trusted=True)[1]
        except ServerError as error:  # They are data, and no reason to refuse an approval.
            # `lockgate wrap` relays a list of any length.
            too_long = error.code == "listing_too_long" and not server.declared.wrapped
            resources, withheld = None, resource_text.too_many(error) if too_long else {}
        live = replace(live, broken=live.broken | withheld)
        if not (self._with_pages and apps.shows_pages(able)):
            return live, resources
        further = {key: it.definition for key, it in server.approved.items() if it.conditional}
        tools = further | server.held() | live.definitions
        read = await pages.read_all(connection, tools, resources.items if resources else (), able)
        self.pages = read | self.pages
        own = {key: read[key] for key in map(pages.key_of, apps.pages(live.definitions.items()))}
        return replace(live, definitions=live.definitions | own), resources


def _from_records(server: Server, user: str, error: LockgateError) -> Inspection:
    pin, records = server.pin, list(server.seen.values())
    assert pin
    listed = variants.joined(it for seen in records for it in _recorded(server, seen))
    held_pages = {key: it for key, it in server.held().items() if key.startswith("page:")}
    offered = dict(server.approved) | listed
    offered |= {key: Approved(it, definitions.digest(it)) for key, it in held_pages.items()}
    known: Definitions = {key: it.definition for key, it in offered.items()}
    live = LiveListing(records[0].handshake, (), known, {}, None)
    where = server.declared, pin.origin, pin.launch
    found = Inspection(server, *where, user, live, offered, {}, None, {}, error)
    return dataclasses.replace(found, code=locking.pinned(server), permissions=pin.permissions)


def _versions(server: Server, live: LiveListing, conditional: bool = False) -> _Versions:
    seen = observing.observe(server, live, server.pin)
    return [
        (key, Approved(definition, seen.digests[key], conditional=conditional))
        for key, definition in live.definitions.items()
        if key not in seen.broken
    ]


def _recorded(server: Server, seen: LastListing) -> _Versions:
    """The versions that a listing held, as far as the pin or the record has their text."""
    found = []
    for key, digest in seen.digests.items():
        if (old := server.approved.get(key)) and old.covers(digest):
            found.append((key, old.listed_as(digest)))
        elif key in seen.held:
            found.append((key, Approved(seen.held[key], digest, conditional=True)))
    return found


def _is_further(server: Server, key: str) -> bool:
    """Whether a definition comes on top of those that every client was seen to get."""
    old = server.approved.get(key)
    return old is None or all(it.conditional for it in old.versions)


def _apart(offered: dict[str, Approved]) -> _Versions:
    return [(key, it) for key, one in offered.items() for it in one.versions]


def _hello(version: str) -> Hello:
    return Hello(version, clients.WIDEST, {})
