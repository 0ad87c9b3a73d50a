"""The HTTP+SSE transport of 2024-11-05: one stream in, and a POST for each message out.

The connection ends with the stream. Credentials go only to the stream's origin.
"""

import asyncio
import contextlib
from typing import TYPE_CHECKING
from urllib.parse import urljoin, urlsplit

from lockgate.net.urls import origin
from lockgate.protocol.errors import LockgateError, ServerError
from lockgate.protocol.framing import Events, Oversize
from lockgate.protocol.identity import IDENTITY_HEADER
from lockgate.upstream.call import Call
from lockgate.upstream.remote import EVENT_STREAM, RemoteTransport, is_stream

if TYPE_CHECKING:
    from lockgate.net.response import Response

_POST = {"Content-Type": "application/json"}
_OVERRIDE = "If a proxy adds a path prefix, set sse_post_url in the server's entry."


class SseTransport(RemoteTransport):
    name = "sse"
    _post_url = ""
    _announced: asyncio.Future[str | None]
    _reading: asyncio.Event
    _reader: asyncio.Task[None] | None = None

    async def open(self, seconds: float) -> None:
        self._announced, self._reading = self._channel.loop.create_future(), asyncio.Event()
        self._reading.set()
        try:
            async with asyncio.timeout(seconds):
                await self._open()
        except BaseException as error:
            await self.close()
            if isinstance(error, TimeoutError):
                message = f"The server announced no endpoint within {seconds:g} s"
                raise self._channel.error("timeout", message).never_ran() from None
            raise

    async def send(self, call: Call, body: bytes) -> None:
        # Some servers answer the POST only after the work, which may wait on a question.
        call.reader = self._channel.spawn(self._post(call, body))

    async def tell(self, body: bytes, identity: str = "") -> None:
        sent = _POST | {IDENTITY_HEADER: identity} if identity else _POST
        response = await self._request("POST", self._post_url, sent, body, safe=False)
        said = await self._error_body(response)
        if response.status < 300:
            return
        error = self._http_error(response.status, said)
        if response.status in (404, 405, 410):
            if self._channel.version:
                error = self._session_expired()
                self._mux.end(error, linger=True)
            else:
                error = self._misdirected(self._post_url, f"answers HTTP {response.status}")
        raise error

    def pause(self, paused: bool) -> None:
        (self._reading.clear if paused else self._reading.set)()

    async def close(self) -> None:
        if self._reader:
            self._reader.cancel()
            await asyncio.wait([self._reader])
        self._client.close()

    async def _open(self) -> None:
        channel, target = self._channel, self._channel.target
        response = await self._request("GET", target.url, {"Accept": EVENT_STREAM}, safe=True)
        if not is_stream(response):
            raise self._http_error(response.status, await self._error_body(response)).never_ran()
        self._reader = asyncio.create_task(self._read(response))
        self._reader.add_done_callback(lambda _: response.close())
        if (announced := await self._announced) is None:
            raise channel.malformed("its stream ended before it announced an endpoint").never_ran()
        try:
            url = urljoin(target.url, announced)
            if target.sse_post_url:  # The session's id is in the announced query.
                chosen = urlsplit(urljoin(target.url, target.sse_post_url))
                query = "&".join(filter(None, (chosen.query, urlsplit(url).query)))
                url = chosen._replace(query=query).geturl()
            elsewhere = origin(url) != origin(target.url)
        except (ValueError, LockgateError):
            url, elsewhere = announced, True
        if elsewhere:
            raise self._misdirected(url, "is not on the same origin")
        self._post_url = url

    async def _post(self, call: Call, body: bytes) -> None:
        try:
            await self.tell(body, call.options.identity)
        except LockgateError as error:
            self._mux.finish(call, error)

    async def _read(self, response: "Response") -> None:
        channel = self._channel
        events = Events(channel.limits.message_bytes)
        with contextlib.suppress(ServerError):
            while await self._reading.wait() and (chunk := await response.chunk()):
                for event in events.feed(chunk):
                    if isinstance(event, Oversize):
                        self._mux.receive(event)
                    elif event.type == b"message":
                        self._mux.receive(event.data)
                    elif event.type == b"endpoint" and not self._announced.done():
                        self._announced.set_result(event.data.decode(errors="replace").strip())
        if not self._announced.done():
            self._announced.set_result(None)
        self._mux.end(channel.error("disconnected", "The server closed its event stream"))

    def _misdirected(self, url: str, problem: str) -> ServerError:
        channel = self._channel
        shown = channel.excerpt(url.partition("?")[0].encode())
        message = (
            f"The stream at {channel.target.endpoint} takes messages at {shown}, which {problem}"
        )
        return channel.error("sse_endpoint", message, _OVERRIDE).never_ran()
