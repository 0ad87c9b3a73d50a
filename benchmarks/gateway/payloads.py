"""What large results cost, and what one caller's load does to another caller."""

import asyncio
import contextlib
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import uvloop

from benchmarks.gateway import load, payload_server, peers, rounds
from lockgate.config.limits import Limits
from tests.support import processes

MB = 1_000_000
_TURN_BYTES = 20 * MB
_ROUNDS = 21
_START_SECONDS = 4  # By then a new gateway has compiled the console's templates.
_PACE_SECONDS = 0.01  # Between a bystander's calls.
_REPEATS = 3  # Of a load, back to back.


@contextlib.contextmanager
def _large_server():
    port = processes.free_port()
    with processes.listening([sys.executable, payload_server.__file__, port], port):
        # Long and random, so that every result is searched for it.
        headers = {"X-API-Key": "q8Zr4Lm2Xv7Tb1Nc9Kd3Wf6Hs0Jy5PgA"}
        yield peers.remote(port) | {"headers": headers, "policy": "allow"}


async def _call(client, tool, size, refusal=None, **arguments):
    params = {"name": tool, "arguments": {"size": size, **arguments}, "_meta": load.META}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    body = msgspec.json.encode(message)
    headers = {"Content-Type": "application/json", "Content-Length": len(body)}
    headers |= {"Mcp-Method": "tools/call", "Mcp-Name": tool}
    answer = await client.send("POST", headers, body)
    client.chunks = client.answer = None
    wanted = refusal or payload_server.payload(tool, size)
    if not answer.startswith(wanted, answer.find(wanted[:20])):
        raise AssertionError(f"A wrong answer: {answer[:500]!r}")


async def _cpu_ms_per_mb(gateway, tool, size):
    client, calls = await load.Client.open(gateway), _TURN_BYTES // size
    before = gateway.cpu_seconds()
    for _ in range(calls):
        await _call(client, tool, size)
    await asyncio.sleep(0.15)  # The last batch of audit records is part of the cost.
    client.transport.close()
    return (gateway.cpu_seconds() - before) * 1000 / (calls * size / MB)


async def sizes(options):
    rows = []
    with (
        _large_server() as server,
        peers.lockgate({"large": server}) as ours,
        peers.lockgate({"large": server}, peers.RELEASE) as released,
    ):
        await asyncio.sleep(_START_SECONDS)
        for tool in ("text", "structured"):
            for size in (MB // 10, MB, 10 * MB):
                _, *costs = [
                    [await _cpu_ms_per_mb(it, tool, size) for it in (ours, released)]
                    for _ in range(1 + min(options.rounds, _ROUNDS))
                ]
                medians = (f"{statistics.median(it):.1f}" for it in zip(*costs, strict=True))
                ratio = statistics.median(new / old for new, old in costs)
                rows.append([tool.capitalize(), f"{size:,}", *medians, f"{ratio:.2f}"])
    rounds.table(["Result", "Bytes", "CPU, ms per MB", f"At {peers.RELEASE}", "Ratio"], rows)


def _calls(count, tool, size, **arguments):
    async def run(gateway):
        clients = [await load.Client.open(gateway) for _ in range(count)]
        for _ in range(_REPEATS):
            await asyncio.gather(*(_call(it, tool, size, **arguments) for it in clients))
        for client in clients:
            client.transport.close()

    return run


def _loads():
    rows = msgspec.Raw(msgspec.json.encode(payload_server.rows(8 * MB)))
    most = Limits().request_objects - 20  # The envelope has a few too.
    arrays = msgspec.Raw(b"[%b[]]" % (b"[]," * most))  # They cost more than objects.
    empty = msgspec.Raw(b"[%b{}]" % (b"{}," * (8 * MB // 3)))
    return {
        "An 8 MB request of text": _calls(1, "store", 100, text="Some words. " * (8 * MB // 12)),
        "An 8 MB request of rows": _calls(1, "text", 100, more=rows),
        "A request of as many empty arrays as are allowed": _calls(1, "text", 100, more=arrays),
        "An 8 MB request of empty objects, refused": _calls(
            1, "text", 100, refusal=b"JSON objects and arrays", more=empty
        ),
        "A 26 MB result of text": _calls(1, "text", 26 * MB),
        "A 26 MB result of rows": _calls(1, "structured", 26 * MB),
        "200 results of 5 MB at once, text": _calls(200, "text", 5 * MB),
        "200 results of 5 MB at once, rows": _calls(200, "structured", 5 * MB),
        "A flood on 250 connections": lambda it: load.measure(it, seconds=4, connections=250),
    }


async def loads(_options):
    rows = []
    with (
        _large_server() as large,
        peers.http_server() as small,
        peers.approved({"large": large, "s": peers.remote(small)}) as (command, env),
    ):
        caller, other = (_key(command, env, user) for user in ("heavy", "bystander"))
        for name, run in _loads().items():
            with peers.serving(command, env, caller) as gateway:
                for tool in ("text", "structured"):  # The first call connects.
                    await _calls(1, tool, 100)(gateway)
                quiet = await _beside(gateway, other, lambda _: asyncio.sleep(2))
                busy = await _beside(gateway, other, run)
                status = Path(f"/proc/{gateway.process.pid}/status").read_text()
            peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / MB
            times = (_percentile(quiet, 99), _percentile(busy, 50), _percentile(busy, 99))
            rows.append([name, f"{peak:.0f}", *(f"{it:.1f}" for it in times)])
    headings = ["Load", "Peak, MB", "Bystander's quiet p99, ms", "p50, ms", "p99, ms"]
    rounds.table(headings, rows)


def _key(command, env, user):
    made = subprocess.check_output([*command, "key", "create", "--json", "--user", user], env=env)
    return {"Authorization": f"Bearer {json.loads(made)['secret']}"}


def _percentile(times, percent):
    return sorted(times)[len(times) * percent // 100] * 1000


async def _beside(gateway, headers, run):
    """A bystander's times during a load. It has its own process, which the load does not stall."""
    command = [sys.executable, "-m", __name__, str(gateway.port), json.dumps(headers)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as bystander:
        bystander.stdout.readline()
        await run(gateway)
        return json.loads(bystander.communicate()[0])


async def _stand_by(gateway):
    """Calls at a fixed pace until its input ends. So a stall counts for each call it meets."""
    idle, times = [await load.Client.open(gateway) for _ in range(10)], []
    await asyncio.gather(*(client.call("echo") for client in idle))

    async def call(due):
        client = idle.pop() if idle else await load.Client.open(gateway)
        await client.call("echo")
        times.append(time.perf_counter() - due)
        idle.append(client)

    ended = asyncio.create_task(asyncio.to_thread(sys.stdin.read))
    print(flush=True)
    async with asyncio.TaskGroup() as calls:
        due = time.perf_counter()
        while not ended.done():
            calls.create_task(call(due))
            due += _PACE_SECONDS
            await asyncio.sleep(due - time.perf_counter())
    print(json.dumps(times))


PARTS = (sizes, loads)

if __name__ == "__main__":
    uvloop.run(_stand_by(peers.Gateway(int(sys.argv[1]), None, json.loads(sys.argv[2]))))
