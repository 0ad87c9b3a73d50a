import base64
import copy
import json
from datetime import UTC, datetime, timedelta

import jwt
import pytest
import rfc8785
from msgspec.structs import replace

from lockgate.config.schema import Publisher
from lockgate.model.server import Handshake
from lockgate.protocol.errors import TrustError
from lockgate.trust import cards, definitions, keys, manifest, publishers

URL = "https://mcp.example.com/mcp"
KEY = keys.load(keys.generate())
ACME = Publisher(key=keys.public(KEY), origins=("https://*.example.com",))
OLD, NEW = {"name": "a", "x": 2**63 - 1}, {"name": "a", "description": "half \ud83d"}
ISSUED = datetime(2026, 1, 1, tzinfo=UTC)
NOW = ISSUED.timestamp() + 60


def signed(key=KEY, **changes):
    claims = manifest.Manifest(
        endpoint=URL,
        protocol_versions=("2026-07-28",),
        definitions={"tool:a": manifest.Signed(tuple(map(definitions.digest, (OLD, NEW))), ("r",))},
        issued_at=ISSUED,
        expires_at=ISSUED + timedelta(days=1),
    )
    card = cards.plain(URL, Handshake(version="2026-07-28", transport="http"))
    return manifest.sign(card, replace(claims, **changes), key)


def edited(**fields):
    card = signed()
    card["_meta"][manifest.META_KEY].update(fields)
    return card


def verify(card, url=URL, publisher=ACME, now=NOW, newest=0):
    return manifest.verify(card, url, {"acme": publisher}, now, newest)


def unpadded(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def test_either_digest_is_vouched_for_and_nothing_else():
    verified = verify(signed(), newest=ISSUED.timestamp())
    assert (verified.signature.publisher, verified.level) == ("acme", "trusted")
    for definition in (OLD, NEW):
        assert verified.vouched({"tool:a": definition})["tool:a"].scopes == ("r",)
    assert verified.vouched({"tool:a": OLD | {"x": 1}, "tool:b": OLD}) == {}


def test_a_newer_version_and_fewer_or_unknown_capabilities_are_no_mismatch():
    card = signed(protocol_versions=("2025-11-25",), capabilities={"tools": {}, "prompts": {}})
    offered = {"tools": {"listChanged": True}, "experimental": {}}
    handshake = Handshake(version="2026-07-28", transport="http", capabilities=offered)
    assert list(verify(card).check(handshake, {"tool:a": OLD})) == ["tool:a"]


def test_a_jose_library_verifies_the_signature():
    card = signed()
    header, _, signature = card["_meta"][manifest.META_KEY].pop("signature").split(".")
    token = f"{header}.{unpadded(rfc8785.dumps(card))}.{signature}"
    jwk = jwt.PyJWK({"kty": "OKP", "crv": "Ed25519", "x": ACME.key.removeprefix("ed25519:")})
    assert json.loads(jwt.PyJWS().decode(token, jwk.key, ["EdDSA"])) == card


def test_a_card_may_be_spelled_anew_on_its_way():
    card = json.loads(json.dumps(signed(), sort_keys=True), parse_int=float)
    assert verify(card).level == "trusted"


def test_the_key_id_is_the_thumbprint_of_rfc_8037():
    key = "ed25519:11qYAYKxCrfVS_7TyWQHOg7hcvPapiMlrwIaaPcHURo"
    assert keys.key_id(key) == "kPrK_qmxVWaYVA9wwBF6Iuo3vVzz7TxHCTwXBygrS4k"


def header(**fields):
    usual = {"alg": "EdDSA", "kid": keys.key_id(ACME.key), "typ": "lockgate-manifest"}
    return unpadded(json.dumps(usual | fields).encode())


@pytest.mark.parametrize(
    ("code", "card", "context"),
    [
        ("stripped", edited(signature=None), {}),
        ("stripped", signed() | {"_meta": []}, {}),
        ("stripped", None, {}),
        ("unsupported", edited(version=2), {}),
        ("malformed", edited(signature=1), {}),
        ("malformed", edited(signature="é\ud83d.."), {}),
        ("malformed", edited(signature=header(alg="none") + ".."), {}),
        ("malformed", edited(signature=header(crit=["b64"]) + "..AA"), {}),
        ("malformed", edited(expiresAt="2030-01-01T00:00:00"), {}),
        ("unknown_key", signed(keys.load(keys.generate())), {}),
        ("revoked", signed(), {"publisher": replace(ACME, revoked=True)}),
        ("wrong_origin", signed(), {"url": "https://example.org/mcp"}),
        ("invalid", edited(expiresAt="2099-01-01T00:00:00Z"), {}),
        ("invalid", edited(signature=header() + ".."), {}),
        ("invalid", signed() | {"unknown": 2**70}, {}),
        ("invalid", signed() | {"description": "Other"}, {}),
        ("wrong_endpoint", signed(), {"url": "https://mcp.example.com/other"}),
        ("expired", signed(), {"now": NOW + 86400}),
        ("premature", signed(), {"now": NOW - 3600}),
        ("rolled_back", signed(), {"newest": ISSUED.timestamp() + 0.001}),
    ],
)
def test_each_failure_has_its_code(code, card, context):
    before = copy.deepcopy(card)
    with pytest.raises(TrustError) as caught:
        verify(card, **context)
    assert (caught.value.code, card) == (f"signature_{code}", before)


@pytest.mark.parametrize(
    ("url", "covered"),
    [
        ("https://A.b.example.com:443/x", True),
        ("https://example.com/", False),
        ("https://evilexample.com/", False),
        ("https://a.example.com.evil.test/", False),
        ("https://a.example.com@evil.test/", False),
        ("https://a.example.com:8443/", False),
        ("http://a.example.com:443/", False),
    ],
)
def test_the_origins_of_a_wildcard(url, covered):
    assert publishers.speaks_for(ACME, url) is covered
