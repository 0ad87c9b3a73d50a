"""Asking a site which servers it has."""

import asyncio
from collections.abc import Iterable

from lockgate.discovery import documents
from lockgate.discovery.found import Found, merged
from lockgate.discovery.manifests import Manifests, Site
from lockgate.discovery.official import malformed
from lockgate.model.candidate import Source
from lockgate.net import urls
from lockgate.protocol.errors import LockgateError
from lockgate.protocol.wire import Json

# Best first. The dropped drafts are asked for only where nothing else is published.
PATHS = ("ai-catalog.json", "ard.json", "mcp/server-card.json", "mcp.json")
OLDER_PATHS = ("mcp", "mcp/server-card", "mcp-server-card", "mcp/catalog.json")


def site_url(domain: str) -> str:
    """The origin that a domain, or a URL on it, stands for."""
    if "://" not in domain:
        plain = urls.parse(f"http://{domain}")
        domain = f"{'http' if plain.loopback else 'https'}://{domain}"
    return urls.origin(domain)


class SiteProbe:
    """One search of one site. It follows each link once, and no more links than the limit."""

    def __init__(self, manifests: Manifests, site: Site, *, retry: bool = True) -> None:
        self._manifests = manifests
        self._site = site
        self._retry = retry
        self.so_far = Found(site=site)  # For a caller that will not wait for the slowest document.
        self._asked: set[str] = set()
        self._fetches = asyncio.Semaphore(manifests.limits.manifest_fetches)

    async def domain(self) -> Found:
        origin = urls.origin(self._site.url)
        for paths in (PATHS, OLDER_PATHS):
            found = await self._all([f"{origin}/.well-known/{path}" for path in paths])
            # Sites redirect unknown paths to their home page; that hides no other document.
            real = [error for error in found.errors if error.code != "redirect_refused"]
            if found.candidates or real:
                found.errors = real
                break
        found.fresh_for = self._manifests.fresh_for(self._site, *self._asked)
        return found

    async def document(self, url: str) -> Found:
        return await self._all([url])

    async def _read(self, document: Json, place: str, depth: int) -> Found:
        limits = self._manifests.limits
        try:
            if not documents.is_catalog(document):
                found = documents.candidates(document, Source("well_known", place))
                if len(self.so_far.candidates) + len(found) > limits.site_servers:
                    raise malformed(
                        place, f"the site lists more than {limits.site_servers} servers"
                    )
                self.so_far.candidates += found
                return Found(found)
            if depth >= (limit := limits.catalog_depth):
                raise malformed(place, f"catalogs are nested deeper than the limit of {limit}")
            links = documents.links(document, place)
            if len(self._asked) + len(links) > (limit := limits.catalog_entries):
                raise malformed(place, f"its catalogs hold more than the limit of {limit} entries")
        except LockgateError as error:
            return Found(errors=[error])
        wanted = self._new(link.url for link in links if link.url)
        inline = (
            self._read(link.data, place, depth + 1) for link in links if link.data is not None
        )
        linked = (self._fetch(url, depth + 1) for url in wanted)
        return Found.of(await asyncio.gather(*inline, *linked))

    async def _all(self, places: Iterable[str]) -> Found:
        found = Found.of(await asyncio.gather(*(self._fetch(u, 0) for u in self._new(places))))
        once = {(error.code, error.message): error for error in reversed(found.errors)}
        return Found(merged(found.candidates), [*reversed(once.values())], self._site)

    def _new(self, places: Iterable[str]) -> list[str]:
        new = [url for url in dict.fromkeys(places) if url not in self._asked]
        self._asked.update(new)
        return new

    async def _fetch(self, url: str, depth: int) -> Found:
        try:
            async with self._fetches:
                manifest = await self._manifests.fetch(url, self._site, retry=self._retry)
        except LockgateError as error:
            return Found(errors=[error])
        if manifest:
            return await self._read(manifest.document, url, depth)
        missing = malformed(url, "a catalog lists it, but no JSON is served there")
        return Found(errors=[missing] if depth else [])
