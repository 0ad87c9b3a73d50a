"""`serve --workers`, as real processes on SQLite."""

import asyncio
import json
import signal
import sys

import psutil
import pytest

from tests.fleet.test_observing import new_key, scrape
from tests.support.clients import ERAS
from tests.support.processes import eventually, running

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="workers need POSIX")
CONSENTS = {"capabilities": {"elicitation": {}}, "answer": lambda *_: {"action": "accept"}}


async def test_workers_share_the_work_are_replaced_and_drain(project, peer, stack):
    await project.write(servers={"peer": {"url": peer.url}}).aapprove()
    key = await new_key(project)
    serving = project.serve("--workers", 2, "--json-logs", "--no-auth")
    served = await asyncio.to_thread(stack.enter_context, serving)
    supervisor = psutil.Process(served.process.pid)
    options = {"headers": {"Connection": "close"}, **CONSENTS}
    clients = [await stack.enter_async_context(served.client(era, **options)) for era in ERAS]

    async def both_have_written():
        await asyncio.gather(*(client.text("peer_write") for client in clients * 4))
        records = (await project.acli("log", "--json", "--tool", "write")).out.splitlines()
        return len({json.loads(it)["call"].partition("-")[0] for it in records}) == 2

    await eventually(both_have_written)
    for _ in range(4):
        _, samples = await scrape(served, key)
        assert samples["lockgate_calls_total", "tools/call", "ok", "peer"] == len(peer.calls)

    first, second = supervisor.children()
    first.kill()
    await eventually(lambda: len(set(supervisor.children()) - {first}) == 2)
    workers = supervisor.children()
    call = clients[0].start(clients[0].text("peer_hold", {"key": "k"}))
    await eventually(lambda: peer.held)
    for process in (supervisor, second):  # As systemd signals every process of a service.
        process.send_signal(signal.SIGTERM)
    peer.release("k")
    assert await call == "k"
    assert await asyncio.to_thread(served.process.wait) == 0
    assert not any(running(worker.pid) for worker in workers)

    lines = served.log.read_text().splitlines()
    assert sum(line.startswith("Serving") for line in lines) == 1
    [entry] = [json.loads(line) for line in lines if line.startswith("{")]
    assert (entry["level"], entry["pid"]) == ("error", supervisor.pid)
    assert "status -9" in entry["message"]


async def test_workers_end_with_a_supervisor_that_is_killed(project, stack):
    served = await asyncio.to_thread(stack.enter_context, project.serve("--workers", 2))
    supervisor = psutil.Process(served.process.pid)
    await eventually(lambda: len(supervisor.children()) == 2)
    workers = supervisor.children()
    supervisor.kill()
    await eventually(lambda: not any(running(worker.pid) for worker in workers))


def test_a_bad_config_is_reported_once(project):
    ran = project.write("no_such_key = 1").run("serve", "--port", 0, "--workers", 3)
    assert (ran.status, ran.err.count("no_such_key")) == (2, 1)
