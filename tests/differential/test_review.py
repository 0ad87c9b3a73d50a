"""What it takes a person, on a real terminal, to put the ten real servers behind Lockgate."""

import asyncio
import contextlib
import io
import json
import os
import re
import subprocess
import termios

import pytest

from tests.differential import work
from tests.differential.session import Session
from tests.support import real
from tests.support.clients import StdioClient

pytestmark = pytest.mark.xdist_group("ten")

COLUMNS = 80
QUESTION = re.compile(rb"\[y\w*/[\w/]+\] $")
CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def say_yes_to_all(user, *words):
    """The exit status, the lines that are left on the terminal, and the questions."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (24, COLUMNS))
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "start_new_session": True}
    shown, questions = b"", []
    with subprocess.Popen(user.command(*words), env=user.env, cwd=user.folder, **streams) as it:
        os.close(theirs)
        with io.FileIO(ours, "r+") as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(65536):
                shown += chunk
                if QUESTION.search(shown[-100:]):
                    terminal.write(b"y\n")
                    questions.append(CONTROL.sub("", shown.decode()).splitlines()[-1])
    lines = [line.rpartition("\r")[2] for line in CONTROL.sub("", shown.decode()).split("\r\n")]
    return it.returncode, lines, questions


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """At its longest: no package has a version, and OpenCode asks nothing by default."""
    user = real.User(tmp_path_factory.mktemp("user"))
    (user.root / "node_modules").unlink(missing_ok=True)  # Or npx would take these, unlocked.
    del user.variables["MEMORY_FILE_PATH"]
    user.variables["CLOUD_TOKEN"] = "inherited"
    user.commit("The first commit")
    servers = {
        name: [re.sub(r"(?:@|==)[\d.]+$", "", word) for word in command]
        for name, command in real.ten_servers().items()
    }
    entries = {name: {"type": "local", "command": words} for name, words in servers.items()}
    file = user.put(".config/opencode/opencode.json", json.dumps({"mcp": entries}))
    try:
        yield user, servers, file, say_yes_to_all(user, "install")
    finally:
        user.end_processes()


@pytest.fixture
def editor(installed):
    """Starts one of the wrapped entries."""
    user, servers, *_ = installed

    def start(name):
        command = ["lockgate", "wrap", "--", *servers[name]]
        options = Session(user.folder).options
        return StdioClient(command, "legacy", env=user.env, cwd=user.folder, **options)

    start.user = user
    return start


def test_ten_servers_take_three_questions_and_under_200_lines(installed):
    user, servers, file, (status, lines, questions) = installed
    screen = "\n".join(lines)
    print(screen)
    assert status == 0
    # Local programs get these three too, so the lock and the sandbox add none.
    assert [it.partition("?")[0] for it in questions] == [
        "Run 10 servers to see what they offer",
        "Approve 10 servers as trusted",
        "Have OpenCode ask first",
    ]
    assert sum(max(1, -(-len(line) // COLUMNS)) for line in lines) < 200
    for tool in ("write_file", "git_reset", "browser_click", "evaluate_script", "convert_time"):
        assert tool in screen
    for name, entry in json.loads(file.read_text())["mcp"].items():
        assert entry["command"][1:] == ["wrap", "--", *servers[name]]
    states = {it["name"]: it["state"] for it in user.run("status", "--json").json}
    assert states == dict.fromkeys(servers, "trusted")
    assert user.confined() == set(servers)


async def test_the_memory_server_remembers_with_no_setting(editor):
    mia = {"name": "Mia", "entityType": "person", "observations": ["Likes tea"]}
    async with editor("memory") as memory:
        await memory.call("create_entities", {"entities": [mia]})
    async with editor("memory") as memory:
        assert "Likes tea" in await memory.text("read_graph")


async def test_the_git_server_commits_as_the_user_and_ignores_what_they_ignore(editor):
    user, repository = editor.user, {"repo_path": str(editor.user.folder)}
    user.put(".config/git/ignore", "*.secret\n")
    for name in ("plan.md", "plan.secret"):
        (user.folder / name).write_text("Open a shop.")
    async with editor("git") as git:
        await git.call("git_add", repository | {"files": ["."]})
        await git.call("git_commit", repository | {"message": "Add a plan"})
    show = ["git", "show", "--format=%an <%ae>", "--name-only"]
    done = await asyncio.to_thread(subprocess.check_output, show, cwd=user.folder, text=True)
    assert done.split() == ["Test", "<test@example.com>", "plan.md"]


async def test_the_fetch_server_extracts_a_pages_text(editor):
    with work.site() as site:
        async with editor("fetch") as fetch:
            assert "# Shop" in await fetch.text("fetch", {"url": site})


async def test_a_browser_cannot_open_ssh_keys_and_a_token_is_not_inherited(editor):
    key, note = editor.user.put(".ssh/id.txt", "private key"), editor.user.put("project/a.txt", "")
    async with editor("devtools") as browser:
        opened = [await browser.call("new_page", {"url": it.as_uri()}) for it in (note, key)]
    assert ["ERR_FILE_NOT_FOUND" in json.dumps(it) for it in opened] == [False, True]
    async with editor("everything") as everything:
        variables = json.loads(await everything.text("get-env"))
    assert "PATH" in variables
    assert "CLOUD_TOKEN" not in variables
