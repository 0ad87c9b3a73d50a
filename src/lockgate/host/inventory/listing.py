"""Asking a connected server for everything that a pin covers."""

import asyncio

from msgspec import Struct
from msgspec.structs import replace

from lockgate.config.limits import Limits
from lockgate.model.entry import Entry
from lockgate.model.pin import INSTRUCTIONS, Definitions
from lockgate.model.server import Handshake
from lockgate.protocol.errors import RpcError, ServerError
from lockgate.protocol.wire import at
from lockgate.trust.definitions import KINDS, tool_names
from lockgate.upstream.connection import Connection, Listing

_PAUSE_SECONDS = 0.25


class LiveListing(Struct, frozen=True):
    """What a server says of itself now. Nothing here has been approved."""

    handshake: Handshake  # Without the instructions, which are a definition.
    chain: tuple[str, ...]
    definitions: Definitions
    broken: dict[str, str]  # Why each of these is left out of `definitions`.
    ttl_ms: int | None

    @property
    def tools(self) -> list[str]:
        return tool_names(self.definitions)


class _ListingError(ServerError):
    """The server is there, and answered a list request with an error or with no list."""


async def read(connection: Connection, entry: Entry, *, patient: bool = True) -> LiveListing:
    """If `patient`, a server that has just started and lists no tools gets a moment to add them."""
    announces = at(connection.handshake.capabilities, ("tools", "listChanged")) is True
    live = await _read(connection, entry)
    while patient and announces and not live.tools and connection.starting:
        await asyncio.sleep(_PAUSE_SECONDS)
        live = await _read(connection, entry)
    return live


async def _read(connection: Connection, entry: Entry) -> LiveListing:
    asking = [listed(connection, method) for method, _ in KINDS.values()]
    answers = await asyncio.gather(*asking, return_exceptions=True)  # Wait for all of them.
    definitions: Definitions = {}
    broken: dict[str, str] = {}
    listings = []
    for (kind, (_, field)), listing in zip(KINDS.items(), answers, strict=True):
        if isinstance(listing, _ListingError) and kind != "tool":
            broken[f"{kind}:*"] = listing.message  # Its tools can work all the same.
            continue
        if isinstance(listing, BaseException):
            raise listing
        listings.append(listing)
        for position, item in enumerate(listing.items, 1):
            name = item.get(field) if type(item) is dict else None
            if type(name) is not str or not name:
                broken[f"{kind}:#{position}"] = f"it has no {field}"
                continue
            if kind == "tool" and (own_words := entry.rule(name).description) is not None:
                item = {**item, "description": own_words}
            if definitions.setdefault(key := f"{kind}:{name}", item) != item:
                broken[key] = "it is listed twice, with different definitions"
    for key in broken:
        definitions.pop(key, None)
    if instructions := connection.handshake.instructions:
        definitions[INSTRUCTIONS] = {"instructions": instructions}
    ttl_ms = min((it.ttl_ms for it in listings if it.ttl_ms is not None), default=None)
    handshake = replace(connection.handshake, instructions=None)
    return LiveListing(handshake, connection.chain, definitions, broken, ttl_ms)


def lifetime(ttl_ms: int | None, otherwise: float, limits: Limits) -> float:
    """For how many seconds an answer is cached. A server's number may not fit a float."""
    asked = otherwise * 1000 if ttl_ms is None else ttl_ms
    return min(asked, limits.recheck_max_seconds * 1000) / 1000


async def listed(connection: Connection, method: str) -> Listing:
    try:
        return await connection.list_all(method)
    except RpcError as error:
        problem = f"The server answered {method} with error {error.code}: {error.message[:500]}"
        raise _ListingError("listing_failed", problem, stage="handshake").never_ran() from None
    except ServerError as error:
        if error.code != "bad_response":
            raise
        raise _ListingError(error.code, error.message, stage="handshake").never_ran() from None
