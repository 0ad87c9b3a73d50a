"""Finding out which era and version a server speaks."""

import pytest

from lockgate.model.server import Handshake
from lockgate.protocol.errors import ServerError
from lockgate.protocol.versions import LEGACY, MODERN
from tests.upstream.peers import Heard, call, text

PROBE = "server/discover"
HASTY = {"probe_seconds": 0.1}


def methods(fake):
    return [message["method"] for message in fake.received()]


def error(code, **fields):
    return {"error": {"code": code, "message": "No", **fields}}


async def test_exits(start, connect):
    fake, heard = start("legacy stdio", replies={PROBE: "exit"}), Heard()
    connection = await connect(fake.server, listener=heard)
    assert text(await call(connection, "echo", text="up")) == "up"
    assert (len(fake.pids), heard.deaths, connection.handshake.tentative) == (2, 0, False)

    await connect(fake.server, known=connection.handshake)
    await connect(fake.server | {"era": "legacy"})
    assert (len(fake.pids), len(fake.received(PROBE))) == (4, 1)


@pytest.mark.parametrize("kind", ["legacy stdio", "legacy http"])
async def test_hangs(start, connect, kind):
    fake = start(kind, replies={PROBE: "ignore"}, stderr="x" * 100_000)
    fake.intercept = lambda http: http.message.get("method") == PROBE
    limits = HASTY | ({"handshake_seconds": 3} if kind.endswith("http") else {})
    connection = await connect(fake.server, limits)
    assert (connection.handshake.legacy, connection.handshake.tentative) == (True, True)
    assert text(await call(connection, "echo", text="up")) == "up"
    assert not connection.busy
    assert "notifications/cancelled" not in methods(fake)


async def test_http_500(start, connect):
    fake = start("legacy http")
    dump = b"java.lang.IllegalStateException\n\tat io.Server.handle"
    fake.intercept = lambda http: http.message.get("method") == PROBE and http.reply(500, dump)
    handshake = (await connect(fake.server)).handshake
    assert (handshake.legacy, handshake.tentative) == (True, True)
    await connect(fake.server, known=handshake)
    assert len(fake.received(PROBE)) == 2

    fake.intercept = lambda http: http.reply(500, dump)
    with pytest.raises(ServerError, match="HTTP 500: java") as failure:
        await connect(fake.server)
    assert (failure.value.stage, failure.value.endpoint) == ("handshake", fake.server["url"])
    assert len(fake.received("initialize")) == 3


@pytest.mark.parametrize("reply", [error(-32600), error(-32602), error(-32022), {"result": {}}])
async def test_other_refusals_on_stdio(start, connect, reply):
    handshake = (await connect(start("legacy stdio", replies={PROBE: reply}).server)).handshake
    assert (handshake.legacy, handshake.tentative) == (True, False)


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (200, {"jsonrpc": "2.0", "id": 1, **error(-32600)}),
        (400, {"jsonrpc": "2.0", "id": 1, **error(-32602)}),
        (400, {"jsonrpc": "2.0", "id": None, **error(-32000)}),
        (404, b"Session not found"),
        (200, b""),
        (200, b"<html>"),
        (202, b""),
    ],
)
async def test_other_refusals_on_http(start, connect, status, body):
    fake = start("legacy http")
    fake.intercept = lambda http: http.message.get("method") == PROBE and http.reply(status, body)
    handshake = (await connect(fake.server)).handshake
    assert (handshake.legacy, handshake.transport, handshake.tentative) == (True, "http", False)


async def test_a_401_says_nothing_about_the_era(start, connect):
    fake = start("modern http", require={"Authorization": "Bearer good"})
    with pytest.raises(ServerError, match="401"):
        await connect(fake.server)
    assert [request.message["method"] for request in fake.requests] == [PROBE]


async def test_slow_modern_server(start, connect):
    fake = start("modern stdio", start_seconds=0.4)
    connection = await connect(fake.server, HASTY)
    assert connection.handshake.version == MODERN
    await call(connection, "echo")
    assert methods(fake) == [PROBE, "initialize", "tools/call"]


async def test_a_slow_server_of_both_eras_is_restarted_as_modern(start, connect):
    fake = start("both stdio", start_seconds=1.3)
    assert (await connect(fake.server, {"probe_seconds": 1})).handshake.version == MODERN
    assert methods(fake) == [PROBE, "initialize", PROBE]
    assert len(fake.pids) == 2


async def test_a_remembered_era_that_fails_is_probed_again(fake, connect):
    era, transport = fake.kind.split()
    wrong = Handshake(
        version=MODERN if era == "legacy" else LEGACY[0],
        transport={"http": "sse", "sse": "http"}.get(transport, transport),
    )
    handshake = (await connect(fake.server, known=wrong)).handshake
    assert (handshake.legacy, handshake.transport) == (era == "legacy", transport)


async def test_a_server_upgraded_to_modern_is_found(start, connect):
    known = Handshake(version=LEGACY[0], transport="stdio")
    fake = start("modern stdio", replies={"initialize": "exit"})
    assert (await connect(fake.server, known=known)).handshake.version == MODERN


@pytest.mark.parametrize("version", LEGACY)
async def test_every_legacy_version_is_accepted(start, connect, version):
    fake = start("legacy http", version=version, instructions="Be brief.")
    connection = await connect(fake.server)
    await call(connection, "echo")
    assert (connection.handshake.version, connection.handshake.instructions) == (
        version,
        "Be brief.",
    )
    assert fake.requests[-1].headers["mcp-protocol-version"] == version


async def test_a_newer_server_is_met_at_the_highest_common_version(start, connect):
    refusal = error(-32022, data={"supported": ["2031-01-01", "2025-06-18", "2025-03-26"]})
    fake = start("legacy stdio", version="2025-06-18", replies={PROBE: refusal})
    assert (await connect(fake.server)).handshake.version == "2025-06-18"
    assert fake.received("initialize")[0]["params"]["protocolVersion"] == "2025-06-18"


@pytest.mark.parametrize(
    ("era", "settings", "keys", "theirs"),
    [
        ("legacy", {"version": "2023-01-01"}, {}, "2023-01-01"),
        ("legacy", {"version": "2024-11-05"}, {"min_version": "2025-06-18"}, "2024-11-05"),
        ("modern", {"replies": {PROBE: error(-32022, data={"supported": ["2031"]})}}, {}, "2031"),
        ("modern", {}, {"era": "legacy"}, MODERN),
    ],
)
async def test_no_common_version_names_both_lists(start, connect, era, settings, keys, theirs):
    fake = start(f"{era} stdio", **settings)
    with pytest.raises(ServerError, match=f"speaks .*{theirs}.* accepts .*2025-11-25") as failure:
        await connect(fake.server | keys)
    assert failure.value.code == "no_common_version"
    assert "notifications/initialized" not in methods(fake)


async def test_an_entry_pinned_as_modern_never_falls_back(start, connect):
    fake = start("legacy stdio")
    with pytest.raises(ServerError, match="refused server/discover"):
        await connect(fake.server | {"era": "modern"})
    assert methods(fake) == [PROBE]
