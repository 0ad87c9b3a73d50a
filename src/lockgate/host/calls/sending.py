"""Sending an admitted call.

A call may wait minutes for a start or a sign-in, and then for the disk. So it is checked again
just before sending: its terms must be as they were when it was admitted, and its
connection must list the definition that was approved.
"""

import asyncio
import logging
import time
from dataclasses import dataclass

from lockgate.host.calls.call import Call, Outdated, Stage
from lockgate.host.calls.runs import Runs
from lockgate.host.connections import refused_files
from lockgate.host.connections.health import HealthMonitor
from lockgate.host.connections.pool import Pool
from lockgate.host.connections.pooled import PooledConnection
from lockgate.host.connections.preparer import Preparer
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.inventory.server import Server
from lockgate.host.request import Notify, Refusal, Request
from lockgate.host.resources.resources import Resources
from lockgate.host.runtime import Runtime
from lockgate.model.caller import LOCAL_USER
from lockgate.model.entry import QuestionKind
from lockgate.policy import permissions
from lockgate.protocol import headers
from lockgate.protocol.errors import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    LockgateError,
    RpcError,
    ServerError,
    TrustError,
)
from lockgate.protocol.text import one_line
from lockgate.protocol.wire import Json
from lockgate.upstream.call import RequestOptions

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
NO_COMPLETIONS: Json = {"resultType": "complete", "completion": {"values": []}}


@dataclass(eq=False)
class Sender:
    runtime: Runtime
    inventory: Inventory
    health: HealthMonitor
    preparer: Preparer
    pool: Pool
    resources: Resources
    runs: Runs

    async def connection_for(self, call: Call) -> PooledConnection:
        server, item, caller = call.route.server, call.route.item, call.request.caller
        if not call.round.connection_id:
            pooled = await self.pool.get(server, caller)
            if item and item.key not in pooled.digests:
                pooled = await self._await_definition(call, pooled, item.key)
        elif not server.usable:
            raise server.refusal()
        elif parked_on := self.pool.by_id(call.round.connection_id):
            pooled = parked_on
        else:
            call.stage = Stage.SENT  # In an earlier round.
            problem = "The connection ended while the call waited for its answer"
            raise ServerError("disconnected", problem, stage="call", endpoint=server.endpoint)
        self._confirm(call, pooled)
        return pooled

    async def send(self, call: Call, pooled: PooledConnection) -> tuple[Json, PooledConnection]:
        """The server's result, and the connection that it came by."""
        try:
            if pooled.confined:  # The editor's roots may call for another sandbox.
                await pooled.connection.settled()
            if pooled.retired or not pooled.fresh_until:
                pooled = await self.connection_for(call)
            self._confirm(call, pooled)
            try:
                result = await self._attempt(call, pooled)
            except ServerError as error:
                result, pooled = await self._replay(call, error)
        except (RpcError, ServerError) as error:
            if call.sent:
                await self._note_outcome(call, pooled, error)  # An error can carry data too.
            if isinstance(error, RpcError) and call.sent and _is_explained(call, pooled):
                note = await refused_files.of_error(call.route.server, error.message, [])
                error.message += f"\nLockgate: {note}" if note else ""
            raise
        call.stage = Stage.ANSWERED
        await self._note_outcome(call, pooled, None)
        if _is_explained(call, pooled):
            result = await refused_files.noted(call.route.server, call.arguments or {}, result)
        return result, pooled

    async def _await_definition(
        self, call: Call, pooled: PooledConnection, key: str
    ) -> PooledConnection:
        """Servers add tools while they start, and some never announce it."""
        server, caller = call.route.server, call.request.caller
        deadline = time.monotonic() + self.runtime.limits.listing_wait_seconds
        with self.pool.admitted(server, caller):
            while key not in pooled.digests and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
        return await self.pool.get(server, caller, recheck=key not in pooled.digests)

    async def _note_outcome(
        self, call: Call, pooled: PooledConnection, error: Exception | None
    ) -> None:
        """Record the server's health, and what the run has now read."""
        server = call.route.server
        if isinstance(error, ServerError):
            await self.health.call_failed(server, pooled.owner, error)
        else:
            await self.health.call_answered(server, pooled.owner)
        if labels := call.route.permissions.labels:
            await self.runs.label(call.run, labels, f"{call.route.name[:200]} on {server.name}")

    async def _replay(self, call: Call, first: ServerError) -> tuple[Json, PooledConnection]:
        """Send the call once more if that is safe, or else raise its first error."""
        again = first.interrupted and (call.route.permissions.replay or not first.may_have_run)
        if not again or call.round.connection_id:
            raise first
        call.stage = Stage.ADMITTED
        try:
            pooled = await self.connection_for(call)
            return await self._attempt(call, pooled), pooled
        except (RpcError, LockgateError) as error:
            answered = call.sent and isinstance(error, RpcError)
            if answered or call.route.permissions.read_only or not first.may_have_run:
                raise
            call.stage = Stage.SENT
            # That the call may have run matters more than why its replay failed.
            raise first from None

    def _confirm(self, call: Call, pooled: PooledConnection) -> None:
        server, item = call.route.server, call.route.item
        self.runtime.users.admit(call.request.caller.user)
        if not server.usable:
            raise server.refusal()
        catalog = self.inventory.catalog(call.request.caller)
        if catalog is not call.catalog and not catalog.agrees(call.catalog, server, item):
            raise Outdated
        if item is None or (listed := pooled.digests.get(item.key)) == item.approved.digest:
            return
        if listed is None:
            problem = f"{server.name} no longer offers {item.exported or item.name}"
            raise RpcError(INVALID_PARAMS, problem, {"code": "unknown_name"})
        raise server.holding(item.exported or item.name, "has changed")

    async def _attempt(self, call: Call, pooled: PooledConnection) -> Json:
        request, route, params = call.request, call.route, call.route.params
        if call.round.server_state is not None:
            params = params | {"requestState": call.round.server_state}
        if (answers := call.answers) is not None:
            params = params | {"inputResponses": answers}
        options = await options_for(
            self.runtime, request, route.server, route.permissions.may_ask, call.run.id
        )
        if request.method == "tools/call" and route.item and route.item.param_headers:
            options.headers = headers.mirror(route.item.param_headers, call.arguments or {})
        options.keep_raw = _is_only_passed_on(call)
        sent_at = time.monotonic()
        try:
            with self.pool.admitted(route.server, request.caller):
                call.stage = Stage.SENT
                if request.method == "resources/read":
                    result = await self.resources.read(
                        request, route.permissions, pooled, params, options
                    )
                else:
                    result = await pooled.connection.request(request.method, params, options)
        except ServerError as error:
            if route.server.entry.command and not route.server.peer:
                self._note_failure(pooled, error, sent_at)
            raise
        except TrustError as error:  # A new socket saw another certificate, and wrote nothing.
            call.stage = Stage.ADMITTED
            await self.preparer.failed(pooled, error)
            raise
        except Refusal:  # The page that was read is held.
            call.stage = Stage.ADMITTED
            raise
        except RpcError as error:
            # Lockgate offers completions for all its servers, and this one has none.
            if request.method == "completion/complete" and error.code == METHOD_NOT_FOUND:
                return NO_COMPLETIONS
            raise
        finally:
            pooled.used = time.monotonic()
        pooled.timeouts = 0
        return result

    def _note_failure(self, pooled: PooledConnection, error: ServerError, sent_at: float) -> None:
        """Give the operator a child's stderr, and see whether one that timed out has hung."""
        if error.code in ("timeout", "server_exited"):
            problem = one_line(self.runtime.masker.text(str(error)))
            log.warning("%s: %s", one_line(pooled.server.name), problem)
        if error.code == "timeout" and sent_at >= pooled.timed_out_at:
            pooled.timeouts, pooled.timed_out_at = pooled.timeouts + 1, time.monotonic()
            self.runtime.spawn(self._stop_if_hung(pooled))

    async def _stop_if_hung(self, pooled: PooledConnection) -> None:
        """The next call starts it again."""
        if not await pooled.connection.responds():
            log.warning("%s answers nothing, so it is stopped", one_line(pooled.server.name))
            self.pool.retire(pooled)
            await pooled.connection.close()
        elif pooled.timeouts >= self.runtime.limits.breaker_failures:
            log.warning("%s finishes no call, so it is stopped", one_line(pooled.server.name))
            self.pool.retire(pooled)


def _is_only_passed_on(call: Call) -> bool:
    """Whether a client gets its result, and Lockgate neither reshapes nor judges it."""
    request = call.request
    judged = call.hooks or call.route.server.entry.strict_output or call.catalog.text_only
    direct = request.via_editor and not call.round.connection_id  # Not by way of another replica.
    return direct and request.method == "tools/call" and not judged


def _is_explained(call: Call, pooled: PooledConnection) -> bool:
    """A note tells which files this computer has, so it is for its own user alone."""
    return pooled.confined and call.request.caller.who == LOCAL_USER


def exchange(
    runtime: Runtime, request: Request, server: Server, may_ask: tuple[QuestionKind, ...]
) -> RequestOptions:
    return RequestOptions(
        caller=request.caller.id,
        capabilities=permissions.narrowed(request.capabilities, may_ask),
        log_level=request.log_level,
        notify=request.notify and _masked(runtime, request.notify),
        seconds=server.declared.entry.timeout,
    )


async def options_for(
    runtime: Runtime, request: Request, server: Server, may_ask: tuple[QuestionKind, ...], run: str
) -> RequestOptions:
    """For a request that is made in the caller's name."""
    options = exchange(runtime, request, server, may_ask)
    if server.entry.forward_identity:
        options.identity = await runtime.forwarder.token(request.caller, run, server.located())
    return options


def _masked(runtime: Runtime, notify: Notify) -> Notify:
    return lambda method, params: notify(method, runtime.masker.value(params))
