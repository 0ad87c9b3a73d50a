"""python -m benchmarks.audit [--postgres] [RECORDS]     prints Markdown tables

Fills a log (a million records by default), then measures writing to it and searching it. Writing is
compared with inserting the same JSON into a bare table, with no chain, index or totals. CPU is this
process's, over all its threads: PostgreSQL's own is not counted.
"""

import argparse
import asyncio
import contextlib
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import msgspec

from lockgate.audit import AuditLog, Filter
from lockgate.config.files import Config
from lockgate.config.limits import DAY
from lockgate.config.schema import Settings
from lockgate.model.record import Record
from lockgate.store import Store
from tests.support.charts import chart_of
from tests.support.postgres import Cluster

ROUNDS = 30
chance = random.Random(1)
NOW = time.time()
MONTH = {"since": NOW - 31 * DAY}
SEARCHES = {
    "The last 100 records": lambda log: log.query(),
    "One caller": lambda log: log.query(Filter(caller="user3")),
    "One run": lambda log: log.query(Filter(run="run3-5")),
    "A server's tool's errors": lambda log: log.query(
        Filter(server="server3", tool="tool1", outcome="error")
    ),
    "Common names that never meet": lambda log: log.query(
        Filter(agent="agent1", outcome="refused")
    ),
    "A day three weeks ago": lambda log: log.query(
        Filter(since=NOW - 21 * DAY, until=NOW - 20 * DAY)
    ),
    "Runs": lambda log: log.runs(),
    "A month's chart": lambda log: chart_of(log, Filter(**MONTH)),
    "A month's chart of one server": lambda log: chart_of(log, Filter(server="server3", **MONTH)),
    "A month's chart of one agent": lambda log: chart_of(log, Filter(agent="agent1", **MONTH)),
    "An export's first record": lambda log: anext(log.export(Filter(server="server3"))),
}


def record(number, when, *, varied=True):
    caller, server, tool = (chance.randrange(n if varied else 1) for n in (50, 200, 20))
    agent = caller % 3
    return Record(
        time=when,
        call=f"0123456789abcdef-{number:x}",
        caller=f"user{caller}",
        agent=f"agent{agent}",
        run=f"run{caller}-{number // 2000}",
        server=f"server{server}",
        method="tools/call",
        tool=f"tool{tool}",
        arguments={"query": "a few words", "limit": 10},
        outcome="ok" if chance.random() < 0.95 else "error" if agent else "refused",
        ms=round(chance.lognormvariate(3, 1 if varied else 0.2), 3),
        result="x" * 100,
    )


async def measure(work, clock):
    start = clock()
    await work
    return clock() - start


async def writing(store, log, count):
    async def chained(batch):
        for each in batch:
            log.add(each)
        await log.flush()

    async def bare(batch):
        rows = [(msgspec.json.encode(each).decode(),) for each in batch]
        await store.write(lambda tx: tx.sql.insert("bare", rows))

    await store.write(lambda tx: tx.sql.execute("CREATE TABLE bare (body TEXT)"))
    print(
        "| Traffic | Batch | CPU per record, µs | Bare insert, µs | Ratio |\n" + "| --- " * 5 + "|"
    )
    for name, varied in (("One caller and tool", False), ("50 callers, 4,000 tools", True)):
        for size in (300, 30):
            costs = {chained: [], bare: []}
            for _ in range(ROUNDS):
                batch = [record(count + n, NOW, varied=varied) for n in range(size)]
                for write, found in costs.items():
                    found.append(await measure(write(batch), time.process_time) / size * 1e6)
            ours, theirs = map(statistics.mean, costs.values())
            print(f"| {name} | {size} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.1f} |")


async def main(folder, url, count):
    store, other = await Store.open(folder, url), await Store.open(folder, url)
    log = AuditLog(store, Config(Settings(), {}, folder / "lockgate.toml"))
    for number in range(count):
        log.add(record(number, NOW - 30 * DAY * (1 - number / count)))
        if number % 5000 == 4999:
            await log.flush()
    await log.flush()
    if url:
        await store.write(lambda tx: tx.sql.execute("ANALYZE"))  # As autovacuum would have.
    await writing(store, log, count)

    print(f"\n| At {count:,} records | Median of 5, ms |\n| --- | --- |")
    for name, search in SEARCHES.items():
        times = [await measure(search(log), time.perf_counter) for _ in range(5)]
        print(f"| {name} | {statistics.median(times) * 1000:.0f} |")

    async def relay():
        await store.publish("topic", {})
        await heard.get()

    heard = asyncio.Queue()
    other.subscribe("topic", heard.put_nowait)
    slowest = max([await measure(relay(), time.perf_counter) for _ in range(100)])
    print(f"\nThe slowest of 100 events reached another replica in {slowest * 1000:.0f} ms.")
    start = time.perf_counter()
    assert not (await log.verify()).faults
    print(f"Verifying the log took {time.perf_counter() - start:.0f} s.")
    for part in (log, store, other):
        await part.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("records", type=int, nargs="?", default=1_000_000)
    parser.add_argument("--postgres", action="store_true")
    options = parser.parse_args()
    os.environ["LOCKGATE_SECRET_KEY"] = os.urandom(32).hex()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = stack.enter_context(Cluster()).database() if options.postgres else None
        asyncio.run(main(folder, url, options.records))
