"""Discovery cycles: the config's domains and watched registries, asked again as their caches
expire.

Invariants:
- What is found is only declared. It is `pending` like any other server, and nothing contacts it.
- Each source is asked by itself, so a slow one delays no other.
- A source that fails keeps the servers that it had; one that answers without a server loses it.
"""

import asyncio
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

from lockgate.config.schema import Registry
from lockgate.discovery.claims import contradiction
from lockgate.discovery.finder import Finder, preferred
from lockgate.discovery.found import Found, canonical
from lockgate.discovery.manifests import Site
from lockgate.host.admin.discovered import Listed, Report, record
from lockgate.host.inventory.breaker import Breaker
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.inventory.server import Server
from lockgate.host.runtime import Runtime
from lockgate.model.candidate import Candidate
from lockgate.model.server import Failure, Handshake, Scope
from lockgate.net.polling import wait_until_set
from lockgate.protocol.errors import LockgateError, StoreUnavailable
from lockgate.protocol.text import one_line

log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.05


@dataclass(eq=False)
class Source:
    place: str  # A domain, or a registry's URL, as the config has it.
    registry: Registry | None = None
    found: Found = field(default_factory=Found)
    breaker: Breaker | None = None
    due: float = 0
    work: asyncio.Task[None] | None = None

    @property
    def scope(self) -> Scope:
        return "registry" if self.registry else "domain"


@dataclass(eq=False)
class Sources:
    runtime: Runtime
    inventory: Inventory

    def __post_init__(self) -> None:
        self._sources: dict[str, Source] = {}
        self._followed: object = None  # The config that they were taken from.
        self._wake = asyncio.Event()
        self._reports: list[Report] = []
        self._writing = asyncio.Lock()

    async def run(self) -> None:
        """Keep every source fresh, until cancelled."""
        while True:
            self._wake.clear()
            if self._followed is not self.runtime.config:
                await self._follow_config()
            now = time.monotonic()
            for source in self._sources.values():
                if source.due <= now and not source.work:
                    source.work = self.runtime.spawn(self._poll_and_log(source))
            waits = [one.due - now for one in self._sources.values() if not one.work]
            await wait_until_set(self._wake, min(waits, default=None))

    def configure(self) -> None:
        """The config has changed, perhaps to fix a source that was failing."""
        for source in self._sources.values():
            source.due = 0
        self._wake.set()

    async def cycle(self) -> Found:
        """Poll every source now, cooldown or not. Returns with the inventory up to date."""
        await self._follow_config()
        sources = list(self._sources.values())
        await asyncio.gather(*map(self._poll, sources))
        await self.inventory.load()
        return Found.of([source.found for source in sources])

    def confirm(
        self, server: Server, handshake: Handshake, tools: Collection[str] | None = None
    ) -> None:
        """Drop each cached manifest that says something else of this server than it does itself."""
        if not self._sources or not server.target or not server.target.url:
            return
        endpoint = canonical(server.target.url)
        for source in self._sources.values():
            for one in source.found.candidates:
                about_it = one.form and one.form.url and canonical(one.form.url) == endpoint
                if about_it and (why := contradiction(one.claims, handshake, tools)):
                    log.info("Dropped the manifest of %s: %s", one_line(server.name), why)
                    for place in one.sources:
                        self.runtime.manifests.drop(place.place)
                    soon = time.monotonic() + self.runtime.limits.recheck_min_seconds
                    source.due = min(source.due, soon)
                    self._wake.set()

    async def _follow_config(self) -> None:
        self._followed, settings = self.runtime.config, self.runtime.config.settings
        wanted = [Source(domain) for domain in settings.discovery.domains]
        wanted += (Source(one.url, one) for one in settings.registries.values() if one.watch)
        old, self._sources = self._sources, {source.place: source for source in wanted}
        for place, source in old.items():
            if place in self._sources and self._sources[place].registry == source.registry:
                self._sources[place] = source
            elif source.work:
                source.work.cancel()
        try:
            await self._record()
        except StoreUnavailable:
            self._followed = None

    async def _poll_and_log(self, source: Source) -> None:
        try:
            known = source.breaker and source.breaker.failure
            await self._poll(source)
            if source.breaker and source.breaker.failure != known:
                for error in source.found.errors:
                    log.warning("Discovery: %s", one_line(str(error)))
        finally:
            source.work = None
            self._wake.set()

    async def _poll(self, source: Source) -> None:
        limits = self.runtime.limits
        source.due = time.monotonic() + limits.breaker_seconds  # Should anything below fail.
        finder = Finder(self.runtime.config, self.runtime.manifests, self.inventory.secrets)
        early = partial(self._report, source, early=True)
        try:
            if source.registry:
                found = await finder.watched(source.registry)
            else:
                found = await finder.domain(source.place, early)
            await self._report(source, found)
        except StoreUnavailable as error:
            found = Found(errors=[error])
        now, source.found = time.monotonic(), found
        if found.errors:
            failure = Failure.of(found.errors[0])
            source.breaker = source.breaker or Breaker(failure)
            source.breaker.failed(failure, now, limits)
            source.due = source.breaker.until or now + limits.retry_seconds
        else:
            source.breaker = None
            source.due = now + max(found.fresh_for, limits.recheck_min_seconds)

    async def _report(self, source: Source, found: Found, *, early: bool = False) -> None:
        by_name: dict[str, list[Candidate]] = {}
        for one in found.candidates:
            by_name.setdefault(one.name, []).append(one)
        best = map(preferred, by_name.values())
        listed = await asyncio.gather(*(self._listed(one, found.site) for one in best))
        failure = Failure.of(found.errors[0]) if found.errors else None
        usable = [one for one in listed if one]
        self._reports.append(Report(source.place, source.scope, usable, early, failure))
        # Sources that answer together share a write, since each makes every inventory load again.
        async with self._writing:
            if self._reports:
                await asyncio.sleep(_GATHER_SECONDS)
                await self._record()

    async def _listed(self, one: Candidate, site: Site | None) -> Listed | None:
        try:
            entry = one.entry()
            if one.missing:
                log.info("%s asks for values: use `lockgate add`", one_line(one.name))
                return None
            inside = entry.url and site and await self.runtime.manifests.vouches(site, entry.url)
        except LockgateError as error:
            log.info("Passed over %s: %s", one_line(one.name), one_line(str(error)))
            return None
        return Listed(one.name, entry, bool(inside))

    async def _record(self) -> None:
        """A write that fails loses its reports until their sources are asked again."""
        config, places = self.runtime.config, list(self._sources)
        reports, self._reports = self._reports, []
        await self.runtime.store.write(lambda tx: record(tx, config, places, reports))
