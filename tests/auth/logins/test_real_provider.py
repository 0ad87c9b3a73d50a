"""End to end with parts that we did not write: npm's oidc-provider, and the SDK's server."""

import asyncio
import json
import socket

import pytest
import uvicorn
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from jwt.algorithms import ECAlgorithm
from mcp.server import MCPServer
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.settings import AuthSettings

from lockgate.serverkit import OAuthVerifier
from tests.auth.logins.desk import failure, target_of
from tests.auth.logins.test_gateway import client, link_for, prepare
from tests.support import provider as providers
from tests.support.processes import eventually
from tests.support.provider import CLIENT_ID, CLIENT_SECRET, Browser

KEY = ec.generate_private_key(ec.SECP256R1())
PEM = KEY.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
SIGNER = {
    "client_id": "signer",
    "token_endpoint_auth_method": "private_key_jwt",
    "jwks": {"keys": [json.loads(ECAlgorithm.to_jwk(KEY.public_key()))]},
    "grant_types": ["client_credentials"],
    "response_types": [],
    "redirect_uris": [],
}


@pytest.fixture(scope="module")
def provider():
    with providers.provider(clients=[SIGNER]) as running:
        yield running


@pytest.fixture
async def url(provider):
    """A server whose one tool says whose token it was called with."""
    listener = socket.create_server(("127.0.0.1", 0))
    address = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    verifier = OAuthVerifier(provider.issuer, address)
    auth = AuthSettings(
        issuer_url=provider.issuer,
        resource_server_url=address,
        required_scopes=["read"],
        validate_token_resource=True,
    )
    mcp = MCPServer("real", token_verifier=verifier, auth=auth, log_level="WARNING")

    @mcp.tool(annotations={"readOnlyHint": True})
    def whoami() -> str:
        return get_access_token().subject

    config = uvicorn.Config(mcp.streamable_http_app(), log_config=None, timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    running = asyncio.create_task(server.serve([listener]))
    await eventually(lambda: server.started)
    yield address
    server.should_exit = True
    await running
    await verifier.close()


async def test_register_sign_in_rotate_and_revoke(desk, provider, url):
    target, before = target_of(url), len(provider.events())
    await failure(desk.call(target), "needs_login")
    await desk.login(target)
    for _ in range(2):
        await desk.age(target, 4000)
        assert await asyncio.gather(*(desk.call(target) for _ in range(3))) == ["an"] * 3
    assert await desk.logins.logout(target, "", user="local") is True
    expected = ["authorization_code", "refresh_token", "refresh_token", "revoked"]
    assert provider.events()[before:] == expected


@pytest.mark.parametrize(
    "oauth",
    [
        {"client_id": CLIENT_ID, "client_secret": CLIENT_SECRET},
        {"client_id": "signer", "private_key": PEM},
    ],
    ids=["secret", "private key"],
)
async def test_client_credentials(desk, provider, url, oauth):
    oauth = {**oauth, "issuer": provider.issuer, "scopes": ["read"]}
    target = target_of(url, auth="client_credentials", oauth=oauth)
    assert await desk.call(target) == oauth["client_id"]


async def test_both_directions_at_once(project, provider, url):
    """A caller brings the provider's token, and signs in to the server as another account."""
    project.write(
        identity={"issuer": provider.issuer},
        servers={"crm": {"url": url, "per_user": True}},
        agents={"staff": {"servers": ["crm"], "groups": ["staff"]}},
    )
    async with project.gateway(no_auth=False) as served:
        await prepare(served)
        an, bo = (provider.token(user, served.url, groups=["staff"]) for user in ("an", "bo"))
        link = await link_for(served, an)
        assert (await Browser("bo-at-crm").visit(link, {"key": bo})).status == 403
        assert (await Browser("an-at-crm").visit(link, {"key": an})).status == 200
        async with client(served, an) as caller:
            assert await caller.text("crm_whoami") == "an-at-crm"
        await link_for(served, bo)
