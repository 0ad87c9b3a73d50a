"""The response to one HTTP request: plain JSON, or an event stream once something streams.

- Headers wait for the first message, so that a late refusal still gets its own status.
- A quick request costs no task and no timer. One that outlasts a sweep is watched from then on:
  it gets keep-alive comments, and is cancelled on a disconnect unless it `outlives_client`.
- A slow reader blocks nobody. When its backlog is full, progress and log messages are dropped,
  and any other message disconnects it.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable

from msgspec import Struct, field

from lockgate.config.limits import SMALL_MESSAGE_BYTES, Limits
from lockgate.gateway import asgi
from lockgate.gateway.common import EXPENDABLE, Outgoing, hold_request, refusal, too_large
from lockgate.gateway.exchange import Exchange
from lockgate.net import flight
from lockgate.protocol import framing
from lockgate.protocol.errors import RpcError
from lockgate.protocol.wire import Json

_SWEEP_SECONDS = 0.05
_SLICE_BYTES = 256 * 1024
_KEEP_ALIVE = b": keep-alive\n\n"
_JSON = {"Content-Type": "application/json"}
_STREAM = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-store, no-transform",
    "X-Accel-Buffering": "no",
}


class Reply(Struct, eq=False):
    _receive: asgi.Receive
    _send: asgi.Send
    _limits: Limits
    headers: dict[str, str]
    _encode: Callable[[Outgoing], bytes]
    _task: asyncio.Task[object] | None = None  # The one that answers the request.
    _began: float = field(default_factory=time.monotonic)
    user: str = ""  # Once the caller is known.
    may_stream: bool = True
    opening: bytes = b""  # What a stream starts with. When set, even a small lone result is one.
    closing: bytes = b""  # More fields for its last event.
    outlives_client: bool = False
    client_disconnected: bool = False
    problem: RpcError | None = None  # What an aborted request is told.
    _aborted: bool = False
    _has_body: bool = False
    _finishing: bool = False
    _watcher: asyncio.Task[None] | None = None
    _stream: "_Stream | None" = None

    def small_body(self) -> bytes | None:
        """What `body` would give, if it is small and has all arrived."""
        send = self._send
        body = send.whole_body(self._limits.request_bytes) if type(send) is Exchange else None
        self._has_body = body is not None
        return body

    async def body(self, length: str = "") -> bytes:
        limit = self._limits.request_bytes
        if (declared := float(length) if length.isdecimal() else 0) > limit:
            raise too_large(limit)
        if declared > SMALL_MESSAGE_BYTES:
            await hold_request(int(declared), self._limits)
        chunks, size, more = [], 0, True
        while more:
            event = await self._receive()
            if event["type"] != "http.request":
                raise refusal(400, "request_incomplete", "The client left before its request ended")
            chunks.append(chunk := event.get("body", b""))
            more = event.get("more_body", False)
            if (size := size + len(chunk)) > limit:
                raise too_large(limit)
            if size > SMALL_MESSAGE_BYTES:
                await hold_request(size, self._limits)
        self._has_body = True
        return b"".join(chunks)

    def emit(self, message: Json) -> None:
        """Send a message ahead of the answer."""
        if not self.may_stream or self._finishing or self.client_disconnected:
            return
        if not (stream := self.stream()).full:
            stream.write(framing.event(self._encode(message)))
        elif message.get("method") not in EXPENDABLE:
            self._on_disconnect()

    def stream(self) -> "_Stream":
        if self._stream is None:
            headers = self.headers | _STREAM
            self._stream = _Stream(
                self._send, headers, self.opening, self._limits, self._on_disconnect
            )
        return self._stream

    def abort(self, problem: RpcError | None = None) -> None:
        """Cancel the request's task, which then answers with `problem`, or with nothing."""
        if self._task and not (self._aborted or self._finishing):
            self._aborted, self.problem = True, problem
            self._task.cancel()

    def uncancel(self) -> bool:
        """On CancelledError: whether `abort` alone caused it, so that the task may go on."""
        return self._aborted and self._task is not None and not self._task.uncancel()

    def unanswered(self) -> None:
        """A request that its client has cancelled gets an empty stream."""
        self.opening = b""
        self.stream()

    async def finish(self, status: int, message: Outgoing | None = None) -> None:
        """Send the last message. Once a stream has begun, `status` comes too late."""
        self._finishing = True
        data, share, encode = b"", flight.current(), self._encode
        if message is not None:
            data = await share.work(encode, message) if share.size else encode(message)
        if self._stream:
            await self._stream.end(data and self.closing + framing.event(data))
            return
        headers = self.headers | _JSON if data else self.headers
        # The official Python client refuses an event of over 1 MiB, but takes that much as JSON.
        if self.opening and message and "result" in message and len(data) <= _SLICE_BYTES:
            data = b"".join((self.opening, self.closing, framing.event(data)))
            headers = self.headers | _STREAM
        if len(data) <= _SLICE_BYTES:
            send = self._send
            if not (type(send) is Exchange and send.respond(status, headers, data)):
                await asgi.respond(send, status, data, headers)
            return
        lines = asgi.encoded(headers | {"Content-Length": str(len(data))})
        with contextlib.suppress(OSError):  # The client has left, or has stalled (TimeoutError).
            await self._send({"type": "http.response.start", "status": status, "headers": lines})
            await _send_slices(self._send, data, False, self._limits)

    def sweep(self, now: float) -> bool:
        """Start watching a slow request. Returns whether it needs no more sweeps."""
        if now - self._began < _SWEEP_SECONDS:
            return False
        if self._has_body:
            self._watcher = asyncio.create_task(self._watch())
        elif now - self._began > self._limits.stall_seconds:
            self.abort(refusal(408, "request_incomplete", "The request took too long to arrive"))
        return self._has_body

    def release(self) -> None:
        self._finishing = True
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None  # Its CancelledError refers back, and would make a cycle.
        if self._stream:
            self._stream.writer.cancel()

    def _on_disconnect(self) -> None:
        self.client_disconnected = True
        if not self.outlives_client:
            self.abort()

    async def _watch(self) -> None:
        while True:
            try:
                async with asyncio.timeout(self._limits.keep_alive_seconds):
                    if (await self._receive())["type"] == "http.disconnect":
                        return self._on_disconnect()
            except TimeoutError:
                if self.may_stream and not self._finishing and not self.stream().full:
                    self.stream().write(_KEEP_ALIVE)


async def _send_slices(send: asgi.Send, data: bytes, more: bool, limits: Limits) -> None:
    """Each waits for the client, so a request keeps its share until nearly all has been read."""
    for start in range(0, len(data) or 1, _SLICE_BYTES):
        if start:
            await asyncio.sleep(0)  # Or a client that reads fast would have the loop to itself.
        end = start + _SLICE_BYTES
        event = {"body": data[start:end], "more_body": more or end < len(data)}
        async with asyncio.timeout(limits.stall_seconds):
            await send({"type": "http.response.body", **event})


class _Stream:
    def __init__(
        self,
        send: asgi.Send,
        headers: dict[str, str],
        opening: bytes,
        limits: Limits,
        on_broken: Callable[[], None],
    ) -> None:
        self._limits = limits
        self._backlog = [opening]
        self._size = 0
        self._ending = False
        self._wake = asyncio.Event()
        self.writer = asyncio.create_task(self._write_all(send, headers, on_broken))

    @property
    def full(self) -> bool:
        limits = self._limits
        return len(self._backlog) >= limits.stream_backlog or self._size >= limits.message_bytes

    def write(self, data: bytes) -> None:
        self._backlog.append(data)
        self._size += len(data)
        self._wake.set()

    async def end(self, data: bytes) -> None:
        self._ending = True
        self.write(data)
        await self.writer

    async def _write_all(
        self, send: asgi.Send, headers: dict[str, str], on_broken: Callable[[], None]
    ) -> None:
        with contextlib.suppress(OSError):  # The client has left, or has stalled (TimeoutError).
            start = {"type": "http.response.start", "status": 200, "headers": asgi.encoded(headers)}
            await send(start)
            while True:
                data, more = b"".join(self._backlog), not self._ending
                self._backlog, self._size = [], 0
                self._wake.clear()
                await _send_slices(send, data, more, self._limits)
                if not more:
                    return
                await self._wake.wait()
        on_broken()


class Replies:
    """Every reply in progress. One timer sweeps the new ones, and only while there are any."""

    def __init__(self) -> None:
        self.all: set[Reply] = set()
        self._new: set[Reply] = set()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, reply: Reply) -> None:
        self.all.add(reply)
        self._new.add(reply)
        if self._timer is None:
            self._schedule()

    def remove(self, reply: Reply) -> None:
        self.all.discard(reply)
        self._new.discard(reply)
        reply.release()

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        now = time.monotonic()
        self._new = {reply for reply in self._new if not reply.sweep(now)}
        self._timer = None
        if self._new:
            self._schedule()
