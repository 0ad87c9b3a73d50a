"""Fetching the documents that describe servers, with retries and a cache.

Invariants:
- A document is served from the cache only to the site that fetched it, so the cache cannot carry
  a private answer past the address guard, a TLS pin or a token.
- Nothing is kept longer than `manifest_cache_max_seconds`, whatever its headers say.
- A failure is never cached, and an expired document is never served in its place.
"""

import asyncio
import contextlib
import random
import re
import time
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

from msgspec import Struct, structs

from lockgate.config.limits import Limits
from lockgate.discovery.official import CARD_TYPE, malformed
from lockgate.net.client import Client, Fetched, Net
from lockgate.protocol import wire
from lockgate.protocol.errors import RpcError, ServerError

_ACCEPT = f"{CARD_TYPE}, application/ai-catalog+json, application/json"
_MAX_AGE = re.compile(r'(?:^|[,\s])max-age="?([0-9]{1,12})')
_OVERHEAD = 1024  # What a cache entry costs beside its body, so that misses are bounded too.
# The codes of failures that are retried.
_TEMPORARY = ("manifest_unavailable", "connect_failed", "proxy_failed", "timeout", "disconnected")


class Site(Struct, frozen=True):
    """Where a document is fetched from. `url` is the anchor, as for Net.client."""

    url: str
    ca_file: str | None = None
    allow_http: bool = False
    written: bool = True
    pins: tuple[str, ...] = ()
    api: bool = False  # A registry, where a refusal is an error and not just an empty place.
    token: str | None = None
    certificate: tuple[str, str] | None = None

    def __repr__(self) -> str:
        return f"Site({self.url!r})"


class Manifest(Struct, frozen=True):
    url: str
    document: wire.Json  # Unverified, and shared with the cache.
    headers: Mapping[str, str]


class _Cached(Struct, frozen=True):
    manifest: Manifest | None
    expires: float
    size: int


def card_url(endpoint: str) -> str:
    """Where SEP-2127 recommends that a server keeps its card."""
    parts = urlsplit(endpoint)
    path = parts.path.rstrip("/") + "/server-card"
    return parts._replace(path=path, query="", fragment="").geturl()


def lifetime(headers: Mapping[str, str], limits: Limits) -> float:
    """For how many more seconds a response is fresh (RFC 9111, section 4.2)."""
    control = headers.get("cache-control", "").lower()
    if "no-store" in control or "no-cache" in control:
        return 0
    seconds = limits.manifest_cache_seconds
    if stated := _MAX_AGE.search(control):
        age = re.fullmatch("[0-9]{1,12}", headers.get("age", ""))
        seconds = max(0, int(stated[1]) - (int(age[0]) if age else 0))
    return min(seconds, limits.manifest_cache_max_seconds)


class Manifests:
    def __init__(self, net: Net, clock: Callable[[], float] = time.monotonic) -> None:
        self._net = net
        self._clock = clock
        self._cache: dict[tuple[str, Site], _Cached] = {}  # Oldest first.
        self._size = 0

    @property
    def limits(self) -> Limits:
        return self._net.limits

    async def fetch(
        self, url: str, site: Site, *, fresh: bool = False, retry: bool = True
    ) -> Manifest | None:
        """The JSON object at `url`, or None when nothing is published there."""
        cached = self._cache.get((url, site))
        if cached and not fresh and self._clock() < cached.expires:
            return cached.manifest
        known = cached.manifest if cached else None
        etag = known.headers.get("etag") if known else None
        reply = await self._get_with_retries(url, site, etag, retry)
        if cached and known and reply.status == 304:
            headers = {**known.headers, "age": "0", **reply.headers}
            manifest: Manifest | None = structs.replace(known, headers=headers)
            size = cached.size
        else:
            headers, size = dict(reply.headers), len(reply.body) + _OVERHEAD
            self._forget((url, site))
            manifest = self._read(url, reply)
        if "no-store" not in headers.get("cache-control", "").lower():
            expires = self._clock() + lifetime(headers, self.limits)
            self._keep((url, site), _Cached(manifest, expires, size))
        return manifest

    def drop(self, url: str) -> None:
        """Forget a document, validator and all."""
        for key in [key for key in self._cache if key[0] == url]:
            self._forget(key)

    async def vouches(self, site: Site, endpoint: str) -> bool:
        """Whether `endpoint` is a private address that the site, also private, may name.
        Raises ServerError where the guard refuses it even so."""
        try:
            await self._client(structs.replace(site, written=False)).check(endpoint)
        except ServerError:
            with contextlib.closing(self._client(site)) as client:
                await client.check(endpoint)
            return True
        return False

    def fresh_for(self, site: Site, *urls: str) -> float:
        """The seconds until `fetch` would ask for one of them again."""
        found = (self._cache.get((url, site)) for url in urls)
        return min((max(0, it.expires - self._clock()) if it else 0 for it in found), default=0)

    async def _get_with_retries(
        self, url: str, site: Site, etag: str | None, retry: bool
    ) -> Fetched:
        pauses = list(self.limits.manifest_retry_seconds) if retry else []
        while True:
            try:
                return await self._get(url, site, etag)
            except ServerError as error:
                error.stage, error.endpoint = "manifest", url.partition("?")[0]
                if not pauses or not (error.interrupted or error.code in _TEMPORARY):
                    raise
            await asyncio.sleep(pauses.pop(0) * random.uniform(0.75, 1.25))

    async def _get(self, url: str, site: Site, etag: str | None) -> Fetched:
        headers = {"Accept": _ACCEPT}
        if etag:
            headers["If-None-Match"] = etag
        if site.token:
            headers["Authorization"] = f"Bearer {site.token}"
        size, seconds = self.limits.manifest_bytes, self.limits.manifest_seconds
        with contextlib.closing(self._client(site)) as client:
            reply = await client.fetch("GET", url, headers, max_bytes=size, seconds=seconds)
        if reply.status in (408, 429) or (reply.status >= 500 and reply.status != 501):
            raise ServerError("manifest_unavailable", f"The answer was HTTP {reply.status}")
        if site.api and reply.status not in (200, 304, 404):
            detail = reply.body[:300].decode(errors="replace").strip()
            problem = f"The registry answered HTTP {reply.status}: {detail}"
            problem = problem.replace(site.token, "***") if site.token else problem
            remedy = "Check its `url` and `token` under [registries]."
            raise ServerError("registry_refused", problem, remedy=remedy)
        return reply

    def _client(self, site: Site) -> Client:
        return self._net.client(
            site.url,
            ca_file=site.ca_file,
            allow_http=site.allow_http,
            written=site.written,
            pins=site.pins,
            certificate=site.certificate,
        )

    def _read(self, url: str, reply: Fetched) -> Manifest | None:
        body = reply.body.removeprefix(b"\xef\xbb\xbf")
        # Many sites answer every path with their home page.
        is_json = "json" in reply.headers.get("content-type", "") or body.lstrip().startswith(b"{")
        if reply.status != 200 or not is_json or body.lstrip().startswith(b"<"):
            return None
        try:
            document = wire.loads(body, self.limits.json_depth)
        except RpcError as error:
            raise malformed(url, error.message) from None
        if type(document) is not dict:
            raise malformed(url, "it is not a JSON object")
        return Manifest(url, document, reply.headers)

    def _keep(self, key: tuple[str, Site], cached: _Cached) -> None:
        self._forget(key)
        self._cache[key] = cached
        self._size += cached.size
        while self._size > self.limits.cache_bytes:
            self._forget(next(iter(self._cache)))

    def _forget(self, key: tuple[str, Site]) -> None:
        if cached := self._cache.pop(key, None):
            self._size -= cached.size
