"""The MCP endpoint: Streamable HTTP for clients of both eras.

A request is identified before its body is read. It is legacy if it is an initialize or names a
session, unless its `_meta` names a version. Answers and cancellations are never refused for load,
since they reduce it. Closing a response cancels a modern request. A legacy one continues, as its
versions require, until it ends or is cancelled by its id.
"""

import asyncio
import functools
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from lockgate.gateway import asgi, batches, dialect, legacy, modern, resuming
from lockgate.gateway.common import Outgoing, overloaded, problem_of, read_request, refusal, stopped
from lockgate.gateway.dialect import Session
from lockgate.gateway.identify import Identifier
from lockgate.gateway.reply import Replies, Reply
from lockgate.gateway.sessions import Sessions
from lockgate.gateway.streams import Streams
from lockgate.host.core import Core
from lockgate.host.request import Request
from lockgate.host.users import blocked_error
from lockgate.model.caller import Caller
from lockgate.net.flight import Share
from lockgate.net.polling import wait_while
from lockgate.protocol import errors, messages, versions, wire
from lockgate.protocol.errors import INVALID_REQUEST, RpcError
from lockgate.protocol.messages import RequestId
from lockgate.protocol.wire import Json, Trace

METHODS = "POST, GET, DELETE"
_JSON = "application/json"
_SESSION = "mcp-session-id"
_VERSION = "mcp-protocol-version"
_MODERN_STATUS = {
    errors.METHOD_NOT_FOUND: 404,
    errors.HEADER_MISMATCH: 400,
    errors.MISSING_CAPABILITY: 400,
    errors.UNSUPPORTED_VERSION: 400,
}


@dataclass(slots=True)
class _HttpExchange:
    """One HTTP request, and what is known of it so far."""

    headers: dict[str, str]
    agent: str | None
    reply: Reply
    caller: Caller = field(init=False)
    id: RequestId | None = None
    batch: batches.Batch | None = None
    era: str | None = None  # Set once the request is known to be well formed.


class Endpoint:
    def __init__(self, core: Core, identifier: Identifier, trace: Trace | None) -> None:
        self.replies = Replies()
        self.streams = Streams(core)
        self.sessions = Sessions(core, self.streams.wake)
        self._core = core
        self._loop = asyncio.get_running_loop()
        self._identifier = identifier
        self._trace = trace
        self._encode: Callable[[Outgoing], bytes] = self._traced if trace else wire.encode
        core.runtime.users.cut_off.connect(self._cut_off)

    async def serve(
        self,
        verb: str,
        headers: dict[str, str],
        agent: str | None,
        receive: asgi.Receive,
        send: asgi.Send,
        response_headers: dict[str, str],
        peer: str = "",
    ) -> None:
        runtime, task = self._core.runtime, asyncio.current_task(self._loop)
        reply = Reply(receive, send, runtime.limits, response_headers, self._encode, task)
        http = _HttpExchange(headers, agent, reply)
        self.replies.add(reply)
        try:
            with Share(runtime.flight) as share:
                try:
                    http.caller = caller = await self._identifier.identify(headers, agent, peer)
                    reply.user, share.user = caller.user, caller.who
                    accepted = headers.get("accept", "*/*")
                    reply.may_stream = "text/event-stream" in accepted or "*/*" in accepted
                    work = self._post(http) if verb == "POST" else self._get_or_delete(verb, http)
                    status, message = await work
                    await runtime.turns.step()
                except asyncio.CancelledError:
                    if not reply.uncancel():
                        raise
                    status, message = self._failure(http, reply.problem)
                except Exception as error:
                    status, message = self._failure(http, problem_of(error))
                await reply.finish(status, message)
        finally:
            self.replies.remove(reply)

    async def drain(self) -> None:
        """End the streams, and give every other request `drain_seconds` to finish."""
        self.streams.drain()
        limits = self._core.config.limits
        await wait_while(lambda: self.replies.all, limits.drain_seconds)
        for reply in self.replies.all:
            reply.abort(stopped())
        await wait_while(lambda: self.replies.all, limits.stop_seconds)

    def close(self) -> None:
        for reply in self.replies.all:
            reply.abort(stopped())
        self.sessions.close()

    def _cut_off(self, user: str, _tasks: object) -> None:
        for reply in self.replies.all:
            if reply.user == user:
                reply.abort(blocked_error())

    async def _get_or_delete(self, verb: str, http: _HttpExchange) -> tuple[int, Outgoing | None]:
        headers = http.headers
        await http.reply.body(headers.get("content-length", ""))
        if verb not in ("GET", "DELETE") or _SESSION not in headers:
            problem = "Send MCP requests by POST. GET and DELETE need an Mcp-Session-Id."
            raise refusal(405, "method_not_allowed", problem, Allow=METHODS)
        session = await self._session(http)
        if verb == "GET":
            _need_stream(http)
            if last_event := headers.get("last-event-id"):
                return _resume(http.reply, last_event)
            await self._get(http, session)
            return 200, None
        await self.sessions.end(session.id)
        return 200, None

    async def _post(self, http: _HttpExchange) -> tuple[int, Outgoing | None]:
        headers, limits = http.headers, self._core.runtime.limits
        if (body := http.reply.small_body()) is None:
            body = await http.reply.body(headers.get("content-length", ""))
        media = headers.get("content-type", "")
        if media != _JSON and media.partition(";")[0].strip().lower() != _JSON:
            raise refusal(415, "not_json", "The Content-Type must be application/json")
        wire.require_utf8(body)
        message = await read_request(body, limits)
        del body  # It may be large, and the call long.
        if self._trace:
            self._trace("client ->", self._core.runtime.masker.value(message))
        if type(message) is list:
            return await self._batch(http, message)
        http.id = id = messages.id_of(message)
        kind = messages.kind(message)
        if kind != "request" or id is None:
            if kind == "response" or _SESSION in headers:
                await self.sessions.deliver((await self._session(http)).id, message)
            return 202, None
        if len(self.replies.all) - self.streams.count > limits.calls_in_flight:
            raise overloaded(f"{limits.calls_in_flight} requests at once")
        method, params = message["method"], message.get("params") or {}
        if modern.is_modern(params) or not (
            method == "initialize"
            or _SESSION in headers
            or headers.get(_VERSION) in versions.LEGACY
        ):
            result = await self._modern(http, id, method, params)
        else:
            result = await self._legacy(http, id, method, params)
        return 200, messages.result(id, result)

    def _modern(
        self, http: _HttpExchange, id: RequestId, method: str, params: Json
    ) -> Awaitable[Json]:
        request = modern.request_of(http.caller, method, params, http.reply.emit, http.headers)
        http.era = "modern"
        if method == modern.LISTEN:
            return self._listen(http, id, request)
        return modern.answer(self._core, request)

    async def _listen(self, http: _HttpExchange, id: RequestId, request: Request) -> Json:
        _need_stream(http)
        with self.streams.open() as stream:

            def until() -> Awaitable[None]:
                return stream.wait_while(lambda: self._same_caller(http))

            return await modern.listen(self._core, id, request, http.reply.emit, until)

    async def _legacy(self, http: _HttpExchange, id: RequestId, method: str, params: Json) -> Json:
        caller, reply = http.caller, http.reply
        reply.outlives_client = True
        if method == "initialize":
            http.era, reply.may_stream = "legacy", False  # Its headers must wait for the session.
            wanted = dialect.open_session(params, self._core.config.limits.session_bytes)
            hello = await legacy.greet(self._core, caller, wanted)
            reply.headers["Mcp-Session-Id"] = (await self.sessions.open(caller, wanted)).id
            return hello
        session = await self._session(http)
        http.era = "legacy"
        if reply.may_stream and method == "tools/call" and session.version >= "2025-11-25":
            reply.opening, reply.closing = resuming.opening(id), resuming.closing(id)
        forget = self.sessions.pending.track(session.id, id, reply.abort)
        try:
            return await self._in_session(http, session, method, params)
        finally:
            forget()

    async def _batch(self, http: _HttpExchange, members: list[Any]) -> tuple[int, Outgoing | None]:
        if _SESSION not in http.headers:
            raise batches.not_served()
        http.reply.outlives_client = True
        session, limit = await self._session(http), self._core.config.limits.calls_in_flight
        batch = batches.Batch(members, session, limit)
        for message in batch.others:
            await self.sessions.deliver(session.id, message)
        if not batch.requests:
            return (400, refusals) if (refusals := batch.responses()) else (202, None)
        http.batch, answer = batch, functools.partial(self._in_session, http, session)
        await batch.start(self.sessions.pending, answer)
        return (200, responses) if (responses := batch.responses()) else self._failure(http, None)

    async def _in_session(
        self, http: _HttpExchange, session: Session, method: str, params: Json
    ) -> Json:
        core, pending, reply = self._core, self.sessions.pending, http.reply
        if method in dialect.AMENDING:
            size = core.config.limits.session_bytes
            session = await self.sessions.amend(
                session.id, lambda it: dialect.amend_session(it, method, params, size)
            )
            for stream in self.streams.of(session.id):  # Other replicas follow a moment later.
                if stream.changes:
                    await stream.changes.follow(session.uris)
            return {}
        if not reply.may_stream:
            session = replace(session, capabilities={})  # There is no way to ask it anything.

        def emit(message: Json) -> None:
            reply.emit(message)
            if reply.client_disconnected and "id" in message:  # A question that nobody will see.
                gone = RpcError(errors.INTERNAL_ERROR, "it no longer reads the response")
                pending.receive(session.id, messages.error(message["id"], gone))

        return await legacy.answer(core, pending, http.caller, session, method, params, emit)

    async def _get(self, http: _HttpExchange, session: Session) -> None:
        name = secrets.token_urlsafe(12)
        changes = legacy.Changes(self._core, http.caller, http.reply.emit)

        async def current() -> bool:
            latest = await self.sessions.find(http.caller, session.id)
            await changes.follow(latest.uris)
            return latest.stream == name and await self._same_caller(http)

        with self.streams.open(session.id) as stream:
            session = await self.sessions.amend(session.id, lambda it: replace(it, stream=name))
            stream.changes = changes
            try:
                await changes.follow(session.uris)
                http.reply.stream().write(b": open\n\n")
                await stream.wait_while(current)
            finally:
                await changes.close()

    async def _session(self, http: _HttpExchange) -> Session:
        if (version := http.headers.get(_VERSION)) is not None and version not in versions.ALL:
            raise modern.unsupported(version)
        if (id := http.headers.get(_SESSION)) is None:
            raise RpcError(
                INVALID_REQUEST, "The Mcp-Session-Id header is missing: initialize first"
            )
        return await self.sessions.find(http.caller, id)

    async def _same_caller(self, http: _HttpExchange) -> bool:
        return await self._identifier.identify(http.headers, http.agent) == http.caller

    def _failure(
        self, http: _HttpExchange, problem: RpcError | None
    ) -> tuple[int, Outgoing | None]:
        """Without a problem, the request was cancelled by its client."""
        if http.batch and (responses := http.batch.responses(problem)):
            return 200, responses
        if problem is None:
            http.reply.unanswered()
            return 200, None
        status = problem.status
        if status is None:
            # To a legacy client a 400 or a 404 would mean that its session is gone.
            status = 400 if http.era is None else 200
            if http.era == "modern":
                status = _MODERN_STATUS.get(problem.code, 200)
        http.reply.headers.update(problem.headers)
        if status == 403 and type(problem.data) is dict and "scopes" in problem.data:
            challenge = self._identifier.scope_challenge(problem.data["scopes"], http.agent)
            http.reply.headers.update(challenge)
        return status, messages.error(http.id, problem)

    def _traced(self, message: Outgoing) -> bytes:
        if self._trace:
            self._trace("client <-", self._core.runtime.masker.value(message))
        return wire.encode(message)


def _need_stream(http: _HttpExchange) -> None:
    if not http.reply.may_stream:
        raise refusal(406, "not_acceptable", "The Accept header must list text/event-stream")


def _resume(reply: Reply, last_event: str) -> tuple[int, Json | None]:
    if (id := resuming.unanswered(last_event)) is None:
        return 204, None  # How an event stream says "do not reconnect".
    reply.closing = resuming.closing(id)
    reply.stream()
    return 200, resuming.lost(id)
