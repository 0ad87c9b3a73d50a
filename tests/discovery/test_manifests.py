"""The fetcher, its cache, and what a handshake can contradict."""

import pytest

from lockgate.config.limits import Limits
from lockgate.config.schema import Rules
from lockgate.discovery import manifests as module
from lockgate.discovery.claims import claims_of, contradiction
from lockgate.discovery.manifests import Manifests, Site
from lockgate.model.server import Handshake
from lockgate.net.client import Net
from lockgate.protocol.errors import ServerError
from tests.support.processes import free_port
from tests.support.sites import card


@pytest.fixture
def fetch(site, manifests):
    return lambda **options: manifests.fetch(f"{site.url}/doc", Site(site.url), **options)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, 300),
        ({"Cache-Control": "public, max-age=60"}, 60),
        ({"Cache-Control": "max-age=60", "Age": "50"}, 10),
        ({"Cache-Control": "s-maxage=5"}, 300),
        ({"Cache-Control": "max-age=86400"}, 3600),
        ({"Cache-Control": "no-cache, max-age=60"}, 0),
        ({"Cache-Control": "no-store"}, 0),
    ],
)
async def test_a_document_is_kept_for_as_long_as_it_says(site, headers, seconds):
    site.pages["/doc"], site.headers, now = {"a": 1}, headers, [0]
    manifests = Manifests(Net(Rules(), Limits()), lambda: now[0])
    for now[0], asked in ((0, 1), (seconds - 1, 1), (seconds, 2)):
        if now[0] >= 0:
            assert (await manifests.fetch(f"{site.url}/doc", Site(site.url))).document == {"a": 1}
            assert len(site.requests) == asked


async def test_an_etag_revalidates_until_the_document_is_dropped(site, manifests, fetch):
    site.pages["/doc"] = lambda request: (
        (304, {}, b"") if request.headers["If-None-Match"] else (200, {"ETag": '"1"'}, {"a": 1})
    )
    for _ in range(3):
        assert (await fetch(fresh=True)).document == {"a": 1}
    manifests.drop(f"{site.url}/doc")
    await fetch()
    assert [r.headers["If-None-Match"] for r in site.requests] == [None, '"1"', '"1"', None]


async def test_the_cache_does_not_carry_a_document_past_the_guard(site, manifests, fetch):
    site.pages["/doc"] = {"a": 1}
    await fetch()
    with pytest.raises(ServerError) as caught:
        await manifests.fetch(f"{site.url}/doc", Site(site.url, written=False))
    assert (caught.value.code, len(site.requests)) == ("address_refused", 1)


async def test_retries_back_off_with_jitter(monkeypatch):
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(module.asyncio, "sleep", sleep)
    url = f"http://127.0.0.1:{free_port()}/doc"
    with pytest.raises(ServerError) as caught:
        await Manifests(Net(Rules(), Limits())).fetch(url, Site(url))
    assert pauses == pytest.approx([1, 2, 4], rel=0.25)
    assert pauses != [1, 2, 4]
    assert (caught.value.stage, caught.value.endpoint) == ("manifest", url)


async def test_a_passing_failure_is_retried(site, fetch):
    answers = [(503, {}, b""), (429, {}, b""), (200, {}, b'\xef\xbb\xbf{"a": 1}')]
    site.pages["/doc"] = lambda _: answers.pop(0)
    assert (await fetch()).document == {"a": 1}


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ((404, {}, {"error": "no"}), None),
        ((401, {}, b""), None),
        ((200, {"Content-Type": "text/html"}, b"<!doctype html>"), None),
        ((200, {}, b'{"a": '), "manifest_invalid"),
        ((200, {}, [1]), "manifest_invalid"),
        ((200, {}, b"{" + b" " * 2**20), "message_too_large"),
        ((302, {"Location": "/other"}, b""), "redirect_refused"),
    ],
    ids=range(7),
)
async def test_what_will_not_pass_is_asked_once(site, fetch, answer, code):
    site.pages["/doc"] = lambda _: answer
    try:
        outcome = await fetch()
    except ServerError as error:
        outcome = error.code
    assert (outcome, len(site.requests)) == (code, 1)


LIVE = Handshake(
    version="2026-07-28",
    transport="http",
    capabilities={"tools": {}},
    server_info={"name": "crm", "version": "1.0.0"},
    supported_versions=("2026-07-28",),
)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, None),
        ({"tools": ["dynamic"], "supportedProtocolVersions": ["2026-07-28", "2025-11-25"]}, None),
        ({"tools": [{"name": "find"}], "capabilities": {"tools": True, "prompts": False}}, None),
        ({"name": "com.example/other"}, "name"),
        ({"version": "2.0.0"}, "version"),
        ({"serverInfo": {"name": "crm", "version": "0.9"}}, "version"),
        ({"supportedProtocolVersions": ["2025-11-25"]}, "protocol versions"),
        ({"supportedProtocolVersions": ["2026-07-28", "2027-01-01"]}, "protocol versions"),
        ({"capabilities": ["tools", "prompts"]}, "prompts capability"),
        ({"capabilities": {"tools": False}}, "tools capability"),
        ({"tools": ["find", "erase"]}, "'erase'"),
    ],
)
def test_contradictions(fields, cause):
    claims = claims_of(card("com.example/crm", "https://crm.example/mcp") | fields)
    found = contradiction(claims, LIVE, ["find"])
    assert cause in found if cause else found is None


async def test_only_a_site_that_is_inside_may_name_a_private_endpoint(site, manifests):
    endpoint = f"http://127.0.0.1:{free_port()}/mcp"
    assert await manifests.vouches(Site(site.url), endpoint)
    with pytest.raises(ServerError, match="loopback address"):
        await manifests.vouches(Site(site.url, written=False), endpoint)
