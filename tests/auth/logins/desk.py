"""One process's view of signing in: a store, Logins, and real connections."""

import contextlib
import json
from types import SimpleNamespace

import msgspec
import pytest

from lockgate.auth.logins import Logins, records
from lockgate.config.limits import Limits
from lockgate.config.schema import Rules
from lockgate.config.variables import resolve
from lockgate.model.entry import Entry
from lockgate.model.server import Declared
from lockgate.net.client import Net
from lockgate.protocol.errors import LockgateError
from lockgate.store import Store
from lockgate.upstream.connection import Connection
from lockgate.upstream.handshake import Handshaker
from tests.support.provider import Browser

REDIRECT = "http://127.0.0.1:9/{issuer_hash}/callback"  # Browsers stop short of it.


def target_of(url, name="crm", **entry):
    entry = msgspec.convert({"url": url, **entry}, Entry)
    return resolve(Declared(name, entry, "lockgate.toml", "user"), {})


@contextlib.asynccontextmanager
async def open_desk(folder):
    async def commit(record):
        desk.records.append(record)

    store, limits = await Store.open(folder), Limits(handshake_seconds=90, probe_seconds=90)
    net = Net(Rules(), limits)
    desk = Desk(store, net, Logins(store, net, SimpleNamespace(commit=commit), limits))
    try:
        yield desk
    finally:
        await desk.logins.close()
        await net.close()
        await store.close()


class Desk:
    def __init__(self, store, net, logins):
        self.store, self.net, self.logins = store, net, logins
        self.records = []

    async def begin(self, target, owner=""):
        options = {"user": owner or "local", "browser": "b", "redirect_uri": REDIRECT}
        return await self.logins.begin(target, owner, **options)

    async def callback(self, target, owner="", user="an"):
        page = await Browser(user).visit(await self.begin(target, owner), stop_at="/callback")
        assert page.status == 0, page.text
        return page.url

    async def login(self, target, owner="", user="an"):
        await self.logins.finish(target, await self.callback(target, owner, user), browser="b")

    async def connect(self, target, owner=""):
        current = target if callable(target) else lambda: target
        handshaker = Handshaker(
            current(),
            net=self.net,
            credentials=self.logins.credentials(current, owner),
            limits=self.net.limits,
            capabilities={},
        )
        return await Connection.open(handshaker)

    async def call(self, target, tool="whoami", owner=""):
        connection = await self.connect(target, owner)
        try:
            result = await connection.request("tools/call", {"name": tool, "arguments": {}})
        finally:
            await connection.close()
        return result["content"][0]["text"]

    async def age(self, target, seconds):
        """Make the stored tokens older, and let any pause after a failure be over."""
        slot = records.slot_of(self.store, target, "")
        stored = json.loads(await self.store.get(records.TOKENS, slot))
        for name in ("issued_at", "expires_at"):
            stored["tokens"][name] -= seconds
        if (failure := stored["failure"]) and failure["retry_at"]:
            failure["retry_at"] = failure["first_failed_at"] = 1
        await self.store.put(records.TOKENS, slot, json.dumps(stored))


async def failure(work, code):
    with pytest.raises(LockgateError) as caught:
        await work
    assert caught.value.code == code, str(caught.value)
    return caught.value
