"""The sandbox, seen from a server inside it."""

import asyncio
import io
import json
import os
import socket
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import psutil
import pytest

from lockgate.protocol.errors import ServerError
from tests.support import needs
from tests.support.processes import eventually
from tests.upstream.peers import call, said, script, text

EVALUATE = """
import pathlib, socket
try: reply(dict(value=eval(message["params"]["name"], dict(globals(), P=pathlib.Path))))
except OSError as error: reply(dict(value=type(error).__name__ + ": " + error.strerror))
"""
ABSENT = "FileNotFoundError: No such file or directory"
READ_ONLY = "OSError: Read-only file system"
FIXED = "OSError: Device or resource busy"
# It asks for roots at its start, and tells a call how long it has had them.
ASKS_FOR_ROOTS = """
import json, sys, time
def out(**message): print(json.dumps(dict(jsonrpc="2.0", **message)), flush=True)
for message in map(json.loads, sys.stdin):
    if (method := message.get("method")) is None:
        given = time.monotonic()
    elif method == "initialize":
        out(id="roots", method="roots/list")
        out(id=message["id"], result=dict(message["params"], capabilities=dict(tools={})))
    elif method == "tools/call":
        out(id=message["id"], result=dict(seconds=time.monotonic() - given))
    elif "id" in message:
        out(id=message["id"], error=dict(code=-32601, message="Method not found"))
"""


@pytest.fixture(autouse=True)
def _bubblewrap():
    needs.sandbox()


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "note").write_text("inside")
    (tmp_path / "secret").write_text("outside")
    return tmp_path / "docs"


@pytest.fixture
def inside(connect):
    """Starts a server, and gives a function that evaluates an expression in it."""

    async def start(name="test", **keys):
        connection = await connect(script(EVALUATE, **{"sandbox": True} | keys), name=name)

        async def evaluate(expression):
            return (await call(connection, expression))["value"]

        return evaluate

    return start


async def test_a_server_sees_its_roots_and_nothing_beside_them(inside, docs, tmp_path):
    (docs / "link").symlink_to(tmp_path / "secret")
    bare, confined = await inside(sandbox=False), await inside(roots=["docs"])
    for path in ("secret", "docs/../secret", "docs/link"):
        assert await bare(f"P({path!r}).read_text()") == "outside"
        assert await confined(f"P({path!r}).read_text()") == ABSENT
    assert await confined("P('docs/note').read_text()") == "inside"
    await confined("P('docs/new').write_text('written')")
    assert (docs / "new").read_text() == "written"
    for path in ("/usr/new", f"{sysconfig.get_path('purelib')}/new"):
        assert await confined(f"P({path!r}).write_text('')") == READ_ONLY
    assert await confined(f"P({__file__!r}).read_text()") == ABSENT


async def test_a_sleeping_server_gets_time_to_apply_its_roots(connect, docs):
    """It may be waiting for a timer or for the network."""
    entry = {"command": sys.executable, "args": ["-c", ASKS_FOR_ROOTS]}
    connection = await connect(entry | {"sandbox": True, "roots": ["docs"]})
    assert (await call(connection, "any"))["seconds"] > 0.1


async def test_other_processes_run_and_the_terminal_are_out_of_sight(inside, monkeypatch):
    monkeypatch.setenv("DISPLAY", ":0")
    confined = await inside(env={"MINE": "kept"})
    assert await confined("[p for p in os.listdir('/proc') if p.isdigit()]") == ["1", "2"]
    assert set(await confined("os.listdir('/run')")) <= {"systemd", "resolvconf", "NetworkManager"}
    assert await confined("os.getsid(0)") in (1, 2)
    assert "CapEff:\t0000000000000000" in await confined("P('/proc/self/status').read_text()")
    assert await confined("[os.getenv('MINE'), os.getenv('DISPLAY')]") == ["kept", None]


@pytest.mark.parametrize("network", [True, ["example.com"]])
async def test_a_server_can_signal_its_group_and_make_a_new_one(inside, network):
    confined = await inside(network=network)
    ignore = "(signal := __import__('signal')).signal(15, signal.SIG_IGN)"
    assert await confined(f"[{ignore}, os.kill(0, 15), os.setpgrp(), os.getpgrp()][-1]") == 2


async def test_the_environment_is_not_bubblewraps(inside):
    await inside(env={"TOKEN": "hunter2"})
    [bwrap] = [child for child in psutil.Process().children() if child.name() == "bwrap"]
    assert "hunter2" not in " ".join(bwrap.cmdline())
    assert "TOKEN" not in bwrap.environ()


async def test_the_network_can_be_switched_off(inside):
    with socket.create_server(("127.0.0.1", 0)) as server:
        reach = f"socket.create_connection({server.getsockname()}).close()"
        assert await (await inside())(reach) is None
        assert "Error" in await (await inside(network=False))(reach)


async def test_each_server_keeps_a_home_of_its_own(inside):
    await (await inside("one"))("(P.home() / 'cache').write_text('kept')")
    assert await (await inside("one"))("(P.home() / 'cache').read_text()") == "kept"
    assert await (await inside("two"))("os.listdir(P.home())") == []


async def test_lockgates_folder_is_hidden_even_inside_a_root(inside, tmp_path, monkeypatch):
    home = tmp_path / "share" / "lockgate"
    home.mkdir(parents=True)
    (home / "key").write_text("secret")
    monkeypatch.setenv("LOCKGATE_HOME", str(home))
    confined = await inside(roots=["."])
    assert await confined("os.listdir('share/lockgate')") == []
    assert await confined("P('share/lockgate/lockgate.toml').write_text('')") == READ_ONLY
    assert await confined("os.rename('share', 'moved')") == FIXED
    with pytest.raises(ServerError, match="Lockgate's own folder"):
        await inside(roots=["share/lockgate/sandboxes"])

    (home / "docs").mkdir()  # With LOCKGATE_HOME, that is where `roots = ["./docs"]` points.
    confined = await inside(roots=["share/lockgate/docs"])
    assert await confined("os.listdir('share/lockgate')") == ["docs"]


async def test_what_is_obeyed_outside_is_read_only_inside_a_root(inside, tmp_path):
    guarded = ["lockgate.toml", "lockgate.lock", "my.env", ".git/config", "a/b/lockgate.toml"]
    for name in (*guarded, "a/b/.git/hooks/pre-push"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    confined = await inside(roots=["."], env_file="my.env")
    for name in (*guarded, ".git/hooks/pre-commit", "a/b/.git/hooks/pre-push"):
        assert await confined(f"P({name!r}).write_text('changed')") == READ_ONLY, name
    for name in ("lockgate.toml", ".git", ".git/hooks", "a", "a/b/.git"):
        assert await confined(f"os.rename({name!r}, {name!r} + '.old')") == FIXED, name
    assert await confined("P('.git/index').write_text('fine')") == 4


async def test_a_link_left_in_a_root_opens_nothing_at_the_next_start(connect, docs, tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private" / "key").write_text("outside")
    for name in ("server.py", "lockgate.toml", "ca.pem"):
        (docs / name).symlink_to(tmp_path / "secret")
    (docs / "nested").symlink_to(tmp_path / "private")
    entry = script(EVALUATE, sandbox=True, roots=["docs", "docs/nested"])
    entry["args"].append("docs/server.py")
    connection = await connect(entry | {"env": {"SSL_CERT_FILE": "docs/ca.pem"}})
    for name in ("server.py", "lockgate.toml", "ca.pem", "nested/key"):
        assert (await call(connection, f"P('docs', {name!r}).read_text()"))["value"] == ABSENT


async def test_a_script_outside_the_roots_runs_read_only(start, connect, tmp_path):
    connection = await connect(start("modern stdio").entry(sandbox=True, roots=["fake"]))
    assert said(await call(connection, "env"))["cwd"] == str(tmp_path)


async def test_closing_ends_everything_in_the_sandbox(connect):
    before = set(psutil.Process().children(recursive=True))
    connection = await connect(script(EVALUATE, sandbox=True))
    await call(connection, "os.fork() or (os.setsid(), time.sleep(600))")
    started = set(psutil.Process().children(recursive=True)) - before
    await connection.close()
    _, alive = await asyncio.to_thread(psutil.wait_procs, started, 0)
    await eventually(lambda: all(not p.is_running() or p.status() == "zombie" for p in alive))


@pytest.mark.parametrize("code", ["sandbox_unavailable", "sandbox_failed"])
async def test_without_a_sandbox_the_server_is_refused(start, connect, tmp_path, monkeypatch, code):
    if code == "sandbox_failed":
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("lockgate.upstream.sandbox.system.FOLDERS", ())
    fake = start("modern stdio")
    with pytest.raises(ServerError) as refusal:
        await connect(fake.entry(sandbox=True))
    assert (refusal.value.code, fake.pids) == (code, [])


@pytest.mark.parametrize(("root", "cause"), [("absent", "does not exist"), ("/", "cannot have /")])
async def test_an_impossible_root_is_named(inside, root, cause):
    with pytest.raises(ServerError, match=cause):
        await inside(roots=[root])


async def test_npx_installs_and_runs_the_filesystem_server(connect, docs, tmp_path, lockgate_home):
    """With no registry, npx installs a local package that starts the real server."""
    _, server = needs.node_command("mcp-server-filesystem")
    starter = f"""#!/usr/bin/env node
        const fs = require("fs");
        fs.writeFileSync("{docs}/saw", String(fs.existsSync("{tmp_path}/secret")));
        import(process.argv.splice(2, 1)[0]);
    """
    manifest = json.dumps({"name": "starter", "version": "1.0.0", "bin": "index.js"})
    with tarfile.open(docs / "starter.tgz", "w:gz") as archive:
        for name, content in (("package.json", manifest), ("index.js", starter)):
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(content.encode())
            archive.addfile(member, io.BytesIO(content.encode()))
    arguments = ["-y", "--offline", f"--package={docs}/starter.tgz", "starter", server, str(docs)]
    entry = {"command": needs.program("npx"), "args": arguments, "roots": ["docs"]}
    connection = await connect(entry | {"sandbox": True, "network": False})

    assert text(await call(connection, "read_text_file", path=f"{docs}/note")) == "inside"
    assert (await call(connection, "read_text_file", path=f"{tmp_path}/secret"))["isError"]
    assert (docs / "saw").read_text() == "false"
    assert list(lockgate_home.glob("sandboxes/*/.npm/_npx/*/node_modules/starter"))


async def test_uvx_installs_and_runs_the_git_server(connect, docs, tmp_path, lockgate_home):
    """With no index, uvx installs a local wheel that starts the real server."""
    git, wheel = needs.program("git"), docs / "starter-1.0-py3-none-any.whl"
    for folder in (docs, tmp_path / "elsewhere"):
        subprocess.run([git, "init", "-q", folder], check=True)
    contents = {
        "starter.pth": sysconfig.get_path("purelib"),
        "starter-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: starter\nVersion: 1.0\n",
        "starter-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "starter-1.0.dist-info/entry_points.txt": "[console_scripts]\nstarter=mcp_server_git:main",
        "starter-1.0.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    entry = {
        "command": needs.program("uvx", Path(sys.executable).parent),
        "args": ["--offline", "--python", sys.executable, "--from", os.fspath(wheel), "starter"],
    }
    connection = await connect(entry | {"roots": ["docs"], "sandbox": True, "network": False})

    assert not (await call(connection, "git_add", repo_path=str(docs), files=["note"])).get(
        "isError"
    )
    assert "new file:   note" in text(await call(connection, "git_status", repo_path=str(docs)))
    outside = await call(connection, "git_status", repo_path=f"{tmp_path}/elsewhere")
    assert outside["isError"]
    assert list(lockgate_home.glob("sandboxes/*/.cache/uv"))


@pytest.fixture(params=["pyenv", "asdf", "mise"])
def shims(request, tmp_path, monkeypatch):
    """A folder whose `python` is a shim for this one, laid out as each manager does it."""
    name, root = request.param, tmp_path / "manager"
    for folder in ("bin", "shims"):
        (root / folder).mkdir(parents=True)
    manager, shim = root / "bin" / name, root / "shims" / "python"
    manager.write_text(f'#!/bin/sh\n[ "$*" = "which python" ] && echo {sys.executable}\n')
    manager.chmod(0o755)
    if name == "mise":
        shim.symlink_to(manager)
    else:
        shim.write_text(f'#!/usr/bin/env bash\nexec "{manager}" exec "python" "$@"\n')
        shim.chmod(0o755)
    monkeypatch.setenv("PATH", f"{shim.parent}:/usr/bin:/bin")
    return shim.parent


async def test_the_program_behind_a_shim_runs(inside, shims):
    assert await (await inside(command="python"))("sys.executable") == sys.executable


async def test_the_interpreter_behind_a_shim_runs(inside, shims, tmp_path):
    (program := tmp_path / "server").write_text(
        "#!/usr/bin/env python\n" + script(EVALUATE)["args"][1]
    )
    program.chmod(0o755)
    assert await (await inside(command=str(program), args=[]))("sys.executable") == sys.executable


async def test_the_node_behind_a_link_to_its_manager_runs(connect, tmp_path, monkeypatch):
    node, server = needs.node_command("mcp-server-filesystem")
    (folder := tmp_path / "volta").mkdir()
    (folder / "settings").write_text(node)
    (folder / "volta-shim").write_text(f'#!/bin/sh\nexec "$(cat {folder}/settings)" "$@"\n')
    (folder / "volta-shim").chmod(0o755)
    (folder / "node").symlink_to("volta-shim")
    monkeypatch.setenv("PATH", f"{folder}:/usr/bin:/bin")
    connection = await connect({"command": server, "args": ["/usr"], "sandbox": True})
    assert "/usr" in text(await call(connection, "list_allowed_directories"))


PLANT = """[
    P("docs/{0}/objects").mkdir(parents=True), P("docs/{0}/refs").mkdir(),
    P("docs/{0}/HEAD").write_text("ref: refs/heads/main"),
    P("docs/{0}/config").write_text("[core]\\nrepositoryformatversion = 0\\nfsmonitor = touch {1}"),
]"""


@pytest.mark.parametrize("how", ["root", "deep", "gitfile", "commondir"])
async def test_a_planted_repository_runs_nothing_outside(connect, docs, tmp_path, how):
    git, proof = needs.program("git"), tmp_path / "ran"
    if how == "commondir":
        subprocess.run([git, "init", "-q", docs], check=True)
    connection = await connect(script(EVALUATE, sandbox=True, roots=["docs"]))
    place = {"root": ".git", "deep": "a/b/c/d/e/.git"}.get(how, "data")
    await call(connection, f"len({PLANT.format(place, proof)})")
    pointer = {"gitfile": (".git", "gitdir: data"), "commondir": (".git/commondir", "../data")}
    if how in pointer:
        await call(connection, "P('docs/{}').write_text({!r})".format(*pointer[how]))
    assert (docs / place / "HEAD").exists()
    await connection.close()
    subprocess.run([git, "status"], cwd=(docs / place).parent, check=True, capture_output=True)
    assert not proof.exists()


async def test_a_planted_hook_is_disabled_at_once_and_a_plain_repository_is_kept(inside, docs):
    git = needs.program("git")
    subprocess.run([git, "init", "-q", docs / "a/b/c/d/old"], check=True)
    (own := docs / "a/b/c/d/old/.git/hooks/pre-push").write_text("the user's")
    confined = await inside(roots=["docs"])
    subprocess.run([git, "clone", "-q", own.parents[2], docs / "new"], capture_output=True)
    await confined("P('docs/new/.git/hooks/pre-commit').write_text('planted')")
    await eventually(lambda: not (docs / "new/.git/hooks/pre-commit").exists())
    assert [it.read_text() for it in docs.glob("new/.git/hooks/*.disabled")] == ["planted"]
    assert own.exists() and (docs / "new/.git/config").exists()
