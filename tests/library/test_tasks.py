"""The Tasks extension through the gateway, with the conformance suite's server behind it."""

import contextlib
import json
import sys

import pytest

from lockgate.host.request import Request
from lockgate.model.caller import Caller
from lockgate.protocol.errors import RpcError
from lockgate.protocol.versions import TASKS_EXTENSION
from tests.support import needs, processes
from tests.support.fakes import Fake, tool
from tests.support.processes import eventually

TASKS = {"extensions": {TASKS_EXTENSION: {}}, "elicitation": {}}
STARTED = {
    "taskId": "theirs",
    "status": "working",
    "createdAt": "2026-01-01T00:00:00Z",
    "lastUpdatedAt": "2026-01-01T00:00:00Z",
    "ttlMs": None,
}


@pytest.fixture(scope="module")
def url():
    port = processes.free_port()
    command = [sys.executable, "-m", "tests.conformance.fixture", port]
    with processes.listening(command, port, cwd=needs.ROOT):
        yield f"http://127.0.0.1:{port}/mcp"


@pytest.fixture
def jobs(project, url):
    servers = {"jobs": {"url": url, "prefix": "", "policy": "allow"}}
    return project.write(servers=servers, agents={"other": {"servers": ["jobs"]}}).approve()


@contextlib.asynccontextmanager
async def client_of(project, **options):
    async with project.gateway() as served, served.client(capabilities=TASKS, **options) as client:
        client.core = served.core
        yield client


async def reaching(client, handle, status):
    async def look():
        task = await client.request("tasks/get", {"taskId": handle})
        assert task["taskId"] == handle
        return task["status"] == status and task

    return await eventually(look)


async def records(core):
    await core.audit.flush()
    found = (await core.audit.query(oldest_first=True)).items
    return [it for it in found if it.kind == "call"]


def scripted(folder, **ending):
    """A local server whose tool `job` starts a task that has ended by the first look."""
    return Fake(
        folder,
        capabilities={"tools": {}, "extensions": {TASKS_EXTENSION: {}}},
        tools=[tool("job"), tool("post")],
        does={"job": {"result": {"resultType": "task", **STARTED}}},
        replies={"tasks/get": {"result": {"resultType": "complete", **STARTED, **ending}}},
    )


async def test_a_handle_outlives_its_replica_and_is_answered_on_any(jobs):
    async with client_of(jobs) as first:
        handle = (await first.call("confirm_delete", {"filename": "a"}))["taskId"]
    async with client_of(jobs) as second, client_of(jobs) as third:
        waiting = await reaching(second, handle, "input_required")
        answers = {key: {"action": "decline"} for key in waiting["inputRequests"]}
        await third.request("tasks/update", {"taskId": handle, "inputResponses": answers})
        for client in (second, third, second):
            task = await reaching(client, handle, "completed")
            assert "decline" in task["result"]["content"][0]["text"]
        await third.core.audit.flush()
        logged = sorted(await records(second.core), key=lambda record: record.time)
    assert [(it.method, it.tool, it.outcome) for it in logged] == [
        ("tools/call", "confirm_delete", "task"),
        ("tasks/update", "confirm_delete", "ok"),
        ("tasks/get", "confirm_delete", "ok"),
    ]
    assert logged[-1].arguments == {"filename": "a"} and "decline" in logged[-1].result


async def test_a_task_is_its_callers_alone(jobs):
    async with client_of(jobs) as client:
        handle = (await client.call("slow_compute", {"seconds": 600}))["taskId"]
        for caller, asked in [
            (Caller(user="bea"), handle),
            (Caller(agent="other"), handle),
            (Caller(), "0" * 32),
            (Caller(), handle + "0"),
        ]:
            for method in ("tasks/get", "tasks/update", "tasks/cancel"):
                params = {"taskId": asked, "inputResponses": {}}
                request = Request(caller=caller, method=method, params=params, capabilities=TASKS)
                with pytest.raises(RpcError, match="Unknown task") as refused:
                    await client.core.handle(request)
                assert refused.value.code == -32602
        await reaching(client, handle, "working")
        await client.request("tasks/cancel", {"taskId": handle})
        await reaching(client, handle, "cancelled")
        assert (await records(client.core))[-1].outcome == "cancelled"


@pytest.mark.parametrize(
    ("name", "status"), [("failing_job", "completed"), ("protocol_error_job", "failed")]
)
async def test_a_failure_is_audited_as_one(jobs, name, status):
    async with client_of(jobs) as client:
        await reaching(client, (await client.call(name))["taskId"], status)
        assert [it.outcome for it in await records(client.core)] == ["task", "error"]


@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_a_client_without_the_extension_gets_a_plain_result(jobs, era):
    async with jobs.gateway() as served, served.client(era) as client:
        assert await client.text("slow_compute", {"seconds": 0}) == "Finished the job."


async def test_a_task_ends_with_its_servers_approval(jobs):
    async with client_of(jobs) as client:
        handle = (await client.call("slow_compute", {"seconds": 0}))["taskId"]
        (await jobs.acli("deny", "jobs")).ok()
        await eventually(lambda: not client.core.servers["jobs"].usable)
        with pytest.raises(RpcError):
            await client.request("tasks/get", {"taskId": handle})


async def test_a_local_servers_result_is_relayed_masked_shaped_and_labelled(project, tmp_path):
    secret = "sk-0123456789abcdef"
    image = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
    content = [{"type": "text", "text": f"key {secret} " + "x" * 1000}, image]
    fake = scripted(tmp_path / "a", status="completed", result={"content": content})
    rules = {"job": {"labels": ["private", "untrusted"]}, "post": {"labels": ["egress"]}}
    project.write(
        servers={"a": fake.entry(env={"API_KEY": secret}, tools=rules)},
        rules={"results": "text"},
        limits={"result_text_bytes": 200},
    )
    await project.aapprove()
    async with client_of(project) as first, client_of(project) as second:
        handle = (await first.call("a_job"))["taskId"]
        starts = len(fake.pids)
        task = await reaching(second, handle, "completed")
        assert task["ttlMs"] == first.core.config.limits.task_seconds * 1000  # Not "for ever".
        assert handle != "theirs" and len(fake.pids) == starts
        assert fake.received("tasks/get")[0]["params"]["taskId"] == "theirs"
        (block,) = task["result"]["content"]
        assert len(block["text"]) <= 200 and "[Cut" in block["text"]
        assert secret not in json.dumps(task) + str(await records(first.core))

        # Another run, which did not start the task, is labelled by reading its result.
        async def later(method, **params):
            caller = Caller(run="later")
            request = Request(caller=caller, method=method, params=params, capabilities=TASKS)
            return await first.core.handle(request)

        assert (await later("tools/call", name="a_post"))["resultType"] == "complete"
        await later("tasks/get", taskId=handle)
        stopped = await later("tools/call", name="a_post")
        assert "job on a" in stopped["_meta"]["lockgate/consent"]["reason"]


async def test_a_task_cannot_ask_what_its_server_may_not(project, tmp_path):
    asking = {"q": {"method": "sampling/createMessage", "params": {}}}
    fake = scripted(tmp_path / "a", status="input_required", inputRequests=asking)
    await project.write(servers={"a": fake.entry()}).aapprove()
    async with client_of(project) as client:
        handle = (await client.call("a_job"))["taskId"]
        with pytest.raises(RpcError, match="question_not_allowed"):
            await client.request("tasks/get", {"taskId": handle})


async def test_a_task_can_be_started_through_call_tool(project, tmp_path):
    fake = scripted(tmp_path / "a", status="completed", result={"content": []})
    project.write(servers={"a": fake.entry()}, agents={"f": {"servers": ["a"], "tools": "search"}})
    await project.aapprove()
    async with client_of(project, agent="f") as client:
        started = await client.call("call_tool", {"name": "a_job"})
        assert (await reaching(client, started["taskId"], "completed"))["result"]["content"] == []
