"""install and uninstall. The editor is played by starting what its file then says."""

import json
import os
import tomllib
import webbrowser
from pathlib import Path

import pytest
import tomlkit

from lockgate.discovery import configs, editors
from lockgate.protocol.wire import at
from tests.support.clients import StdioClient
from tests.support.fakes import Fake, tool
from tests.support.protected import Protected
from tests.support.provider import Browser


@pytest.fixture
def fake(tmp_path):
    return Fake(tmp_path / "fake", tools=[tool("env")])


def document(path):
    return configs.parse(path.read_text("utf-8-sig"), "", toml=path.suffix == ".toml")


def settings(project):
    return tomllib.loads((project.home / "lockgate.toml").read_text())


def started(entry, folder):
    """As editors do it: with little of the environment, in a folder of their choosing."""
    env = {name: os.environ[name] for name in ("PATH", "HOME")} | entry.get("env", {})
    return StdioClient([entry["command"], *entry["args"]], "legacy", env=env, cwd=folder)


@pytest.mark.parametrize("editor", editors.EDITORS.values(), ids=editors.EDITORS)
def test_every_editor_there_and_back(project, fake, save, editor):
    entry = fake.entry(env={"API_KEY": "hunter22"})
    content = {"notes": entry, "off": {"command": "x", "enabled": False}}
    for key in reversed(editor.tables[0]):
        content = {key: content}
    path = editors.user_files(editor)[0]
    text = f"// Mine.\n{json.dumps(content, indent=4)}\n"
    text = f"# Mine.\n{tomlkit.dumps(content)}" if path.suffix == ".toml" else text
    before = save(path, "\ufeff" + text.replace("\n", "\r\n")).read_bytes()

    ran = project.cli("install", editor.id, "--yes").ok()
    table = at(document(path), editor.tables[0])
    assert list(table) == ["off", "lockgate"]
    own = table["lockgate"]
    words = own["command"] if editor.command_list else [own["command"], *own["args"]]
    assert Path(words[0]).is_absolute()
    assert words[-3:] == ["stdio", "--agent", editor.id]
    assert b"Mine.\r\n" in path.read_bytes()
    assert path.with_name(f"{path.name}.lockgate-backup").read_bytes() == before
    assert settings(project)["agents"] == {editor.id: {"servers": ["notes"]}}
    assert "hunter22" not in f"{settings(project)}{document(path)}{ran}"

    project.cli("uninstall", editor.id).ok()
    assert path.read_bytes() == before
    assert "agents" not in settings(project)


async def test_the_editor_ends_with_working_tools_in_the_right_scope(project, fake, home, save):
    mine = {"notes": fake.entry(env={"API_KEY": "hunter22", "WHO": "user"})}
    mine["dead"] = {"command": str(home / "missing"), "env": {"API_KEY": "hunter33"}}
    user = save(home / ".cursor/mcp.json", {"mcpServers": mine})
    (project.folder / "sub").mkdir()
    ours = {"notes": fake.entry(env={"WHO": "${workspaceFolderBasename}"}, cwd="sub")}
    shared = save(project.folder / ".cursor/mcp.json", {"mcpServers": ours})

    ran = await project.acli("install", "cursor", "--yes", "--consent", "editor")
    assert (ran.status, "dead stays in Cursor" in ran.err) == (1, True), ran
    assert list(document(user)["mcpServers"]) == ["dead", "lockgate"]
    assert list(shared.parent.iterdir()) == [shared]  # No backup that could be committed.
    assert "dead" not in f"{settings(project)}{await project.acli('secret', 'list')}"
    assert settings(project)["agents"]["cursor"]["consent"] == "editor"

    async def environment(entry):
        async with started(entry, home) as client:
            (name,) = await client.names()
            return json.loads(await client.text(name))

    seen = await environment(document(user)["mcpServers"]["lockgate"])
    assert (seen["env"]["WHO"], seen["cwd"]) == ("user", str(home))
    assert "API_KEY" in seen["env"]
    seen = await environment(document(shared)["mcpServers"]["lockgate-project"])
    assert (seen["env"]["WHO"], seen["cwd"]) == (project.folder.name, str(project.folder / "sub"))


def test_editors_share_a_server_only_if_it_is_the_same(project, fake, home, save):
    for path, key in ((".cursor/mcp.json", "one"), (".gemini/settings.json", "two")):
        servers = {"same": fake.entry(env={"KEY": "hunter22"}), "own": fake.entry(env={"KEY": key})}
        save(home / path, {"mcpServers": servers})
    project.cli("install", "cursor", "--yes").ok()
    assert "Moved own as own-gemini" in project.cli("install", "gemini", "--yes").ok().out
    assert list(settings(project)["servers"]) == ["same", "own", "own-gemini"]
    assert settings(project)["agents"]["gemini"]["servers"] == ["same", "own-gemini"]


@pytest.mark.parametrize("name", ["claude-code", "codex"])
def test_later_edits_survive_a_second_install_and_an_uninstall(project, fake, save, name):
    editor = editors.named(name)
    path, (key,) = editors.user_files(editor)[0], editor.tables[0]
    dumps = tomlkit.dumps if name == "codex" else json.dumps
    first, second = fake.entry(env={"A": "${T}"}), fake.entry(env={"B": "2"})
    project.variables["T"] = "1"
    save(path, dumps({key: {"first": first}}))
    project.cli("install", name, "--yes").ok()
    own = document(path)[key]["lockgate"]
    assert own.get("env_vars") == ["T"] or own["env"]["T"] == "${T:-}"

    save(path, dumps({"theme": "dark", key: {"lockgate": own, "second": second}}))
    project.cli("install", name, "--yes").ok()
    assert document(path)[key] == {"lockgate": own}
    assert settings(project)["agents"][name]["servers"] == ["first", "second"]
    assert "as they were" in project.cli("install", name).ok().out
    project.cli("uninstall", name).ok()
    assert document(path) == {"theme": "dark", key: {"first": first, "second": second}}
    assert "not_installed" in project.cli("uninstall", name).err


def test_an_editor_without_servers_gets_lockgates(project, fake, home):
    project.write(servers={"notes": fake.entry()})
    project.cli("install", "cursor").ok()
    own = document(home / ".cursor/mcp.json")["mcpServers"]["lockgate"]
    assert own["args"][-5:] == ["-c", str(project.config), "stdio", "--agent", "cursor"]
    assert document(project.config)["agents"] == {"cursor": {"servers": ["notes"]}}
    project.cli("uninstall", "cursor").ok()
    assert not (home / ".cursor/mcp.json").exists()


@pytest.mark.parametrize(
    ("damage", "words", "status"),
    [
        (str.encode, ["--dry-run"], 0),
        (str.encode, [], 2),  # There is no terminal.
        (lambda text: text[:-9].encode(), ["--yes"], 2),
        (lambda text: text.encode("utf-16"), ["--yes"], 2),
    ],
)
def test_what_must_change_nothing(project, fake, home, save, damage, words, status):
    path = save(
        home / ".cursor/mcp.json", {"mcpServers": {"a": fake.entry(env={"KEY": "hunter2"})}}
    )
    path.write_bytes(before := damage(path.read_text()))
    ran = project.cli("install", "cursor", *words)
    assert (ran.status, fake.pids, "hunter2" in str(ran)) == (status, [], False)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]
    assert not (project.home / "lockgate.toml").exists()


def test_on_a_terminal_each_server_is_the_users_choice(project, fake, save):
    servers = {"a": fake.entry(env={"PIN": "${input:pin}"}), "b": fake.entry()}
    content = {"servers": servers, "inputs": [{"id": "pin", "password": True}]}
    path = save(editors.user_files(editors.named("vscode"))[0], content)
    answers = [("needs pin", "hunter22"), ("Run a", "y"), ("Approve a", "y"), ("Run b", "n")]
    project.on_terminal("install", "vscode", answers=[*answers, ("leave the asking", "y")]).ok()
    assert list(document(path)["servers"]) == ["b", "lockgate"]
    assert settings(project)["servers"]["a"]["env"] == {"PIN": "${secret:a.pin}"}
    assert settings(project)["agents"] == {"vscode": {"servers": ["a"], "consent": "editor"}}


async def test_a_server_that_wants_a_sign_in_gets_one_on_the_way(project, home, save, monkeypatch):
    monkeypatch.setenv("BROWSER", "stands in")
    monkeypatch.setattr(webbrowser, "open", lambda url: Browser().open(url))
    async with Protected() as server:
        save(home / ".cursor/mcp.json", {"mcpServers": {"crm": {"url": server.url}}})
        assert "Moved crm" in (await project.acli("install", "cursor", "--yes")).ok().out
        assert "an@server" in (await project.acli("call", "crm_whoami")).ok().out


@pytest.mark.parametrize(
    ("editor", "more", "mode", "why"),
    [
        ("cursor", {}, 0o444, "it is read-only"),
        ("gemini", {"mcp": {"allowed": ["a"]}}, 0o644, "would not start lockgate"),
        ("claude-code", {"projects": {"/p": {"disabledMcpServers": ["a"]}}}, 0o644, "off in /p"),
    ],
)
def test_what_the_editor_was_told_is_not_overruled(project, fake, save, editor, more, mode, why):
    path = editors.user_files(editors.named(editor))[0]
    before = save(path, {"mcpServers": {"a": fake.entry()}, **more}).read_bytes()
    path.chmod(mode)
    assert why in project.cli("install", editor, "--yes").err
    assert (path.read_bytes(), fake.pids) == (before, [])


def test_a_file_that_became_read_only_is_restored_once_it_is_not(project, fake, home, save):
    path = save(home / ".cursor/mcp.json", before := {"mcpServers": {"a": fake.entry()}})
    project.cli("install", "cursor", "--yes").ok()
    path.chmod(0o444)
    ran = project.cli("uninstall", "cursor")
    assert ("read-only" in ran.err, ran.out) == (True, "")
    path.chmod(0o644)
    project.cli("uninstall", "cursor").ok()
    assert document(path) == before


def test_lockgates_entry_keeps_what_was_added_to_it(project, fake, save):
    path = editors.user_files(editors.named("cline"))[0]
    save(path, {"mcpServers": {"a": fake.entry(env={"A": "${env:T}"}, timeout=600)}})
    project.variables["T"] = "1"
    project.cli("install", "cline", "--yes").ok()
    own = document(path)["mcpServers"]["lockgate"]
    assert (own["timeout"], own["env"]["T"]) == (600, "${env:T}")

    own |= {"autoApprove": ["a_env"], "env": own["env"] | {"MINE": "1"}}
    save(path, {"mcpServers": {"lockgate": own, "b": fake.entry()}})
    del project.variables["T"]
    project.cli("install", "cline", "--yes").ok()
    assert document(path)["mcpServers"] == {"lockgate": own}


def test_an_entry_from_another_machine_is_mended_and_not_doubled(project, fake, home, save):
    old = {"command": "/elsewhere/lockgate", "args": ["stdio", "--agent", "cursor"]}
    before = {"lockgate": old, "a": fake.entry()}
    path = save(home / ".cursor/mcp.json", {"mcpServers": before})
    project.cli("install", "cursor", "--yes").ok()
    ((name, own),) = document(path)["mcpServers"].items()
    assert (name, Path(own["command"]).exists()) == ("lockgate", True)
    save(path, document(path) | {"later": 1})
    project.cli("uninstall", "cursor").ok()
    assert document(path) == {"mcpServers": before, "later": 1}


def test_lists_that_an_editor_reads_together_do_not_hide_each_other(project, fake, save):
    first, *_, old = editors.user_files(editors.named("vscode"))
    save(first, {"servers": {"a": fake.entry()}})
    save(old, {"mcp": {"servers": {"b": fake.entry(env={"B": "1"})}}})
    save(project.folder / ".vscode/mcp.json", {"servers": {"a": fake.entry()}})
    ran = project.cli("install", "vscode", "--yes").ok()
    assert "its a no longer hides your own" in ran.err
    assert list(document(old)["mcp"]["servers"]) == ["lockgate-2"]
    agents = settings(project)["agents"]
    assert (agents["vscode"]["servers"], agents["vscode-2"]["servers"]) == (["a"], ["b"])


def test_a_file_is_one_file_however_it_is_reached(tmp_path, home, save, monkeypatch):
    save(home / ".cursor/mcp.json", {})
    (tmp_path / "link").symlink_to(home)
    monkeypatch.setenv("HOME", str(tmp_path / "link"))
    assert editors.project_files(editors.named("cursor"), home / "work") == []

    stable, insiders, *_ = editors.user_files(editors.named("vscode"))
    insiders.parent.mkdir(parents=True)
    insiders.symlink_to(save(stable, {}))
    assert [file.path for file in configs.scan(editors.named("vscode"), home)[0]] == [stable]


def test_a_moved_config_folder_is_the_only_one(tmp_path, home, save, monkeypatch):
    save(home / ".codex/config.toml", "")
    monkeypatch.setenv("CODEX_HOME", str(tmp_path))
    assert configs.scan(editors.named("codex"), home) == ([], [])


def test_an_entry_that_cannot_be_written_down_stays_alone(project, fake, home, save):
    servers = {"": {"command": "x"}, "half": {"command": "\ud83d"}, "a": fake.entry()}
    path = save(home / ".cursor/mcp.json", {"mcpServers": servers})
    assert project.cli("install", "cursor", "--yes").status == 1
    assert list(document(path)["mcpServers"]) == ["", "half", "lockgate"]


def test_another_config_does_not_take_over_an_installed_editor(project, fake, home, save):
    path = save(home / ".cursor/mcp.json", {"mcpServers": {"a": fake.entry()}})
    project.cli("install", "cursor", "--yes").ok()
    before = path.read_bytes()
    assert "another config" in project.write("").cli("install", "cursor", "--yes").err
    assert path.read_bytes() == before


def test_a_projects_server_does_not_spread_to_a_new_editor(project, fake, home, save):
    save(home / ".cursor/mcp.json", {"mcpServers": {"mine": fake.entry()}})
    save(project.folder / ".cursor/mcp.json", {"mcpServers": {"theirs": fake.entry()}})
    project.cli("install", "cursor", "--yes").ok()
    project.cli("install", "zed").ok()
    assert settings(project)["agents"]["zed"]["servers"] == ["mine"]
