"""The calls in flight on one link, and what each message that arrives means for them.

- Ids and progress tokens are minted here and never reused, so callers cannot collide.
- A call finishes once. Whatever arrives for it afterwards is dropped.
- A call that is given up, by its caller or by a deadline, is cancelled at the server.
- Nothing that a server sends raises here: what is not JSON-RPC is skipped.
"""

import asyncio
import contextlib
import itertools
import logging
import math
import re
from collections.abc import Callable, Coroutine
from typing import Any

from lockgate.config.limits import Limits
from lockgate.model.server import Target
from lockgate.policy.masking import Masker
from lockgate.protocol import messages, text, wire
from lockgate.protocol.errors import LockgateError, RpcError, ServerError
from lockgate.protocol.framing import Oversize
from lockgate.protocol.versions import LOG_LEVELS, MODERN, SUBSCRIPTION_KEY
from lockgate.protocol.wire import Json
from lockgate.upstream.call import Call, Exchange, Link, Question
from lockgate.upstream.questions import Questions

log = logging.getLogger("lockgate.upstream")

Trace = Callable[[str, Json], None]  # "->", "<-" or "stray", and the message.

_CHANGES = frozenset(
    f"notifications/{name}"
    for name in (
        "tools/list_changed",
        "prompts/list_changed",
        "resources/list_changed",
        "resources/updated",
    )
)
_HANDSHAKE = ("server/discover", "initialize")  # Never cancelled: the era is not yet known.
_WARNING_SECONDS = 60
_JSONRPC = rb'"jsonrpc"\s*:\s*"2\.0"\s*'
_ID = rb'"id"\s*:\s*(\d{1,18})\s*'
_ID_FIRST = re.compile(rb"\s*\{\s*(?:%s,\s*)?%s," % (_JSONRPC, _ID))
_ID_LAST = re.compile(rb"%s(?:,\s*%s)?\}\s*\Z" % (_ID, _JSONRPC))
_RESPONSE = re.compile(rb'\s*\{[^{\[]*"(?:result|error)"\s*:')


class Channel:
    link: Link

    def __init__(self, target: Target, limits: Limits, trace: Trace | None) -> None:
        self.target = target
        self.limits = limits
        self.loop = asyncio.get_running_loop()
        self.version: str | None = None  # Set by the handshake.
        self.legacy = False
        self.stage = "handshake"
        self.calls: dict[int, Call] = {}
        self.questions = Questions(self)
        self.ended: ServerError | None = None
        self.on_change: Callable[[str, Json], None] | None = None
        self.on_end: Callable[[], None] | None = None
        self._trace = trace
        self._ids = itertools.count(1)
        self._tasks: set[asyncio.Task[None]] = set()
        self._warned = -math.inf
        self._masker = Masker(target.secrets)

    def agree(self, version: str) -> None:
        self.version, self.legacy = version, version < MODERN

    # Sending

    def begin(
        self,
        method: str,
        params: Json,
        exchange: Exchange,
        seconds: float = math.inf,
        idle_seconds: float = math.inf,
    ) -> Call:
        if self.ended:
            raise self._again(self.ended).never_ran()
        call = Call(next(self._ids), method, params, exchange)
        self.calls[call.id] = call
        call.seconds, call.idle_seconds = seconds, idle_seconds
        self.start_clock(call, seconds)
        return call

    async def run(self, call: Call, *, send: bool = True) -> Json:
        """The call's result, which is `input_required` if a legacy server's question parks it."""
        try:
            if send and call.outcome is None:
                message = messages.request(call.id, call.method, call.params)
                await self.link.send(call, self._encode(message))
            while call.outcome is None and not call.questions:
                call.waiter = self.loop.create_future()
                await call.waiter
        except BaseException:
            self.abandon(call, self.error("cancelled", "The caller cancelled the request"))
            raise
        if call.outcome is None:
            return self.questions.park(call)
        if isinstance(call.outcome, LockgateError):
            raise self.placed(call.outcome)
        try:
            result = messages.unwrap(call.outcome)
        except ValueError as problem:
            raise self.malformed(str(problem)) from None
        if self.legacy or type(result.get("resultType")) is not str:
            result["resultType"] = "complete"
        return result

    async def tell(self, message: Json) -> None:
        await self.link.tell(self._encode(message))

    def post(self, message: Json) -> None:
        """Send a notification or a response that nobody waits for."""

        async def deliver() -> None:
            with contextlib.suppress(LockgateError, TimeoutError):
                async with asyncio.timeout(self.limits.handshake_seconds):
                    await self.tell(message)

        if not self.ended and len(self._tasks) - len(self.calls) < self.limits.stream_backlog:
            self.spawn(deliver())

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _encode(self, message: Json) -> bytes:
        if self._trace:
            self._trace("->", message)
        return wire.dumps(message)

    # Ending

    def finish(self, call: Call, outcome: Json | LockgateError) -> None:
        if self.calls.pop(call.id, None) is None:
            return
        call.outcome = outcome
        if call.reader is not None and call.reader is not asyncio.current_task():
            call.interrupted = call.reader.cancel()
        if call.parked_at is None:
            if call.timer is not None:
                call.timer.cancel()
            if call.questions:
                self.questions.pass_on(call)
            call.wake()

    def abandon(self, call: Call, why: ServerError) -> None:
        # Modern HTTP has no such notification: closing the response is the signal.
        told = self.legacy or self.link.transport != "http"
        if told and call.outcome is None and call.method not in _HANDSHAKE:
            params = {"requestId": call.id, "reason": why.message.partition("\n")[0]}
            self.post(messages.notification("notifications/cancelled", params))
        self.questions.abandoned(call)
        self.finish(call, why)

    def end(self, why: ServerError, *, linger: bool = False) -> None:
        """The link is of no more use. With `linger`, calls in flight await their own answers."""
        first, self.ended = self.ended is None, self.ended or why
        if not linger:
            for call in list(self.calls.values()):
                self.finish(call, self._again(why))
        if first and self.on_end:
            self.on_end()

    async def close(self) -> None:
        why = self.error("disconnected", "The connection to the server was closed")
        if self.ended:  # Each call that an expired session rejects must learn that it never ran.
            patience = self.loop.time() + self.limits.handshake_seconds
            while self.calls and self.loop.time() < patience:
                await asyncio.sleep(0.02)
        for call in list(self.calls.values()):
            self.abandon(call, self._again(why))
        self.end(why)
        self.questions.close()
        try:
            if self._tasks:  # Let cancellations out.
                await asyncio.wait(self._tasks, timeout=self.limits.stop_seconds)
        finally:
            for task in self._tasks:
                task.cancel()
            await self.link.close()

    def start_clock(self, call: Call, seconds: float) -> None:
        call.heard = self.loop.time()
        call.deadline = call.heard + seconds
        if (wait := min(seconds, call.idle_seconds)) < math.inf:
            call.timer = self.loop.call_later(wait, self._check_clock, call)

    def _check_clock(self, call: Call) -> None:
        idle_deadline = call.heard + call.idle_seconds
        if (wait := min(call.deadline, idle_deadline) - self.loop.time()) > 0.001:
            call.timer = self.loop.call_later(wait, self._check_clock, call)
            return
        if idle_deadline < call.deadline:
            what = f"reported no progress on {call.method} for {call.idle_seconds:g} s"
        else:
            what = f"did not answer {call.method} within {call.seconds:.3g} s"
        message = f"The server {what}{self.link.last_words()}"
        self.abandon(call, self.error("timeout", message))

    # Receiving

    def receive(self, data: bytes | Oversize, origin: Call | None = None) -> None:
        """One message. `origin` is the call on whose own response it came, if any."""
        if isinstance(data, Oversize):
            self._drop(data, origin)
            return
        try:
            message = wire.loads(data, self.limits.json_depth)
        except RpcError as problem:
            if call := self._answered_by(data[:256], data[-256:]):
                self.finish(call, self.malformed(problem.message))
            else:
                self._skip(data)
            return
        for one in message if type(message) is list else (message,):  # 2025-03-26 had batches.
            try:
                kind = messages.kind(one)
            except RpcError:
                self._skip(data)
                return
            if self._trace:
                self._trace("<-", one)
            if kind == "response":
                self._response(one, origin)
            elif kind == "notification":
                self._notification(one["method"], one.get("params") or {}, origin)
            else:
                question = Question(one["id"], one["method"], one.get("params") or {})
                self.questions.asked(question, origin)

    def _response(self, message: Json, origin: Call | None) -> None:
        call = self._call(message.get("id"))
        if message.get("id") is None and "error" in message:
            # On a shared stream such an error may be about anything, unless it refuses the probe.
            probes = (call for call in self.calls.values() if call.method == "server/discover")
            call = origin or next(probes, None)
        if call is not None:
            self.finish(call, message)

    def _notification(self, method: str, params: Json, origin: Call | None) -> None:
        if method == "notifications/progress":
            call = self._call(params.get("progressToken"))
            if call and call.progress_token is not None:
                call.heard = self.loop.time()
                self._notify(call, method, {**params, "progressToken": call.progress_token})
        elif method == "notifications/message":
            owned = [origin] if origin else self.questions.of_sole_caller()
            if call := next((call for call in owned if _wants(call, params.get("level"))), None):
                self._notify(call, method, params)
        elif method == "notifications/cancelled":
            if self.legacy:
                self.questions.withdrawn(params.get("requestId"))
            elif call := self._call(params.get("requestId")):
                why = self.error("disconnected", "The server ended the stream")
                self.finish(call, why.disconnected())
        elif method == "notifications/subscriptions/acknowledged":
            call = self._call(_take_subscription(params)) or origin
            if call and call.method == "subscriptions/listen":
                self._notify(call, method, params)
        elif method in _CHANGES and self.on_change:
            _take_subscription(params)
            self.on_change(method, params)

    def _notify(self, call: Call, method: str, params: Json) -> None:
        if call.exchange.notify and call.parked_at is None and call.outcome is None:
            try:
                call.exchange.notify(method, params)
            except Exception:  # One caller's fault must not break a stream that others share.
                log.exception("A caller's handler for %s failed", method)

    def _call(self, id: Any) -> Call | None:
        return self.calls.get(id) if type(id) is int else None

    def _answered_by(self, head: bytes, tail: bytes) -> Call | None:
        """The call that an unreadable message answers, judging by its two ends."""
        found = _RESPONSE.match(head) and (_ID_FIRST.match(head) or _ID_LAST.search(tail))
        return self.calls.get(int(found[1])) if found else None

    def _drop(self, message: Oversize, origin: Call | None) -> None:
        call = origin or self._answered_by(message.head, message.tail or b"")
        unknown = not _ID_FIRST.match(message.head) and b'"method"' not in message.head
        if call is None and message.tail is None and unknown:
            # Its end, which may hold the id, may never come.
            waiting = [c for c in self.calls.values() if c.method != "subscriptions/listen"]
            call = waiting[0] if len(waiting) == 1 else None
        error = self.too_large(message.size, whole=message.tail is not None)
        if call:
            self.finish(call, error)
        else:
            self._warn(error.message)

    def _skip(self, data: bytes) -> None:
        if not data.strip():
            return
        if self._trace:
            self._trace("stray", {"line": self.excerpt(data)})
        self._warn(f"Skipped output that is not JSON-RPC: {self.excerpt(data)}")

    def _warn(self, message: str) -> None:
        recent = self.loop.time() - self._warned < _WARNING_SECONDS
        if not recent:
            self._warned = self.loop.time()
        level = logging.DEBUG if recent else logging.WARNING
        log.log(level, "%s: %s", self.target.declared.name, message)

    # Errors

    def error(self, code: str, message: str, remedy: str = "") -> ServerError:
        endpoint = self.target.endpoint
        return ServerError(code, message, stage=self.stage, endpoint=endpoint, remedy=remedy)

    def placed(self, error: LockgateError) -> LockgateError:
        """A lower layer's error, which cannot know its stage."""
        error.stage = error.stage or self.stage
        error.endpoint = error.endpoint or self.target.endpoint
        return error

    def malformed(self, problem: str) -> ServerError:
        return self.error("bad_response", f"The server's answer is unusable: {problem}")

    def too_large(self, size: int, *, whole: bool) -> ServerError:
        return self.error(
            "message_too_large",
            f"The server sent a message of {'' if whole else 'at least '}{size} bytes,"
            f" and the limit is {self.limits.message_bytes}",
            "Ask for less, or raise message_bytes under [limits].",
        )

    def masked(self, data: bytes | bytearray) -> str:
        """A server's own words. Mask before cutting them short: half a secret matches nothing."""
        return self._masker.text(data.decode(errors="replace"))

    def excerpt(self, data: bytes) -> str:
        return text.one_line(self.masked(data[:8192]).strip()[:200])

    def _again(self, why: ServerError) -> ServerError:
        """Each call gets an error of its own, since its caller may mark it."""
        return self.error(why.code, why.message, why.remedy).disconnected()


def _wants(call: Call, level: Any) -> bool:
    least = call.exchange.log_level
    return least in LOG_LEVELS and level in LOG_LEVELS[LOG_LEVELS.index(least) :]


def _take_subscription(params: Json) -> Any:
    """Remove and return the subscription's id, which means nothing beyond this link."""
    if type(meta := params.get("_meta")) is not dict:
        return None
    id = meta.pop(SUBSCRIPTION_KEY, None)
    if not meta:
        del params["_meta"]
    return id
