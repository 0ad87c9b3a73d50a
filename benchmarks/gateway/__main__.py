"""python -m benchmarks.gateway [PART...]     prints Markdown tables; all parts by default

Contestants take turns within a round, and each figure is the median of the rounds. A ratio of CPU
is taken within each round first, since the machine's speed drifts between them.
"""

import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import time

import uvloop

from benchmarks.gateway import load, peers
from benchmarks.gateway.load import LEGACY, Cost

ROUNDS = 30
SECONDS = 1  # Short turns, so that a slow spell of the machine falls on everyone alike.


def table(headings, rows):
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


async def compete(contestants, rounds=ROUNDS):
    """From {name: (gateway, options)} to {name: a Cost for each round}, after a warm-up."""
    costs, warming = {name: [] for name in contestants}, rounds // 3
    for _ in range(warming + rounds):
        for name, (gateway, options) in contestants.items():
            options = options if "calls" in options else {"seconds": SECONDS, **options}
            costs[name].append(await load.measure(gateway, **options))
    return {name: found[warming:] for name, found in costs.items()}


def report(title, costs):
    """The first is what the others are compared with."""
    first, rows = next(iter(costs.values())), []
    for name, rounds in costs.items():
        ratios = [it.cpu_us / base.cpu_us for it, base in zip(rounds, first, strict=True)]
        low, ratio, high = statistics.quantiles(ratios)
        it = Cost.median(rounds)
        cpu = [f"{it.cpu_us:,.0f}", f"{ratio:.3g}", f"{low:.3g} to {high:.3g}"]
        rows.append([name, *cpu, f"{it.p50_ms:.1f}", f"{it.p99_ms:.1f}", f"{it.per_second:,.0f}"])
    headings = [title, "CPU, µs", "Ratio", "Middle half", "p50, ms", "p99, ms", "Calls a second"]
    table(headings, rows)


async def http():
    with (
        peers.http_server() as upstream,
        peers.lockgate({"s": peers.remote(upstream) | {"policy": "allow"}}) as ours,
        peers.fastmcp(upstream) as fastmcp,
        peers.nginx(upstream) as nginx,
    ):
        contestants = {
            "Lockgate": (ours, {}),
            "nginx, bytes only": (nginx, {}),
            "FastMCP proxy, shared client": (fastmcp, {}),
            "Lockgate, legacy client": (ours, {"era": LEGACY}),
            "Lockgate, a write (synced to disk first)": (ours, {"tool": "write"}),
        }
        report("HTTP to HTTP", await compete(contestants))


async def stdio():
    with contextlib.ExitStack() as stack:
        gateways = {"Lockgate": stack.enter_context(peers.lockgate({"s": peers.local()}))}
        for version, node in (peers.nodes() or sys.exit("Node is not installed.")).items():
            gateways[f"mcp-proxy on Node {version}"] = stack.enter_context(peers.mcp_proxy(node))
        contestants = {name: (it, {}) for name, it in gateways.items()} | {
            f"{name}, legacy client": (it, {"era": LEGACY}) for name, it in gateways.items()
        }
        report("HTTP to stdio", await compete(contestants))


async def tools():
    with (
        peers.http_server(10) as few,
        peers.http_server(10_000) as many,
        peers.lockgate({"s": peers.remote(few)}) as small,
        peers.lockgate({"s": peers.remote(many)}) as large,
    ):
        report("Tools", await compete({"10": (small, {}), "10,000": (large, {})}))


async def sizes():
    with peers.http_server() as upstream, peers.lockgate({"s": peers.remote(upstream)}) as ours:
        contestants = {
            size: (ours, {"repeat": size // 10, "calls": 200_000_000 // size, "connections": 1})
            for size in (100_000, 1_000_000, 10_000_000)
        }
        costs = await compete(contestants, rounds=3)
    rows = [
        [
            f"{size:,}",
            f"{it.p50_ms:.1f}",
            f"{it.p50_ms / size * 1e6:.1f}",
            f"{it.cpu_us / size * 1e3:.1f}",
        ]
        for size, it in zip(costs, map(Cost.median, costs.values()), strict=True)
    ]
    table(["Result, bytes", "p50, ms", "ms per MB", "CPU, ms per MB"], rows)


def fifty():
    return {f"server{number}": peers.local() | {"prefix": f"s{number}"} for number in range(50)}


async def start():
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {"_meta": load.META}}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    ours, theirs = [], []
    with peers.approved(fifty()) as (command, env):
        for _ in range(ROUNDS):
            began = time.perf_counter()
            with subprocess.Popen([*command, "stdio"], env=env, **pipes) as process:
                process.stdin.write(json.dumps(request).encode() + b"\n")
                process.stdin.flush()
                listed = json.loads(process.stdout.readline())["result"]["tools"]
                ours.append(time.perf_counter() - began)
            assert len(listed) == 500
            began = time.perf_counter()
            subprocess.run([sys.executable, "-c", "import mcp"], check=True)
            theirs.append(time.perf_counter() - began)
    mine, base = statistics.median(ours), statistics.median(theirs)
    rows = [
        [
            "`lockgate stdio`, to all 500 tools of 50 servers",
            f"{mine * 1000:.0f}",
            f"{mine / base:.2f}",
        ],
        ['`python -c "import mcp"`', f"{base * 1000:.0f}", "1.00"],
    ]
    table(["Start", "ms", "Ratio"], rows)


def footprint(when, gateway):
    process = gateway.process
    megabytes = f"{process.memory_info().rss / 1e6:.1f}"
    return [when, megabytes, process.num_fds(), len(process.children(recursive=True))]


async def memory():
    with peers.lockgate(fifty()) as idle:
        await asyncio.sleep(3)
        rows = [footprint("50 idle servers", idle)]
    # Sessions expire within the run, as they would within a day.
    with peers.lockgate({"s": peers.local()}, limits={"session_idle_seconds": 5}) as busy:
        for step in range(11):
            await load.measure(busy, calls=20_000)
            for _ in range(10):
                await asyncio.gather(*(load.abandon(busy) for _ in range(20)))
            if step % 5 == 0:
                await asyncio.sleep(7)
                when = f"{step * 20_000:,} calls and {step * 200:,} abandoned clients later"
                rows.append(footprint(when if step else "One server, warmed up", busy))
    table(["`lockgate serve`", "Resident, MB", "Descriptors", "Children"], rows)


PARTS = {part.__name__: part for part in (http, stdio, start, tools, sizes, memory)}

if unknown := set(sys.argv[1:]) - PARTS.keys():
    sys.exit(f"There is no part named {min(unknown)}. The parts are: {', '.join(PARTS)}.")
print(f"Python {sys.version}\n")
for name in sys.argv[1:] or PARTS:
    uvloop.run(PARTS[name]())
