"""The pages of MCP Apps, which are pinned like definitions.

1. A page is read for a review and whenever a caller reads it, and never just for a recheck.
2. Each read is compared with the pin. One that differs is held, and its caller gets nothing of it.
3. A tool may have been approved without its page: by an earlier release, or by `new_tools`. Then
   the first read serves as the pin, and is recorded.
"""

import asyncio
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from lockgate.audit import AuditLog
from lockgate.host.inventory.listing import LiveListing
from lockgate.host.inventory.records import LastListing
from lockgate.host.inventory.server import Server
from lockgate.model.pin import Definitions
from lockgate.model.record import Record
from lockgate.policy import apps
from lockgate.protocol.errors import RpcError, ServerError
from lockgate.protocol.wire import Json, as_object, at
from lockgate.store import Store, Table, Tx
from lockgate.trust import definitions
from lockgate.upstream.call import RequestOptions
from lockgate.upstream.connection import Connection

# The digest of a page that no pin covers, by "SERVER_KEY/MANIFEST_TIME/URI_DIGEST".
FIRST_READS = Table("first_page", str)
_AT_ONCE = 4


def key_of(uri: str) -> str:
    return f"page:{uri}"


def approved_uris(server: Server) -> list[str]:
    approved = server.approved.items()
    return apps.pages((key, one.definition) for key, it in approved for one in it.versions)


def offered(server: Server, capabilities: Json) -> Json:
    """Offering pages may change a server's tools, so offer them only if it was approved so."""
    return apps.offering(capabilities) if approved_uris(server) else capabilities


async def read_all(
    connection: Connection, tools: Definitions, resources: Iterable[Json], capabilities: Json
) -> Definitions:
    """The pages that these tools name. One that cannot be read is pinned as having no contents."""
    listed, turns = listed_ui(resources), asyncio.Semaphore(_AT_ONCE)

    async def read(uri: str) -> Json:
        try:
            async with turns:
                exchange = RequestOptions(capabilities=capabilities)
                result = await connection.request("resources/read", {"uri": uri}, exchange)
        except (RpcError, ServerError):
            return {"uri": uri, "unreadable": True}
        return apps.page(uri, result, listed.get(uri))

    found = await asyncio.gather(*map(read, apps.pages(tools.items())))
    return {key_of(it["uri"]): it for it in found}


def listed_ui(resources: Iterable[Json]) -> dict[str, object]:
    return {str(it.get("uri")): at(it, ("_meta", "ui")) for it in resources}


def are_pinned(server: Server) -> bool:
    return any(key.startswith("page:") for key in server.approved)


def carried_over(live: LiveListing, before: LastListing | None) -> LiveListing:
    """A recheck reads no page and lists no resource, so what was known of them is kept."""
    if before is None or not (before.held or before.broken):
        return live
    keys = map(key_of, apps.pages(live.definitions.items()))
    held = {key: before.held[key] for key in keys if key in before.held}
    unusable = {key: why for key, why in before.broken.items() if key.startswith("resource:")}
    return replace(live, definitions=held | live.definitions, broken=unusable | live.broken)


def as_listed(server: Server, resource: Json) -> Json:
    """A client may take a page's permissions from the list, so it is shown the approved ones."""
    approved = server.approved.get(key_of(resource["uri"]))
    listed = approved.definition.get("listed") if approved else None
    if approved is None or listed == at(resource, ("_meta", "ui")):
        return resource
    rest = {name: it for name, it in as_object(resource.get("_meta")).items() if name != "ui"}
    return resource | {"_meta": rest | ({"ui": listed} if listed else {})}


def settle(tx: Tx, server: Server, reviewed: Definitions, pinned: Mapping[str, object]) -> None:
    """After a review, a page that the person left out must not pass as a first read."""
    for key, definition in reviewed.items():
        if key.startswith("page:") and key not in pinned:
            tx.put(FIRST_READS, _place(server, definition["uri"]), "")


async def matches_first_read(store: Store, audit: AuditLog, server: Server, page: Json) -> bool:
    place, digest = _place(server, page["uri"]), definitions.digest(page)

    def claim(tx: Tx) -> None:
        if tx.get(FIRST_READS, place) is None:
            tx.put(FIRST_READS, place, digest)

    if (first := await store.get(FIRST_READS, place)) is None:
        detail = {key_of(page["uri"]): {"old": None, "new": page["sha256"]}}
        record = Record(kind="approval", server=server.name, outcome="accepted", detail=detail)
        await audit.commit(record, claim)
        first = await store.get(FIRST_READS, place)
    return first == digest


def _place(server: Server, uri: str) -> str:
    # A new signed manifest is a new release of the server, whose pages may differ.
    signature = server.pin.signature if server.pin else None
    issued = signature.issued_at if signature else ""
    return f"{server.key}/{issued}/{definitions.digest({'uri': uri})}"
