"""Streamable HTTP, of both eras.

- A request is posted once. A legacy stream that breaks is resumed by GET, which repeats no work.
- Once the server has accepted a request, no failure claims that it never ran.
- The caller's own task reads the response, unless a question might park the call.
"""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from lockgate.protocol import errors, headers, wire
from lockgate.protocol.errors import LockgateError, RpcError, ServerError
from lockgate.protocol.framing import Events, Oversize
from lockgate.protocol.identity import IDENTITY_HEADER
from lockgate.protocol.versions import MODERN
from lockgate.upstream.call import Call, RequestOptions
from lockgate.upstream.remote import EVENT_STREAM, RemoteTransport, is_stream

if TYPE_CHECKING:
    from lockgate.net.response import Response

_POST = {"Accept": f"application/json, {EVENT_STREAM}", "Content-Type": "application/json"}
_MAY_WRITE = ("tools/call", "tasks/update")
_ABOUT_THE_REQUEST = (
    errors.METHOD_NOT_FOUND,
    errors.INVALID_PARAMS,
    errors.LEGACY_RESOURCE_NOT_FOUND,
    errors.HEADER_MISMATCH,
    errors.MISSING_CAPABILITY,
    errors.UNSUPPORTED_VERSION,
)
_ABOUT_THE_SESSION = re.compile(rb"session|not initiali[sz]ed|protocol.version", re.IGNORECASE)
_RESUME_TRIES = 3  # In a row, without a new event.
_RESUME_PAUSE, _SHORTEST_PAUSE = 0.25, 0.02


def is_temporary(status: int) -> bool:
    """Whether the same request might be accepted later."""
    return status >= 500 or status in (408, 409, 429)


class HttpTransport(RemoteTransport):
    name = "http"
    _session: str | None = None
    _stream_position: str | None = None  # None until the GET stream has been open.

    def send(self, call: Call, body: bytes) -> Awaitable[None]:
        if self._channel.legacy and call.options.capabilities:
            return self._post_aside(call, body)
        return self._post(call, body)

    async def tell(self, body: bytes) -> None:
        sent = _POST | self._session_headers()
        response = await self._request("POST", self._url, sent, body, safe=True)
        if response.status >= 300:
            raise self._http_error(response.status, await self._error_body(response))
        response.release()

    async def listen(self, opened: Callable[[], None]) -> float | None:
        """Read the GET stream to its end. Returns the pause before another try, if any is due."""
        events = Events(self._channel.limits.message_bytes, self._stream_position or "")
        response = await self._get(events.last_id)
        with contextlib.closing(response):
            if is_stream(response):
                opened()
                with contextlib.suppress(ServerError):
                    await self._read(response, events, None)
                self._stream_position = events.last_id
                return (events.retry_ms or 0) / 1000
        if is_temporary(response.status):
            return 0
        if self._stream_position is None or response.status == 405:
            return None
        # It worked before. Only a POST can tell whether the session has expired.
        self._stream_position, channel = "", self._channel
        with contextlib.suppress(RpcError):
            await self._mux.run(
                self._mux.begin("ping", {}, RequestOptions(), channel.limits.probe_seconds)
            )
        return 0

    async def close(self) -> None:
        try:
            if self._session:
                with contextlib.suppress(LockgateError, TimeoutError):
                    async with asyncio.timeout(self._channel.limits.stop_seconds):
                        sent = self._session_headers()
                        (await self._request("DELETE", self._url, sent, safe=True)).close()
        finally:
            self._client.close()

    async def _post_aside(self, call: Call, body: bytes) -> None:
        call.reader = self._channel.spawn(self._post(call, body))

    async def _post(self, call: Call, body: bytes) -> None:
        channel = self._channel
        call.reader = task = asyncio.current_task(channel.loop)
        assert task
        cancellations = task.cancelling()
        if channel.legacy or call.method == "initialize":
            sent = _POST | self._session_headers()
        else:
            standard = headers.standard(MODERN, call.method, call.params)
            sent = {**_POST, **standard, **call.options.headers}
        if call.options.identity:
            sent[IDENTITY_HEADER] = call.options.identity
        try:
            safe = call.method not in _MAY_WRITE
            response = await self._request("POST", self._url, sent, body, safe=safe)
            call.status = response.status
            if call.status >= 300:
                self._refused(call, await self._error_body(response), sent)
                return
            if call.method == "initialize":
                self._session = response.headers.get("mcp-session-id")
            if is_stream(response):
                await self._follow(call, response)
                return
            data = response.whole(channel.limits.message_bytes) or await self._body(response, call)
            call.reader = None  # There is nothing left to interrupt.
            self._mux.receive(data, call)
            if call.outcome is None:
                said = channel.excerpt(data) or "nothing"
                raise channel.malformed(f"HTTP {call.status} came with {said}")
        except LockgateError as error:
            self._mux.finish(call, error)
        except asyncio.CancelledError:
            # As in asyncio.timeout: swallow our own cancellation, and nobody else's.
            if not call.interrupted or task.uncancel() > cancellations:
                raise
        finally:
            call.reader = None

    def _refused(self, call: Call, body: bytes, sent: dict[str, str]) -> None:
        channel, reply = self._channel, {}
        with contextlib.suppress(RpcError):
            reply = wire.loads(body, channel.limits.json_depth, exact=True)
        code = wire.at(reply, ("error", "code"))
        matches = type(code) is int and str(reply.get("id")) == str(call.id)
        if call.status == 429 and not call.options.caller:  # Only a caller can use its body.
            self._mux.finish(call, self._http_error(call.status, body))
            return
        if channel.version and code not in _ABOUT_THE_REQUEST:
            gone = call.status == 404 and "Mcp-Session-Id" in sent
            if gone or (
                call.status in (400, 404) and not matches and _ABOUT_THE_SESSION.search(body)
            ):
                self._session = None
                why = self._session_expired()
                self._mux.finish(call, why)
                self._mux.end(why, linger=True)
                return
        if matches or code in _ABOUT_THE_REQUEST:
            self._mux.receive(body, call)
        self._mux.finish(call, self._http_error(call.status, body))

    async def _follow(self, call: Call, response: "Response | None") -> None:
        """Read a call's stream until its answer, resuming it where the era allows."""
        channel, position, pause, tries = self._channel, "", None, 0
        while True:
            events = Events(channel.limits.message_bytes, position)
            if response is not None:
                try:
                    await self._read(response, events, call)
                except ServerError as error:
                    if not error.interrupted:
                        raise
                finally:
                    if isinstance(call.outcome, dict | bytes):
                        response.release()
                    else:
                        response.close()
            if call.outcome is not None:
                return
            pause = pause if events.retry_ms is None else events.retry_ms / 1000
            polling = response is not None and pause is not None
            tries = 0 if polling or events.last_id != position else tries + 1
            position = events.last_id
            resumable = position and (channel.legacy or call.method == "initialize")
            if not resumable or tries >= _RESUME_TRIES:
                raise self._broken()
            await asyncio.sleep(_RESUME_PAUSE if pause is None else max(pause, _SHORTEST_PAUSE))
            response = await self._resume(position)

    async def _resume(self, position: str) -> "Response | None":
        try:
            response = await self._get(position)
        except LockgateError:
            return None
        if is_stream(response):
            return response
        response.close()
        if is_temporary(response.status):
            return None
        raise self._broken()

    async def _read(self, response: "Response", events: Events, call: Call | None) -> None:
        while (call is None or call.outcome is None) and (chunk := await response.chunk()):
            for event in events.feed(chunk):
                if isinstance(event, Oversize):
                    self._mux.receive(event, call)
                elif event.data and event.type == b"message":
                    self._mux.receive(event.data, call)
            if call and (size := events.unfinished):
                await self._mux.hold(call, size)

    async def _get(self, position: str) -> "Response":
        sent = {"Accept": EVENT_STREAM, **self._session_headers()}
        if position:
            sent["Last-Event-ID"] = position
        return await self._request("GET", self._url, sent, safe=True)

    def _session_headers(self) -> dict[str, str]:
        sent = {"Mcp-Session-Id": self._session} if self._session else {}
        if self._channel.version:
            sent["MCP-Protocol-Version"] = self._channel.version
        return sent

    def _broken(self) -> ServerError:
        message = "The server's response ended before its answer"
        return self._channel.error("disconnected", message).disconnected()
