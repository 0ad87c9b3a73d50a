"""Three replica processes behind nginx on PostgreSQL, under load while things break."""

import asyncio
import itertools
import json
import time
from collections import Counter
from dataclasses import dataclass

import aiohttp
import pytest

from lockgate.protocol.errors import RpcError
from lockgate.store.database import RECONNECT_SECONDS
from tests.fleet import nginx
from tests.gateway.peer import Peer, text
from tests.support.clients import ERAS, HttpClient
from tests.support.processes import PATIENCE, eventually, free_port
from tests.support.stores import only_postgres

pytestmark = only_postgres

CONSENTS = {"capabilities": {"elicitation": {}}, "answer": lambda *_: {"action": "accept"}}
TOOLS = ("modern_write", "legacy_write", "modern_echo", "legacy_echo")


class Ledger(Peer):
    """A server whose writes can be kept in flight."""

    def __init__(self, era, gate):
        super().__init__(era)
        self.gate = gate

    async def _write(self, params, send, id):
        await self.gate.wait()
        return text(json.dumps({"id": id}))


class Undelivered(OSError):
    pass


class Client(HttpClient):
    """Gives a call up when its answer to a question cannot be delivered."""

    async def send(self, message):
        async with self.post(message) as response:
            if response.status != 202:
                self.undelivered.set_exception(Undelivered(await response.text()))

    async def checked(self, tool, id):
        self.headers["X-Call"] = id
        self.undelivered = asyncio.Future()
        call = self.start(self.text(tool, {"id": id}))
        done, _ = await asyncio.wait(
            [call, self.undelivered], timeout=PATIENCE, return_when=asyncio.FIRST_COMPLETED
        )
        call.cancel()
        assert json.loads(done.pop().result())["id"] == id


@dataclass
class Call:
    id: str
    era: str
    tool: str
    started: float
    ended: float = 0
    error: Exception | None = None


class Fleet:
    async def start(self, project, store_url, stack):
        self.project, self.calls, self.stopping = project, [], False
        self.gate = asyncio.Event()
        self.gate.set()
        self.servers = {
            era: await stack.enter_async_context(Ledger(era, self.gate).serving()) for era in ERAS
        }
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        project.write(
            store=store_url,
            gateway={"public_url": self.url},
            servers={era: {"url": server.url} for era, server in self.servers.items()},
        )
        # Together, on an empty database.
        starting = (asyncio.to_thread(stack.enter_context, project.serve()) for _ in range(3))
        self.replicas = await asyncio.gather(*starting)
        stack.enter_context(nginx.balancing(project.folder, port, map(address, self.replicas)))
        await project.aapprove()
        key = (await project.acli("key", "create", "--json")).ok().json["secret"]
        self.headers = {"Authorization": f"Bearer {key}"}
        for replica in self.replicas:
            async with HttpClient(replica.url, headers=self.headers) as client:
                await eventually(lambda client=client: offers_all(client))
        self.loads = []
        for era in ERAS * 4:
            client = Client(f"{self.url}/mcp", era, headers=self.headers, **CONSENTS)
            await stack.enter_async_context(client)
            self.loads.append(client.start(self._load(client, era, len(self.loads))))

    async def _load(self, client, era, number):
        for count, tool in enumerate(itertools.cycle(TOOLS)):
            if self.stopping:
                return
            self.calls.append(call := Call(f"{number}-{count}", era, tool, time.monotonic()))
            try:
                await client.checked(tool, call.id)
            except (AssertionError, RpcError, ValueError, OSError, aiohttp.ClientError) as error:
                call.error = error
            call.ended = time.monotonic()

    async def serves(self, tools=TOOLS, times=6):
        """Wait until clients of both eras have had each tool answer some more calls."""
        start = len(self.calls)

        def enough():
            good = Counter(
                (it.era, it.tool) for it in self.calls[start:] if it.ended and not it.error
            )
            return all(good[era, tool] >= times for era in ERAS for tool in tools)

        await eventually(enough)

    async def stop(self):
        self.stopping = True
        await asyncio.gather(*self.loads)

    def writes(self):
        calls = (call for server in self.servers.values() for call in server.calls)
        return Counter(call["arguments"]["id"] for call in calls if call["name"] == "write")

    async def records(self, tool):
        ran = (await self.project.acli("log", "--json", "--limit", 0, "--tool", tool)).ok()
        return [json.loads(line) for line in ran.out.splitlines()]


def address(replica):
    return replica.base.removeprefix("http://")


async def offers_all(client):
    return set(TOOLS) <= set(await client.names())


@pytest.fixture
async def fleet(project, store_url, stack):
    await (fleet := Fleet()).start(project, store_url, stack)
    return fleet


async def test_a_killed_replica_and_a_database_restart(fleet, cluster, stack):
    victim, *survivors = fleet.replicas
    await fleet.serves()

    # Writes are at their server when the replica dies, and at least one of them is its own.
    fleet.gate.clear()
    doomed = HttpClient(victim.url, headers=fleet.headers, **CONSENTS)
    await stack.enter_async_context(doomed)
    lost = doomed.start(doomed.call("modern_write", {"id": "lost"}))
    await eventually(lambda: "lost" in fleet.writes())
    victim.process.kill()
    victim.process.wait()
    killed = time.monotonic()
    fleet.gate.set()
    with pytest.raises(aiohttp.ClientError):
        await lost
    await fleet.serves()

    outage = time.monotonic()
    await asyncio.to_thread(cluster.stop, crash=True)
    try:
        await fleet.serves(tools=("modern_echo", "legacy_echo"))
    finally:
        await asyncio.to_thread(cluster.start)
    await fleet.serves()
    recovered = time.monotonic() + RECONNECT_SECONDS
    await eventually(lambda: time.monotonic() > recovered)
    await fleet.serves()
    await fleet.stop()
    for replica in survivors:
        replica.process.terminate()
    assert [await asyncio.to_thread(replica.process.wait) for replica in survivors] == [0, 0]

    # No write ran twice, and each that reached a server is in the log with its consent.
    writes = fleet.writes()
    assert set(writes.values()) == {1}
    sent = [
        it for it in await fleet.records("write") if it["outcome"] in ("ok", "sent", "cancelled")
    ]
    logged = {it["arguments"]["id"]: it for it in sent if it["consent"] == "once"}
    assert writes.keys() <= logged.keys()
    assert logged["lost"]["outcome"] == "sent"
    (await fleet.project.acli("log", "--verify")).ok()

    # Only calls that the victim held, and writes that were refused in the outage, failed.
    holders, refused = nginx.holders(fleet.project.folder), 0
    for call in (call for call in fleet.calls if call.error):
        # A legacy call is two requests at once: itself and its consent.
        held = holders[call.id][-1 if call.era == "modern" else 0 :]
        if address(victim) in held and call.started < killed:
            continue
        told = f"{call.error} {getattr(call.error, 'data', '')}"
        assert "store_unavailable" in told and "write" in call.tool, (call, held)
        assert call.ended > outage and call.started < recovered, call
        # A consent that was relayed as the database went down can arrive and yet be reported lost.
        assert call.id not in writes or isinstance(call.error, Undelivered)
        refused += 1
    assert refused

    # Reads that waited in the survivors' backlogs are in the log too, once each.
    reads = Counter(it["arguments"]["id"] for it in await fleet.records("echo"))
    later = (it for it in fleet.calls if "echo" in it.tool and it.started > killed)
    assert {reads[call.id] for call in later} == {1}
    assert {it for each in holders.values() for it in each} >= set(map(address, fleet.replicas))


async def test_stopping_replicas_one_by_one_loses_no_call(fleet):
    await fleet.serves()
    for replica in fleet.replicas[:2]:
        replica.process.terminate()
        assert await asyncio.to_thread(replica.process.wait) == 0
        await fleet.serves()
    await fleet.stop()
    assert [call for call in fleet.calls if call.error] == []
    assert set(fleet.writes().values()) == {1}
