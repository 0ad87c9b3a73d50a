"""The guard as a decision. Where a client is used, nothing but loopback can be connected to."""

from ipaddress import ip_address

import pytest

from lockgate.config.limits import Limits
from lockgate.config.schema import PROFILES, Rules
from lockgate.net import dial, guard, urls
from lockgate.net.client import Net
from lockgate.protocol.errors import ServerError
from tests.net.peers import Peer, get, make_net

LOCAL, HOSTED = PROFILES["local"], PROFILES["hosted"]
ZONES = {
    "public": "8.8.8.8 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808 172.32.0.1",
    "private": "10.0.0.1 172.16.0.1 192.168.1.1 100.64.0.1 198.18.0.1 fd00::1 fec0::1 0.1.2.3 "
    "255.255.255.255 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::",
    "loopback": "127.0.0.1 127.9.9.9 ::1 0.0.0.0 :: ::ffff:127.0.0.1 ::127.0.0.1",
    "forbidden": "169.254.169.254 169.254.170.2 fe80::1 fd00:ec2::254 100.100.100.200 224.0.0.1 "
    "168.63.129.16 192.0.0.192 fd20:ce::254 ff02::1 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe "
    "2002:a9fe:a9fe:: 2001:0:808:808::5601:5601",
}


@pytest.mark.parametrize(
    ("rules", "standing", "allowed"),
    [
        (LOCAL, "loopback", {"public", "private", "loopback"}),
        (LOCAL, "private", {"public", "private"}),
        (LOCAL, "public", {"public"}),
        (LOCAL, "forbidden", {"public"}),
        (HOSTED, "loopback", {"public"}),
        (
            Rules(private_networks=("0.0.0.0/0", "::/0")),
            "public",
            {"public", "private", "loopback"},
        ),
    ],
)
def test_what_each_profile_allows(rules, standing, allowed):
    for zone, texts in ZONES.items():
        for address in map(ip_address, texts.split()):
            assert guard.zone_of(address) == zone, address
            assert (guard.refusal(address, rules, standing) is None) == (zone in allowed), address


def test_a_misspelt_network_is_a_config_error(project):
    ran = project.write(rules={"private_networks": ["10.0.0/8"]}).cli("status")
    assert ran.status == 2 and "10.0.0/8" in ran.err


def test_a_listed_network_admits_only_itself():
    rules = Rules(private_addresses=False, private_networks=("10.1.0.0/16",))
    assert guard.refusal(ip_address("10.1.2.3"), rules, "public") is None
    assert "10.2.0.1" in guard.refusal(ip_address("10.2.0.1"), rules, "loopback")


@pytest.mark.parametrize(
    "url",
    [
        "https://an:hunter2@a.test/",
        "https://hunter2@a.test/",
        "https://a.test:hunter2/",
        "https://a.test\\@b.test/",
        "https://a.test/\r\nHost: b",
        "https://a b.test/",
        "https://[fe80::1%25eth0]/",
        "https://[::1/",
        "https://a..test/",
        "https:///path",
        "https://a.test:0/",
        "https://a.test/\ud83d",
        "file:///etc/passwd",
        "a.test/mcp",
    ],
)
def test_odd_urls_are_refused_without_being_quoted(url):
    with pytest.raises(ServerError) as caught:
        urls.check_url(url, LOCAL)
    assert (caught.value.code, caught.value.may_have_run) == ("url_invalid", False)
    assert "hunter2" not in str(caught.value)


def test_origins_have_one_spelling():
    assert urls.origin("HTTPS://A.Test:443/x?y") == "https://a.test"
    assert urls.origin("http://[::1]:8080") == "http://[::1]:8080"
    assert urls.origin("https://bücher.test") == "https://xn--bcher-kva.test"
    # IDNA 2003 would make this strasse.test, which someone else may own.
    assert urls.origin("https://straße.test") == "https://xn--strae-oqa.test"


@pytest.mark.parametrize(
    ("url", "rules", "opted_in", "allowed"),
    [
        ("http://127.0.0.1/", LOCAL, False, True),
        ("http://app.localhost/", LOCAL, False, True),
        ("http://notlocalhost/", LOCAL, False, False),
        ("http://localhost.a.test/", LOCAL, False, False),
        ("http://a.test/", LOCAL, True, True),
        ("http://127.0.0.1/", HOSTED, True, False),
    ],
)
def test_plain_http(url, rules, opted_in, allowed):
    if allowed:
        assert urls.check_url(url, rules, allow_http=opted_in).scheme == "http"
    else:
        with pytest.raises(ServerError, match="plain_http_refused"):
            urls.check_url(url, rules, allow_http=opted_in)


@pytest.fixture
def dialled(monkeypatch):
    """The addresses that would have been connected to. None is."""
    seen = []

    async def connect(addresses, port):
        seen.extend(map(str, addresses))
        raise ConnectionRefusedError

    monkeypatch.setattr(dial, "connect", connect)
    return seen


def resolving(rules, **names):
    async def resolve(host):
        return [ip_address(each) for each in names[host].split()]

    return Net(rules, Limits(), resolve)


async def test_only_the_addresses_that_pass_are_dialled(dialled):
    client = resolving(HOSTED, mixed="10.0.0.1 8.8.8.8 127.0.0.1").client("https://mixed/")
    with pytest.raises(ServerError, match="connect_failed"):
        await get(client, "https://mixed/")
    assert dialled == ["8.8.8.8"]


async def test_a_public_servers_documents_lead_to_nothing_private(dialled):
    client = resolving(LOCAL, inner="10.0.0.1").client("https://8.8.8.8/mcp")
    for url in ("https://inner/", "http://localhost/", "https://[::ffff:10.0.0.1]/"):
        with pytest.raises(ServerError, match="address_refused"):
            await get(client, url)
        with pytest.raises(ServerError, match="address_refused"):
            await client.check(url)
    assert dialled == []


async def test_an_anchor_gains_no_standing_from_dns_alone(dialled):
    client = resolving(LOCAL, anchor="10.0.0.9", inner="10.0.0.1").client("https://anchor/")
    with pytest.raises(ServerError, match="connect_failed"):
        await get(client, "https://inner/")
    assert dialled == ["10.0.0.9"]


async def test_loopback_is_reached_only_where_the_user_wrote_it():
    async with Peer() as server, Peer() as provider:
        named = f"http://mcp.test:{server.port}"
        found = make_net().client(named, allow_http=True, written=False)
        strict = make_net(Rules(private_addresses=False)).client(named, allow_http=True)
        for client in (found, strict):
            with pytest.raises(ServerError, match="address_refused"):
                await get(client, named)
        assert server.opened == 0
        written = make_net().client(named, allow_http=True)
        assert (await get(written, provider.url)).body == b"ok"
        written.close()


async def test_stricter_rules_apply_to_sockets_that_are_open():
    async with Peer() as server:
        net = make_net()
        client = net.client(server.url)
        await get(client, server.url)
        net.configure(Rules(private_addresses=False), net.limits)
        with pytest.raises(ServerError, match="address_refused"):
            await get(client, server.url)
