"""The MCP endpoint: Streamable HTTP for clients of both eras.

A request is identified before its body is read. It is legacy if it is an initialize or names a
session, unless its `_meta` names a version. Answers and cancellations are never turned away for
load, since they are what frees it.
"""

import asyncio
import codecs
import secrets
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from lockgate.gateway import asgi, dialect, legacy, modern, resuming
from lockgate.gateway.common import Trace, overloaded, problem_of, refusal, stopped
from lockgate.gateway.dialect import Session
from lockgate.gateway.identify import Identifier
from lockgate.gateway.reply import Replies, Reply
from lockgate.gateway.sessions import Sessions
from lockgate.gateway.streams import Streams
from lockgate.host.core import Core
from lockgate.model.caller import Caller
from lockgate.protocol import errors, messages, versions, wire
from lockgate.protocol.errors import INVALID_REQUEST, RpcError
from lockgate.protocol.messages import RequestId
from lockgate.protocol.wire import Json

METHODS = "POST, GET, DELETE"
_SESSION = "mcp-session-id"
_VERSION = "mcp-protocol-version"
_MODERN_STATUS = {
    errors.METHOD_NOT_FOUND: 404,
    errors.HEADER_MISMATCH: 400,
    errors.MISSING_CAPABILITY: 400,
    errors.UNSUPPORTED_VERSION: 400,
}


class _Visit:
    """One HTTP request, and what is known of it so far."""

    caller: Caller
    id: RequestId | None = None
    era: str | None = None  # Set once the request is known to be well formed.

    def __init__(self, headers: dict[str, str], agent: str | None, reply: Reply) -> None:
        self.headers = headers
        self.agent = agent
        self.reply = reply


class Endpoint:
    def __init__(self, core: Core, identifier: Identifier, trace: Trace | None) -> None:
        self.replies = Replies()
        self.streams = Streams(core)
        self.sessions = Sessions(core, self.streams.wake)
        self._core = core
        self._identifier = identifier
        self._trace = trace
        self._encode: Callable[[Json], bytes] = self._traced if trace else wire.dumps

    async def serve(
        self,
        verb: str,
        headers: dict[str, str],
        agent: str | None,
        receive: asgi.Receive,
        send: asgi.Send,
        response_headers: dict[str, str],
    ) -> None:
        reply = Reply(receive, send, self._core.config.limits, response_headers, self._encode)
        visit = _Visit(headers, agent, reply)
        self.replies.add(reply)
        try:
            try:
                visit.caller = await self._identifier.identify(headers, agent)
                body = await reply.body(headers.get("content-length", ""))
                status, message = await self._route(verb, visit, body)
            except asyncio.CancelledError:
                task = asyncio.current_task()
                if not (reply.aborted and task) or task.uncancel():
                    raise
                if reply.problem is None:  # Cancelled by the client, which gets no answer.
                    reply.opening = b""
                    reply.stream()
                status, message = (
                    self._failure(visit, reply.problem) if reply.problem else (0, None)
                )
            except Exception as error:
                status, message = self._failure(visit, problem_of(error))
            await reply.finish(status, message)
        finally:
            self.replies.remove(reply)

    async def drain(self) -> None:
        """End the streams, and give every other request `drain_seconds` to finish."""
        self.streams.drain()
        limits = self._core.config.limits
        await self._until_idle(limits.drain_seconds)
        for reply in self.replies.all:
            reply.abort(stopped())
        await self._until_idle(limits.stop_seconds)

    def close(self) -> None:
        for reply in self.replies.all:
            reply.abort(stopped())
        self.sessions.close()

    async def _until_idle(self, seconds: float) -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + seconds
        while self.replies.all and clock() < deadline:
            await asyncio.sleep(0.02)

    async def _route(self, verb: str, visit: _Visit, body: bytes) -> tuple[int, Json | None]:
        headers = visit.headers
        accepted = headers.get("accept", "*/*")
        visit.reply.may_stream = "text/event-stream" in accepted or "*/*" in accepted
        if verb == "POST":
            return await self._post(visit, body)
        if verb not in ("GET", "DELETE") or _SESSION not in headers:
            problem = "Send MCP requests by POST. GET and DELETE need an Mcp-Session-Id."
            raise refusal(405, "method_not_allowed", problem, Allow=METHODS)
        session = await self._session(visit)
        if verb == "GET":
            _need_stream(visit)
            if last_event := headers.get("last-event-id"):
                return _resume(visit.reply, last_event)
            await self._get(visit, session)
            return 200, None
        await self.sessions.end(session.id)
        return 200, None

    async def _post(self, visit: _Visit, body: bytes) -> tuple[int, Json | None]:
        headers, limits = visit.headers, self._core.config.limits
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise refusal(415, "not_json", "The Content-Type must be application/json")
        message = wire.loads(body.removeprefix(codecs.BOM_UTF8), limits.json_depth)
        visit.id = id = messages.id_of(message)
        kind = messages.kind(message)
        if self._trace:
            self._trace("client ->", self._core.masker.value(message))
        if kind != "request" or id is None:
            if kind == "response" or _SESSION in headers:
                await self.sessions.deliver((await self._session(visit)).id, message)
            return 202, None
        if len(self.replies.all) - self.streams.count > limits.calls_in_flight:
            raise overloaded(f"{limits.calls_in_flight} requests at once")
        method, params = message["method"], message.get("params") or {}
        if modern.is_modern(params) or not (
            method == "initialize"
            or _SESSION in headers
            or headers.get(_VERSION) in versions.LEGACY
        ):
            result = await self._modern(visit, id, method, params)
        else:
            result = await self._legacy(visit, id, method, params)
        return 200, messages.result(id, result)

    async def _modern(self, visit: _Visit, id: RequestId, method: str, params: Json) -> Json:
        emit = visit.reply.emit
        request = modern.request_of(visit.caller, method, params, emit, visit.headers)
        visit.era = "modern"
        if method != modern.LISTEN:
            return modern.signed(await self._core.handle(request))
        _need_stream(visit)
        with self.streams.hold() as held:

            def until() -> Awaitable[None]:
                return held.during(lambda: self._same_caller(visit))

            return modern.signed(await modern.listen(self._core, id, request, emit, until))

    async def _legacy(self, visit: _Visit, id: RequestId, method: str, params: Json) -> Json:
        caller, reply, size = visit.caller, visit.reply, self._core.config.limits.session_bytes
        if method == "initialize":
            visit.era, reply.may_stream = "legacy", False  # Its headers must wait for the session.
            wanted = dialect.opened(params, size)
            hello = await legacy.greet(self._core, caller, wanted)
            reply.headers["Mcp-Session-Id"] = (await self.sessions.open(caller, wanted)).id
            return hello
        session = await self._session(visit)
        visit.era = "legacy"
        if method in dialect.AMENDING:
            session = await self.sessions.amend(
                session.id, lambda it: dialect.amended(it, method, params, size)
            )
            for held in self.streams.of(session.id):  # Others' replicas follow a moment later.
                if held.changes:
                    await held.changes.follow(session.uris)
            return {}
        if not reply.may_stream:
            session = replace(session, capabilities={})  # There is no way to ask it anything.
        elif method == "tools/call" and session.version >= "2025-11-25":
            reply.opening, reply.closing = resuming.opening(id), resuming.closing(id)
        pending = self.sessions.pending
        forget = pending.track(session.id, id, reply.abort)
        try:
            return await legacy.answer(
                self._core, pending, caller, session, method, params, reply.emit
            )
        finally:
            forget()

    async def _get(self, visit: _Visit, session: Session) -> None:
        name = secrets.token_urlsafe(12)
        changes = legacy.Changes(self._core, visit.caller, visit.reply.emit)

        async def current() -> bool:
            latest = await self.sessions.find(visit.caller, session.id)
            await changes.follow(latest.uris)
            return latest.stream == name and await self._same_caller(visit)

        with self.streams.hold(session.id) as held:
            session = await self.sessions.amend(session.id, lambda it: replace(it, stream=name))
            held.changes = changes
            try:
                await changes.follow(session.uris)
                visit.reply.stream().write(b": open\n\n")
                await held.during(current)
            finally:
                await changes.close()

    async def _session(self, visit: _Visit) -> Session:
        if (version := visit.headers.get(_VERSION)) is not None and version not in versions.ALL:
            raise modern.unsupported(version)
        if (id := visit.headers.get(_SESSION)) is None:
            raise RpcError(
                INVALID_REQUEST, "The Mcp-Session-Id header is missing: initialize first"
            )
        return await self.sessions.find(visit.caller, id)

    async def _same_caller(self, visit: _Visit) -> bool:
        return await self._identifier.identify(visit.headers, visit.agent) == visit.caller

    def _failure(self, visit: _Visit, problem: RpcError) -> tuple[int, Json]:
        status = problem.status
        if status is None:
            # To a legacy client a 400 or a 404 would mean that its session is gone.
            status = 400 if visit.era is None else 200
            if visit.era == "modern":
                status = _MODERN_STATUS.get(problem.code, 200)
        visit.reply.headers.update(problem.headers)
        if status == 403 and type(problem.data) is dict and "scopes" in problem.data:
            challenge = self._identifier.scope_challenge(problem.data["scopes"], visit.agent)
            visit.reply.headers.update(challenge)
        return status, messages.error(visit.id, problem)

    def _traced(self, message: Json) -> bytes:
        if self._trace:
            self._trace("client <-", self._core.masker.value(message))
        return wire.dumps(message)


def _need_stream(visit: _Visit) -> None:
    if not visit.reply.may_stream:
        raise refusal(406, "not_acceptable", "The Accept header must list text/event-stream")


def _resume(reply: Reply, last_event: str) -> tuple[int, Json | None]:
    if (id := resuming.unanswered(last_event)) is None:
        return 204, None  # How an event stream says "do not reconnect".
    reply.closing = resuming.closing(id)
    reply.stream()
    return 200, resuming.lost(id)
