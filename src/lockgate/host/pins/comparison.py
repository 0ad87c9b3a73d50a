"""Comparing what a server lists with its pin: what differs is held, or let in by a rule."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from lockgate.host.inventory import pages
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.inventory.listing import LiveListing
from lockgate.host.inventory.records import HEALTH, PINS, SEEN, LastListing
from lockgate.host.inventory.server import Server
from lockgate.host.pins import clients
from lockgate.host.pins.notices import Notices
from lockgate.host.pins.observing import observe, other_tools, put_seen
from lockgate.host.pins.signatures import Signatures
from lockgate.host.pins.writer import PinWriter
from lockgate.host.runtime import Runtime
from lockgate.model.pin import Approved
from lockgate.protocol.errors import StoreUnavailable
from lockgate.protocol.text import one_line
from lockgate.trust import definitions

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Comparer:
    runtime: Runtime
    inventory: Inventory
    notices: Notices
    pins: PinWriter
    signatures: Signatures

    async def compare(
        self, server: Server, owner: str, live: LiveListing, user: str = "", *, first: bool = False
    ) -> dict[str, str]:
        """Take note of a listing, and give its digests. Raises TrustError for a bad signature.

        What a `user`'s own process lists is for that user alone. Its `first` listing comes before
        any call, so it also stands for the processes that have yet to start.
        """
        if server.pin and server.pin.signature:
            await self.signatures.verify(server, live)
        place = owner + server.profile
        common = server.seen.get(place)
        private = bool(user and common and (not first or clients.is_running(common.process)))
        live = pages.carried_over(live, server.own_listings.get(user, common))
        # Judging many new schemas takes a while, and other callers must not wait for it.
        seen = await asyncio.to_thread(observe, server, live, pin := server.pin)
        if server.pin is not pin:
            seen = observe(server, live, server.pin)
        if server.embedded:
            self.inventory.note_listing(server, owner, seen)
            return seen.digests
        # While the store is unavailable, what differs is held back all the same.
        with contextlib.suppress(StoreUnavailable):
            await self._take_open_world(server, live, seen)
            if await self._let_through(server, seen):
                seen = observe(server, live, server.pin)
            seen = _attributed(server, seen)
            if (before := server.seen.get(place)) and before.digests == seen.digests:
                seen = replace(seen, reviewed=before.reviewed)
            if private:
                await self._publish_own(server, user, seen)
            elif seen != before or owner in server.health:
                await self._publish(server, owner, seen, before)
        seen = server.one_copy(seen)
        if user:
            self.inventory.note_own_listing(server, user, seen)
        if not private:
            self.inventory.note_listing(server, owner, seen)
        self.inventory.note_health(server, owner, None)
        if any(it.variants for it in server.approved.values()):
            self.inventory.changed(catalog=True)  # It serves the variants that were listed.
        self.notices.held(server, [seen.digests[key] for key in seen.held])
        return seen.digests

    async def _publish_own(self, server: Server, user: str, seen: LastListing) -> None:
        """A user's listing is stored only while a review needs it."""
        before, common = server.seen.get(user), server.seen.get("")
        needed = bool(seen.held) and not (common and common.held == seen.held)
        if needed and seen != before:
            await self._publish(server, user, seen, before)
            self.inventory.note_listing(server, user, seen)
        elif before and not needed:
            await self.runtime.store.delete(SEEN, f"{server.key}/{user}")
        if "" in server.health:
            await self.runtime.store.delete(HEALTH, f"{server.key}/")

    async def _publish(
        self, server: Server, owner: str, seen: LastListing, before: LastListing | None
    ) -> None:
        write = partial(put_seen, server=server, owner=owner, seen=seen)
        news = [
            key
            for key in seen.held
            if before is None
            or before.digests.get(key) != seen.digests[key]
            or key not in before.held
        ]
        if news:
            shown, remedy = one_line(", ".join(news[:10])), server.how_to_approve
            log.warning("%s: held back %s. %s", one_line(server.name), shown, remedy)
            await self.runtime.audit.commit(
                self.pins.record(server, "", "held", {"held": news}), write
            )
        else:
            await self.runtime.store.write(write)

    async def _take_open_world(self, server: Server, live: LiveListing, seen: LastListing) -> None:
        """A tool that now says that it reaches outside gets its flow labels, with no review."""
        if (pin := server.pin) is None or self.inventory.lock or not server.usable:
            return
        same = {
            key: it for key, it in pin.definitions.items() if it.digest == seen.digests.get(key)
        }
        if marked := definitions.open_world_from(live.definitions, same):
            safer = replace(pin, definitions=pin.definitions | marked)
            detail = {"open": sorted(marked)}
            await self.pins.swap(server, safer, was=(pin, None), outcome="accepted", detail=detail)

    async def _let_through(self, server: Server, seen: LastListing) -> bool:
        """Pin what `new_tools` and `changes` let in without review."""
        pin, entry = server.pin, server.entry
        takes_new = (entry.new_tools or self.runtime.rules.new_tools) == "enable"
        takes_changes = entry.changes == "accept"
        if not (seen.held and (takes_new or takes_changes)):
            return False
        if pin is None or pin.signature or self.inventory.lock or not server.usable:
            return False
        from lockgate.trust import unreviewed

        # The other servers of an editor are in other processes, but their pins are in the store.
        everyone = await self.runtime.store.items(PINS) if server.peer else {}
        beside = (key for other in everyone.values() for key in other.definitions)
        others = other_tools(self.inventory.values(), server, beside=beside)
        taken: dict[str, Approved] = {}
        for key, definition in seen.held.items():
            old = pin.definitions.get(key)
            # A page that is held without a pin differs from its first read.
            wanted = (
                takes_changes if old or key.startswith(("instructions:", "page:")) else takes_new
            )
            if wanted and (it := unreviewed.admit(old, definition, seen.digests[key], others)):
                taken[key] = it
        if not taken:
            return False

        diff = {
            key: {"old": (old := pin.definitions.get(key)) and old.definition, "new": it.definition}
            for key, it in taken.items()
        }
        wider = replace(pin, definitions=pin.definitions | taken)
        await self.pins.swap(server, wider, was=(pin, None), outcome="accepted", detail=diff)
        return True


def _attributed(server: Server, seen: LastListing) -> LastListing:
    """With what a review needs in order to find the same definitions."""
    pinned = ((server.approved.get(key), digest) for key, digest in seen.digests.items())
    unusual = seen.held or any(it and it.listed_as(digest).conditional for it, digest in pinned)
    return replace(
        seen,
        client=server.peer.hello if server.peer and server.profile else None,
        process=clients.this_process() if unusual else "",
    )
