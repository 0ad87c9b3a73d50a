"""What a small call costs: beside the peers, and as users, calls and tools add up."""

import contextlib
import sys

from benchmarks.gateway import crowd, load, peers
from benchmarks.gateway.load import LEGACY
from benchmarks.gateway.rounds import compete, ratios, report, table

USERS = 5000
RUN_CALLS, RUN_SAMPLE = 1000, 100
_LINK = "https://docs.example/search?page={0}&from=item{0}"


def _verdicts(costs, pairs):
    """Each pair is two contestants, and the target for the first's CPU over the second's."""
    rows = [[f"{a} / {b}", f"{ratios(costs[a], costs[b])[1]:.3g}", aim] for a, b, aim in pairs]
    table(["CPU", "Ratio", "Target"], rows)


async def http(options):
    with contextlib.ExitStack() as stack:
        upstream = stack.enter_context(peers.http_server())

        def lockgate(commit=None):
            writes = {"tools": {"write": {"policy": "allow"}}}
            return stack.enter_context(
                peers.lockgate({"s": peers.remote(upstream) | writes}, commit)
            )

        ours, release = lockgate(), f"Lockgate at {peers.RELEASE}"
        contestants = {"Lockgate": (ours, {})}
        for commit in (peers.RELEASE, *options.commit):
            contestants[f"Lockgate at {commit}"] = (lockgate(commit), {})
        contestants |= {
            "FastMCP's proxy": (stack.enter_context(peers.fastmcp(upstream)), {}),
            "nginx": (stack.enter_context(peers.nginx(upstream)), {}),
            "Lockgate, legacy client": (ours, {"era": LEGACY}),
            "Lockgate, a write (synced to disk first)": (ours, {"tool": "write"}),
        }
        costs = await compete(contestants, options.rounds)
    report("HTTP to HTTP", costs)
    targets = [
        ("Lockgate", release, "at most 0.65; aim for 0.45"),
        ("FastMCP's proxy", "Lockgate", "at least 17; aim for 25"),
        ("Lockgate", "nginx", "aim for 3"),
    ]
    _verdicts(costs, targets)


async def stdio(options):
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(peers.lockgate({"s": peers.local()}))
        contestants, targets = {"Lockgate": (ours, {})}, []
        for version, node in (peers.nodes(options.node) or sys.exit("No Node was found.")).items():
            name = f"mcp-proxy on Node {version}"
            contestants[name] = (stack.enter_context(peers.mcp_proxy(node)), {})
            targets.append((name, "Lockgate", "at least 3.75" if version[:4] == "v24." else ""))
        contestants["Lockgate, legacy client"] = (ours, {"era": LEGACY})
        costs = await compete(contestants, options.rounds)
    report("HTTP to stdio", costs)
    _verdicts(costs, targets)


async def users(options):
    with (
        peers.http_server() as upstream,
        crowd.signed_in(upstream, 1) as (alone, first),
        crowd.signed_in(upstream, USERS) as (crowded, everyone),
    ):
        await crowd.call_once(alone, first)
        await crowd.call_once(crowded, everyone)
        await crowd.pause()
        one, many = "The only user", f"The last of {USERS:,} users"
        costs = await compete({one: (alone, {}), many: (crowded, {})}, options.rounds)
        resident = [it.process.memory_info().rss / 1e6 for it in (alone, crowded)]
    report("Signed in", costs)
    print("Resident: {:.0f} MB with one user, and {:.0f} MB with all.\n".format(*resident))
    _verdicts(costs, [(many, one, "at most 1.1")])


async def run(options):
    """`search` says that it reaches outside, so each link is looked up in what the run has read."""
    kinds = {"A read": {}, "A read of a link": {"tool": "search", "form": _LINK}}
    late, rest = f"to {RUN_CALLS:,}", RUN_CALLS - 2 * RUN_SAMPLE - 1
    costs = {f"{kind}, {when}": [] for kind in kinds for when in ("from call 2", late)}
    with (
        peers.http_server() as upstream,
        peers.lockgate({"s": peers.remote(upstream)}, key=["--sets-run"]) as ours,
    ):
        for number in range(options.rounds // 2 + 1):
            for kind, what in kinds.items():
                ours.headers["Lockgate-Run"] = f"run-{number}-{len(what)}"
                # The first call opens the run, which would make the early calls look dearer.
                await load.measure(ours, calls=1, connections=1, **what)
                first = await load.measure(ours, calls=RUN_SAMPLE, connections=1, **what)
                await load.measure(ours, calls=rest, connections=1, **what)
                last = await load.measure(ours, calls=RUN_SAMPLE, connections=1, **what)
                if number:  # The first warms up.
                    costs[f"{kind}, from call 2"].append(first)
                    costs[f"{kind}, {late}"].append(last)
    report(f"{RUN_SAMPLE} calls of a run", costs)
    _verdicts(costs, [(f"{it}, {late}", f"{it}, from call 2", "at most 1.1") for it in kinds])


async def tools(options):
    with (
        peers.http_server(10) as few,
        peers.http_server(10_000) as many,
        peers.lockgate({"s": peers.remote(few)}) as small,
        peers.lockgate({"s": peers.remote(many)}) as large,
    ):
        report("Tools", await compete({"10": (small, {}), "10,000": (large, {})}, options.rounds))
