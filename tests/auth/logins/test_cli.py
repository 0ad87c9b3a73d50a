"""`lockgate login` and `lockgate logout`."""

import asyncio
import re
import socket
import sys
import webbrowser
from urllib.parse import urlsplit

import pytest

from lockgate.cli import login, output, prompts
from lockgate.config.limits import Limits
from tests.auth.logins.desk import failure, target_of
from tests.support import needs, processes
from tests.support.protected import refusal
from tests.support.provider import Browser


@pytest.fixture
def tabs(monkeypatch):
    """The URL of each tab that is opened. A person signs in to each."""
    opened = []
    monkeypatch.setenv("BROWSER", "stands in")
    monkeypatch.setattr(webbrowser, "open", lambda url: (opened.append(url), Browser().open(url)))
    return opened


def port_of(authorization):
    return urlsplit(authorization["redirect_uri"]).port


async def test_login_approve_call_and_logout_as_a_user_does(project, server, tmp_path):
    script = tmp_path / "browser.py"
    script.write_text(
        f"import sys; sys.path.insert(0, {str(needs.ROOT)!r})\n"
        "from tests.support.provider import Browser; Browser().open(sys.argv[1])"
    )
    project.write(servers={"crm": {"url": server.url}})
    project.variables["BROWSER"] = f"{sys.executable} {script} %s"
    assert "lockgate login crm" in (await project.acli("approve", "crm", "--yes")).err
    ran = [(await asyncio.to_thread(project.run, "login", "crm")).ok()]
    assert ran[0].out == "Signed in to crm.\n"
    await project.aapprove()
    assert "an@server" in (await project.acli("call", "crm_whoami")).ok().out
    for words in [
        ("--trace", "call", "crm_leak", "--json"),
        ("status", "--json"),
        ("tools", "--json"),
        ("logout", "crm"),
        ("log", "--json"),
    ]:
        ran.append((await project.acli(*words)).ok())
    assert '"signed_in"' in ran[-1].out and '"signed_out"' in ran[-1].out
    assert not any(secret in it.out + it.err for it in ran for secret in server.issued)
    refused = await project.acli("call", "crm_whoami")
    assert refused.status == 1 and "lockgate login crm" in refused.out + refused.err
    assert "no sign-in" in (await project.acli("logout", "crm")).ok().out


async def test_over_ssh_the_final_address_is_pasted(desk, server, monkeypatch):
    shown, asked = [], []

    async def paste(question, otherwise):
        asked.append(question)
        link = re.search(r"http\S+", shown[0])[0]
        if len(asked) == 1:
            return "http://[oops"
        return f"  {(await Browser().visit(link, stop_at='/callback')).url} "

    monkeypatch.setattr(output, "note", lambda text="": shown.append(text))
    monkeypatch.setattr(prompts, "interactive", lambda: True)
    monkeypatch.setattr(prompts, "ask", paste)
    await login.sign_in(desk.logins, target := target_of(server.url), browser=False)
    assert (await desk.call(target), len(asked)) == ("an@server", 2)


async def test_without_a_browser_or_a_terminal_nothing_waits(desk, server, monkeypatch):
    monkeypatch.setattr(login, "_has_browser", lambda: False)
    error = await failure(login.sign_in(desk.logins, target_of(server.url)), "no_terminal")
    assert "--no-browser" in error.remedy


async def test_a_sign_in_that_never_returns_ends(desk, server):
    desk.logins.limits = Limits(answer_seconds=0.2)
    await failure(login.sign_in(desk.logins, target_of(server.url), browser=False), "login_expired")


async def test_many_logins_at_once_open_one_tab(desk, server, tabs):
    await asyncio.gather(*(login.sign_in(desk.logins, target_of(server.url)) for _ in range(4)))
    assert len(tabs) == 1


async def test_stray_requests_do_not_end_a_sign_in(desk, server):
    waiting = asyncio.create_task(login.sign_in(desk.logins, target_of(server.url), browser=False))
    (registered,) = await processes.eventually(lambda: server.asked("/register"))
    back = registered.params["redirect_uris"][0]
    assert (await Browser().visit(f"{back}?code=x&state=guessed")).status == 404
    assert not waiting.done()
    waiting.cancel()
    await asyncio.wait([waiting])


async def test_loopback_port_is_reused_or_registered_anew(desk, server, tabs):
    target = target_of(server.url)
    await login.sign_in(desk.logins, target)
    await login.sign_in(desk.logins, target)
    first, second = map(port_of, server.authorizations())
    assert (first, len(server.clients)) == (second, 1)
    with socket.create_server(("127.0.0.1", first)):
        await login.sign_in(desk.logins, target)
    assert port_of(server.authorizations()[2]) != first and len(server.clients) == 2


async def test_a_fixed_client_has_a_fixed_redirect_uri(desk, server, tabs):
    port = processes.free_port()
    server.clients["mine"] = (None, [f"http://localhost:{port}/back"])
    redirect = {"redirect_host": "localhost", "redirect_port": port, "redirect_path": "/back"}
    target = target_of(server.url, oauth={"client_id": "mine", "issuer": server.issuer, **redirect})
    with socket.create_server(("127.0.0.1", port)):
        error = await failure(login.sign_in(desk.logins, target), "login_port_busy")
    assert str(port) in error.message
    await login.sign_in(desk.logins, target)
    assert await desk.call(target) == "an@server"


async def test_invalid_client_is_met_with_one_new_registration(desk, server, tabs):
    async def forget(request):
        return refusal("invalid_client", 401) if request.path == "/v9/mint" else None

    server.intercept = forget
    await failure(login.sign_in(desk.logins, target_of(server.url)), "client_credentials_rejected")
    assert len(server.clients) == len(tabs) == 2


async def test_a_cloned_project_cannot_have_a_variable_sent_unasked(project, server, tabs):
    oauth = {"client_id": "c", "client_secret": "${CLOUD_SECRET}", "issuer": server.issuer}
    project.write(
        servers={"crm": {"url": server.url, "auth": "client_credentials", "oauth": oauth}}
    )
    project.config, project.variables["CLOUD_SECRET"] = None, "hunter2"  # Found, not named by -c.
    server.clients["c"] = ("hunter2", ())
    refused = await project.acli("login", "crm")
    assert (refused.status, server.requests) == (2, [])
    assert "CLOUD_SECRET" in refused.err and "hunter2" not in refused.err
    (await project.acli("login", "crm", "--yes")).ok()


async def test_a_local_server_has_no_sign_in(project, tabs):
    project.write(servers={"files": {"command": "never-run"}})
    refused = await project.acli("login", "files")
    assert (refused.status, "login_not_needed" in refused.err, tabs) == (2, True, [])
