"""Which server returned a resource link to which caller, for URIs that nothing else routes."""

import asyncio
import contextlib
import functools
import hashlib
import time
from collections import OrderedDict
from dataclasses import dataclass

from lockgate.host.inventory.server import Server
from lockgate.host.runtime import Runtime
from lockgate.model.caller import Caller
from lockgate.protocol import wire
from lockgate.protocol.errors import StoreUnavailable
from lockgate.protocol.wire import Json
from lockgate.store import Table, Tx

LINKS = Table("resource_link", bool)  # By "DIGEST/SERVER_KEY", for other replicas and restarts.
_PER_RESULT = 1000


@dataclass(eq=False)
class ResourceLinks:
    runtime: Runtime

    def __post_init__(self) -> None:
        self._known: OrderedDict[str, set[str]] = OrderedDict()
        self._unsaved: list[str] = []
        self._saving: asyncio.Task[None] | None = None

    def note(self, caller: Caller, server: Server, result: Json) -> None:
        for uri in _uris(result)[:_PER_RESULT]:
            servers = self._known.setdefault(digest := _digest(caller, uri), set())
            if server.key not in servers:
                servers.add(server.key)
                self._unsaved.append(f"{digest}/{server.key}")
            if len(self._known) > self.runtime.limits.resource_links:
                self._known.popitem(last=False)
        if self._unsaved and (self._saving is None or self._saving.done()):
            self._saving = self.runtime.spawn(self._save(), finish=True)

    async def servers(self, caller: Caller, uri: str) -> set[str]:
        digest, stored = _digest(caller, uri), {}
        with contextlib.suppress(StoreUnavailable):
            stored = await self.runtime.store.items(LINKS, digest + "/")
        return self._known.get(digest, set()) | {key.partition("/")[2] for key in stored}

    async def _save(self) -> None:
        while self._unsaved:
            keys, self._unsaved = self._unsaved, []
            expires = time.time() + self.runtime.limits.named_run_seconds
            with contextlib.suppress(StoreUnavailable):
                await self.runtime.store.write(functools.partial(_put, keys, expires))


def _put(keys: list[str], expires: float, tx: Tx) -> None:
    for key in keys:
        tx.put(LINKS, key, True, expires=expires)


def _digest(caller: Caller, uri: str) -> str:
    return hashlib.sha256(wire.dumps([caller.id, uri])).hexdigest()[:32]


def _uris(result: Json) -> list[str]:
    blocks = result.get("content")
    if type(messages := result.get("messages")) is list:
        blocks = [message.get("content") for message in wire.objects(messages)]
    found: list[str] = []
    for block in wire.as_list(blocks):
        if type(block) is dict and block.get("type") in ("resource_link", "resource"):
            uri = wire.as_object(block.get("resource", block)).get("uri")
            found += [uri] if type(uri) is str else []
    return found
