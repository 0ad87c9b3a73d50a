"""When a client's connection is kept, and when it is closed."""

import asyncio
from urllib.parse import urlsplit

from lockgate.gateway import clients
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


async def test_an_idle_connection_is_closed_and_a_waiting_one_is_not(
    start, connect, peer, monkeypatch
):
    monkeypatch.setattr(clients, "IDLE_SECONDS", 2)
    client = await connect(served := await start())
    waiting = client.start(client.call("hold", {"key": "k"}))
    await eventually(lambda: peer.held)
    silent, unfinished, pipelined, answered_early = await asyncio.gather(
        until_closed(served, b""),
        until_closed(served, PROBE),
        until_closed(served, (PROBE + b"\r\n") * 2),
        until_closed(served, PROBE + b"Content-Length: 9\r\n\r\n", b"part"),
    )
    assert silent == unfinished == b""
    assert (pipelined.count(b"200 OK"), answered_early.count(b"200 OK")) == (2, 1)
    peer.release("k")
    assert not (await waiting).get("isError")
