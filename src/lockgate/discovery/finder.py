"""Finding servers in files, pastes, sites and registries, for the CLI and the console."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from lockgate.config.files import Config, read_text
from lockgate.config.parse import invalid, parse
from lockgate.config.schema import Registry
from lockgate.config.variables import Expander
from lockgate.discovery import (
    checksums,
    configs,
    documents,
    editors,
    elsewhere,
    pastes,
    registry,
    wellknown,
    wrapped,
)
from lockgate.discovery.found import Found, merged
from lockgate.discovery.manifests import Manifests, Site, card_url
from lockgate.discovery.registry import RegistryClient
from lockgate.discovery.wellknown import SiteProbe
from lockgate.model.candidate import Candidate, Source
from lockgate.net import urls
from lockgate.protocol.errors import ConfigError, LockgateError

_LISTING = re.compile(r"([a-zA-Z0-9-]+\.[a-zA-Z0-9.-]+/[a-zA-Z0-9._-]+)(?:@(\S+))?")
_DOMAIN = re.compile(r"(?:localhost|(?:[\w-]+\.)+[\w-]+|\[[0-9a-f:]+\])(?::[0-9]+)?/?")
# A URL without its scheme. With only a domain before the path, it may be a registry's name.
_ADDRESS = re.compile(r"(?:localhost|[0-9]+(?:\.[0-9]+){3}|(?:[\w.-]+|\[[0-9a-f:]+\]):[0-9]+)/\S+")
_EARLY_SECONDS = 0.25
_FILE = re.compile(r"\S*\.(?:jsonc?|toml|ya?ml)")


@dataclass(eq=False)
class Finder:
    config: Config
    manifests: Manifests
    secrets: Mapping[str, str]
    retry: bool = True

    def files(self, folder: Path) -> Found:
        """What lockgate.toml and every editor's files hold, for a user in `folder`."""
        parts = []
        for declared in self.config.servers.values():
            project = declared.folder if declared.scope == "project" else None
            own = configs.own({declared.name: declared.entry}, declared.source, project)
            parts.append(Found(own))
        for editor in editors.EDITORS.values():
            files, errors = configs.scan(editor, folder)
            parts.append(Found([one for file in files for one in _servers(file, editor)], errors))
        found = Found.of(parts)
        once = {str(error): error for error in found.errors}  # Some editors share a file.
        return Found(found.candidates, list(once.values()))

    async def locate(self, text: str, *, published: bool = False) -> Found:
        """The servers that a paste stands for. It never reads a file.

        `published`: a site's bare URL stands only for what the site lists, never for itself."""
        text = text.removeprefix("\ufeff").replace("\xa0", " ").strip()  # As web pages indent.
        if pastes.is_link(text):
            return Found(pastes.link(text))
        if pastes.is_snippet(text):
            return Found(pastes.snippet(text))
        if re.match(r"(?i)https?://", text):
            return await self._url(text, published)
        if _ADDRESS.fullmatch(text):
            scheme = "http" if urls.parse(f"http://{text}").loopback else "https"
            return await self._url(f"{scheme}://{text}", published)
        if listing := _LISTING.fullmatch(text):
            return await self._listing(listing[1], listing[2] or "latest")
        if _FILE.fullmatch(text):
            raise ConfigError("config_invalid", f"{text}: there is no such file", stage="locate")
        if _DOMAIN.fullmatch(text):
            return await self.domain(text)
        return Found([pastes.command_line(text)])

    def file(self, path: Path) -> Found:
        """Every entry of a config file or a saved manifest, duplicates included."""
        text, place = read_text(path), str(path)
        if path.suffix.lower() in (".yaml", ".yml"):
            raise invalid(place, "it is YAML, and Lockgate reads JSON and TOML. Convert it first")
        document = configs.parse(text, place, toml=configs.is_toml(path))
        if configs.is_toml(path) and (path.name == "lockgate.toml" or "servers" in document):
            return Found(configs.own(parse(text, place).servers, place, None))
        if documents.is_manifest(document):
            return Found(documents.saved(document, Source("well_known", place)))
        editor, project = editors.owner(path)
        more, skipped = elsewhere.tables(document, editor)
        editor = structs.replace(editor, tables=(*editor.tables, *more))
        errors = [invalid(place, f"`{'.'.join(keys)}` was skipped: {why}") for keys, why in skipped]
        return Found(_servers(configs.read(path, editor, project), editor), list(errors))

    async def search(self, words: Sequence[str], limit: int) -> Found:
        async def ask(settings: Registry) -> Found:
            try:
                listings = await self._client(settings).search(words, limit)
            except LockgateError as error:
                return Found(errors=[error])
            return Found([one for ways in listings for one in ways])

        registries = registry.configured(self.config).values()
        return Found.of(await asyncio.gather(*map(ask, registries)))

    async def domain(
        self, domain: str, early: Callable[[Found], Awaitable[None]] | None = None
    ) -> Found:
        """While some document is still being fetched, `early` is given the rest."""
        try:
            probe = self._probe(wellknown.site_url(domain))
        except LockgateError as error:
            error.endpoint = error.endpoint or domain
            return Found(errors=[error])
        whole, told = asyncio.create_task(probe.domain()), 0
        try:
            while early and not (await asyncio.wait([whole], timeout=_EARLY_SECONDS))[0]:
                if new := probe.so_far.candidates[told:]:
                    told += len(new)
                    await early(Found(merged(new), site=probe.so_far.site))
            return await whole
        finally:
            whole.cancel()

    async def watched(self, settings: Registry) -> Found:
        """The listings that a registry's `watch` names, each by its first usable way to run."""
        try:
            client = self._client(settings)
            listings = await asyncio.gather(*map(client.matching, settings.watch))
        except LockgateError as error:
            return Found(errors=[error])
        best = {ways[0].name: preferred(ways) for matched in listings for ways in matched}
        return Found(await checksums.checked(best.values()), [], client.site, client.fresh_for())

    async def _url(self, url: str, published: bool) -> Found:
        pasted = pastes.url(url)
        if "${" in url:
            return Found([pasted])
        parsed, probe = urls.parse(url), self._probe(url, retry=False)
        if re.search(r"/\.well-known/|\.json$|/server-card$", parsed.path):
            return await probe.document(url)
        site = Found()
        if parsed.path == "/" and not parsed.query:
            site = await probe.domain()
            if site.candidates or published:
                return site
        # A card only adds to what the user wrote, so having none is no failure.
        card = await probe.document(card_url(url))
        faults = [one for one in (*site.errors, *card.errors) if one.code == "manifest_invalid"]
        for one in card.candidates:
            if one.form and one.form.url == url:
                return Found([structs.replace(one, sources=one.sources + pasted.sources)], faults)
        return Found([pasted], faults)

    async def _listing(self, name: str, version: str) -> Found:
        # In order, and a failure ends it: a name that a private registry may hold must not be
        # taken from the next.
        for settings in registry.configured(self.config).values():
            client = self._client(settings)
            if ways := await client.get(name, version):
                return Found(ways, site=client.site)
        remedy = f"Look with `lockgate search`. If you meant a URL, write https://{name}."
        raise ConfigError("not_found", f"No registry lists {name}", stage="locate", remedy=remedy)

    def _expander(self) -> Expander:
        return Expander(str(self.config.main_file.parent), self.secrets)

    def _client(self, settings: Registry) -> RegistryClient:
        return RegistryClient(self.manifests, settings, self._expander(), retry=self.retry)

    def _probe(self, url: str, *, retry: bool = True) -> SiteProbe:
        ca_file = self.config.settings.discovery.ca_file
        site = Site(url, ca_file=ca_file and self._expander().path(ca_file))
        return SiteProbe(self.manifests, site, retry=retry and self.retry)


def _servers(file: configs.EditorFile, editor: editors.Editor) -> list[Candidate]:
    """With each wrapped entry as the server that is behind it."""
    found = []
    for table in file.tables:
        direct = {one.name: one for one in table.candidates}
        for name, raw in table.entries.items():
            source = Source("config", str(file.path), name, editor.id or None, table.project)
            if name in direct:
                found.append(direct[name])
            elif (entry := wrapped.read(raw, editor, source)) and not entry.line.server:
                found.append(wrapped.candidate(entry, enabled=not table.is_off(name)))
    return found


def preferred(ways: Sequence[Candidate]) -> Candidate:
    """The first way to run a listing that works, and that needs nothing if there is one."""
    return min(ways, key=lambda one: (one.problem is not None, bool(one.missing)))
