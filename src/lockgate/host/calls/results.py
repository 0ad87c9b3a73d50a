"""What is done to a server's result before a caller sees it."""

import logging
from dataclasses import dataclass
from typing import Any

from msgspec import Raw

from lockgate.host.addons.calls import CallHooks
from lockgate.host.calls import rounds
from lockgate.host.calls.call import Call
from lockgate.host.calls.schema_checks import TOO_COSTLY, SchemaChecks
from lockgate.host.connections.pooled import PooledConnection
from lockgate.host.inventory.catalog import Item
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.inventory.server import Server
from lockgate.host.request import SERVER_KEY, Request
from lockgate.host.resources.resources import Resources
from lockgate.host.runtime import Runtime
from lockgate.model.entry import QuestionKind
from lockgate.model.record import Record
from lockgate.net import flight
from lockgate.policy import forms, shaping
from lockgate.policy.schemas import TooCostly
from lockgate.protocol import questions
from lockgate.protocol.errors import MISSING_CAPABILITY, RpcError, ServerError
from lockgate.protocol.text import one_line
from lockgate.protocol.versions import SERVER_INFO_KEY
from lockgate.protocol.wire import Json, as_object

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Results:
    runtime: Runtime
    inventory: Inventory
    resources: Resources
    schema_checks: SchemaChecks

    async def complete(
        self,
        request: Request,
        server: Server,
        tool: Item | None,
        result: Json,
        record: Record,
        hooks: CallHooks | None,
    ) -> Json:
        """A finished result as its caller gets it, whether it came at once or from a task."""
        share, config = flight.current(), self.runtime.config
        # One search spares most results both maskings, the caller's and the log's.
        clean = not (share.size or hooks) and self.runtime.masker.is_clean(result)
        result = _without_our_keys(result) if clean else await share.work(self.cleaned, result)
        if tool and tool.approved.definition.get("outputSchema") is not None:
            await self._check_output(request, tool, result)
        self.resources.links.note(request.caller, server, result)
        if hooks:  # After the links are noted: one that an addon adds must open nothing.
            result = await hooks.result(result, self.cleaned)
        if config.settings.audit.results and clean:
            record.result = shaping.for_log(result, config.limits.audit_result_bytes)
        elif config.settings.audit.results:
            record.result = await share.work(self._for_log, result)
        if tool and self.inventory.catalog(request.caller).text_only:
            return await share.work(shaping.as_text, result, config.limits.result_text_bytes)
        return result

    def cleaned(self, result: Json) -> Json:
        """With secrets masked, and without the `_meta` keys that only Lockgate may set."""
        masked: Json = self.runtime.masker.result(_without_our_keys(result))
        if masked.get("isError") is True:
            said = masked.keys() & {"content", "structuredContent"}
            return masked | {name: self.runtime.masker.failed_result(masked[name]) for name in said}
        return masked

    def question(self, call: Call, pooled: PooledConnection, result: Json) -> Json:
        """A server's input_required, under a state of ours."""
        route, requests = call.route, result.get("inputRequests")
        check_questions(requests, call.request, route.permissions.may_ask)
        parked = pooled.connection.handshake.legacy and "requestState" in result
        sealed = rounds.ask(
            self.runtime,
            call,
            requests if call.catalog.verbatim else attributed(route.server, requests),
            sent=True,
            server_state=result.get("requestState"),
            replica=self.runtime.store.id if parked else "",
            connection_id=pooled.id if parked else "",
        )
        shown = self.cleaned(result | sealed)
        if call.catalog.verbatim:  # The editor names the server itself.
            return shown
        return shown | {"_meta": shown.get("_meta", {}) | {SERVER_KEY: route.server.name}}

    def _for_log(self, result: Json) -> str:
        size = self.runtime.limits.audit_result_bytes
        return shaping.for_log(self.runtime.masker.logged_result(result, size), size)

    async def _check_output(self, request: Request, item: Item, result: Json) -> None:
        """Warn once of results that break the output schema, or refuse them if it is strict."""
        if result.get("isError"):
            return
        strict = item.server.entry.strict_output
        # Each wrapped entry is a process, and a warning is not worth a validator in every one.
        if (item.output_warned or item.server.declared.wrapped) and not strict:
            return
        fault: str | None = "it has no structured content"
        try:
            if type(structured := result.get("structuredContent")) is Raw:
                raise TooCostly  # Nor is a warning worth decoding it.
            if structured is not None:
                schema = self.schema_checks.schema(item, "outputSchema")
                asker = request.caller.id, item.server.key
                fault = (
                    await self.schema_checks.fault(schema, structured, asker)
                    if strict
                    # A warning is not worth a process.
                    else await flight.current().work(schema.quick_fault, structured)
                )
        except TooCostly:
            if not strict:
                return
            problem = f"The call has run, but its result could not be checked: {TOO_COSTLY}"
            raise misbehaved("check_too_costly", problem) from None
        if fault is None:
            return
        problem = f"The result of {item.exported} does not fit its output schema: {fault}"
        if strict:
            raise misbehaved("invalid_output", problem)
        item.output_warned = True
        log.warning("%s", one_line(problem))


def _without_our_keys(result: Json) -> Json:
    if "_meta" not in result:
        return result
    result = dict(result)
    meta = as_object(result.pop("_meta")).items()
    if kept := {k: v for k, v in meta if k != SERVER_INFO_KEY and not k.startswith("lockgate/")}:
        result["_meta"] = kept
    return result


def attributed(server: Server, requests: Any) -> Any:
    """Forms that say who asks. To the client, every server is Lockgate."""
    if not requests:
        return requests
    return {
        key: asked | {"params": forms.labelled(server.name, asked["params"])}
        if asked["method"] == "elicitation/create" and type(asked.get("params")) is dict
        else asked
        for key, asked in requests.items()
    }


def check_questions(requests: Any, request: Request, may_ask: tuple[QuestionKind, ...]) -> None:
    """Refuse questions that this server may not ask, or that this client cannot answer."""
    if requests is not None and type(requests) is not dict:
        raise misbehaved("protocol_error", "The server's inputRequests is not an object")
    for asked in (requests or {}).values():
        method = asked.get("method") if type(asked) is dict else None
        kind = questions.CAPABILITY.get(method) if type(method) is str else None
        if type(method) is not str or kind is None:
            raise misbehaved("protocol_error", "The server asked a question of an unknown kind")
        if kind not in may_ask:
            error = misbehaved("question_not_allowed", f"The server asked for {kind}")
            error.remedy = f'To let it, trust it and add "{kind}" to its `may_ask`.'
            raise error
        params = as_object(asked.get("params"))
        if lacking := questions.lacking(request.capabilities, method, params):
            problem = f"The server needs {kind}, which this client does not offer"
            raise RpcError(MISSING_CAPABILITY, problem, {"requiredCapabilities": lacking})


def misbehaved(code: str, message: str) -> ServerError:
    return ServerError(code, message, stage="call")
