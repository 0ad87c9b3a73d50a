"""The relay, seen from programs in a real sandbox. Every name is resolved by a table here."""

import asyncio
import contextlib
import json
import socket
import sys
from ipaddress import ip_address
from pathlib import Path

import pytest

from lockgate.config.limits import Limits
from lockgate.config.schema import Rules
from lockgate.net import own_ports
from lockgate.net.client import Net
from lockgate.net.firewall import Refused
from lockgate.upstream.egress import Egress, dns
from lockgate.upstream.egress.launching import Launcher
from lockgate.upstream.egress.relay import Relay
from lockgate.upstream.sandbox import command_line
from tests.support import needs

NAMES = {
    "api.test": ["127.0.0.1"],
    "a.wild.test": ["127.0.0.1"],
    "both.test": ["::1", "127.0.0.1"],
    "proxy.test": ["127.0.0.1"],
}
EVALUATE = """
import json, os, socket, subprocess, sys, urllib.request
def talk(host, port, data=b"hello"):
    with socket.create_connection((host, port), 10) as sock:
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
        return sock.makefile("rb").read().decode()
for line in sys.stdin:
    try: value = eval(line)
    except OSError as error: value = type(error).__name__
    print(json.dumps(value), flush=True)
"""
BWRAP = ["--unshare-all", "--die-with-parent", "--ro-bind", "/", "/", "--dev", "/dev"]
BWRAP += ["--proc", "/proc", "--tmpfs", "/tmp", "--cap-drop", "ALL"]
for folder in (sys.base_prefix, sys.prefix, Path(__file__).parents[3]):  # They may be in /tmp.
    BWRAP += ["--ro-bind", str(folder), str(folder)]


class Sandbox(asyncio.SubprocessProtocol):
    def __init__(self, hosts):
        self.hosts, self.looked_up, self.refused = hosts, [], []
        self.output, self.exited = asyncio.StreamReader(), asyncio.Event()
        net = Net(Rules(), Limits(), self.resolve)
        self.egress = Egress("test", lambda: net, lambda: self.hosts, self.refused.append, str)

    async def resolve(self, name):
        self.looked_up.append(name)
        if name not in NAMES:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [ip_address(it) for it in NAMES[name]]

    async def __call__(self, expression):
        self.process.get_pipe_transport(0).write(expression.encode() + b"\n")
        return json.loads(await self.output.readline())

    def pipe_data_received(self, fd, data):
        if fd == 1:
            self.output.feed_data(data)

    def pipe_connection_lost(self, fd, error):
        if fd == 1:
            self.output.feed_eof()

    def process_exited(self):
        self.exited.set()


@pytest.fixture
async def sandbox():
    needs.sandbox()
    async with contextlib.AsyncExitStack() as stack:

        async def start(*hosts, **env):
            box = Sandbox(hosts)
            relay = Relay(box.egress, env)
            stack.push_async_callback(relay.close)
            variables = [word for pair in env.items() for word in ("--setenv", *pair)]
            with contextlib.closing(await Launcher.start()) as launcher:
                options = [*BWRAP, *variables, *launcher.options(env)]
                command = command_line(
                    launcher.options_file, options, [sys.executable, "-c", EVALUATE]
                )
                box.process, channel = launcher.process, launcher.run(command, box)
            relay.serve(channel)
            stack.callback(box.process.close)
            stack.push_async_callback(box.exited.wait)
            stack.callback(box.process.get_pipe_transport(0).close)
            return box

        yield start


@pytest.fixture
async def listen():
    """Starts a loopback server. Gives its port, and what each connection has sent."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(talk=None):
            heard = []

            async def serve(reader, writer):
                with contextlib.closing(writer):
                    heard.append(await (talk or shout)(reader, writer))
                    await writer.drain()

            server = await stack.enter_async_context(await asyncio.start_server(serve, "127.0.0.1"))
            return server.sockets[0].getsockname()[1], heard

        yield start


async def shout(reader, writer):
    """No known protocol: it speaks first, and answers only after a half close."""
    writer.write(b"ready ")
    writer.write((data := await reader.read()).upper())
    return data


async def page(reader, writer):
    with contextlib.suppress(asyncio.IncompleteReadError):
        head = await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nConnection: close\r\n\r\n")
        script = b"<script>document.write('online: ' + navigator.onLine)</script>"
        writer.write(script if b"Chrome" in head else b"served")
        return head


async def test_a_listed_host_is_reached_with_any_protocol(sandbox, listen):
    port, _ = await listen()
    inside = await sandbox(f"api.test:{port}", f"both.test:{port}")
    assert await inside(f"talk('API.test', {port})") == "ready HELLO"
    assert await inside(f"talk('both.test', {port})") == "ready HELLO"
    assert await inside(f"len(talk('api.test', {port}, b'x' * 3_000_000))") == 3_000_006
    assert inside.refused == []


async def test_another_host_or_port_is_not_reached_until_it_is_listed(sandbox, listen):
    (port, _), (other, heard) = await listen(), await listen()
    inside = await sandbox(f"api.test:{port}")
    assert await inside(f"talk('127.0.0.1', {other})") == "ConnectionRefusedError"
    assert await inside(f"talk('api.test', {other})") == "ConnectionRefusedError"
    assert inside.refused == [Refused(f"localhost:{other}"), Refused(f"api.test:{other}")]
    assert heard == []
    inside.hosts += (f"127.0.0.1:{other}",)
    assert await inside(f"talk('localhost', {other})") == "ready HELLO"


async def test_an_unlisted_name_is_never_looked_up(sandbox):
    inside = await sandbox("api.test", "*.wild.test", "localhost")
    for name in ("secret.evil.test", "secret.api.test", "wild.test", "notwild.test"):
        assert await inside(f"socket.gethostbyname({name!r})") == "gaierror"
        assert inside.refused[-1] == Refused(name)
    assert await inside("socket.gethostbyname('shop.localhost')") == "127.0.0.1"
    assert inside.looked_up == []
    assert await inside("socket.gethostbyname('a.wild.test')") == "127.0.0.1"


async def test_service_records_are_asked_for_anew_and_only_for_listed_names(sandbox, monkeypatch):
    def query(*labels):
        name = b"".join(bytes([len(it)]) + it for it in labels)
        return b"id\1\0\0\1\0\0\0\0\0\0" + name + b"\0\0\x21\0\1"

    def ask(packet):
        send = f"s.sendto({packet + b'smuggled'}, ('127.0.0.1', 53))"
        return inside(f"[s := socket.socket(type=2), {send}, s.recv(512).hex()][2]")

    inside = await sandbox("*.db.test")
    with socket.socket(type=socket.SOCK_DGRAM) as resolver:
        resolver.bind(("127.0.0.1", 0))
        resolver.settimeout(10)
        monkeypatch.setattr(dns, "name_server", resolver.getsockname)
        assert bytes.fromhex(await ask(query(b"evil", b"test")))[3] & 15 == dns.NO_SUCH_NAME
        answer = asyncio.create_task(ask(asked := query(b"_Mongo", b"db", b"test")))
        sent, sender = await asyncio.to_thread(resolver.recvfrom, 512)
        assert sent[2:] == query(b"_mongo", b"db", b"test")[2:]
        resolver.sendto(sent + b"records", sender)
        assert bytes.fromhex(await answer) == asked + b"records"


async def test_no_datagram_leaves_and_no_call_that_goes_unreported(sandbox, listen):
    port, heard = await listen()
    inside = await sandbox("*")
    fast_open = f"socket.socket().sendto(b'x', socket.MSG_FASTOPEN, ('127.0.0.1', {port}))"
    assert "Error" in await inside(fast_open)
    assert heard == []
    inside.hosts = ("*", "localhost")
    with socket.socket(type=socket.SOCK_DGRAM) as resolver:
        resolver.bind(("127.0.0.1", 0))
        to = resolver.getsockname()
        await inside(f"[s := socket.socket(type=2), s.connect({to}), s.send(b'secret')][2]")
        with pytest.raises(BlockingIOError):
            resolver.recv(100, socket.MSG_DONTWAIT)


async def test_a_public_name_cannot_lead_to_this_machine(sandbox, listen):
    port, heard = await listen()
    inside = await sandbox("*", "*.wild.test", "api.test")
    for name in ("a.wild.test", "api.test", "localhost"):
        assert await inside(f"talk({name!r}, {port})") == "ConnectionRefusedError"
    assert heard == []


async def test_all_of_this_machines_ports_leaves_out_lockgates_and_the_proxy(sandbox, listen):
    (own, own_heard), (proxy, proxy_heard) = await listen(), await listen()
    inside = await sandbox("localhost", f"localhost:{own}", HTTPS_PROXY=f"http://127.0.0.1:{proxy}")
    later, _ = await listen()
    assert await inside(f"talk('localhost', {later})") == "ready HELLO"
    assert await inside(f"talk('::ffff:127.0.0.1', {later})") == "ready HELLO"
    with own_ports.marked(own):
        assert await inside(f"talk('127.0.0.1', {own})") == "ConnectionRefusedError"
    assert inside.refused == [Refused(f"localhost:{own}", "it is Lockgate's own port")]
    assert await inside(f"talk('127.0.0.1', {proxy})") == "ConnectionRefusedError"
    assert own_heard == proxy_heard == []


async def test_its_own_ports_and_closed_ones_behave_as_ever(sandbox, listen):
    port, heard = await listen()
    inside = await sandbox("localhost")
    own = f"[s := socket.create_server(('127.0.0.1', {port})), socket.create_connection(s.getsockname()), s.accept()[1][0]][2]"  # noqa: E501
    assert await inside(own) == "127.0.0.1"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for inside.hosts in (("localhost",), ()):
            assert await inside(f"talk(*{closed.getsockname()})") == "ConnectionRefusedError"
    assert heard == inside.refused == []


async def test_the_server_inherits_nothing_of_the_relays(sandbox):
    inside = await sandbox()
    assert await inside("sorted(os.listdir('/proc/self/fd'))") == ["0", "1", "2", "3"]


async def test_the_users_proxy_is_used_for_listed_hosts_only(sandbox, listen):
    async def proxy(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if head.startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\nearly ")
        return head + await shout(reader, writer)

    port, heard = await listen(proxy)
    inside = await sandbox("far.test", all_proxy=f"http://me:pw@proxy.test:{port}")
    assert await inside("os.getenv('all_proxy')") is None
    assert await inside("talk('far.test', 443)") == "early ready HELLO"
    login = b"Proxy-Authorization: Basic bWU6cHc=\r\n"
    assert (
        heard.pop() == b"CONNECT far.test:443 HTTP/1.1\r\nHost: far.test:443\r\n%b\r\nhello" % login
    )

    first = b"POST /a HTTP/1.1\r\nHost: evil.test\r\nContent-Length: 2\r\n\r\nhi"
    second = b"GET http://evil.test/ HTTP/1.1\r\n\r\n"
    assert await inside(f"talk('far.test', 80, {first + second})") == "ready HI"
    assert heard.pop() == (
        b"POST http://far.test/a HTTP/1.1\r\nHost: far.test\r\nConnection: close\r\n"
        b"%bContent-Length: 2\r\n\r\nhi" % login
    )
    assert await inside("talk('evil.test', 443)") == "gaierror"
    assert heard == []


async def test_node_reaches_a_listed_host(sandbox, listen):
    port, _ = await listen(page)
    inside = await sandbox(f"api.test:{port}")
    script = f"""for (const host of ['api.test', 'evil.test']) console.log(
        await fetch(`http://${{host}}:{port}`).then(it => it.text(), it => it.cause.code))"""
    command = [needs.node(), "--input-type=module", "-e", script]
    assert await inside(f"subprocess.check_output({command}, text=True)") == "served\nENOTFOUND\n"


async def test_chromium_reaches_a_listed_host(sandbox, listen):
    port, _ = await listen(page)
    inside = await sandbox(f"api.test:{port}", HOME="/tmp")
    command = [needs.program("chromium"), "--headless", "--no-sandbox", "--disable-gpu"]
    command += ["--dump-dom", f"http://api.test:{port}/"]
    assert "online: true" in await inside(
        f"subprocess.check_output({command}, text=True, stderr=-3)"
    )
    assert set(inside.looked_up) == {"api.test"}
    assert not any("api.test" in it.host for it in inside.refused)
    for family in ("AF_INET", "AF_UNSPEC"):
        look_up = f"socket.getaddrinfo('api.test', 1, socket.{family}, flags=socket.AI_ADDRCONFIG)"
        assert await inside(f"{look_up}[0][4][0]") == "127.0.0.1"
