"""What a listing means beside a pin."""

from collections.abc import Iterable

from lockgate.host.inventory.listing import LiveListing
from lockgate.host.inventory.records import HEALTH, SEEN, LastListing
from lockgate.host.inventory.server import Server
from lockgate.model.pin import Definitions, Pin
from lockgate.policy import schemas
from lockgate.store import Tx
from lockgate.trust import definitions
from lockgate.upstream.peer import Hello


def observe(server: Server, live: LiveListing, pin: Pin | None) -> LastListing:
    """What is worth keeping of a listing, given the pin that it is compared with."""
    approved = pin.definitions if pin else {}
    digests = definitions.digests(live.definitions, approved)
    held: Definitions = {}
    broken = dict(live.broken)
    for key, definition in live.definitions.items():
        known = approved.get(key)
        if known and (known.covers(digests[key]) or known.level == "denied"):
            continue
        # An editor judges a wrapped server's schemas itself, as it did before.
        checked = key.startswith("tool:") and not server.declared.wrapped
        if checked and (problem := schemas.broken(definition)):
            broken[key] = problem
        else:
            held[key] = definition
    return LastListing(live.handshake, digests, held, broken)


def put_seen(tx: Tx, server: Server, owner: str, seen: LastListing) -> None:
    tx.put(SEEN, f"{server.key}/{owner}{server.profile}", seen)
    tx.delete(HEALTH, f"{server.key}/{owner}")


def other_tools(
    servers: Iterable[Server],
    server: Server,
    offered: Iterable[str] = (),
    beside: Iterable[str] = (),
) -> set[str]:
    """The tools of other servers, which this server's definitions have no reason to mention.

    `offered` are the keys of its definitions under review, whose names are its own too. `beside`
    are further keys of other servers.
    """
    theirs = {key for other in servers if other is not server for key in other.approved}
    own = server.approved.keys() | {key for seen in server.seen.values() for key in seen.digests}
    names = set(definitions.tool_names(theirs.union(beside) - own))
    return names - {definitions.split(key)[1] for key in offered}


def as_listed_to(server: Server, client: Hello, live: LiveListing, pin: Pin | None) -> LastListing:
    """As that client's connection would record it, which reads no page."""
    seen = observe(server, live, pin)
    digests = {key: it for key, it in seen.digests.items() if not key.startswith("page:")}
    return LastListing(seen.handshake, digests, broken=seen.broken, client=client)
