"""What each message from a server means for the calls in flight.

Nothing that a server sends raises here. What is not JSON-RPC is skipped, and an answer that cannot
be read fails its own call and no other. A large answer goes to its call unread, so that the work on
it holds up no other.
"""

import logging
import math
from collections.abc import Callable
from typing import Any

from lockgate.config.limits import SMALL_MESSAGE_BYTES
from lockgate.protocol import lazy, messages, raw, wire
from lockgate.protocol.errors import RpcError
from lockgate.protocol.framing import Oversize
from lockgate.protocol.versions import LOG_LEVELS, SUBSCRIPTION_KEY
from lockgate.protocol.wire import Json
from lockgate.upstream.call import Call, InputRequest, Outcome
from lockgate.upstream.channel import Channel
from lockgate.upstream.questions import InputRequests

log = logging.getLogger("lockgate.upstream")

_CHANGES = {
    "notifications/tools/list_changed",
    "notifications/prompts/list_changed",
    "notifications/resources/list_changed",
    "notifications/resources/updated",
}
_HANDLED_HERE = _CHANGES | {"notifications/cancelled"}
_WARNING_SECONDS = 60
_NUMBER = lazy.regex(r"[1-9][0-9]{0,17}")
_RESPONSE = lazy.regex(rb'\s*\{[^{\[]*"(?:result|error)"\s*:')


class Inbox:
    def __init__(
        self,
        channel: Channel,
        questions: InputRequests,
        finish: Callable[[Call, Outcome], None],
    ) -> None:
        self._channel, self._questions, self._finish = channel, questions, finish
        self._warned = -math.inf

    def receive(self, data: bytes | Oversize, origin: Call | None = None) -> None:
        """One message. `origin` is the call on whose own response it came, if any."""
        if isinstance(data, Oversize):
            self._drop(data, origin)
            return
        if len(data) > SMALL_MESSAGE_BYTES and (call := self._answered_by(data[:256], data[-256:])):
            self._finish(call, data)
            return
        data = self._channel.without_tokens(data)
        try:
            message = wire.loads(data, self._channel.limits.json_depth, exact=True)
        except RpcError as problem:
            if call := self._answered_by(data[:256], data[-256:]):
                self._finish(call, self._channel.malformed(problem.message))
            else:
                self._skip(data)
            return
        stray = False
        for one in message if type(message) is list else (message,):  # 2025-03-26 had batches.
            try:
                kind = messages.kind(one)
            except RpcError:
                stray = True
                continue
            if self._channel.trace:
                self._channel.trace("<-", one)
            if kind == "response":
                self._response(one, origin)
            elif kind == "notification":
                self._notification(one["method"], one.get("params") or {}, origin)
            else:
                question = InputRequest(one["id"], one["method"], one.get("params") or {})
                self._questions.asked(question, origin)
        if stray:
            self._skip(data)

    def read(self, call: Call, data: bytes, keep_raw: bool) -> Json | None:
        """A large answer, on any thread. None if its bulk cannot stay raw. Raises ServerError."""
        channel, depth = self._channel, self._channel.limits.json_depth
        data = channel.without_tokens(data)
        try:
            if not keep_raw:
                message = wire.loads(data, depth, exact=True)
            elif (message := raw.tool_response(data, depth)) is None:
                return None
            kind = messages.kind(message)
        except RpcError as problem:
            raise channel.malformed(problem.message) from None
        if kind != "response" or str(message.get("id")) != str(call.id):
            raise channel.malformed("it has a second id, or a method")
        return wire.as_object(message)

    def _response(self, message: Json, origin: Call | None) -> None:
        call = self._call(message.get("id"))
        if message.get("id") is None and "error" in message:
            # On a shared stream such an error may be about anything, unless it refuses the probe.
            probes = (
                call for call in self._channel.calls.values() if call.method == "server/discover"
            )
            call = origin or next(probes, None)
        if call is not None:
            self._finish(call, message)

    def _notification(self, method: str, params: Json, origin: Call | None) -> None:
        if method == "notifications/progress":
            call = self._call(params.get("progressToken"))
            if call and call.progress_token is not None:
                call.heard = self._channel.loop.time()
                self._notify(call, method, {**params, "progressToken": call.progress_token})
        elif self._channel.direct and method not in _HANDLED_HERE:
            self._channel.direct.notify(method, params)
        elif method == "notifications/message":
            owned = [origin] if origin else self._questions.of_sole_caller()
            if call := next((call for call in owned if _wants(call, params.get("level"))), None):
                self._notify(call, method, params)
        elif method == "notifications/cancelled":
            if self._channel.legacy:
                self._questions.withdrawn(params.get("requestId"))
            elif call := self._call(params.get("requestId")):
                why = self._channel.error("disconnected", "The server ended the stream")
                self._finish(call, why.disconnected())
        elif method == "notifications/subscriptions/acknowledged":
            call = self._call(_take_subscription(params)) or origin
            if call and call.method == "subscriptions/listen":
                self._notify(call, method, params)
        elif method in _CHANGES and self._channel.on_change:
            _take_subscription(params)
            if method.endswith("/list_changed") or type(params.get("uri")) is str:
                self._channel.on_change(method, params)

    def _notify(self, call: Call, method: str, params: Json) -> None:
        if call.options.notify and call.parked_at is None and call.outcome is None:
            try:
                call.options.notify(method, params)
            except Exception:  # One caller's fault must not break a stream that others share.
                log.exception("A caller's handler for %s failed", method)

    def _call(self, id: Any) -> Call | None:
        if type(id) is str and _NUMBER.fullmatch(id):  # Some servers keep every id as a string.
            id = int(id)
        return self._channel.calls.get(id) if type(id) is int else None

    def _answered_by(self, head: bytes, tail: bytes | None) -> Call | None:
        """The call that an unreadable message answers, found from its first and last bytes."""
        return self._call(messages.id_at_ends(head, tail)) if _RESPONSE.match(head) else None

    def _drop(self, message: Oversize, origin: Call | None) -> None:
        head = message.head
        call = origin or self._answered_by(head, message.tail)
        unknown = messages.id_at_ends(head, None) is None and b'"method"' not in head
        if call is None and message.tail is None and unknown:
            # Its end, which may hold the id, may never come.
            waiting = [
                c for c in self._channel.calls.values() if c.method != "subscriptions/listen"
            ]
            call = waiting[0] if len(waiting) == 1 else None
        error = self._channel.too_large(message.size, whole=message.tail is not None)
        if call:
            self._finish(call, error)
        else:
            self._warn(error.message)

    def _skip(self, data: bytes) -> None:
        if not data.strip():
            return
        if self._channel.trace:
            self._channel.trace("stray", {"line": self._channel.excerpt(data)})
        self._warn(f"Skipped output that is not JSON-RPC: {self._channel.excerpt(data)}")

    def _warn(self, message: str) -> None:
        recent = self._channel.loop.time() - self._warned < _WARNING_SECONDS
        if not recent:
            self._warned = self._channel.loop.time()
        level = logging.DEBUG if recent else logging.WARNING
        log.log(level, "%s: %s", self._channel.target.declared.name, message)


def _wants(call: Call, level: Any) -> bool:
    least = call.options.log_level
    return least in LOG_LEVELS and level in LOG_LEVELS[LOG_LEVELS.index(least) :]


def _take_subscription(params: Json) -> Any:
    """Remove and return the subscription's id, which means nothing outside this connection."""
    if type(meta := params.get("_meta")) is not dict:
        return None
    id = meta.pop(SUBSCRIPTION_KEY, None)
    if not meta:
        del params["_meta"]
    return id
