"""What is in service and what is not: for people, and for the model's `lockgate_status`."""

import time
from collections import Counter
from dataclasses import dataclass

import msgspec

from lockgate.host.connections.pool import Pool
from lockgate.host.inventory import confinement
from lockgate.host.inventory.catalog import Catalog
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.inventory.server import Server
from lockgate.host.pins import code
from lockgate.host.runtime import Runtime
from lockgate.model.caller import LOCAL_USER, Caller
from lockgate.model.server import ASK_ADMIN, Failure, public_endpoint
from lockgate.protocol.messages import tool_text
from lockgate.protocol.text import command
from lockgate.protocol.wire import Json

_LOCAL = Caller()
TOOL = {
    "title": "Lockgate status",
    "description": (
        "Some tools are held back or their server is down. Call this to learn what is missing"
        " and what the user can do about it."
    ),
    "inputSchema": {"type": "object", "properties": {}},
    "annotations": {"readOnlyHint": True, "openWorldHint": False},
}


@dataclass(eq=False)
class Status:
    runtime: Runtime
    inventory: Inventory
    pool: Pool

    def report(self, caller: Caller = _LOCAL) -> list[Json]:
        catalog = self.inventory.catalog(caller)
        tools = Counter(item.server for item in catalog.shown(catalog.tools.values(), caller))
        return [self._describe(catalog, it, caller, tools[it]) for it in catalog.servers]

    def _describe(self, catalog: Catalog, server: Server, caller: Caller, tools: int) -> Json:
        owner = server.credential_owner(caller.user)
        seen, health = server.listed_to(caller), server.health.get(owner)
        handshake = seen.handshake if seen else server.handshake
        may_fail = server.usable or server.state == "pending"  # A signed one is tried then too.
        failure = server.problem or (health.failure if health and may_fail else None)
        if failure is None and server.entry.enabled and server.state in ("pending", "changed"):
            failure = Failure.of(server.refusal())
        if failure is None and server.usable and server.waits_to_share:
            problem = "Its `per_user = false` is not approved, so each user has their own process"
            failure = Failure("sharing_unapproved", problem, "verify", remedy=server.how_to_approve)
        endpoint, locked = server.endpoint, code.state(server, self.runtime.limits)
        # Not the operator, and no admin of the console.
        if caller.agent and caller.who != LOCAL_USER:
            failure, endpoint = failure and failure.redacted(), public_endpoint(endpoint)
            locked = None
        cooling = health is not None and health.retry_at > time.time()
        # Behind `lockgate wrap`, each kind of client has a listing of its own.
        listings = (it for place, it in server.seen.items() if place.partition("\n")[0] == owner)
        broken = {key: why for it in listings for key, why in it.broken.items()}
        described = {
            "name": server.name,
            "source": server.declared.source,
            "scope": server.declared.scope,
            "endpoint": endpoint,
            "state": server.state,
            "health": self._health(server, caller, cooling),
            "transport": handshake and handshake.transport,
            "version": handshake and handshake.version,
            "capabilities": handshake and handshake.capabilities,
            "server_info": handshake and handshake.server_info,
            "publisher": server.pin and server.pin.signature and server.pin.signature.publisher,
            "code": msgspec.to_builtins(locked),
            "not_confined": locked and _not_confined(server),
            "tools": tools,
            "held": sorted(server.held_from(caller) if caller.agent else server.held()),
            "broken": broken | catalog.withheld(server),
            "unmatched": [msgspec.to_builtins(it.failure) for it in catalog.unmatched(server)],
            "failure": msgspec.to_builtins(failure),
            "retry_at": health.retry_at if health and cooling else None,
        }
        masked: Json = self.runtime.masker.value(described)
        return masked

    def _health(self, server: Server, caller: Caller, cooling: bool) -> str:
        if not server.entry.enabled or server.problem:
            return "disabled"
        if not server.usable:
            return "off"
        pooled = self.pool.of_user(server, caller)
        if pooled and not pooled.connected:
            return "starting"
        if health := server.health.get(server.credential_owner(caller.user)):
            waiting = health.failure.code == "needs_login"
            return "needs_login" if waiting else "unavailable" if cooling else "failing"
        return "connected" if pooled and pooled.alive else "ready"


def _not_confined(server: Server) -> str | None:
    """Why a locked package runs without the sandbox that it would have by default."""
    expected = server.usable and confinement.is_locked(server) and server.entry.sandbox
    if not expected:
        return None
    return confinement.why_not(server, True) or confinement.why_online(server)


def troubles(catalog: Catalog, caller: Caller) -> list[str]:
    """For a model to read, so these hold no word that a server wrote and nobody approved."""
    found = [f"{it.message}. {it.remedy}" for it in catalog.agent_faults]
    for server in catalog.servers:
        name, entry = server.name, server.entry
        unasked = server.state == "pending" and server.declared.discovered
        ignored = unasked or server.state == "denied" or not entry.enabled
        if ignored or not caller.holds(entry.caller_scopes):
            continue
        review, look = server.how_to_approve, f"Run `{command('status')}`."
        login = f"Run `{command('login', name)}`."
        if caller.who != LOCAL_USER:  # They have no shell on the gateway.
            review = look = ASK_ADMIN
            login = "Call one of its tools to sign in." if entry.per_user else ASK_ADMIN
        if server.problem:
            found.append(f"{name} is not set up ({server.problem.code}). {look}")
        elif server.state == "pending":
            found.append(f"{name} has not been approved. {review}")
        elif server.state == "changed":
            found.append(f"{name} has changed since it was approved. {review}")
        elif health := server.health.get(server.credential_owner(caller.user)):
            remedy = login if health.failure.code == "needs_login" else look
            found.append(f"{name} is down ({health.failure.code}). {remedy}")
        if any(it.blocks for it in catalog.unmatched(server)):
            found.append(f"{name}: a rule matches no tool, so tools are blocked. {look}")
        if server.usable and (held := server.held_from(caller)):
            what = "1 definition is" if len(held) == 1 else f"{len(held)} definitions are"
            found.append(f"{name}: {what} new or changed, and held back. {review}")
    return found


def answer(catalog: Catalog, caller: Caller) -> Json:
    lines = troubles(catalog, caller)
    if lines and caller.who == LOCAL_USER:
        lines.append("These commands are for the user to run, after they have looked.")
    return tool_text("\n".join(lines) or "Nothing is held back or down.")
