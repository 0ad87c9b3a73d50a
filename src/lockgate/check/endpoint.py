"""Bare HTTP requests to a server, for what a well-behaved connection would never send or see.

They only ever open a conversation (server/discover, initialize or the SSE stream), and any session
that this starts is ended again.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Literal, NamedTuple

from lockgate.check.rules import Finding
from lockgate.config.limits import Limits
from lockgate.model.server import Handshake
from lockgate.net.client import Client
from lockgate.protocol import headers as mirrored
from lockgate.protocol import messages, versions, wire
from lockgate.protocol.errors import ServerError
from lockgate.protocol.identity import IMPLEMENTATION
from lockgate.upstream.handshake import modern_meta

Opening = Literal["discover", "initialize", "stream"]
OPENINGS: tuple[Opening, ...] = ("discover", "initialize", "stream")
FOREIGN_ORIGIN = "https://lockgate-check.invalid"

_POST = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
_DISCOVER = {"_meta": modern_meta({})}
_INITIALIZE = {
    "protocolVersion": versions.LEGACY[0],
    "capabilities": {},
    "clientInfo": IMPLEMENTATION,
}
_MISMATCHES = {
    "names another method in Mcp-Method": {"Mcp-Method": "tools/list"},
    "lacks Mcp-Method": {"Mcp-Method": ""},
    # Not a legacy version, for which a server of both eras may go by that era's rules.
    "names another version in MCP-Protocol-Version": {"MCP-Protocol-Version": "2099-01-01"},
}


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]

    @property
    def served(self) -> bool:
        return 200 <= self.status < 300


class Endpoint:
    def __init__(self, client: Client, url: str, limits: Limits) -> None:
        self.client = client
        self.url = url
        self.limits = limits

    async def probe(self, opening: Opening, headers: Mapping[str, str]) -> Answer:
        """Send one opening request. A header given as "" is left out."""
        method, sent, body = _request(opening)
        sent = {name: value for name, value in (sent | dict(headers)).items() if value}
        try:
            async with asyncio.timeout(self.limits.handshake_seconds):
                response = await self.client.request(method, self.url, sent, body, safe=True)
        except TimeoutError:
            raise ServerError("timeout", "The server does not answer") from None
        response.close()
        if session := response.headers.get("mcp-session-id"):
            await self._end_session({**headers, "Mcp-Session-Id": session})
        return Answer(response.status, response.headers)

    async def _end_session(self, headers: Mapping[str, str]) -> None:
        size, seconds = self.limits.manifest_bytes, self.limits.manifest_seconds
        with contextlib.suppress(ServerError):
            await self.client.fetch("DELETE", self.url, headers, max_bytes=size, seconds=seconds)


async def check_guards(
    endpoint: Endpoint, handshake: Handshake, credentials: Mapping[str, str]
) -> AsyncIterator[Finding]:
    """Each request here differs in one header from one that the server has served."""
    opening: Opening = "initialize" if handshake.legacy else "discover"
    if handshake.transport == "sse":
        opening = "stream"
    trials = {"origin-unchecked": {f"comes from {FOREIGN_ORIGIN}": {"Origin": FOREIGN_ORIGIN}}}
    if not handshake.legacy:
        trials["header-mismatch"] = _MISMATCHES
    for rule, faults in trials.items():
        for fault, headers in faults.items():
            with contextlib.suppress(ServerError):  # Closing the connection is a refusal too.
                answer = await endpoint.probe(opening, {**credentials, **headers})
                if answer.served or answer.status >= 500:
                    yield Finding(rule, f"A request that {fault} gets HTTP {answer.status}")


def _request(opening: Opening) -> tuple[str, dict[str, str], bytes]:
    if opening == "stream":
        return "GET", {"Accept": "text/event-stream"}, b""
    if opening == "initialize":
        return "POST", _POST, wire.dumps(messages.request(1, "initialize", _INITIALIZE))
    headers = _POST | mirrored.standard(versions.MODERN, "server/discover", _DISCOVER)
    return "POST", headers, wire.dumps(messages.request(1, "server/discover", _DISCOVER))
