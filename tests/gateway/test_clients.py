"""When a client's connection is kept, and when it is closed."""

import asyncio
import signal
from urllib.parse import urlsplit

from lockgate.gateway import clients
from tests.support.clients import HttpClient
from tests.support.processes import PATIENCE, eventually

PROBE = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"


async def until_closed(served, first, after_the_answer=b""):
    address = urlsplit(served.base)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    try:
        async with asyncio.timeout(PATIENCE):
            writer.write(first)
            heard = await reader.readline()
            writer.write(after_the_answer)
            return heard + await reader.read()
    finally:
        writer.close()


async def trickled(served):
    address = urlsplit(served.base)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write(PROBE + b"Slow: ")

    def closed():
        writer.write(b"x")
        return reader.at_eof() or writer.is_closing()

    await eventually(closed)
    writer.close()


async def test_an_idle_connection_is_closed_and_a_waiting_one_is_not(
    start, connect, peer, monkeypatch
):
    monkeypatch.setattr(clients, "IDLE_SECONDS", 2)
    client = await connect(served := await start())
    waiting = client.start(client.call("hold", {"key": "k"}))
    await eventually(lambda: peer.held)
    _, silent, unfinished, pipelined, answered_early = await asyncio.gather(
        trickled(served),
        until_closed(served, b""),
        until_closed(served, PROBE),
        until_closed(served, (PROBE + b"\r\n") * 2),
        until_closed(served, PROBE + b"Content-Length: 9\r\n\r\n", b"part"),
    )
    assert silent == unfinished == b""
    assert (pipelined.count(b"200 OK"), answered_early.count(b"200 OK")) == (2, 1)
    peer.release("k")
    assert not (await waiting).get("isError")


async def test_sigterm_waits_for_an_answer_that_is_still_being_read(project, peer):
    servers = {"peer": {"url": peer.url, "prefix": ""}}
    await project.write(servers=servers, limits={"stop_seconds": 0.1}).aapprove()
    large = "x" * 12_000_000  # More than the kernel buffers.
    with project.serve("--no-auth") as served:
        async with HttpClient(served.url) as client:
            peer._echo = lambda *_: asyncio.sleep(0, {"content": [{"type": "text", "text": large}]})
            async with client.post(client.message("tools/call", {"name": "echo"}, id=1)) as answer:
                served.process.send_signal(signal.SIGTERM)
                await asyncio.sleep(1.5)
                assert (await answer.json())["result"]["content"][0]["text"] == large
        assert await asyncio.to_thread(served.process.wait) == 0
