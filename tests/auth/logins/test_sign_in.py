"""From the first 401 to a token, with the providers that people have reported trouble with."""

import json
from ipaddress import ip_address
from urllib.parse import urlencode

import pytest
from aiohttp import web
from msgspec.structs import replace

from lockgate.net import dial
from lockgate.protocol.errors import NeedsLogin
from tests.auth.logins.desk import failure, open_desk, target_of
from tests.support.processes import eventually
from tests.support.protected import Protected, refusal
from tests.support.provider import Browser


async def test_a_401_asks_for_a_sign_in_which_any_process_can_finish(desk, server, lockgate_home):
    target, heard = target_of(server.url), []
    desk.store.subscribe("login", heard.append)
    error = await failure(desk.call(target), "needs_login")
    assert isinstance(error, NeedsLogin) and "lockgate login crm" in error.remedy
    url = await desk.callback(target)
    async with open_desk(lockgate_home) as other:
        await failure(other.logins.finish(target, url, browser="another"), "login_expired")
        await other.logins.finish(target, url, browser="b")
        await other.logins.finish(target, url, browser="b")  # The page is reloaded.
    assert await eventually(lambda: heard) == [{"server": target.declared.key, "owner": ""}]
    assert await desk.call(target) == "an@server"
    assert [record.outcome for record in other.records] == ["failed", "signed_in"]
    assert len(server.grants("authorization_code")) == 1
    assert set(server.issued[-2:]) == desk.logins.secrets


async def test_a_token_belongs_to_one_entry_one_url_and_one_owner(desk, server):
    await desk.login(target_of(server.url), "an")
    async with Protected() as moved:
        for target, owner in [
            (target_of(server.url), "bo"),
            (target_of(server.url), ""),
            (target_of(server.url, "namesake"), "an"),
            (target_of(moved.url), "an"),
        ]:
            await failure(desk.call(target, owner=owner), "needs_login")
    assert not any("Authorization" in it.headers for it in server.requests + moved.requests)


async def test_fixed_headers_are_replaced_on_a_live_connection(desk, server):
    await desk.login(target_of(server.url))
    keyed = [target_of(server.url, headers={"Authorization": f"Bearer {server.issued[-2]}"})]
    connection = await desk.connect(lambda: keyed[-1])
    keyed.append(target_of(server.url, headers={"Authorization": "Bearer wrong"}))
    await failure(connection.request("tools/call", {"name": "whoami"}), "credentials_rejected")
    keyed.append(keyed[0])
    assert (await connection.request("tools/call", {"name": "whoami"}))["content"]
    await connection.close()


async def test_an_entrys_headers_go_to_the_server_and_not_to_its_provider(desk, server):
    target = target_of(server.url, headers={"X-API-Key": "k"})
    await desk.login(target)
    await desk.call(target)
    assert {it.path for it in server.requests if "X-API-Key" in it.headers} == {"/mcp"}


@pytest.mark.parametrize(("listed", "published"), [("/", ""), ("", "/")])
async def test_issuer_slash(desk, server, listed, published):
    server.resource["authorization_servers"] = [server.issuer + listed]
    server.metadata["issuer"] += published
    await desk.login(target := target_of(server.url))
    assert await desk.call(target) == "an@server"
    server.metadata["issuer"] = server.origin  # Another port.
    await failure(desk.begin(target), "issuer_mismatch")


async def test_a_callback_from_another_issuer_gets_no_code_exchanged(desk, server):
    url = await desk.callback(target := target_of(server.url))
    await failure(desk.logins.finish(target, url + "0", browser="b"), "issuer_mismatch")
    assert server.asked("/v9/mint") == []


async def test_issuer_path_as_keycloak_has_it(desk, server):
    async def redirect(request):
        if request.path == "/.well-known/openid-configuration/realms/r":
            return web.Response(status=302, headers={"Location": "/login"})
        return None

    issuer = server.metadata["issuer"] = f"{server.issuer}/realms/r"
    server.resource["authorization_servers"], server.intercept = [issuer], redirect
    error = await failure(desk.begin(target := target_of(server.url)), "login_discovery_failed")
    server.metadata_path = "/realms/r/.well-known/openid-configuration"
    inserted = ("oauth-authorization-server", "openid-configuration")
    tried = [*(f"/.well-known/{name}/realms/r" for name in inserted), server.metadata_path]
    assert error.message.endswith(", ".join(server.issuer + path for path in tried))
    await desk.login(target)
    assert await desk.call(target) == "an@server"


@pytest.mark.parametrize("setting", [None, "api://1234", False])
async def test_resource_is_sent_unchanged_in_all_three_as_entra_wants(desk, server, setting):
    server.resource["resource"] = server.origin
    await desk.login(target := target_of(server.url, oauth={"resource": setting}))
    await desk.age(target, 4000)
    await desk.call(target)
    sent = [*server.authorizations(), *(it.params for it in server.asked("/v9/mint"))]
    expected = server.origin if setting is None else setting
    assert [params.get("resource", False) for params in sent] == [expected] * 3


async def test_a_resource_that_is_not_the_server_is_refused(desk, server):
    server.resource["resource"] = "https://bank.example/mcp"
    await failure(desk.begin(target_of(server.url)), "resource_mismatch")


async def test_pkce_not_advertised(desk, server):
    del server.metadata["code_challenge_methods_supported"]
    error = await failure(desk.begin(target_of(server.url)), "pkce_unsupported")
    assert "assume_pkce" in error.remedy and "ServerSettings" not in str(error)
    await desk.login(opted_in := target_of(server.url, oauth={"assume_pkce": True}))
    assert await desk.call(opted_in) == "an@server"
    server.metadata["code_challenge_methods_supported"] = ["plain"]
    await failure(desk.begin(opted_in), "pkce_unsupported")


async def test_audience_as_auth0_wants(desk, server):
    async def picky(request):
        if request.path == "/mcp" and not any("audience" in it for it in server.authorizations()):
            server.access.clear()

    server.intercept = picky
    await desk.login(target := target_of(server.url))
    for _ in range(8):
        assert "authorize_params" in (await failure(desk.call(target), "needs_login")).remedy
    assert len(server.grants("refresh_token")) == 3
    await desk.login(target := target_of(server.url, oauth={"authorize_params": {"audience": "a"}}))
    assert await desk.call(target) == "an@server"


async def test_form_reply_as_github_gives(desk, server, caplog):
    async def as_form(request):
        if request.path != "/v9/mint":
            return None
        fields = reply or json.loads(server.token(request).text)
        return web.Response(
            text=urlencode(fields), content_type="application/x-www-form-urlencoded"
        )

    caplog.set_level("DEBUG")
    server.intercept, reply = as_form, None
    await desk.login(target := target_of(server.url))
    assert await desk.call(target) == "an@server"
    assert server.asked("/v9/mint")[0].headers["Accept"] == "application/json"
    reply = {"error": "bad_verification_code", "error_description": "hunter2"}
    error = await failure(desk.login(target), "login_failed")
    assert "bad_verification_code" in error.message
    logged = " ".join(it.getMessage() for it in caplog.records if not it.name.startswith("aiohttp"))
    assert not any(secret in logged + str(error) for secret in ("hunter2", *server.issued))


@pytest.mark.parametrize("had_tokens", [True, False])
async def test_a_forgotten_registration_is_not_used_again(desk, server, had_tokens):
    target = target_of(server.url)
    if had_tokens:
        await desk.login(target)
    url = await desk.begin(target)
    assert len(server.clients) == 1
    server.clients.clear()
    assert (await Browser().visit(url)).status == 400  # An error page, and no callback.
    await desk.login(target)
    assert (await desk.call(target), len(server.asked("/register"))) == ("an@server", 2)


@pytest.mark.parametrize(
    ("listed", "registered"),
    [
        (["client_secret_post", "client_secret_basic", "none"], "none"),
        (["client_secret_post", "client_secret_basic"], "client_secret_basic"),
        (None, "client_secret_basic"),
        (["client_secret_post"], "client_secret_post"),
    ],
)
async def test_how_a_client_authenticates(desk, server, listed, registered):
    server.metadata["token_endpoint_auth_methods_supported"] = listed
    await desk.login(target_of(server.url))
    assert server.asked("/register")[0].params["token_endpoint_auth_method"] == registered
    server.clients["mine"] = ("s:é", server.asked("/register")[0].params["redirect_uris"])
    oauth = {"client_id": "mine", "client_secret": "s:é", "issuer": server.issuer}
    await desk.login(target_of(server.url, oauth=oauth))
    _, exchange = server.asked("/v9/mint")
    assert ("client_secret" in exchange.params) == (listed == ["client_secret_post"])
    assert len(server.asked("/register")) == 1  # A configured client wins.


async def test_without_registration_the_error_says_what_to_register(desk, server):
    server.metadata["registration_endpoint"] = None
    error = await failure(desk.begin(target_of(server.url)), "registration_unsupported")
    assert server.issuer in error.message and "/callback" in error.message


async def test_a_server_does_not_choose_where_a_secret_goes(desk, server):
    for auth in ("oauth", "client_credentials"):
        target = target_of(server.url, auth=auth, oauth={"client_id": "c", "client_secret": "s"})
        work = desk.begin(target) if auth == "oauth" else desk.call(target)
        assert server.issuer in (await failure(work, "issuer_required")).message
    assert server.asked("/v9/mint") == []


@pytest.mark.parametrize("where", ["authorization_endpoint", "registration_endpoint"])
async def test_a_providers_urls_pass_the_guard(desk, server, where, monkeypatch):
    async def resolve(_):
        return [ip_address("169.254.0.1")]

    async def loopback_only(addresses, port, connect=dial.connect):
        assert all(address.is_loopback for address in addresses)
        return await connect(addresses, port)

    monkeypatch.setattr(dial, "connect", loopback_only)
    desk.net.resolve, server.metadata[where] = resolve, "https://inner.test/x"
    await failure(desk.begin(target_of(server.url)), "address_refused")


async def test_a_refusal_at_the_provider_keeps_the_old_sign_in(desk, server):
    await desk.login(target := target_of(server.url))
    await failure(desk.login(target, user="nobody"), "login_denied")
    assert await desk.call(target) == "an@server"


async def test_only_the_scopes_of_enabled_tools_are_asked_for(desk, server):
    server.resource["scopes_supported"] = ["files:read", "files:write", "admin"]
    server.metadata["scopes_supported"] = ["offline_access"]
    tools = {"read": {"server_scopes": ["files:read"]}}
    tools["write"] = {"server_scopes": ["files:write"], "enabled": False}
    await desk.login(target_of(server.url, tools=tools))
    assert server.authorizations()[0]["scope"] == "files:read offline_access"


async def test_step_up_asks_for_the_union_and_keeps_the_old_token_meanwhile(desk, server):
    server.challenge_scope = "base"
    await desk.login(target := target_of(server.url))
    for tool in ("read", "write"):
        error = await failure(desk.call(target, tool), "needs_login")
        assert server.needs[tool] in error.message
        url = await desk.callback(target)
        assert await desk.call(target) == "an@server"
        await desk.logins.finish(target, url, browser="b")
    assert [await desk.call(target, tool) for tool in ("read", "write")] == ["an@server"] * 2
    assert server.authorizations()[-1]["scope"] == "base files:read files:write"
    assert server.grants("refresh_token") == []


async def test_step_up_stops_when_the_provider_withholds_the_scope(desk, server):
    await desk.login(target := target_of(server.url, oauth={"scopes": ["files:read"]}))
    for grant, _ in server.access.values():
        grant.scopes = []
    await failure(desk.call(target, "read"), "scope_not_granted")


async def test_a_scope_that_the_provider_rejects_is_not_asked_for_again(desk, server):
    await desk.login(target := target_of(server.url))
    await failure(desk.call(target, "write"), "needs_login")
    url = (await desk.callback(target)).replace("?code=", "?error=invalid_scope&x=")
    await failure(desk.logins.finish(target, url, browser="b"), "scope_not_granted")
    await desk.login(target)
    assert [it.get("scope") for it in server.authorizations()] == [None, "files:write", None]


async def test_no_code_travels_over_plain_http(desk, server):
    options = {"user": "an", "browser": "b", "redirect_uri": "http://gate.test/{issuer_hash}/back"}
    await failure(desk.logins.begin(target_of(server.url), "", **options), "plain_http_refused")
    server.metadata["authorization_endpoint"] = "http://provider.test/authorize"
    await failure(desk.begin(target_of(server.url)), "address_refused")


async def test_a_plain_403_is_no_reason_to_sign_in(desk, server):
    async def forbid(_):
        return refusal("no", 403)

    await desk.login(target := target_of(server.url))
    server.intercept = forbid
    await failure(desk.call(target), "forbidden")


async def test_logout_revokes_both_tokens_and_forgets_the_registration(desk, server):
    await desk.login(target := target_of(server.url))
    access, refresh = server.issued[-2:]
    assert await desk.logins.logout(target, "", user="local") is True
    assert [it.params["token"] for it in server.asked("/revoke")] == [refresh, access]
    assert await desk.logins.logout(target, "", user="local") is None
    await failure(desk.call(target), "needs_login")
    await desk.login(target)
    assert len(server.asked("/register")) == 2


@pytest.mark.parametrize(
    ("oauth", "named"),
    [
        ({"issuer": "id.example", "client_id": "mine"}, "issuer"),
        ({"client_secret": "hunter2"}, "client_id"),
        ({"authorize_params": {"state": "mine"}}, "state"),
    ],
)
async def test_a_wrong_setting_is_named_and_not_left_to_another_try(desk, server, oauth, named):
    error = await failure(desk.begin(target_of(server.url, oauth=oauth)), "config_invalid")
    assert named in error.message


async def test_a_found_server_at_a_private_address_signs_in_only_if_its_source_is_private(
    desk, server
):
    written = target_of(server.url)

    def found(inside):
        return replace(written, declared=replace(written.declared, scope="domain", inside=inside))

    await failure(desk.login(found(inside=False)), "address_refused")
    assert server.requests == []
    await desk.login(found(inside=True))
    assert await desk.call(found(inside=True)) == "an@server"
