"""A person's review of a server: inspect it, then approve or deny.

Inspecting launches or contacts the server, so the face must first show the command or origin and
get a yes. What is pinned is what was inspected, whatever the entry or the server say by then.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from lockgate.host.admin.inspecting import Inspection
from lockgate.host.calls import approvals
from lockgate.host.inventory import pages
from lockgate.host.inventory.records import HEALTH, RESOURCES, SEEN, LastListing, ResourceList
from lockgate.host.inventory.server import Server
from lockgate.host.pins import clients, observing
from lockgate.host.pins.writer import PinWriter
from lockgate.model.caller import LOCAL_USER
from lockgate.model.pin import Approved, ApprovedLevel, Level, Pin
from lockgate.policy import permissions
from lockgate.protocol.errors import ConfigError
from lockgate.protocol.wire import Json
from lockgate.store import Tx
from lockgate.trust import state, trees


@dataclass(eq=False)
class Reviews:
    pins: PinWriter

    async def approve(
        self,
        inspection: Inspection,
        *,
        level: ApprovedLevel = "trusted",
        choices: Mapping[str, Level | None] | None = None,
        by: str = LOCAL_USER,
    ) -> Pin:
        """Pin an inspection. `choices` gives single definitions a level, or None to leave them be.

        Without a choice, a definition keeps the level that it had.
        """
        server, choices = inspection.server, choices or {}
        if server.locked and server.state != "denied":
            problem = "This gateway serves only what its lockfile holds, so nothing was approved"
            raise ConfigError("served_locked", problem, remedy=server.how_to_approve)
        old = server.approved
        approved = {key: it for key, it in old.items() if it.level == "denied"}
        for key, offered in inspection.offered.items():
            if chosen := choices.get(key, old[key].level if key in old else "trusted"):
                first, *rest = (_reviewed(it, old.get(key)) for it in offered.versions)
                approved[key] = replace(first, level=chosen, variants=tuple(rest))
            elif key in old:
                approved[key] = old[key]
        pin = pin_for(inspection, level, approved, by)
        detail: Json = {"endpoint": server.endpoint, "source": inspection.declared.source}
        for change in inspection.changes:
            if choices.get(change.key, level):
                detail.setdefault(change.verb, []).append(change.key)
        if pin.code != server.code:
            detail["code"] = trees.summary(pin.code) if pin.code else None
            detail["scripts"] = [*pin.code.scripts, *pin.code.builds] if pin.code else []
        if chosen_levels := {key: chosen for key, chosen in choices.items() if chosen}:
            detail["levels"] = chosen_levels
        await self._save(inspection, pin, by=by, outcome=level, detail=detail)
        return pin

    async def deny(self, server: Server, *, by: str = LOCAL_USER) -> None:
        entry = state.pinned_entry(server.entry)
        pin = Pin(level="denied", entry=entry, approved_by=by, approved_at=time.time())
        await self.pins.save(
            server,
            pin,
            by=by,
            outcome="denied",
            also=lambda tx: approvals.withdraw(tx, server.key),
        )

    async def _save(
        self, inspection: Inspection, pin: Pin, *, by: str, outcome: str, detail: Json
    ) -> None:
        """Store a pin together with what the inspection saw."""
        server, resources = inspection.server, inspection.resources
        records = {place: _record(inspection, place, pin) for place in inspection.listings}
        other_launch = server.pin is not None and not inspection.runs_as_pinned

        def also(tx: Tx) -> None:
            pages.settle(tx, server, inspection.definitions, pin.definitions)
            if inspection.failure:
                return
            if other_launch:  # Those records are of another program.
                tx.clear(SEEN, server.key + "/")
            for place, seen in server.seen.items():
                if server.is_users_place(place) and not clients.is_running(seen.process):
                    tx.delete(SEEN, f"{server.key}/{place}")
            for place, seen in records.items():
                tx.put(SEEN, f"{server.key}/{place}", seen)
            tx.delete(HEALTH, f"{server.key}/{server.credential_owner(inspection.user)}")
            tx.clear(RESOURCES, server.key + "/")
            if resources:
                reader = "" if resources.public and not server.entry.per_user else inspection.user
                tx.put(RESOURCES, f"{server.key}/{reader}", ResourceList(resources.items))

        await self.pins.save(server, pin, by=by, outcome=outcome, detail=detail, also=also)


def pin_for(inspection: Inspection, level: Level, approved: dict[str, Approved], by: str) -> Pin:
    entry = state.pinned_entry(inspection.declared.entry)
    old = inspection.server.pin
    # Approving again adds to the keys, since VPNs and CDNs have several roots.
    same_kind = old is not None and old.entry.get("tls_pin") == entry.get("tls_pin")
    kept = inspection.server.tls_at(inspection.origin) if same_kind else ()
    return Pin(
        level=level,
        entry=entry,
        origin=inspection.origin,
        launch=inspection.launch,
        tls=tuple(dict.fromkeys(kept + inspection.tls)),
        code=inspection.code.tree,
        permissions=inspection.permissions,
        locked_at=inspection.code.locked_at,
        definitions=dict(sorted(approved.items())),
        approved_by=by,
        approved_at=time.time(),
    ).after(old)


def _reviewed(offered: Approved, old: Approved | None) -> Approved:
    definition = offered.definition
    if old and old.covers(offered.digest):
        before = old.listed_as(offered.digest).definition
        if permissions.hint(before, "openWorldHint") is True:
            definition = before  # It gives flow labels, yet is in no digest or diff.
    return Approved(definition, offered.digest, conditional=offered.conditional)


def _record(inspection: Inspection, place: str, pin: Pin) -> LastListing:
    server, live = inspection.server, inspection.listings[place]
    reviewed: tuple[LastListing, ...] = ()
    if place == server.credential_owner(inspection.user) and inspection.declared.wrapped:
        # This record stands for all the review's listings, so it names whatever stays held.
        left = {
            key: it.definition
            for key, offered in inspection.offered.items()
            for it in offered.versions
            if not (
                it.conditional
                or (key in pin.definitions and pin.definitions[key].covers(it.digest))
            )
        }
        live = replace(live, definitions=live.definitions | left)
        reviewed = tuple(observing.as_listed_to(server, *it, pin) for it in inspection.as_editors)
    seen = replace(observing.observe(server, live, pin), reviewed=reviewed)
    if (before := server.seen.get(place)) is None:
        return seen
    same = before.digests == seen.digests
    return replace(seen, client=before.client, process=before.process if same else "")
