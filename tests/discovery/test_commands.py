"""discover, search, add and remove, as far as a tool call."""

import json
import sys
import tomllib

import jsonschema_rs
import pytest
import yaml

from tests.support import needs, processes
from tests.support.fakes import Fake
from tests.support.sites import card, catalog, listing, package


def servers(project):
    return tomllib.loads(project.config.read_text())["servers"]


def test_discover_lists_each_server_once_and_launches_none(project, home, save):
    fake = Fake(project.folder / "fake")
    entry = fake.entry(env={"API_KEY": "hunter22"})
    save(home / ".cursor/mcp.json", {"mcpServers": {"one": entry}})
    both = {"mcpServers": {"uno": entry, "again": entry, "off": {"command": "x", "disabled": True}}}
    gemini = save(home / ".gemini/settings.json", both)
    save(home / ".codex/config.toml", "[broken")

    ran = project.cli("discover", "--json").ok()
    assert [(one["name"], len(one["sources"])) for one in ran.json] == [("one", 3), ("off", 1)]
    assert "config.toml" in ran.err
    assert "hunter22" not in ran.out
    listed = project.cli("discover", gemini).ok().out
    assert "again (same as uno)" in listed
    assert "off (disabled)" in listed
    assert project.cli("discover", home / ".codex/config.toml").status == 2
    assert fake.pids == []


def test_a_servers_text_cannot_steer_the_terminal(project, site):
    site.publish(listing("com.example/a", description="\x1b[2J\nx", packages=[package("npm", "a")]))
    project.write(registries={"own": {"url": site.url}})
    assert "<U+001B>[2J<U+000A>x" in project.cli("search", "example").ok().out
    (found,) = project.cli("search", "example", "--json").ok().json
    assert found["ways"][0]["endpoint"] == "npx -y a@1.2.3"


def test_add_asks_for_inputs_and_keeps_secret_ones_in_the_store(project, site):
    inputs = [{"name": "PIN", "isRequired": True, "isSecret": True}, {"name": "LOG"}]
    site.publish(
        listing("com.acme/mcp", packages=[package("npm", "a", environmentVariables=inputs)])
    )
    project.write(registries={"own": {"url": site.url}})
    assert "--input PIN=" in project.cli("add", "com.acme/mcp").err
    assert "Choose from PIN, LOG" in project.cli("add", "com.acme/mcp", "--input", "PN=1").err
    assert "it offers npm" in project.cli("add", "com.acme/mcp", "--via", "oci").err

    ran = project.on_terminal("add", "com.acme/mcp", answers=[("needs PIN", "hunter22")]).ok()
    assert servers(project)["acme"]["env"] == {"PIN": "${secret:acme.PIN}"}
    assert "hunter22" not in ran.out
    assert "acme.PIN" in project.cli("secret", "list").ok().out
    project.cli("remove", "acme").ok()
    assert "acme.PIN" not in project.cli("secret", "list").ok().out


def test_add_settles_names_and_a_dry_run_writes_nothing(project):
    project.write("[agents.one]\n")
    assert "+[servers.git]" in project.cli("add", "--dry-run", "--", "uvx", "mcp-git").ok().out
    assert project.config.read_text() == "[agents.one]\n"
    project.cli("add", "--agent", "one", "--", "uvx", "mcp-git").ok()
    assert "Already there: git" in project.cli("add", "uvx mcp-git").ok().out
    project.cli("add", "-", stdin='{"git": {"command": "other"}}').ok()
    assert "name_taken" in project.cli("add", "--name", "git", "--", "a", "b").err
    assert "url_invalid" in project.cli("add", "http://me:pw@127.0.0.1:1/mcp").err
    assert list(servers(project)) == ["git", "git-2"]
    assert 'servers = ["git"]' in project.config.read_text()
    project.cli("remove", "git").ok()
    assert "servers = []" in project.config.read_text()


def test_a_command_that_names_a_file_here_keeps_this_folder(project):
    (project.folder / "notes.py").touch()
    project.cli("add", "--", "python", "notes.py").ok()
    project.cli("add", "--project", "--name", "shared", "--", "python", "notes.py").ok()
    mine = tomllib.loads((project.home / "lockgate.toml").read_text())["servers"]
    ours = tomllib.loads((project.folder / "lockgate.toml").read_text())["servers"]
    assert mine["notes"]["cwd"] == str(project.folder)
    assert ours == {"shared": {"command": "python", "args": ["notes.py"]}}


def test_placeholders_are_expanded_in_memory_and_stay_in_the_file(project, save):
    local, remote = Fake(project.folder / "local"), Fake(project.folder / "remote")
    remote.update(require={"authorization": "Bearer t0ken-value"})
    project.write("# Mine.\n")
    project.variables = {"T": "t0ken-value", "FOLDER": str(local.folder)}
    with remote.serve() as url:
        entries = {
            "local": local.entry(env={"A": "${T}", "B": "${env:T}", "C": "${UNSET:-x}"}),
            "remote": {"url": url + "${UNSET:-}", "headers": {"Authorization": "Bearer ${env:T}"}},
            "unset": {"url": url, "headers": {"Authorization": "Bearer ${UNSET}"}},
        }
        entries["local"]["args"][-1] = "${FOLDER}"
        project.cli("add", save(project.folder / "mcp.json", {"mcpServers": entries})).ok()
        project.approve("local", "remote")
        project.cli("add", "--", "uvx", "later").ok()
        assert "hello" in project.cli("call", "remote_echo", "--args", '{"text": "hello"}').ok().out
    assert '"C": "x"' in project.cli("call", "local_env").ok().out
    assert "${UNSET} is not set" in json.dumps(project.cli("status", "--json").json)
    assert not any("UNSET" in str(request.headers) for request in remote.requests)
    text = project.config.read_text()
    assert text.startswith("# Mine.\n")
    assert "t0ken-value" not in text
    assert servers(project)["local"]["env"] == entries["local"]["env"]


def test_a_real_server_goes_from_each_vector_to_a_tool_call(project, site, home, save, real_url):
    """One server on the official SDK, told apart by a header or query for each vector."""
    header = {"name": "X-Team", "value": "{team}", "variables": {"team": {"isRequired": True}}}
    remote = {"type": "streamable-http", "url": real_url, "headers": [header]}
    site.token = "t0ken"
    site.publish(listing("com.example/listed", remotes=[remote]))
    site.pages["/.well-known/ai-catalog.json"] = catalog("/card")
    site.pages["/card"] = card("com.example/published", f"{real_url}?from=site")
    editor = {"mcpServers": {"configured": {"url": f"{real_url}?from=editor"}}}
    project.variables["TOKEN"] = "t0ken"
    project.write(registries={"own": {"url": site.url, "token": "${TOKEN}"}})

    project.cli("add", save(home / ".cursor/mcp.json", editor)).ok()
    (found,) = project.cli("search", "listed", "--json").ok().json
    project.cli("add", found["name"], "--input", "team=blue").ok()
    project.cli("add", site.domain).ok()
    project.cli("add", json.dumps({"pasted": {"url": real_url}})).ok()
    project.approve()
    for name in ("configured", "listed", "published", "pasted"):
        assert "42" in project.cli("call", f"{name}_add", "--args", '{"a": 40, "b": 2}').ok().out

    schemas = needs.corpus() / "schemas"
    api = {
        "components": yaml.safe_load((schemas / "registry-openapi.yaml").read_bytes())["components"]
    }
    for reply, kind in zip(site.replies, ("ServerList", "ServerResponse"), strict=True):
        jsonschema_rs.validate(api | {"$ref": f"#/components/schemas/{kind}"}, reply)
    schema = json.loads((schemas / "server-card.schema.json").read_bytes())
    jsonschema_rs.validate(schema | {"$ref": "#/$defs/ServerCard"}, site.pages["/card"])


SERVER = """
import sys
from mcp.server import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("sums")

@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    return a + b

server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
"""


@pytest.fixture
def real_url():
    port = processes.free_port()
    with processes.listening([sys.executable, "-c", SERVER, port], port):
        yield f"http://127.0.0.1:{port}/mcp"


def test_plain_http_beyond_this_machine_is_the_users_choice(project, save):
    snippet = {"servers": {"lan": {"url": "http://lan.example/mcp", "timeout": "60"}}}
    project.write()
    assert "pass --allow-http" in project.cli("add", json.dumps(snippet)).err
    for words in (
        [json.dumps(snippet), "--allow-http"],
        [save(project.folder / "a.json", snippet)],
    ):
        assert "allow_http = true" in project.cli("add", "--dry-run", *words).ok().out


def test_a_sites_url_gives_what_it_publishes_or_the_fault(project, site):
    assert project.cli("discover", site.url, "--json").ok().json == []
    site.pages["/.well-known/mcp.json"] = card("com.example/a", "nowhere")
    ran = project.cli("discover", site.url, "--json")
    assert (ran.status, ran.json, "`remotes[0].url`" in ran.err) == (1, [], True)


def test_what_only_looks_like_a_command_is_not_added(project):
    project.write("")
    for words in (["discover", "no-such"], ["add", "no-such"], ["add", "@acme/server-crm"]):
        assert "is not a file, a program" in project.cli(*words).err
    assert "Give only its command" in project.cli("add", "claude mcp add a -- npx a").err
    assert project.config.read_text() == ""
