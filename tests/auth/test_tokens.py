import asyncio
import base64
import time

import jwt
import pytest

from lockgate.auth import tokens
from lockgate.auth.tokens import IdentityProvider, InvalidToken
from lockgate.auth.tokens_issuer import metadata_urls, same_issuer
from lockgate.config.limits import Limits
from lockgate.config.schema import Identity, Rules
from lockgate.net.client import Net
from lockgate.protocol.errors import ServerError
from tests.support.issuer import Issuer, issuing

US = "https://gateway.example/mcp"


@pytest.fixture
async def issuer():
    async with issuing() as issuer:
        yield issuer


@pytest.fixture
async def verifier(issuer):
    net = Net(Rules(), Limits())

    def make(**settings):
        made = IdentityProvider(Identity(issuer=issuer.url, **settings), net, Limits())
        return lambda token: made.verify(token, [US])

    yield make
    await net.close()


@pytest.fixture
def impatient(monkeypatch):
    for name in ("VERDICT_SECONDS", "KEYS_SECONDS", "PAUSE_SECONDS"):
        monkeypatch.setattr(tokens, name, 0)


@pytest.mark.parametrize("application", ["6e74172b-be56-4843-9ff4-e66a39bb12e3", "lockgate"])
async def test_an_unmarked_id_token_for_our_own_client_is_refused(issuer, application):
    net = Net(Rules(), Limits())
    provider = IdentityProvider(Identity(issuer=issuer.url, client_id="lockgate"), net, Limits())

    def verify(**claims):
        return provider.verify(issuer.token(application, ver="2.0", **claims), [application])

    for claims in ({}, {"nonce": "n", "roles": ["admin"]}, {"azp": application}):
        with pytest.raises(InvalidToken, match="not an access token"):
            await verify(**claims)
    for claims in ({"scp": "mcp"}, {"azp": "a-job"}, {"azp": application, "azpacr": "1"}):
        assert (await verify(**claims))["sub"] == "an"
    await net.close()


async def test_many_first_callers_cause_one_fetch(issuer, verifier):
    verify = verifier()
    names = [f"user-{n}" for n in range(20)]
    found = await asyncio.gather(*(verify(issuer.token(["other", US], sub=n)) for n in names))
    assert [claims["sub"] for claims in found] == names
    assert issuer.asked["/jwks"] == 1


@pytest.mark.parametrize("by", ["signature", "introspection"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"iss": "https://other.example"}, "another issuer"),
        ({"aud": US + "/"}, "another audience"),
        ({"aud": None}, "another audience"),
        ({"aud": {US: 1}}, "another audience"),
        ({"exp": 1}, "expired"),
        ({"exp": None}, "no expiry"),
        ({"exp": "never"}, "no expiry"),
        ({"nbf": 2**40}, "not valid yet"),
        ({"cnf": {"jkt": "x"}}, "bound to a key"),
        ({"token_use": "id"}, "not an access token"),
        ({"at_hash": "x"}, "not an access token"),
        ({"typ": "Refresh"}, "not an access token"),
    ],
)
async def test_wrong_claims_are_refused(issuer, verifier, by, change, reason):
    token = issuer.token(US, **change)
    issuer.opaque[token] = issuer.claims(US, **change)
    verify = verifier(introspection_url=issuer.url + "/introspect" if by != "signature" else None)
    with pytest.raises(InvalidToken, match=reason):
        await verify(token)


async def test_only_the_issuers_own_signature_counts(issuer, verifier):
    stranger = Issuer()
    stranger.url, stranger.keys = issuer.url, {issuer.kid: stranger.keys[stranger.kid]}
    stranger.kid = issuer.kid
    head, _, signature = issuer.token(US).split(".")
    verify = verifier()
    for token in (
        stranger.token(US),
        f"{head}.{issuer.token(US, sub='boss').split('.')[1]}.{signature}",
        jwt.encode(issuer.claims(US), None, "none"),
        jwt.encode(issuer.claims(US), "s" * 32, "HS256", {"kid": issuer.kid}),
        issuer.token(US, iss=None),
        base64.urlsafe_b64encode(b"[" * 9000).decode() + ".e30.e30",
        "",
        "a.b.c",
        "é",
        "x" * 20_000,
    ):
        with pytest.raises(InvalidToken):
            await verify(token)


async def test_a_remembered_token_still_expires(issuer, verifier, monkeypatch):
    verify, token, later = verifier(), issuer.token(US), time.time() + 3601
    await verify(token)
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(InvalidToken, match="expired"):
        await verify(token)


async def test_a_new_key_is_fetched_on_first_sight(issuer, verifier, monkeypatch):
    monkeypatch.setattr(tokens, "PAUSE_SECONDS", 0)
    verify = verifier()
    await verify(issuer.token(US))
    issuer.rotate(keep=True)
    assert await verify(issuer.token(US))
    assert issuer.asked["/jwks"] == 2


async def test_a_withdrawn_key_stops_working(issuer, verifier, impatient):
    verify, old = verifier(), issuer.token(US)
    await verify(old)
    issuer.rotate()
    with pytest.raises(InvalidToken, match="not signed by a key"):
        await verify(old)


async def test_unknown_key_ids_do_not_flood_the_issuer(issuer, verifier, monkeypatch):
    monkeypatch.setattr(tokens, "PAUSE_SECONDS", 3600)
    verify = verifier()
    for _ in range(10):
        with pytest.raises(InvalidToken):
            await verify(Issuer().token(US))
    assert issuer.asked["/jwks"] == 1


async def test_known_keys_bridge_an_outage(issuer, verifier, impatient):
    verify = verifier()
    await verify(issuer.token(US))
    issuer.down = True
    assert await verify(issuer.token(US, sub="binh"))
    with pytest.raises(ServerError, match="identity_unavailable"):
        await verifier()(issuer.token(US))


@pytest.mark.parametrize(
    "page", [{"status": 302, "headers": {"Location": "/login"}}, {"body": bytes(2 << 20)}]
)
async def test_a_web_page_in_place_of_metadata_is_passed_over(issuer, verifier, page):
    issuer.missing = page
    assert (await verifier()(issuer.token(US)))["sub"] == "an"


async def test_metadata_for_another_issuer_is_not_used(issuer, verifier):
    issuer.metadata["issuer"] = "https://other.example"
    with pytest.raises(ServerError, match="for the issuer"):
        await verifier()(issuer.token(US))
    assert not issuer.asked["/jwks"]


async def test_introspection_notices_a_revocation(issuer, verifier, impatient):
    url = issuer.url + "/introspect"
    verify = verifier(introspection_url=url, client_id="gate way", client_secret="a:b+c")
    issuer.opaque["a+b/c="] = issuer.claims(US, iss=None)
    assert (await verify("a+b/c="))["sub"] == "an"
    assert base64.b64decode(issuer.authorization.split()[1]) == b"gate+way:a%3Ab%2Bc"
    issuer.opaque.clear()
    with pytest.raises(InvalidToken, match="not active"):
        await verify("a+b/c=")


def test_claims_as_providers_spell_them():
    assert tokens.scopes_of({"scope": "a b"}) == tokens.scopes_of({"scp": ["a", "b"]}) == {"a", "b"}
    assert tokens.scopes_of({}) == frozenset()
    keycloak = Identity(issuer="x", groups_claim="realm_access.roles")
    assert tokens.groups_of({"realm_access": {"roles": ["a", 1]}}, keycloak) == {"a"}
    auth0 = Identity(issuer="x", groups_claim="https://corp.example/groups")
    assert tokens.groups_of({"https://corp.example/groups": "a"}, auth0) == {"a"}


def test_a_providers_user_is_never_the_machines_own():
    by_sub, by_email = Identity(issuer="x"), Identity(issuer="x", user_claim="email")
    assert tokens.user_of({"sub": "local"}, by_sub) == "sso:local"
    assert tokens.user_of({"client_id": "job"}, by_sub) == "sso-client:job"
    for claims, identity in (
        ({"sub": "a\nb"}, by_sub),
        ({"sub": "a", "client_id": "job"}, by_email),
        ({"email": "a@example.com", "email_verified": False}, by_email),
    ):
        with pytest.raises(InvalidToken):
            tokens.user_of(claims, identity)


def test_issuer_urls():
    assert metadata_urls("https://id.example/realms/r") == [
        "https://id.example/.well-known/oauth-authorization-server/realms/r",
        "https://id.example/.well-known/openid-configuration/realms/r",
        "https://id.example/realms/r/.well-known/openid-configuration",
    ]
    assert same_issuer("https://id.example/", "https://id.example")
    assert not same_issuer("https://id.example/r/", "https://id.example/r")
