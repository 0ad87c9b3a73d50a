"""Who gets to be which caller, without a door in between."""

import contextlib
from types import SimpleNamespace

import pytest

from lockgate.audit import AuditLog
from lockgate.auth.keys import ApiKeys
from lockgate.config.files import Config
from lockgate.config.schema import Agent, Identity, Settings
from lockgate.gateway.identify import Identifier
from lockgate.host.background import Background
from lockgate.host.users import Users
from lockgate.model.caller import Caller
from lockgate.net.client import Net
from lockgate.protocol.errors import RpcError
from lockgate.store import SECRETS, Store
from tests.support.issuer import issuing

BASE = "https://corp.example/ai"
AGENTS = {"support": Agent(groups=("support",)), "sales": Agent(groups=("sales",)), "job": Agent()}


@pytest.fixture
async def host(lockgate_home):
    async with issuing() as issuer:
        identity = Identity(issuer=issuer.url, scopes=("mcp",))
        config = Config(Settings(identity=identity), {}, lockgate_home / "lockgate.toml")
        store = await Store.open(lockgate_home)
        net, audit = Net(config.rules, config.limits), AuditLog(store, config)
        host = SimpleNamespace(config=config, store=store, net=net, audit=audit, agents=AGENTS)
        host.public_url, host.issuer, host.keys = BASE, issuer, ApiKeys(store, audit)
        host.exchanges = set()
        host.users = Users(store, background := Background())
        with contextlib.closing(Identifier(host, host, no_auth=False)) as host.identifier:
            yield host
        for part in (background, net, audit, store):
            await part.close()


async def who(host, credential, agent=None, **headers):
    """The caller, or the status of the refusal."""
    try:
        headers["authorization"] = f"bearer {credential}"
        return await host.identifier.identify(headers, agent)
    except RpcError as error:
        return error.status


def configure(host, **identity):
    settings = Settings(identity=Identity(issuer=host.issuer.url, **identity) if identity else None)
    host.config = Config(settings, {}, host.config.main_file)


async def test_a_key_is_bound_to_its_agent(host):
    _, bound = await host.keys.create(user="an", agent="job", scopes=["a"])
    _, free = await host.keys.create()
    _, orphan = await host.keys.create(agent="gone")
    an = Caller(user="an", agent="job", scopes=frozenset("a"))
    assert [await who(host, bound, it) for it in (None, "job", "sales", "x")] == [an, an, 403, 403]
    assert [await who(host, free, it) for it in (None, "x")] == [Caller(), 404]
    assert await who(host, orphan) == 403
    assert await host.identifier.identify({"x-api-key": bound}, None) == an


async def test_naming_a_run_is_a_right(host):
    _, may = await host.keys.create(sets_run=True)
    _, may_not = await host.keys.create()
    assert (await who(host, may, **{"lockgate-run": "r1"})).run == "r1"
    assert (await who(host, may_not, **{"lockgate-run": "r1"})).run is None
    assert await who(host, may, **{"lockgate-run": "r 1"}) == 400


async def test_a_token_gets_only_what_its_groups_grant(host):
    token = host.issuer.token(BASE + "/mcp", groups=["sales"], scope="a b")
    an = Caller(user="sso:an", agent="sales", scopes=frozenset("ab"), groups=frozenset({"sales"}))
    found = [await who(host, token, it) for it in (None, "sales", "support", "job", "x")]
    assert found == [an, an, 403, 403, 403]
    assert await who(host, host.issuer.token(BASE + "/mcp")) == 403


async def test_a_token_for_one_agent_opens_no_other(host):
    token = host.issuer.token(BASE + "/mcp/sales", groups=["sales", "support"])
    assert (await who(host, token, "sales")).agent == "sales"
    assert [await who(host, token, it) for it in (None, "support")] == [401, 401]


async def test_the_host_header_does_not_choose_the_audience(host):
    token = host.issuer.token("https://other.example/mcp", groups=["sales"])
    headers = {"authorization": f"Bearer {token}", "host": "other.example"}
    with pytest.raises(RpcError, match="another audience"):
        await host.identifier.identify(headers, None)


async def test_the_challenge_leads_to_the_metadata(host):
    with pytest.raises(RpcError) as caught:
        await host.identifier.identify({}, "sales")
    path = "/.well-known/oauth-protected-resource/mcp/sales"
    challenge = f'Bearer realm="lockgate", scope="mcp", resource_metadata="{BASE}{path}"'
    assert caught.value.headers == {"WWW-Authenticate": challenge}
    for spelling in (path, "/.well-known/oauth-protected-resource/ai/mcp/sales"):
        document = host.identifier.metadata(spelling)
        assert document["resource"] == BASE + "/mcp/sales"
        assert document["authorization_servers"] == [host.issuer.url]
    assert host.identifier.metadata(path + "/more") is None


async def test_text_cannot_break_out_of_a_challenge(host):
    (challenge,) = host.identifier.scope_challenge(['a"\r\nb'], 'x"\n').values()
    assert challenge.isprintable() and challenge.count('"') == 8


async def test_a_provider_that_is_down_is_not_the_callers_fault(host):
    host.issuer.down = True
    assert await who(host, host.issuer.token(BASE + "/mcp")) == 503
    assert await who(host, (await host.keys.create())[1]) == Caller()


async def test_settings_and_secrets_change_without_a_restart(host):
    token = host.issuer.token("api://one", groups=["sales"])
    assert await who(host, token) == 401
    configure(host, audience="${secret:audience}")
    assert await who(host, token) == 503
    await host.store.put(SECRETS, "audience", "api://one")
    assert (await who(host, token)).user == "sso:an"
    await host.store.put(SECRETS, "audience", "api://two")
    assert await who(host, token) == 401
    configure(host)
    assert await who(host, host.issuer.token("api://two", groups=["sales"])) == 401
    assert host.identifier.metadata("/.well-known/oauth-protected-resource") is None
