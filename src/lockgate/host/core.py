"""Wires the host's parts together, and starts and stops them. Only the faces import it."""

import contextlib
from collections.abc import AsyncIterator, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from lockgate.addons import Addon
from lockgate.config.files import Config
from lockgate.config.schema import Agent, ConsentMode
from lockgate.host import telemetry
from lockgate.host.admin.inspecting import Inspector
from lockgate.host.admin.locking import Locker
from lockgate.host.admin.reviews import Reviews
from lockgate.host.admin.signed import SignedServers
from lockgate.host.base import Base
from lockgate.host.calls.checks import Checks
from lockgate.host.calls.consent import Consent
from lockgate.host.calls.cutoff import Cutoff
from lockgate.host.calls.pipeline import Pipeline
from lockgate.host.calls.recorder import Recorder
from lockgate.host.calls.relay import Relay
from lockgate.host.calls.results import Results
from lockgate.host.calls.routes import Router
from lockgate.host.calls.runs import Runs
from lockgate.host.calls.schema_checks import SchemaChecks
from lockgate.host.calls.sending import Sender
from lockgate.host.calls.tasks import Tasks
from lockgate.host.connections.connector import Connector
from lockgate.host.connections.health import HealthMonitor
from lockgate.host.connections.pool import Pool
from lockgate.host.connections.preparer import Preparer
from lockgate.host.connections.rechecks import Rechecks
from lockgate.host.dispatch import Dispatcher
from lockgate.host.inventory.server import Server
from lockgate.host.listings.listeners import Listeners
from lockgate.host.listings.lists import Listings
from lockgate.host.listings.status import Status
from lockgate.host.maintenance import Maintenance
from lockgate.host.mirror import Ask, Mirror
from lockgate.host.pins.comparison import Comparer
from lockgate.host.pins.signatures import PUBLISHERS, Signatures
from lockgate.host.pins.writer import PinWriter
from lockgate.host.reloading import ConfigFiles, Extend, Reloader
from lockgate.host.request import Notify
from lockgate.host.resources.lists import ResourceLists
from lockgate.host.resources.resources import Resources
from lockgate.net.polling import wait_while
from lockgate.protocol.wire import Trace

if TYPE_CHECKING:
    from lockgate.host.admin.editing import Admin
    from lockgate.host.admin.explain import Explainer
    from lockgate.host.admin.grants import Grants
    from lockgate.host.admin.refused_hosts import RefusedHosts
    from lockgate.host.admin.sources import Sources
    from lockgate.host.admin.upgrades import Upgrades
    from lockgate.host.admin.users import UserAdmin
    from lockgate.host.search.search import Search


class Core:
    def __init__(self, lower: Base) -> None:
        """From the bottom up: each part gets only those before it."""
        self.runtime, self.servers = runtime, servers = base = lower.runtime, lower.servers
        servers.follow(runtime.logins)
        self.notices = notices = lower.notices
        self.pins = pins = PinWriter(*base)
        self.signatures = signatures = Signatures(runtime, pins)
        comparer = Comparer(*base, notices, pins, signatures)

        connector, health = Connector(runtime, lower.starter), HealthMonitor(*base)
        self._preparer = preparer = Preparer(*base, pins, comparer, connector, health)
        self.pool = pool = Pool(*base, health, preparer)
        self.rechecks = Rechecks(*base, pool)
        self._resources = resources = Resources(*base, comparer, ResourceLists(*base, pool))

        self.runs = runs = Runs(*base)
        self._relay = relay = Relay(runtime)
        self._schema_checks = schemas = SchemaChecks()
        self.recorder = recorder = Recorder(runtime, runs)
        results = Results(*base, resources, schemas)
        checks, consent = Checks(runtime, schemas), Consent(*base, notices, runs)
        sender = Sender(*base, health, preparer, pool, resources, runs)
        tasks = Tasks(*base, pool, runs, relay, recorder, results)
        pipeline = Pipeline(*base, runs, relay, recorder, results, checks, consent, sender, tasks)
        self._cutoff = Cutoff(*base, pool)

        listeners = Listeners(*base, pool, resources, runs)
        self.locker = Locker(runtime)
        self.inspector, self.reviews = Inspector(connector, self.locker), Reviews(pins)
        self.signed = signed = SignedServers(*base, pins, signatures, connector, self.inspector)
        self.reloader = Reloader(*base, lower.files)
        following = self.reloader, lower.entry_files
        self._maintenance = Maintenance(
            *base, pool, resources, runs, listeners, signed, *following, lambda: self.sources
        )
        router, listings = Router(resources), Listings(*base, pool, resources)
        self._answering = router, pipeline, listings
        tracer = telemetry.tracer()
        self.dispatcher = Dispatcher(
            *base, recorder, router, pipeline, listings, tasks, lambda: self.search, tracer
        )

        # News travels upward by signals, in this order.
        servers.loaded.connect(self._maintenance.sweep_soon)
        servers.catalog_changed.connect(resources.forget)
        servers.catalog_changed.connect(pool.reconcile)
        servers.view_changed.connect(listeners.changed)
        # Not awaited: a notification would find the connection still being prepared.
        preparer.ready.connect(lambda pooled: runtime.spawn(listeners.restore(pooled)))
        pool.notified.connect(resources.noticed)
        pool.credentials_changed.connect(resources.forget)
        resources.lists.changed.connect(listeners.resources_changed)
        resources.updated.connect(listeners.resource_updated)
        runtime.users.cut_off.connect(self._cutoff.begin)

        # What the faces use most.
        self.store, self.audit, self.logins = runtime.store, runtime.audit, runtime.logins
        self.handle, self.listen = self.dispatcher.handle, listeners.listen
        self.catalog, self.reload = servers.catalog, self.reloader.reload
        self.status = Status(*base, pool).report

    @property
    def config(self) -> Config:
        return self.runtime.config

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
        extend: Extend | None = None,
        agent: str | None = None,
        addons: Iterable[Addon] = (),
    ) -> AsyncIterator["Core"]:
        """With `serving`, it follows the config files, discovers, and checks remote servers."""
        files = ConfigFiles(config, folder or Path.cwd(), locked=locked, extend=extend)
        opening = Base.open(files, serving=serving, trace=trace, agent=agent, addons=addons)
        async with opening as base, cls.on(base) as core:
            yield core

    @classmethod
    @contextlib.asynccontextmanager
    async def on(cls, base: Base) -> AsyncIterator["Core"]:
        core = cls(base)
        async with contextlib.AsyncExitStack() as stack:
            if tracer := core.dispatcher.tracer:
                stack.push_async_callback(tracer.close)
            stack.push_async_callback(core._schema_checks.close)
            stack.push_async_callback(core._stop)
            stack.callback(core._relay.subscribe(core.handle))
            stack.callback(core.pool.subscribe())
            if base.serving:
                sweep_soon = core._maintenance.sweep_soon
                stack.callback(core.store.subscribe(PUBLISHERS.kind, lambda _: sweep_soon()))
            else:
                await core.signed.sweep()
            core._maintenance.start(serving=base.serving)
            yield core

    async def drain(self) -> None:
        """Wait, within the limit, for calls in flight, and parked ones that can be answered."""
        await self._until_quiet(self.config.limits.drain_seconds)

    def mirror(self, server: Server, consent: ConsentMode, ask: Ask, notify: Notify) -> Mirror:
        """From now on, serve this one server as it shows itself."""
        self.servers.default_agent = Agent(servers=(server.name,), consent=consent)
        below = self.runtime, self.servers, self.notices, self.pool, self._resources
        self.dispatcher.mirror = Mirror(*below, *self._answering, server, ask, notify)
        return self.dispatcher.mirror

    # Imported on first use, which an editor should not wait for.

    @cached_property
    def admin(self) -> "Admin":
        from lockgate.host.admin.editing import Admin

        return Admin(self.runtime, self.servers, self.pins, self.pool)

    @cached_property
    def users(self) -> "UserAdmin":
        from lockgate.host.admin.users import UserAdmin

        return UserAdmin(self.runtime, self.servers, self._cutoff)

    @cached_property
    def upgrades(self) -> "Upgrades":
        from lockgate.host.admin.upgrades import Upgrades

        return Upgrades(self.runtime, self.servers, self.locker, self.inspector, self.reviews)

    @cached_property
    def explainer(self) -> "Explainer":
        from lockgate.host.admin.explain import Explainer

        router, pipeline, _ = self._answering
        return Explainer(self.runtime, self.servers, router, pipeline.checks, pipeline.consent)

    @cached_property
    def grants(self) -> "Grants":
        from lockgate.host.admin.grants import Grants

        return Grants(self.pins)

    @cached_property
    def refused_hosts(self) -> "RefusedHosts":
        from lockgate.host.admin.refused_hosts import RefusedHosts

        return RefusedHosts(self.runtime, self.servers, self.grants)

    @cached_property
    def sources(self) -> "Sources":
        from lockgate.host.admin.sources import Sources

        sources = Sources(self.runtime, self.servers)
        self.runtime.configured.connect(sources.configure)
        self._preparer.listed.connect(
            lambda server, live: sources.confirm(server, live.handshake, live.tools)
        )
        return sources

    @cached_property
    def search(self) -> "Search":
        from lockgate.host.search.search import Search

        return Search(self.runtime, self.servers)

    async def _stop(self) -> None:
        await self.runtime.background.close()
        await self.pool.close()
        # Calls that were cut off still write their records.
        await self._until_quiet(self.config.limits.stop_seconds)
        await self.runs.readings.close()

    async def _until_quiet(self, seconds: float) -> None:
        slots = self.dispatcher.slots
        replicas = self.store.shared  # Only they can still bring a parked call its answer.
        await wait_while(lambda: slots.total or (replicas and self.pool.busy), seconds)
