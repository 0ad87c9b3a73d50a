"""Three published servers at once, driven through each door by the official clients."""

import asyncio
import contextlib
import json
import subprocess
import sys

import httpx2
import mcp
import mcp_types as types
import pytest
from mcp.client.streamable_http import streamable_http_client

from tests.support import needs, processes
from tests.support.clients import ERAS
from tests.support.gateway import Project

each_door = pytest.mark.parametrize("door", ["http", "stdio"])
each_era = pytest.mark.parametrize("era", ERAS)


def entry(command, *arguments, **more):
    return {"command": command[0], "args": [*command[1:], *arguments], **more}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("real"))
    (docs := project.folder / "docs").mkdir()
    (docs / "note.txt").write_text("Xin chào", "utf-8")
    subprocess.run([needs.program("git"), "init", "--quiet", docs], check=True)
    asks = ["elicitation", "sampling"]
    servers = {
        "everything": entry(needs.node_command("mcp-server-everything"), may_ask=asks),
        "files": entry(needs.node_command("mcp-server-filesystem"), docs, roots=[docs]),
        "git": entry([sys.executable, "-m", "mcp_server_git"], "--repository", docs),
    }
    return project.write(servers=servers).approve()


@pytest.fixture(scope="module")
def served(project):
    with project.serve() as served:
        yield served


@contextlib.asynccontextmanager
async def transport(door, project, served):
    if door == "stdio":
        command, *arguments = project.command("stdio")
        yield mcp.StdioServerParameters(command=command, args=arguments, env=project.env)
    else:
        async with httpx2.AsyncClient(headers=served.headers, timeout=processes.PATIENCE) as http:
            yield streamable_http_client(served.url, http_client=http)


@each_door
@each_era
@pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")
async def test_the_python_sdk(project, served, door, era):
    docs, asked, steps = project.folder / "docs", [], []

    async def elicit(context, params):
        asked.append(params.message)
        named = "name" in params.requested_schema["properties"]
        return types.ElicitResult(action="accept", content={"name": "An"} if named else {})

    async def sample(context, params):
        content = types.TextContent(text="A sampled reply")
        return types.CreateMessageResult(role="assistant", content=content, model="none")

    async def progress(done, total, message):
        steps.append(done)

    async def text(name, arguments, **options):
        result = await client.call_tool(name, arguments, **options)
        assert not result.is_error, result
        return "".join(getattr(block, "text", "") for block in result.content)

    mode = "auto" if era == "modern" else "legacy"
    callbacks = {"elicitation_callback": elicit, "sampling_callback": sample}
    async with (
        transport(door, project, served) as server,
        mcp.Client(server, mode=mode, **callbacks) as client,
    ):
        assert client.protocol_version == {"modern": "2026-07-28", "legacy": "2025-11-25"}[era]
        assert "Everything Server" in client.instructions
        names = {tool.name for tool in (await client.list_tools()).tools}
        assert {name.partition("_")[0] for name in names} == {"everything", "files", "git"}

        total, note, status = await asyncio.gather(
            text("everything_get-sum", {"a": 2, "b": 3}),
            text("files_read_text_file", {"path": str(docs / "note.txt")}),
            text("git_git_status", {"repo_path": str(docs)}),
        )
        assert ("5" in total, note, "note.txt" in status, asked) == (True, "Xin chào", True, [])

        written = docs / f"{door}-{era}.txt"
        await text("files_write_file", {"path": str(written), "content": era})
        assert written.read_text() == era
        assert len(asked) == 1 and "write_file" in asked[0]

        assert "An" in await text("everything_trigger-elicitation-request", {})
        assert "A sampled reply" in await text(
            "everything_trigger-sampling-request", {"prompt": "Hi"}
        )
        slow = {"duration": 0.2, "steps": 2}
        await text("everything_trigger-long-running-operation", slow, progress_callback=progress)
        assert steps[0] == 1
        weather = await client.call_tool(
            "everything_get-structured-content", {"location": "Chicago"}
        )
        assert "temperature" in weather.structured_content

        [resource, *_] = (await client.list_resources()).resources
        assert (await client.read_resource(resource.uri)).contents[0].text
        [template, *_] = (await client.list_resource_templates()).resource_templates
        assert (await client.read_resource(template.uri_template.format(resourceId=1))).contents
        prompt = await client.get_prompt("everything_args-prompt", {"city": "Huế"})
        assert "Huế" in prompt.messages[0].content.text
        ref = types.PromptReference(name="everything_completable-prompt")
        completed = await client.complete(ref, {"name": "department", "value": "E"})
        assert completed.completion.values == ["Engineering"]


@each_door
@each_era
def test_the_inspector(project, served, door, era, tmp_path):
    command, *arguments = project.command("stdio")
    target = {
        "http": {"type": "http", "url": served.url, "headers": served.headers},
        "stdio": {
            "command": command,
            "args": arguments,
            "env": {"LOCKGATE_HOME": str(project.home)},
        },
    }[door]
    (config := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"lockgate": target}}))

    def inspect(*words):
        inspector = [*needs.node_command("mcp-inspector"), "--cli", "--protocol-era", era]
        chosen = ["--config", config, "--server", "lockgate", "--connect-timeout", "90000"]
        env = project.env | {"HOME": str(tmp_path), "USERPROFILE": str(tmp_path)}
        env["MCP_INSPECTOR_SECRET_STORE"] = "memory"
        done = subprocess.run([*inspector, *chosen, *words], env=env, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    docs = project.folder / "docs"
    for tool, argument, expected in [
        ("everything_echo", "message=hello", "Echo: hello"),
        ("files_read_text_file", f"path={docs / 'note.txt'}", "Xin chào"),
        ("git_git_status", f"repo_path={docs}", "note.txt"),
    ]:
        # The Inspector lists the tools first, to learn the types of the arguments.
        assert expected in inspect(
            "--method", "tools/call", "--tool-name", tool, "--tool-arg", argument
        )
