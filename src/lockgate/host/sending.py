"""Sending an admitted call, over a link that still lists the definition that was approved."""

from typing import TYPE_CHECKING

from lockgate.host.call import Call
from lockgate.host.link import Link
from lockgate.host.request import Notify, Request
from lockgate.host.server import Server
from lockgate.model.entry import Question
from lockgate.policy import standing
from lockgate.protocol import headers
from lockgate.protocol.errors import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    RpcError,
    ServerError,
)
from lockgate.protocol.wire import Json
from lockgate.upstream import Exchange

if TYPE_CHECKING:
    from lockgate.host.core import Core

NO_COMPLETIONS: Json = {"resultType": "complete", "completion": {"values": []}}


async def link_for(core: "Core", call: Call) -> Link:
    server, item = call.route.server, call.route.item
    if not call.round.link:
        link = await core.pool.get(server, call.request.caller.user)
    elif not server.usable:
        raise server.refusal()
    elif parked_on := core.pool.by_id(call.round.link):
        link = parked_on
    else:
        call.sent = True  # In an earlier round.
        problem = "The connection ended while the call waited for its answer"
        raise ServerError("disconnected", problem, stage="call", endpoint=server.endpoint)
    if item is None:
        return link
    if (listed := link.digests.get(item.key)) is None:
        problem = f"{server.name} no longer offers {item.exported or item.name}"
        raise RpcError(INVALID_PARAMS, problem, {"code": "unknown_name"})
    # The pin may have changed while the link was being made, by `changes = "accept"` for one.
    approved = server.approved.get(item.key)
    if approved is not item.approved and approved != item.approved:
        if approved and approved.digest == listed and approved.level != "denied":
            raise Outdated
        listed = None
    if listed != item.approved.digest:
        raise server.holding(item.exported or item.name, "has changed")
    return link


class Outdated(Exception):
    """A call was routed by a definition that a newer approved one has replaced since."""


async def send(core: "Core", call: Call, link: Link) -> tuple[Json, Link]:
    """The server's result, and the link that it came by."""
    try:
        return await _attempt(core, call, link), link
    except ServerError as error:
        again = error.interrupted and (call.route.standing.replay or not error.may_have_run)
        if not again or call.round.link:
            raise
        first = error
    try:
        link = await link_for(core, call)
        return await _attempt(core, call, link), link
    except Outdated:
        raise first from None
    except ServerError as error:
        error.may_have_run |= first.may_have_run
        raise


async def _attempt(core: "Core", call: Call, link: Link) -> Json:
    request, route, params = call.request, call.route, call.route.params
    if not route.server.usable:
        raise route.server.refusal()
    if call.round.state is not None:
        params = params | {"requestState": call.round.state}
    if (answers := call.answers) is not None:
        params = params | {"inputResponses": answers}
    carried = exchange(core, request, route.server, route.standing.may_ask)
    if request.method == "tools/call" and route.item and route.item.param_headers:
        carried.headers = headers.mirror(route.item.param_headers, call.arguments or {})
    call.sent = True
    if request.method == "resources/read":
        return await core.resources.read(call, link, params, carried)
    try:
        return await link.connection.request(request.method, params, carried)
    except RpcError as error:
        # Lockgate offers completions for all its servers, and this one has none.
        if request.method == "completion/complete" and error.code == METHOD_NOT_FOUND:
            return NO_COMPLETIONS
        raise


def exchange(
    core: "Core", request: Request, server: Server, may_ask: tuple[Question, ...]
) -> Exchange:
    return Exchange(
        caller=request.caller.id,
        capabilities=standing.narrowed(request.capabilities, may_ask),
        log_level=request.log_level,
        notify=request.notify and _masked(core, request.notify),
        seconds=server.declared.entry.timeout,
    )


def _masked(core: "Core", notify: Notify) -> Notify:
    return lambda method, params: notify(method, core.masker.value(params))
