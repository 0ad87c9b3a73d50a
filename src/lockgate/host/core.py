"""The core that every face shares. It owns the store, the connections and the catalogs."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from lockgate.audit import AuditLog
from lockgate.auth.logins import Logins
from lockgate.config import files
from lockgate.config.files import Config
from lockgate.config.schema import Agent
from lockgate.host import signed, status, telemetry
from lockgate.host.calls import Calls
from lockgate.host.catalog import Catalog
from lockgate.host.dispatch import dispatch
from lockgate.host.listeners import Listeners
from lockgate.host.listing import Live
from lockgate.host.pool import Pool
from lockgate.host.relay import Relay
from lockgate.host.request import Notify, Request
from lockgate.host.resources import Resources
from lockgate.host.runs import Runs
from lockgate.host.server import Server
from lockgate.host.servers import Servers
from lockgate.host.tasks import Tasks
from lockgate.host.upkeep import Upkeep
from lockgate.model.caller import Caller
from lockgate.model.record import Record
from lockgate.model.server import Failure, Target
from lockgate.net import Net
from lockgate.policy import scopes
from lockgate.policy.masking import Masker
from lockgate.protocol.errors import INTERNAL_ERROR, REFUSED, ConfigError, LockgateError, RpcError
from lockgate.protocol.text import one_line
from lockgate.protocol.wire import Json
from lockgate.store import Store

if TYPE_CHECKING:
    from lockgate.discovery.manifests import Manifests
    from lockgate.host.search import Search
    from lockgate.host.sources import Sources

log = logging.getLogger(__name__)

T = TypeVar("T")
Trace = Callable[[str, Json], None]  # A direction and a message.


class Core:
    upkeep: Upkeep

    def __init__(self, config: Config, store: Store, folder: Path, trace: Trace | None) -> None:
        self.config = config
        self.config_problem: Failure | None = None  # Why the last edit was not taken.
        self.store = store
        self.trace = trace
        self.tracer = telemetry.tracer()
        self.net = Net(config.rules, config.limits)
        self.audit = AuditLog(store, config)
        self.logins = Logins(store, self.net, self.audit, config.limits)
        self.servers = Servers(self)
        self.pool = Pool(self)
        self.runs = Runs(self)
        self.calls = Calls(self)
        self.tasks = Tasks(self)
        self.relay = Relay(self)
        self.resources = Resources(self)
        self.listeners = Listeners(self)
        self.masker = Masker()
        self.has_private_data = False
        self.in_flight = 0
        # Under --locked: replaces these servers' pins with the lockfile's.
        self.lock: Callable[[Iterable[Server]], None] | None = None
        self.observers: list[Callable[[Record], None]] = []  # Of each finished call.
        self.on_listed: list[Callable[[Server, Live], None]] = []
        self._folder = folder
        self._own_url: str | None = None
        self._catalogs: dict[str | None, Catalog] = {}
        self._background: dict[asyncio.Task[Any], bool] = {}  # Whether closing waits for it.
        self.logins.on_secrets = self._remask
        self.logins.scopes_of = self._scopes_of
        self.logins.pins_of = self._tls_of

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls,
        config: Path | None = None,
        *,
        folder: Path | None = None,
        locked: bool = False,
        serving: bool = False,
        trace: Trace | None = None,
    ) -> AsyncIterator["Core"]:
        """With `serving`, it follows the config files, discovers, and checks remote servers."""
        folder = folder or Path.cwd()
        stamp = files.stamp(config, folder)  # Before reading, so that no edit goes unnoticed.
        loaded = files.load(config, folder)
        async with contextlib.AsyncExitStack() as stack:
            store = await Store.of(loaded)
            stack.push_async_callback(store.close)
            core = cls(loaded, store, folder, trace)
            for part in (core.tracer, core.audit, core.net, core.logins, core.pool):
                if part:
                    stack.push_async_callback(part.close)
            stack.push_async_callback(core._stop_background)
            core.upkeep = Upkeep(core, config, folder, stamp)
            if locked:
                core.lock = _lock(loaded)
            stack.callback(core.relay.subscribe())
            for unsubscribe in (*core.servers.subscribe(), *core.pool.subscribe()):
                stack.callback(unsubscribe)
            await core.servers.load()
            if serving:
                stack.callback(store.subscribe("publisher", lambda _: core.upkeep.sweep_soon()))
            else:
                await signed.sweep(core)
            core.spawn(core.upkeep.run(serving=serving))
            yield core

    # For the faces

    async def handle(self, request: Request) -> Json:
        """Answer a request. Raises only RpcError. Cancelling it cancels the server's work."""
        if self.in_flight >= self.config.limits.calls_in_flight:
            problem, data = "Too many requests are in flight", {"code": "overloaded"}
            raise RpcError(REFUSED, problem, data, status=503, headers={"Retry-After": "1"})
        self.in_flight += 1
        try:
            if self.tracer is None:
                return await dispatch(self, request)
            with self.tracer.span(request.method, request.params) as span:
                result = await dispatch(self, replace(request, params=span.params))
                span.result(result)
                return result
        except RpcError:
            raise
        except Exception:
            log.exception("%s failed", one_line(request.method[:200]))
            raise RpcError(INTERNAL_ERROR, "Lockgate failed. Its log has the cause") from None
        finally:
            self.in_flight -= 1

    def listen(
        self, caller: Caller, wanted: Json, notify: Notify
    ) -> contextlib.AbstractAsyncContextManager[Json]:
        return self.listeners.listen(caller, wanted, notify)

    def status(self, caller: Caller | None = None) -> list[Json]:
        return status.report(self, caller or Caller())

    def catalog(self, caller: Caller) -> Catalog:
        if (catalog := self._catalogs.get(name := caller.agent)) is None:
            agent = None if name is None else self.agents.get(name, Agent())
            catalog = self._catalogs[name] = Catalog(
                self.servers.values(), agent, self.config.rules
            )
        return catalog

    @property
    def agents(self) -> Mapping[str, Agent]:
        return self.servers.agents

    @property
    def public_url(self) -> str | None:
        return self.config.settings.gateway.public_url or self._own_url

    @public_url.setter
    def public_url(self, url: str | None) -> None:
        self._own_url = url

    async def reload(self) -> None:
        """Read the config files again. If they are broken, the last good config stays."""
        old = self.config
        try:
            new = files.load(old.main_file if old.explicit else None, self._folder)
            if new.settings.store != old.settings.store:
                raise ConfigError("config_invalid", "A change of `store` needs a restart")
            lock = self.lock and _lock(new)
        except LockgateError as error:
            self.config_problem = Failure.of(error)
            log.error("Keeping the last good config: %s", one_line(str(error)))
            self._record_config("rejected", {"problem": error.message})
            raise
        self.config, self.lock, self.config_problem = new, lock, None
        self.net.configure(new.rules, new.limits)
        self.audit.configure(new)
        self.logins.limits = new.limits
        if "manifests" in vars(self):
            self.manifests.configure(new.limits)
        if "sources" in vars(self):
            self.sources.configure()
        if new != old:
            self._record_config("changed", files.differences(old, new))
        await self.servers.load_or_retry()

    async def drain(self) -> None:
        """Wait, within the limit, for the calls that are in flight or parked here."""
        deadline = time.monotonic() + self.config.limits.drain_seconds
        while (self.in_flight or self.pool.busy) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)

    # Imported on first use, which `lockgate stdio` should not wait for.

    @cached_property
    def manifests(self) -> "Manifests":
        from lockgate.discovery.manifests import Manifests

        return Manifests(self.net, self.config.limits)

    @cached_property
    def sources(self) -> "Sources":
        from lockgate.host.sources import Sources

        sources = Sources(self)
        self.on_listed.append(
            lambda server, live: sources.confirm(server, live.handshake, live.tools)
        )
        return sources

    @cached_property
    def search(self) -> "Search":
        from lockgate.host.search import Search

        return Search(self)

    # For the host's own parts

    def changed(self, *, catalog: bool = False) -> None:
        """Something that callers see has changed. With `catalog`, an entry or a pin has."""
        if catalog:
            self._catalogs = {}
            self.has_private_data = any(s.entry.labelled("private") for s in self.servers.values())
            self._remask()
            self.resources.forget()
            self.pool.reconcile()
        self.listeners.changed()

    def served(self) -> set[Server]:
        """The servers of every agent that has been asked for here, or all if none has yet."""
        catalogs = self._catalogs.values()
        return {s for it in catalogs for s in it.servers} or set(self.servers.values())

    def spawn(self, work: Coroutine[Any, Any, T], *, finish: bool = False) -> asyncio.Task[T]:
        """Run in the background. Closing cancels it, or with `finish` waits for it."""
        task = asyncio.create_task(work)
        self._background[task] = finish
        task.add_done_callback(self._ended)
        return task

    def traced(self, server: str, direction: str, message: Json) -> None:
        if self.trace:
            self.trace(f"{server} {direction}", self.masker.value(message))

    def _ended(self, task: asyncio.Task[Any]) -> None:
        del self._background[task]
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, LockgateError):
            log.error("Background work failed", exc_info=error)

    async def _stop_background(self) -> None:
        while self._background:
            for task, finish in self._background.items():
                if not finish:
                    task.cancel()
            await asyncio.wait(list(self._background))

    def _remask(self) -> None:
        targets = (server.target for server in self.servers.values() if server.target)
        known = self.logins.secrets.union(
            self.servers.secrets.values(), *(t.secrets for t in targets)
        )
        self.masker = Masker(known, self.config.settings.audit.mask)

    def _scopes_of(self, target: Target) -> tuple[str, ...]:
        server = self.servers.by_key(target.declared.key)
        return scopes.needed(target.entry, server.pin if server else None)

    def _tls_of(self, target: Target) -> tuple[str, ...]:
        server = self.servers.by_key(target.declared.key)
        return (
            server.pin.tls if server and server.pin and server.pin.origin == server.origin else ()
        )

    def _record_config(self, outcome: str, detail: Json) -> None:
        detail = self.masker.value({"file": str(self.config.main_file), **detail})
        record = Record(time=time.time(), kind="config", outcome=outcome, detail=detail)
        self.audit.add(record, admitted=True)


def _lock(config: Config) -> Callable[[Iterable[Server]], None]:
    from lockgate.host import lockfile

    return lockfile.Lock(config)
