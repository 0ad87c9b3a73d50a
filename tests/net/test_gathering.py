import asyncio
import socket

from lockgate.net.gathering import Gathering


async def test_small_writes_go_as_one_and_nothing_is_reordered_or_lost_on_closing():
    ours, theirs = socket.socketpair()
    _, writer = await asyncio.open_connection(sock=ours)
    transport, writes = writer.transport, []
    send = transport.write
    transport.write = lambda data: (writes.append(data), send(data))
    gathering, large = Gathering(transport), b"x" * 20_000
    gathering.write(b"head ")
    gathering.write(b"body ")
    assert gathering.get_write_buffer_size() == len(b"head body ")
    await asyncio.sleep(0)
    assert writes == [b"head body "]
    for data in (b"small ", large, b" last"):
        gathering.write(data)
    gathering.close()
    await writer.wait_closed()
    with theirs, theirs.makefile("rb") as received:
        assert received.read() == b"head body small " + large + b" last"
