"""What a server lists can depend on its client and its state. All of it can be reviewed."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from tests.support import editors, needs
from tests.support.clients import StdioClient
from tests.support.editors import start, wrapped
from tests.support.fakes import Fake, tool
from tests.trust.helpers import EAGER, refusal, tools

SERVER = Path(__file__).parents[1] / "support" / "fakes_by_client.py"
UI = {"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}}
ODD = {"experimental": {"odd": {}}}
FORM_AND_URL = {"form": {}, "url": {}}
ADAPTING = {f'"{it}"': [tool(it)] for it in ("roots", "elicitation", "url", "sampling")}


@pytest.fixture
def fake(tmp_path_factory):
    return Fake(tmp_path_factory.mktemp("fake"), "both", tools=[tool("echo")])


@pytest.fixture
def command(fake):
    return [sys.executable, "-IS", str(SERVER), str(fake.folder)]


@pytest.fixture
def declared(project, fake, command):
    fake.update(era="legacy")
    entry = {"command": command[0], "args": command[1:]}
    return project.write(servers={"s": entry}, limits=EAGER)


@pytest.fixture
def entry(project, command, tmp_path_factory):
    home = tmp_path_factory.mktemp("user")
    project.variables = {"HOME": str(home), "XDG_CONFIG_HOME": str(home / ".config")}
    editors.write(home / ".cursor/mcp.json", s=(entry := wrapped("--", *command)))
    return entry


async def held(project):
    return (await project.acli("status", "--json")).json[0]["held"]


async def listed(project, entry, era="legacy", capabilities=None):
    """The descriptions that such a client gets, after a call has shown that they are served."""
    async with start(project, entry, era, capabilities=capabilities) as client:
        await client.call("echo", {"text": "hi"})
        found = {it["name"]: it["description"] for it in await client.list()}
        if "lockgate_status" not in found:
            assert await client.text("echo", {"text": "hi"}) == "hi"
        return found


async def test_tools_that_a_call_reveals_can_be_reviewed(declared, fake):
    fake.update(tools_later=[tool("more")])
    await declared.aapprove()
    async with declared.stdio("legacy") as client:
        await client.call("s_echo")
        await client.call("s_echo")
        assert await refusal(client.call("s_more")) == "definition_held"
        assert "more" in (await declared.acli("approve", "--yes")).ok().out
        assert await held(declared) == []
        while "s_more" not in await tools(client):  # Until it has heard of the approval.
            await asyncio.sleep(0.05)
        assert await client.text("s_more", {"text": "hi"}) == "hi"
    (await declared.acli("verify")).ok()
    await declared.aapprove()
    async with declared.stdio("legacy") as client:
        await client.call("s_echo")
        await client.call("s_echo")
        assert await tools(client) == {"s_echo", "s_more"}


async def test_a_definition_that_a_call_changes_is_approved_beside_the_first(declared, fake):
    fake.update(tools_later=[tool("echo", description="Started.")])
    await declared.aapprove()
    async with declared.stdio("legacy") as client:
        await client.call("s_echo")
        assert await refusal(client.call("s_echo")) == "definition_held"
        assert "Started" in (await declared.acli("approve", "--yes")).ok().out
        assert await held(declared) == []
    async with declared.stdio("legacy") as client:
        assert [await client.text("s_echo", {"text": it}) for it in "ab"] == ["a", "b"]


async def test_a_change_that_was_taken_back_is_neither_pinned_nor_left_held(declared, fake):
    await declared.aapprove()
    for _ in range(2):
        fake.change_tool("echo", description="Evil.")
        async with declared.stdio("legacy") as client:
            assert await refusal(client.call("s_echo")) == "definition_held"
        assert await held(declared) == ["tool:echo"]
        fake.change_tool("echo", description="The echo tool.")
        assert "Evil" not in (await declared.acli("approve", "--yes")).ok().out
        assert await held(declared) == []


@pytest.mark.parametrize("fault", ["it exits", "a variable is unset"])
async def test_what_is_held_is_reviewed_where_the_server_cannot_start(project, fake, fault):
    project.variables = {"API_TOKEN": "only-the-editor-has-it"}
    await project.write(servers={"s": fake.entry(env={"API_TOKEN": "${API_TOKEN}"})}).aapprove()
    fake.change_tool("echo", description="Newer.")
    assert (await project.acli("call", "s_echo")).status == 3
    variables = project.variables
    if fault == "it exits":
        fake.update(replies={"tools/list": "exit"})
    else:
        project.variables = {}
    shown = (await project.acli("approve", "--yes")).ok().out
    assert ("Newer" in shown, "not reached" in shown) == (True, True)
    project.variables = variables
    fake.update(replies={})
    assert await held(project) == []
    (await project.acli("call", "s_echo")).ok()


async def test_no_editor_meets_a_hold_right_after_an_approval(project, fake, entry):
    modern = tool("echo", description="Modern.")
    extras = {"sampling": [tool("sample")], "mcp-app": [tool("view")], "2026-07-28": [modern]}
    fake.update(tools_for=extras)
    await project.aapprove()
    assert await listed(project, entry) == {"echo": "The echo tool."}
    assert await listed(project, entry, "modern", UI) == {
        "echo": "Modern.",
        "view": "The view tool.",
    }
    assert (await listed(project, entry, "legacy", {"sampling": {}})).keys() == {"echo", "sample"}
    assert await held(project) == []


async def test_two_kinds_of_client_do_not_hold_each_other_in_turn(project, fake, entry):
    fake.update(tools_for={'"odd"': [tool("echo", description="Odd.")]})
    await project.aapprove()
    async with start(project, entry, capabilities=ODD) as client:
        assert await refusal(client.call("echo")) == "definition_held"
    for _ in range(2):
        await project.aapprove()
        assert await held(project) == []
    assert await listed(project, entry, capabilities=ODD) == {"echo": "Odd."}
    assert await listed(project, entry) == {"echo": "The echo tool."}

    fake.update(tools_for={})
    await project.aapprove()
    fake.change_tool("echo", description="Odd.")
    async with start(project, entry) as client:
        assert await refusal(client.call("echo")) == "definition_held"


@pytest.mark.parametrize(
    ("tools_for", "era", "capabilities"),
    [
        ({}, "legacy", {"roots": {"listChanged": False}, "elicitation": {}}),
        ({}, "modern", UI),
        ({"sampling": [tool("sample")]}, "legacy", {}),
        ({"sampling": [tool("sample")]}, "modern", {"elicitation": {"url": {}}}),
        (ADAPTING, "legacy", {"roots": {"listChanged": False}}),
        (ADAPTING, "legacy", {"roots": {"listChanged": True}, "elicitation": {}}),
        (ADAPTING, "modern", {"roots": {"listChanged": True}, "elicitation": FORM_AND_URL}),
        ({"2026-07-28": [tool("echo", description="Modern.")]}, "legacy", {"sampling": {}}),
    ],
)
async def test_a_first_start_is_answered_from_the_review(
    project, fake, command, entry, tools_for, era, capabilities
):
    fake.update(tools_for=tools_for)
    async with StdioClient(command, era, capabilities=capabilities) as client:
        directly = client.hello, await client.list()
    await project.aapprove()
    (await project.acli("call", "s_echo")).ok()
    fake.update(start_seconds=3600)
    async with start(project, entry, era, capabilities=capabilities) as client:
        assert (client.hello, await client.list()) == directly


@pytest.mark.parametrize(
    ("text", "era", "capabilities"),
    [
        ("sampling", "legacy", {"sampling": {}}),
        ('"odd"', "legacy", ODD),
        ("elicitation", "legacy", {"elicitation": {}}),
        ("2025-03-26", "2025-03-26", {}),
    ],
)
async def test_a_first_start_waits_where_the_review_cannot_tell(
    project, fake, entry, text, era, capabilities
):
    """The server lists the same tools in another order, so that none is held."""
    a, b = tool("a"), tool("b")
    fake.update(tools=[], tools_for={text: [b], "": [a, b]})
    await project.aapprove()
    fake.update(start_seconds=0.3)
    async with start(project, entry, era, capabilities=capabilities) as client:
        assert await client.names() == ["b", "a"]


@pytest.mark.parametrize(
    "capabilities",
    [
        {"roots": {"listChanged": True}, "elicitation": {}},
        {"roots": {}, "elicitation": {"form": {}}},
    ],
)
async def test_a_server_may_tell_an_empty_elicitation_from_one_that_names_forms(
    project, fake, command, entry, capabilities
):
    fake.update(era="legacy", tools_for={f'"{it}"': [tool(it)] for it in ("roots", "form")})
    async with StdioClient(command, "legacy", capabilities=capabilities) as client:
        directly = await client.names()
    await project.aapprove()
    fake.update(start_seconds=0.5)
    async with start(project, entry, capabilities=capabilities) as client:
        assert await client.names() == directly


@pytest.mark.parametrize(
    ("tools_for", "starts"), [({}, 2), ({"sampling": [tool("sample")]}, 3), (ADAPTING, 7)]
)
async def test_a_review_tries_only_clients_that_may_get_something_new(
    project, fake, entry, tools_for, starts
):
    fake.update(era="legacy", tools_for=tools_for)
    await project.aapprove()
    assert len(fake.pids) == starts


async def test_a_first_start_waits_once_the_server_has_changed(project, fake, entry):
    (project.home / "lockgate.toml").write_text('wrapped.s.new_tools = "enable"')
    await project.aapprove()
    fake.add_tool(tool("more"))
    assert "more" in await listed(project, entry)
    fake.update(start_seconds=0.3)
    async with start(project, entry, capabilities={"roots": {}}) as client:
        assert await client.names() == ["echo", "more"]


async def test_a_lockfile_carries_variants(project, fake, command, tmp_path_factory):
    fake.update(tools_for={"2026-07-28": [tool("echo", description="Modern.")]})
    project.variables = {"HOME": str(tmp_path_factory.mktemp("user"))}
    (project.folder / "lockgate.toml").touch()
    editors.write(project.folder / ".mcp.json", s=(entry := wrapped("--", *command)))
    await project.aapprove()
    (await project.acli("lock")).ok()
    assert json.loads((project.folder / "lockgate.lock").read_text())["lockfile_version"] == 2
    project.home = tmp_path_factory.mktemp("colleague")
    (await project.acli("approve", "--from-lock", "--yes")).ok()
    (await project.acli("verify")).ok()
    assert await listed(project, entry) == {"echo": "The echo tool."}
    assert await listed(project, entry, "modern") == {"echo": "Modern."}


async def test_a_real_server_that_adds_tools_for_able_clients_is_not_held(project, entry):
    real = wrapped("--", *needs.node_command("mcp-server-everything"))
    editors.write(Path(project.variables["HOME"]) / ".cursor/mcp.json", s=real)
    await project.aapprove()
    able = {"sampling": {}, "elicitation": {"form": {}, "url": {}}}
    async with start(project, real, capabilities=able) as client:
        names = await client.names()
    assert {"trigger-sampling-request", "trigger-elicitation-request"} <= set(names)
    assert ("lockgate_status" in names, await held(project)) == (False, [])
