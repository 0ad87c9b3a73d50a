import asyncio
import contextlib
import datetime
import functools

import pytest
import uvicorn
from mcp import Client
from mcp.server.mcpserver.exceptions import ToolError
from starlette.applications import Starlette

import lockgate
from lockgate.gateway.server import bind
from tests.support.clients import HttpClient
from tests.support.processes import eventually


def add_days(day: datetime.date, days: int = 1) -> datetime.date:
    """The date some days later.

    Weekends count."""
    return day + datetime.timedelta(days)


async def test_functions_stand_beside_servers_under_the_same_policy_and_audit(config):
    sent = []

    async def send_mail(to: str, password: str = "") -> None:
        """Send a mail."""
        sent.append(to)

    async with lockgate.Host.open(config) as host:
        await host.add_function(add_days, read_only=True)
        async with host.run() as run:
            assert (await run.call("app_add_days", {"day": "2026-02-28"})).text == '"2026-03-01"'
            assert (await run.call("app_add_days", {"days": 1})).code == "invalid_arguments"
        await host.add_function(send_mail, scopes=["mail"])
        async with host.run(id=run.id) as run:
            assert {"app_add_days", "app_send_mail", "crm_echo"} <= set(run.tools.names)
            assert run.tools[0].description == "The date some days later.\n\nWeekends count."
            with pytest.raises(lockgate.ConsentRequired):
                await run.call("app_send_mail", {"to": "an"})
        async with host.run(id=run.id, consent=lambda _: True) as run:
            assert not (await run.call("app_send_mail", {"to": "bea", "password": "p4ss"})).is_error
            trace = await run.trace()
        async with host.run(scopes=[]) as run:
            assert "app_send_mail" not in run.tools.names
    assert sent == ["bea"] and "p4ss" not in str(trace)
    outcomes = [record["outcome"] for record in trace if record["outcome"] != "input_required"]
    assert outcomes == ["ok", "refused", "refused", "ok"]


async def test_a_functions_failure_is_a_result(project, caplog):
    async def work(how: str) -> str:
        if how == "hang":
            await asyncio.Event().wait()
        raise {"told": ToolError, "crash": ValueError, "late": TimeoutError}[how]("the detail")

    project.write(limits={"call_seconds": 0.5})
    async with lockgate.Host.open(project.config) as host:
        await host.add_function(work, read_only=True)
        async with host.run() as run:
            told, crash, late, hang = [
                await run.call("app_work", {"how": how})
                for how in ("told", "crash", "late", "hang")
            ]
    assert told.is_error and "the detail" in told.text
    assert crash.is_error and "the detail" not in crash.text and "the detail" in caplog.text
    assert (late.is_error, late.code, hang.code) == (True, None, "timeout")


async def test_the_flow_guard_covers_functions_and_lasts_for_a_run(project):
    def read() -> str:
        return "data"

    def post() -> str:
        return "posted"

    reasons = []

    def consent(request):
        reasons.append(request.reason)
        return "remember"

    async with lockgate.Host.open(project.write().config, consent=consent) as host:
        await host.add_function(read, read_only=True, labels=["private", "untrusted"])
        await host.add_function(post, policy="allow", labels=["egress"])
        async with host.run() as first:
            await first.call("app_read")
        async with host.run() as fresh:
            await fresh.call("app_post")
        assert reasons == []
        async with host.run(id=first.id) as again:
            assert [(await again.call("app_post")).text for _ in range(2)] == ["posted"] * 2
    assert len(reasons) == 1 and "read on app" in reasons[0]


async def test_a_function_that_cannot_be_added_says_why_and_leaves_nothing(config):
    async with lockgate.Host.open(config) as host:
        for _ in range(2):
            with pytest.raises(lockgate.ConfigError, match="already named crm"):
                await host.add_function(add_days, server="crm")
        with pytest.raises(ValueError, match="policy"):
            await host.add_function(add_days, policy="alow")
        with pytest.raises(ValueError, match="name"):
            await host.add_function(lambda: 1)
        with pytest.raises(TypeError, match="has no name"):
            await host.add_function(functools.partial(add_days, days=2))
        with pytest.raises(ValueError, match="`server`"):
            await host.add_function(add_days, server="")
        await host.add_function(add_days)
        with pytest.raises(ValueError, match="already has"):
            await host.add_function(add_days)
        async with host.run() as run:
            assert [name for name in run.tools.names if "add_days" in name] == ["app_add_days"]
            assert (await run.call("crm_echo", {"text": "hi"})).text == "hi"


async def test_the_gateway_mounts_in_a_users_application(config):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with lockgate.Host.open(config) as host:
            await host.add_function(add_days, read_only=True)
            app.mount("/open", host.asgi(no_auth=True))
            app.mount("/closed", host.asgi())
            yield

    server = uvicorn.Server(uvicorn.Config(Starlette(lifespan=lifespan), log_config=None))
    with bind("127.0.0.1", 0) as socket:
        base = f"http://127.0.0.1:{socket.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([socket]))
        try:
            await eventually(lambda: server.started)
            for mode in ("auto", "legacy"):
                async with Client(f"{base}/open/mcp", mode=mode) as client:
                    result = await client.call_tool("app_add_days", {"day": "2026-01-01"})
                    assert "2026-01-02" in result.content[0].text
            raw = HttpClient(f"{base}/closed/mcp")
            async with raw, raw.post(raw.message("tools/list")) as response:
                assert response.status == 401
        finally:
            server.should_exit = True
            await serving


async def test_a_watching_host_follows_its_config(config, project):
    async with lockgate.Host.open(config, watch=True) as host:
        project.write()
        await eventually(lambda: host.status() == [])


async def test_a_locked_host_needs_its_lockfile(config, project):
    with pytest.raises(lockgate.LockgateError, match=r"lockgate\.lock"):
        async with lockgate.Host.open(config, locked=True):
            pass
    (await project.acli("lock")).ok()
    async with lockgate.Host.open(config, locked=True) as host, host.run() as run:
        assert "crm_echo" in run.tools.names
