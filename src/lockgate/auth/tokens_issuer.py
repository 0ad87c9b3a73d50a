"""What a token issuer publishes: its metadata and its signing keys."""

import asyncio
import base64
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar
from urllib.parse import quote_plus, urlsplit

from lockgate.config.limits import Limits
from lockgate.net.client import Client
from lockgate.protocol import wire
from lockgate.protocol.errors import LockgateError, RpcError, ServerError
from lockgate.protocol.wire import Json

T = TypeVar("T")

# Where a provider publishes nothing, it may answer with its login page or its web site.
_MISSES = ("identity_unavailable", "redirect_refused", "message_too_large")


def metadata_urls(issuer: str) -> list[str]:
    """In the order of the specification's "Authorization Server Metadata Discovery"."""
    parts = urlsplit(issuer)
    known, path = f"{parts.scheme}://{parts.netloc}/.well-known", parts.path.rstrip("/")
    urls = [f"{known}/oauth-authorization-server{path}", f"{known}/openid-configuration{path}"]
    return [*urls, f"{issuer.rstrip('/')}/.well-known/openid-configuration"] if path else urls


def same_issuer(one: object, other: str) -> bool:
    """Issuers compare as strings (RFC 8414, section 3.3), but an empty path equals "/"."""
    bare = other.removesuffix("/")
    return one == other or (urlsplit(other).path in ("", "/") and one in (bare, bare + "/"))


def unavailable(problem: str, url: str) -> ServerError:
    remedy = "Check the identity provider and its settings."
    return ServerError("identity_unavailable", problem, endpoint=url, remedy=remedy)


def basic(client_id: str, secret: str) -> str:
    """A client's Authorization header. Each part is form-encoded (RFC 6749, section 2.3.1)."""
    pair = f"{quote_plus(client_id)}:{quote_plus(secret)}"
    return "Basic " + base64.b64encode(pair.encode()).decode()


async def fetch_object(
    client: Client, limits: Limits, url: str, headers: dict[str, str] | None = None, form: str = ""
) -> Json:
    """GET a JSON object, or POST a form for one."""
    reply = await client.fetch(
        "POST" if form else "GET",
        url,
        headers={"Accept": "application/json", **(headers or {})},
        body=form.encode(),
        max_bytes=limits.manifest_bytes,
        seconds=limits.manifest_seconds,
    )
    if reply.status != 200:
        raise unavailable(f"The answer was HTTP {reply.status}", url)
    try:
        value = wire.loads(reply.body, limits.json_depth)
    except RpcError as error:
        raise unavailable(error.message, url) from None
    if type(value) is not dict:
        raise unavailable("The answer is not a JSON object", url)
    return value


async def fetch_metadata(client: Client, limits: Limits, issuer: str) -> Json:
    """The first document found. Its `issuer` is not yet compared."""
    misses = []
    for url in metadata_urls(issuer):
        try:
            if "issuer" in (document := await fetch_object(client, limits, url)):
                return document
            misses.append(f"{url}: it names no issuer")
        except ServerError as error:
            if error.code not in _MISSES:  # The host itself is unreachable.
                raise
            misses.append(f"{url}: {error.message}")
    raise unavailable(f"No metadata was found ({'; '.join(misses)})", issuer)


class CachedDocument(Generic[T]):
    """A document that many requests need and one fetches. Callers cannot make us ask the issuer
    more often than every `pause` seconds, and in an outage it is kept for `stale` seconds."""

    def __init__(self, fetch: Callable[[], Awaitable[T]], *, pause: float, stale: float) -> None:
        self._fetch = fetch
        self._pause = pause
        self._stale = stale
        self._lock = asyncio.Lock()
        self._value: T | None = None
        self._failure: LockgateError | None = None
        self._fetched = self._tried = float("-inf")

    async def get(self, max_age: float) -> T:
        # While one request renews a usable document, the others do not queue behind it.
        bridged = max_age and self._lock.locked() and self._age() <= self._stale
        if self._age() >= max_age and not bridged:
            async with self._lock:
                if time.monotonic() - self._tried >= self._pause:
                    await self._refresh()
        if self._failure and self._age() > self._stale:
            raise unavailable(self._failure.message, self._failure.endpoint)
        assert self._value is not None
        return self._value

    async def _refresh(self) -> None:
        try:
            self._value, self._failure = await self._fetch(), None
            self._fetched = time.monotonic()
        except LockgateError as error:
            self._failure = error
        self._tried = time.monotonic()

    def _age(self) -> float:
        return time.monotonic() - self._fetched
