"""Which servers and agents are declared, kept in step with the files and the store.

The inventory is the only writer of a `Server`. Files declare and the store records. A name in a
file wins over one in the store, and that over one that discovery found.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from lockgate.config.schema import Agent
from lockgate.host.inventory import shadowing, unmatched, wrapped
from lockgate.host.inventory.breaker import Breaker
from lockgate.host.inventory.records import (
    AGENTS,
    DRIFT,
    DRIFTED_FROM,
    EARLY_GRANTS,
    ENTRIES,
    FOUND,
    HEALTH,
    PINS,
    SEEN,
    Health,
    LastListing,
)
from lockgate.host.inventory.server import Server
from lockgate.host.runtime import Runtime
from lockgate.host.signals import Signal
from lockgate.model.caller import LOCAL_USER, Caller
from lockgate.model.server import Declared, Failure, Target
from lockgate.policy import scopes
from lockgate.policy.masking import Masker
from lockgate.protocol.errors import ConfigError, LockgateError, StoreUnavailable
from lockgate.protocol.text import one_line, suggestion
from lockgate.protocol.wire import Json
from lockgate.store import RESYNC, SECRETS, Table, Tx
from lockgate.upstream.peer import Peer

if TYPE_CHECKING:
    from lockgate.auth.logins import Logins
    from lockgate.host.inventory.catalog import Catalog
    from lockgate.host.inventory.lockfile import Lock


log = logging.getLogger(__name__)

T = TypeVar("T")
_Agents = tuple[str, ...] | str | None


@dataclass(eq=False)
class Inventory(Mapping[str, Server]):
    """By name, in the order of their names."""

    runtime: Runtime
    lock: "Lock | None"  # Under --locked.
    sole_agent: str | None  # If set, no server outside it is ever contacted.

    def __post_init__(self) -> None:
        self.loaded: Signal[[]] = Signal()
        self.catalog_changed: Signal[[]] = Signal()  # An entry or a pin has changed.
        self.view_changed: Signal[[]] = Signal()  # Anything that callers see may have.
        self.has_private_data = False
        self.exchanges: set[str | None] = set()  # The `auth` of each entry that exchanges tokens.
        self.default_agent: Agent | None = None  # For a caller who names none. None: all servers.
        self._catalogs: dict[tuple[_Agents, str], Catalog] = {}
        self._common: dict[_Agents, Catalog] = {}  # Those of LOCAL_USER, for each call to find.
        self._logins: Logins | None = None
        self.agents: dict[str, Agent] = {}
        self.secrets: dict[str, str] = {}
        self._by_name: dict[str, Server] = {}
        self._by_key: dict[str, Server] = {}
        self._embedded: dict[str, Server] = {}
        self._loading = asyncio.Lock()
        self._stale: set[str | None] = set()  # Records' keys. None stands for everything.
        self._catching_up: asyncio.Task[None] | None = None

    def __getitem__(self, name: str) -> Server:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def by_key(self, key: str) -> Server | None:
        return self._by_key.get(key)

    def named(self, name: str) -> Server:
        """The server that a person asked for."""
        if server := self._by_name.get(name):
            return server
        for server in self._by_name.values():
            if server.declared.wrapped and wrapped.long_name(server.declared) == name:
                return server
        remedy = suggestion(name, self._by_name) or "Run `lockgate status`."
        if not self._by_name:
            remedy = "There are no servers here. Add one, or name their config with -c FILE."
        raise ConfigError("server_unknown", f"No server is named {name}", remedy=remedy)

    def require_agent(self, name: str | None) -> None:
        """Refuse a name that a person gave, if no agent has it. None stands for every server."""
        if name is not None and name not in self.agents:
            remedy = f"The agents are: {', '.join(self.agents) or 'none'}."
            raise ConfigError("agent_unknown", f"There is no agent named {name}", remedy=remedy)

    def catalog(self, caller: Caller) -> "Catalog":
        name = caller.agents or caller.agent
        if (common := self._common.get(name)) is None:
            common = self._common[name] = self._catalog(name, LOCAL_USER)
        if common.with_variants:
            for server in common.with_variants:
                if caller.who in server.own_listings:
                    return self._catalog(name, caller.who)
        return common

    def _catalog(self, name: _Agents, who: str) -> "Catalog":
        if (catalog := self._catalogs.get((name, who))) is None:
            from lockgate.host.inventory.catalog import Catalog
            from lockgate.host.inventory.merged import MergedCatalog

            if isinstance(name, tuple):
                parts = {one: self._catalog(one, who) for one in name}
                catalog = MergedCatalog(self.values(), parts, self.runtime.rules, who)
            else:
                agent = self.default_agent if name is None else self.agents.get(name, Agent())
                catalog = Catalog(self.values(), agent, self.runtime.rules, who)
            self._catalogs[name, who] = catalog
        return catalog

    def served(self) -> set[Server]:
        """The servers of every agent that has been asked for here, or all if none has yet."""
        catalogs = self._catalogs.values()
        return {s for it in catalogs for s in it.servers} or set(self.values())

    def changed(self, *, catalog: bool = False) -> None:
        """Something that callers see has changed. With `catalog`, an entry or a pin has."""
        if catalog:
            self._catalogs, self._common = {}, {}
            self.has_private_data = any(it.entry.labelled("private") for it in self.values())
            self.exchanges = {it.entry.auth for it in self.values() if it.entry.exchanges_tokens}
            self._remask()
            self.catalog_changed.emit()
        self.view_changed.emit()

    # What the other parts have learned of a server

    def note_listing(self, server: Server, owner: str, seen: LastListing) -> None:
        place = owner + server.profile
        if seen != server.seen.get(place):
            server.seen[place] = seen
            self.changed()

    def note_own_listing(self, server: Server, who: str, seen: LastListing | None) -> None:
        if seen != server.own_listings.get(who):
            _set(server.own_listings, who, seen)
            self.changed(catalog=any(it.variants for it in server.approved.values()))

    def note_health(self, server: Server, owner: str, health: Health | None) -> None:
        if health != server.health.get(owner):
            _set(server.health, owner, health)
            self.changed()

    def note_drift(self, server: Server, failure: Failure) -> None:
        server.drift = failure
        self.reassess(server)

    def note_client(self, server: Server, peer: Peer, profile: str) -> None:
        server.peer, server.profile = peer, profile
        self.changed(catalog=True)

    def note_editor_roots(self, server: Server, roots: tuple[str, ...]) -> None:
        if roots != server.editor_roots:
            server.editor_roots = roots
            self.changed(catalog=True)

    def reassess(self, server: Server) -> None:
        server.update_trust_state()
        self.changed(catalog=True)

    def count_failure(self, server: Server, owner: str, failure: Failure) -> float:
        """Returns the time until which the breaker is open."""
        breaker = server.breakers.setdefault(owner, Breaker(failure))
        breaker.failed(failure, time.time(), self.runtime.limits)
        return breaker.until

    def reset_breaker(self, server: Server, owner: str) -> None:
        if (breaker := server.breakers.pop(owner, None)) and breaker.until:
            self.changed()

    def end_cooldown(self, server: Server) -> None:
        for breaker in server.breakers.values():
            breaker.until = min(breaker.until, time.time())

    # Following the files and the store

    def subscribe(self) -> Callable[[], None]:
        one = (SEEN.kind, HEALTH.kind, DRIFT.kind)
        everything = (ENTRIES.kind, AGENTS.kind, FOUND.kind, SECRETS.kind, RESYNC)
        return self.runtime.store.subscribe_all(
            {PINS.kind: self._pin_changed}
            | dict.fromkeys(one, self._one_changed)
            | dict.fromkeys(everything, lambda _: self.outdated(None))
        )

    def follow(self, logins: "Logins") -> None:
        """Before any token is read: from now on they are masked."""
        self._logins, logins.on_secrets = logins, self._remask
        logins.scopes_of, logins.pins_of = self._scopes_of, self._tls_of

    async def embed(self, server: Server) -> None:
        if server.name in self._by_name and server.name not in self._embedded:
            raise ConfigError("config_invalid", f"A server is already named {server.name}")
        server.update_trust_state()
        self._embedded[server.name] = server
        await self.load()

    async def load(self) -> None:
        """Read everything again. Returns with the catalog up to date."""
        async with self._loading:
            config = self.runtime.config
            reads_editors = config.wrapped is not None and config.only is None
            secrets, entries, agents, found, started, denied = await self.runtime.store.read(
                lambda tx: (
                    tx.items(SECRETS),
                    tx.items(ENTRIES),
                    tx.items(AGENTS),
                    tx.items(FOUND, f"{config.main_file}\n"),
                    tx.items(wrapped.STARTED, f"{config.main_file}\n") if reads_editors else {},
                    shadowing.denied(tx, config),
                )
            )
            declared = {one.name: one for one in found.values()}
            stored = {name: Declared(name, it, "store", "store") for name, it in entries.items()}
            declared |= shadowing.roster(config, stored, denied)
            declared |= wrapped.roster(
                config, started.values(), declared, self.runtime.store.digest
            )
            if config.only is not None:
                declared = {
                    name: one
                    for name, one in declared.items()
                    if config.only == (one.wrapped.identity if one.wrapped else name)
                }
            pairs = [
                (self._by_key.get(key := one.key) or Server(one, key), one, name)
                for name, one in declared.items()
                if name not in self._embedded
            ]
            from_addons = await self.runtime.addons.secrets.fetch(
                (*declared.values(), *config.shadowed.values())
            )
            apply = await self._read({server: one for server, one, _ in pairs})

            # Nothing below waits, so no call sees a new entry under an old verdict.
            self.secrets, self.agents = secrets, agents | config.settings.agents
            sole = None if self.sole_agent is None else self.agents.get(self.sole_agent, Agent())
            for server, one, name in pairs:
                before = server.target
                server.declared, server.alias = one, name
                server.served = sole is None or name in sole.servers
                server.resolve(secrets, from_addons, config.rules, self.runtime.store.digest)
                if failure := unmatched.of_wrapped(config, one):
                    server.target, server.problem = None, failure
                if server.target != before:
                    server.breakers.clear()
            everyone = [*(server for server, *_ in pairs), *self._embedded.values()]
            everyone.sort(key=lambda server: server.name)
            for gone in set(self._by_key.values()) - set(everyone):
                gone.withdraw()
            self._by_name = {server.name: server for server in everyone}
            self._by_key = {server.key: server for server in everyone}
            apply()
            self.changed(catalog=True)
            self.loaded.emit()

    async def load_or_retry(self) -> None:
        try:
            await self.load()
        except StoreUnavailable:
            self.outdated(None)

    async def refresh(self, *servers: Server) -> None:
        """Read these servers' records again."""
        async with self._loading:
            servers = tuple(s for s in servers if s is self._by_key.get(s.key))
            apply = await self._read({s: s.declared for s in servers if not s.embedded})
            before = [(server.pin, server.usable) for server in servers]
            apply()
            self.changed(catalog=before != [(s.pin, s.usable) for s in servers])

    def outdated(self, key: str | None) -> None:
        """Schedule a new read of the records under one key, or of everything."""
        self._stale.add(key)
        if self._catching_up is None or self._catching_up.done():
            self._catching_up = self.runtime.spawn(self._catch_up())

    def _one_changed(self, event: Json) -> None:
        if event["key"].partition("/")[0] in self._by_key:
            self.outdated(event["key"])

    def _pin_changed(self, event: Json) -> None:
        """The pins of a project's entry and of the user's of that name decide which is served."""
        self._one_changed(event)
        for server in self._by_key.values():
            if (key := shadowing.shadowed_key(server.entry)) and event["key"] in (key, server.key):
                self.outdated(None)

    async def _catch_up(self) -> None:
        while self._stale:
            stale, self._stale = self._stale, set()
            try:
                if None in stale:
                    await self.load()
                    continue
                if whole := [s for s in self._by_key.values() if s.key in stale]:
                    await self.refresh(*whole)
                if owned := [key for key in stale if key and "/" in key]:
                    await self._refresh_owned(owned)
            except StoreUnavailable:
                self._stale |= stale
                await asyncio.sleep(1)
            except LockgateError as error:
                log.error("A change was not applied: %s", one_line(str(error)))

    async def _refresh_owned(self, keys: list[str]) -> None:
        """Read single owners' records again: a server may have thousands of owners."""
        async with self._loading:
            records = await self.runtime.store.read(
                lambda tx: [(tx.get(SEEN, key), tx.get(HEALTH, key)) for key in keys]
            )
            for key, (seen, health) in zip(keys, records, strict=True):
                server_key, _, owner = key.partition("/")
                if server := self._by_key.get(server_key):
                    _set(server.seen, owner, seen and server.one_copy(seen))
                    _set(server.health, owner, health)
            self.changed()

    async def _read(self, servers: dict[Server, Declared]) -> Callable[[], None]:
        """Fetch records now, and return a function that applies them."""
        entries = [(server.key, one.entry) for server, one in servers.items()]
        records = await self.runtime.store.read(
            lambda tx: [
                (
                    (tx.get(PINS, k), shadowing.shadowed_pin(tx, entry)),
                    (tx.get(DRIFT, k), _owned(tx, SEEN, k), _owned(tx, HEALTH, k)),
                    tx.get(DRIFTED_FROM, k) if self.lock else None,
                    None if self.lock else tx.get(EARLY_GRANTS, k),
                )
                for k, entry in entries
            ]
        )

        def apply() -> None:
            before = [server.pin for server in servers]
            for server, ((own, shadowed), rest, keys, early) in zip(servers, records, strict=True):
                server.drift, seen, server.health = rest
                server.seen = {owner: server.one_copy(it) for owner, it in seen.items()}
                server.shadowed, server.early = shadowed, early
                if (pin := shadowing.pin_in_force(own, shadowed)) != server.pin:
                    server.pin = pin
                # The user's own denial holds under a lockfile too.
                if self.lock and not (server.pin and server.pin.level == "denied"):
                    server.pin = self.lock.pin(server)
                    if server.drift and server.drift.code == "tls_pin_mismatch":
                        # Replicas that still have the old lockfile go on recording it.
                        stands = {*(keys or ())} == {*server.tls_at(server.origin)}
                        server.drift = server.drift if stands else None
                server.locked = self.lock is not None
            for server, old in zip(servers, before, strict=True):
                if server.pin != old:
                    server.breakers.clear()  # Whoever pinned it has just reached it.
                    server.own_listings.clear()  # The review's listing is newer.
                server.update_trust_state()

        return apply

    def _remask(self) -> None:
        # What nobody approved must not decide what a result, a form or a record leaves out.
        approved = (s for s in self.values() if s.state in ("trusted", "restricted"))
        hidden = shadowing.hidden_targets(self.values(), self.secrets)
        self.runtime.masker = Masker.of(
            (*(server.target for server in approved if server.target), *hidden),
            tokens=self._logins.secrets if self._logins else (),
            keys=self.runtime.store.secrets,
            names=self.runtime.config.settings.audit.mask,
            tag=self.runtime.store.digest(b"mask")[:8],
        )

    def _scopes_of(self, target: Target) -> tuple[str, ...]:
        server = self.by_key(target.declared.key)
        return scopes.needed(target.entry, server.pin if server else None)

    def _tls_of(self, target: Target) -> tuple[str, ...]:
        server = self.by_key(target.declared.key)
        return server.tls_at(server.origin) if server else ()


def _set(records: dict[str, T], owner: str, record: T | None) -> None:
    if record is None:
        records.pop(owner, None)
    else:
        records[owner] = record


def _owned(tx: Tx, table: Table[T], key: str) -> dict[str, T]:
    found = tx.items(table, key + "/")
    return {place.partition("/")[2]: record for place, record in found.items()}
