"""What a wrapped server will list to a new kind of client, where its review has shown that.

A review lists as several clients. If a narrower and a wider one got the same, so does any client
in between. The server's own listing replaces the expected one as soon as it arrives.
"""

from collections.abc import Sequence
from typing import Any

from lockgate.host.inventory.records import LastListing
from lockgate.host.inventory.server import Server
from lockgate.model.caller import LOCAL_USER
from lockgate.protocol import versions
from lockgate.protocol.wire import Json
from lockgate.upstream.peer import Hello


def expected(server: Server, hello: Hello) -> LastListing | None:
    """None if the client has to wait for the server."""
    record = server.seen.get(server.credential_owner(LOCAL_USER))
    if record is None or not _is_current(server, record.reviewed):
        return None
    answers = {it.handshake.version for it in record.reviewed if hello.version in _asked(it)}
    same_era = [it for it in record.reviewed if it.handshake.version in answers]
    if len(answers) > 1 or any(it.handshake.tentative for it in same_era):
        return None
    return between(same_era, hello.capabilities)


def between(listings: Sequence[LastListing], capabilities: Json) -> LastListing | None:
    """What a client with these capabilities gets, if these listings of one era show it."""
    tried = [(it.client.capabilities, it) for it in listings if it.client]
    wider = [_offer(it) for theirs, it in tried if _is_no_wider(capabilities, theirs)]
    narrower = (it for theirs, it in tried if _is_no_wider(theirs, capabilities))
    return next((it for it in narrower if _offer(it) in wider), None)


def _is_current(server: Server, reviewed: tuple[LastListing, ...]) -> bool:
    """False once the server was seen to list anything that the review did not."""
    listed = {pair for it in reviewed for pair in it.digests.items()}
    pinned = {
        (key, version.digest)
        for key, it in server.approved.items()
        for version in it.versions
        if not key.startswith("page:")
    }
    return listed == pinned and not server.held()


def _asked(listing: LastListing) -> set[str]:
    assert listing.client
    fell_back = listing.handshake.legacy and not listing.client.legacy
    return {listing.client.version, versions.LEGACY[0]} if fell_back else {listing.client.version}


def _offer(listing: LastListing) -> object:
    return listing.handshake, list(listing.digests.items()), listing.broken


def _is_no_wider(one: Json, other: Json) -> bool:
    """Whether a server reads them as the specification does, or only looks for a key."""
    return _is_within(one, other) and _is_within(_spelled_out(one), _spelled_out(other))


def _spelled_out(capabilities: Json) -> Json:
    """The specification reads an empty `elicitation` as forms only."""
    bare = capabilities.get("elicitation") == {}
    return capabilities | {"elicitation": {"form": {}}} if bare else capabilities


def _is_within(declared: Any, widest: Any) -> bool:
    if type(declared) is not dict or type(widest) is not dict:
        return declared is False or bool(declared == widest)
    return all(key in widest and _is_within(it, widest[key]) for key, it in declared.items())
