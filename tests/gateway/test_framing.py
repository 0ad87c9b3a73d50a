"""Where the HTTP server takes a request to end, and how it frames a response."""

import asyncio
import contextlib
import random
import socket
import tracemalloc

import h11
import pytest

from lockgate.gateway import asgi, head
from lockgate.gateway.clients import Clients
from tests.support.processes import PATIENCE, eventually

POST = b"POST /first HTTP/1.1\r\nHost: a\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
HIDDEN = b"GET /hidden HTTP/1.1\r\nHost: a\r\n\r\n"
LAST = b"GET /last HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
SIZED = POST + b"Content-Length: %d\r\n\r\n%b" % (len(HIDDEN), HIDDEN)
IN_CHUNKS = CHUNKED + b"2;x=y\r\nab\r\n%x\r\n%b\r\n0\r\nLate: 1\r\n\r\n" % (len(HIDDEN), HIDDEN)


class Site:
    def __init__(self):
        self.seen, self.answer = [], None
        self.clients = Clients(self.serve, 1000)

    async def serve(self, scope, receive, send):
        if self.answer:
            return await self.answer(scope, receive, send)
        body, event = b"", {"more_body": True}
        while event["more_body"]:
            if (event := await receive())["type"] != "http.request":
                return None
            body += event["body"]
        self.seen.append((scope["raw_path"], body))
        assert "late" not in asgi.headers_of(scope)
        return await asgi.respond(send, 200, scope["raw_path"])

    @contextlib.asynccontextmanager
    async def connect(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with contextlib.closing(writer):
            async with asyncio.timeout(PATIENCE):
                yield reader, writer

    async def hear(self, data):
        """All that comes back until the server closes."""
        async with self.connect() as (reader, writer):
            writer.write(data)
            return await reader.read()


@pytest.fixture
async def site():
    it = Site()
    async with await asyncio.get_running_loop().create_server(
        it.clients.accept, "127.0.0.1", 0
    ) as server:
        it.port = server.sockets[0].getsockname()[1]
        yield it
        await eventually(lambda: not (it.clients.connections or it.clients.tasks))


@pytest.mark.parametrize(
    "start",
    [
        POST + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        POST + b"Transfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
        POST + b"Content-Length: 0\r\nContent-Length: 33\r\n\r\n",
        *(POST + b"Content-Length: %b\r\n\r\n" % it for it in (b"+0", b"-1", b"0x0", b"0, 0", b"")),
        POST + b"Content-Length: 18446744073709551616\r\n\r\n",
        POST + b"Content-Length : 0\r\n\r\n",
        POST + b"X: y\r\n Content-Length: 33\r\n\r\n",
        POST + b"X: y\nContent-Length: 0\r\n\r\n",
        POST + b"X: y\rContent-Length: 0\r\n\r\n",
        POST + b"X: \0\r\n\r\n",
        POST + b"X: a\0Host\0b\r\n\r\n",
        POST + b"X\0a\0Y: b\r\n\r\n",
        b"GET /\0X\0y HTTP/1.1\r\n\r\n",
        *(
            POST + b"Transfer-Encoding: %b\r\n\r\n0\r\n\r\n" % it
            for it in (b"xchunked", b"gzip, chunked", b"chunked, identity", b"\x0bchunked", b"")
        ),
        POST + b"Transfer-Encoding: chunked\r\n" * 2 + b"\r\n0\r\n\r\n",
        CHUNKED.replace(b"1.1", b"1.0") + b"0\r\n\r\n",
        CHUNKED + b"0\n\n",
        CHUNKED + b"1;x\na\r\n0\r\n\r\n",
        CHUNKED + b"1\r\nabc0\r\n\r\n",
        CHUNKED + b"10000000000000000\r\n\r\n",
    ],
)
async def test_a_request_whose_end_is_in_doubt_is_refused_with_all_after_it(site, start):
    heard = await site.hear(start + HIDDEN + LAST)
    assert heard.startswith(b"HTTP/1.1 400 ")
    assert (heard.count(b"\r\n\r\n"), site.seen) == (1, [])


@pytest.mark.parametrize(
    "start",
    [
        POST + b"Connection: upgrade\r\nUpgrade: websocket\r\nContent-Length: 33\r\n\r\n",
        POST + b"Connection: close\r\n\r\n",
        POST.replace(b"1.1", b"1.0") + b"Connection: keep-alive\r\n\r\n",
    ],
)
async def test_nothing_is_read_after_the_last_request_of_a_connection(site, start):
    assert b"connection: close" in await site.hear(start + HIDDEN + LAST)
    assert site.seen == [(b"/first", b"")]


async def test_requests_with_the_same_head_share_neither_length_nor_headers(site):
    async def answer(scope, _, send):
        site.seen.append((sorted(scope["headers"]), dict(asgi.headers_of(scope))))
        scope["headers"].append((b"x", b"added"))
        asgi.headers_of(scope)["x"] = "added"
        await asgi.respond(send, 200)

    site.answer = answer
    lengths = (b"Content-Length: 1 \r\n\r\na", b"\r\n", b"CONTENT-LENGTH: 2\r\n\r\nab", b"\r\n")
    await site.hear(b"".join(POST + it for it in lengths) + LAST)
    bare = [(b"host", b"a")], {"host": "a"}
    assert site.seen[:4] == [
        ([(b"content-length", b"1"), (b"host", b"a")], {"host": "a", "content-length": "1"}),
        bare,
        ([(b"content-length", b"2"), (b"host", b"a")], {"host": "a", "content-length": "2"}),
        bare,
    ]


def test_short_heads_with_many_headers_do_not_stay_in_memory():
    fields = [part for number in range(800) for part in (b"%x" % number, b"")]
    texts = [head.SEPARATOR.join((b"GET", b"/%d" % number, *fields)) for number in range(20)]
    tracemalloc.start()
    try:
        for text in texts:
            assert len(head.read(text, "1.1").headers) == 800
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 5 * sum(map(len, texts))


async def test_many_short_headers_count_with_their_colons_and_line_ends(site):
    heard = await site.hear(POST + b"a:\r\n" * 260 + b"\r\n" + LAST)
    assert heard.startswith(b"HTTP/1.1 400 ") and b"over the limit of 1000" in heard
    assert site.seen == []


async def test_a_body_that_nobody_reads_is_no_request(site):
    site.answer = lambda scope, _, send: asgi.respond(send, 401, scope["raw_path"])
    async with site.connect() as (reader, writer):
        writer.write(SIZED.removesuffix(HIDDEN))
        await reader.readuntil(b"/first")
        writer.write(HIDDEN + LAST)
        assert (await reader.read()).split(b"\r\n\r\n")[1:] == [b"/last"]
    waiting = POST + b"Expect: 100-continue\r\nContent-Length: 33\r\n\r\n"
    assert (await site.hear(waiting)).startswith(b"HTTP/1.1 401")  # And it is closed.


async def test_a_client_that_waits_is_told_to_continue(site):
    async with site.connect() as (reader, writer):
        writer.write(POST + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n")
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(b"ab" + LAST)
        await reader.read()
    assert site.seen == [(b"/first", b"ab"), (b"/last", b"")]


@pytest.mark.parametrize("start", [POST, CHUNKED + b"0\r\n"], ids=["headers", "trailers"])
async def test_fields_without_end_are_refused(site, start):
    async with site.connect() as (reader, writer):
        writer.write(start)
        await asyncio.sleep(0.1)
        writer.write(b"X: y\r\n" * 200)
        assert b"over the limit" in await reader.read()


@pytest.mark.parametrize("before", [b"", SIZED], ids=["first", "pipelined"])
async def test_long_headers_are_refused_when_they_come_whole_too(site, before):
    heard = await site.hear(before + POST + b"X: y\r\n" * 300 + b"\r\n" + LAST)
    assert site.seen == ([(b"/first", HIDDEN)] if before else [])
    assert heard.endswith(b"/first" if before else b"over the limit of 1000 bytes.")
    await site.hear(POST + b"Content-Length: 5000\r\n\r\n" + b"x" * 5000 + LAST)
    assert site.seen[-1] == (b"/last", b"")


async def test_only_so_many_pipelined_requests_are_kept(site):
    heard = await site.hear(HIDDEN * 20_000 + LAST)
    assert heard.count(b"200 OK") == len(site.seen) == 64
    assert heard.endswith(b"connection: close\r\n\r\n/hidden")


@pytest.mark.parametrize(
    ("field", "status"), [(b"Connection: close", b"413"), (b"Not valid", b"400")]
)
async def test_a_client_that_sends_all_before_it_reads_gets_an_early_refusal(site, field, status):
    site.answer = lambda _scope, _receive, send: asgi.respond(send, 413)

    def post(size):
        with socket.create_connection(("127.0.0.1", site.port), PATIENCE) as client:
            client.sendall(POST + b"%b\r\nContent-Length: %d\r\n\r\n" % (field, size))
            client.sendall(b"x" * size)
            return client.recv(12)

    assert await asyncio.to_thread(post, 20_000_000) == b"HTTP/1.1 " + status


async def test_a_refused_client_that_stays_is_dropped(site):
    async with site.connect() as (reader, writer):
        writer.write(b"Not valid\r\n")
        await reader.read()
        for _ in range(10):
            site.clients.tick()
        await eventually(lambda: not site.clients.connections)


@pytest.mark.parametrize(
    ("headers", "body", "expected"),
    [
        ([], b"ab", b"chunked\r\nconnection: close\r\n\r\n2\r\nab\r\n0\r\n\r\n"),
        ([(b"x", b"a\r\ny: b")], b"", b"Its log says why."),
        ([(b"content-length", b"1")], b"ab", b""),
        ([(b"content-length", b"3")], b"ab", b""),
    ],
)
async def test_a_response_is_framed_rightly_or_not_sent(site, headers, body, expected):
    async def answer(_scope, _receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    site.answer = answer
    heard = await site.hear(LAST)
    assert heard.endswith(expected) and bool(heard) == bool(expected)


async def test_the_answer_to_head_has_no_body(site):
    heard = await site.hear(HIDDEN.replace(b"GET", b"HEAD") + LAST)
    assert b"content-length: 7\r\n\r\nHTTP/1.1 200" in heard


def by_h11(data):
    """The requests that an independent parser finds, and whether it refused what followed."""
    found = []
    while data := data.lstrip(b"\r\n"):
        parser = h11.Connection(h11.SERVER)
        parser.receive_data(data)
        events = []
        try:
            while type(event := parser.next_event()) is not h11.EndOfMessage:
                if event is h11.NEED_DATA:
                    return found, False
                events.append(event)
        except h11.RemoteProtocolError:
            return found, True
        found.append(b"".join(it.data for it in events[1:]))
        data = parser.trailing_data[0]
    return found, False


@pytest.mark.parametrize("seed", range(4))
async def test_damaged_and_split_requests_end_where_another_parser_ends_them(site, seed, caplog):
    chance, compared = random.Random(seed), 0
    noise = [b"", b"\r", b"\n", b"\r\n", b" ", b"\t", b"\0", b":", b";", b"0", b"f", b"\xff"]
    for _ in range(150):
        data = bytearray(b"".join(chance.choices([SIZED, IN_CHUNKS, HIDDEN], k=3)))
        for _ in range(damage := chance.randrange(3)):
            at = chance.randrange(len(data))
            data[at : at + chance.randrange(2)] = chance.choice(noise)
        site.seen = []
        async with site.connect():
            while not site.clients.connections:
                await asyncio.sleep(0)
            [connection] = site.clients.connections
            cuts = sorted(chance.sample(range(len(data)), 4))
            for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
                connection.data_received(bytes(data[start:end]))
                await asyncio.sleep(0)
            while any(it.whole for it in site.clients.tasks):
                await asyncio.sleep(0)
        while site.clients.connections or site.clients.tasks:
            await asyncio.sleep(0)
        ours, (theirs, refused) = [body for _, body in site.seen], by_h11(bytes(data))
        assert ours[: len(theirs)] == theirs[: len(ours)], data
        assert refused or len(ours) <= len(theirs), data
        assert damage or len(ours) == 3
        compared += min(len(ours), len(theirs))
    assert compared > 200
    assert not caplog.records
