"""What both HTTP transports share: credentials and cookies on each request, and refusals."""

import contextlib
import functools
import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from lockgate.protocol.errors import ServerError
from lockgate.upstream.call import Call, Transport
from lockgate.upstream.multiplexer import Multiplexer

if TYPE_CHECKING:
    from lockgate.auth.credentials import Credentials
    from lockgate.net.client import Client
    from lockgate.net.cookies import Cookies
    from lockgate.net.response import Response

EVENT_STREAM = "text/event-stream"
_GATEWAY_FAILURES = (502, 503, 504)


class Throttled(ServerError):
    """HTTP 429: the server is there, and asks for a pause."""

    may_have_run = False
    seconds = 0.0

    @classmethod
    def of(cls, message: str, seconds: float, stage: str, endpoint: str) -> "Throttled":
        remedy = f"Try again in {math.ceil(seconds)} s." if seconds else "Try again shortly."
        error = cls("http_error", message, stage=stage, endpoint=endpoint, remedy=remedy)
        error.seconds = seconds
        return error


class RemoteTransport(Transport):
    def __init__(self, mux: Multiplexer, client: "Client", credentials: "Credentials") -> None:
        self._mux, self._channel = mux, mux.channel
        self._client, self._url = client, mux.channel.target.url
        self._credentials = credentials
        self._channel.mask_credentials = credentials.masked
        self._cookies: Cookies | None = None
        self._retry_after = ""  # Of the last 429.

    @property
    def chain(self) -> tuple[str, ...]:
        return self._client.chain

    async def _request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes = b"", *, safe: bool
    ) -> "Response":
        """The credentials get one chance to fix a 401 or 403."""
        challenged = False
        while True:
            sent = await self._credentials.headers()
            merged = _merge(sent, headers) if sent else headers
            if self._cookies:
                merged = self._cookies.added(url, merged)
            response = await self._client.request(method, url, merged, body, safe=safe)
            if response.cookies:
                self._keep_cookies(url, response.cookies)
            if response.status == 429:
                self._retry_after = response.headers.get("retry-after", "")
            if (status := response.status) != 401 and status != 403:
                return response
            response.release()
            challenge = response.headers.get("www-authenticate", "")
            if challenged:
                raise await self._credentials.refused(status, challenge)
            challenged = True
            await self._credentials.challenged(status, challenge, sent)

    async def _body(self, response: "Response", call: Call | None = None) -> bytes:
        """A whole body, within the cap on a message. A call's is read as there is room for it."""
        cap, length = self._channel.limits.message_bytes, response.headers.get("content-length", "")
        if length.isdecimal() and int(length) > cap:
            response.close()
            raise self._channel.too_large(int(length), whole=True)
        hold = functools.partial(self._mux.hold, call) if call else None
        return await response.read(cap, self._channel.too_large, hold)

    async def _error_body(self, response: "Response") -> bytes:
        """The body of a refusal, or nothing if it is cut short: the status still counts."""
        with contextlib.suppress(ServerError):
            return await self._body(response)
        return b""

    def _http_error(self, status: int, body: bytes) -> ServerError:
        said = f": {self._channel.excerpt(body)}" if body.strip() else ""
        error = self._channel.error("http_error", f"The server answered HTTP {status}{said}")
        if status == 429:
            seconds = _seconds(self._retry_after)
            return Throttled.of(error.message, seconds, error.stage, error.endpoint)
        if status in _GATEWAY_FAILURES:
            return error.disconnected()
        return error.never_ran() if 400 <= status < 500 else error

    def _session_expired(self) -> ServerError:
        error = self._channel.error("session_expired", "The server has forgotten the session")
        return error.never_ran().disconnected()

    def _keep_cookies(self, url: str, lines: list[str]) -> None:
        from lockgate.net.cookies import Cookies  # It brings in much of urllib.

        self._cookies = self._cookies or Cookies()
        self._cookies.keep(url, lines)


def _seconds(retry_after: str) -> float:
    """A Retry-After header holds seconds or a date (RFC 9110, section 10.2.3)."""
    from email.utils import parsedate_to_datetime

    try:
        if retry_after.isdecimal():
            return float(retry_after[:9])
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0


def is_stream(response: "Response") -> bool:
    kind = response.headers.get("content-type", "")
    return response.status == 200 and kind[: len(EVENT_STREAM)].lower() == EVENT_STREAM


def _merge(configured: Mapping[str, str], ours: Mapping[str, str]) -> dict[str, str]:
    """The protocol's headers go last, so they replace an entry's in any letter case."""
    merged = {**configured, **ours}
    if len(merged) < len(configured) + len(ours):
        return {name: it for name, it in configured.items() if name not in ours} | dict(ours)
    return merged
