import asyncio
import logging
import signal
import subprocess
import sys
import tracemalloc

import psutil
import pytest

from lockgate.model.server import Handshake
from lockgate.protocol.errors import ServerError
from lockgate.upstream import launch
from lockgate.upstream.call import RequestOptions
from tests.support import needs
from tests.support.processes import eventually, running
from tests.upstream.peers import Heard, call, said, script, text

BRISK = {"stop_seconds": 0.1}


async def test_banner(start, connect, caplog):
    fake = start("legacy stdio", banner='Server v1.2\n\n{"level":"info","id":3}\n[1]\r\n')
    traced = []
    connection = await connect(fake.server, trace=lambda *step: traced.append(step))
    for _ in range(3):
        assert text(await call(connection, "echo", text="hello")) == "hello"
    [warning] = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert "Server v1.2" in warning.getMessage()
    assert ("stray", {"line": "Server v1.2"}) in traced
    assert {direction for direction, _ in traced} == {"->", "<-", "stray"}


async def test_huge_line(connect):
    body = """
line = json.dumps(dict(jsonrpc="2.0", id=message["id"], result=dict(x="x" * 5 * 2**20))).encode()
for at in range(0, len(line), 1000): out(line[at:at + 1000])
out(b"\\n")
"""
    assert len((await call(await connect(script(body)), "any"))["x"]) == 5 * 2**20


async def test_huge_line_without_an_end(connect, tmp_path):
    body = """
out(b'{"result":{"x":"')
for _ in range(640): out(b"x" * 65536)
open("written", "w").close()
"""
    connection = await connect(script(body), {"message_bytes": 2**20})
    tracemalloc.start()
    try:
        with pytest.raises(ServerError, match="the limit is 1048576"):
            await call(connection, "any")
        await eventually((tmp_path / "written").exists)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


async def test_a_huge_line_with_its_id_last_fails_only_its_own_call(connect):
    body = """
if message["params"]["name"] == "wait": held = message
else:
    out(dict(result=dict(x="x" * 900_000), jsonrpc="2.0", id=message["id"]))
    out(dict(jsonrpc="2.0", id=held["id"], result=dict(fine=True)))
"""
    connection = await connect(script(body), {"message_bytes": 1000})
    waiting, huge = await asyncio.gather(
        call(connection, "wait"), call(connection, "huge"), return_exceptions=True
    )
    assert (waiting["fine"], huge.code) == (True, "message_too_large")


@pytest.mark.parametrize(
    ("result", "cause"),
    [("NaN", "finite"), ("[" * 200 + "]" * 200, "nested deeper"), ("7", "result object")],
    ids=["nan", "deep", "number"],
)
async def test_an_unusable_answer_fails_its_call_at_once(connect, result, cause):
    body = f"""out(b'{{"jsonrpc":"2.0","id":%d,"result":{result}}}\\n' % message["id"])"""
    connection = await connect(script(body))
    with pytest.raises(ServerError, match=cause):
        await call(connection, "any")
    assert connection.alive


async def test_odd_messages_harm_nothing(connect):
    body = """
kinds = "progress", "message", "cancelled", "subscriptions/acknowledged", "resources/updated"
for method in kinds:
    odd = dict(progressToken=[], level={}, requestId={}, uri=[], _meta=7)
    out(dict(jsonrpc="2.0", method="notifications/" + method, params=odd))
for id in (None, [], "0" + str(message["id"]), float(message["id"]), 999):
    out(dict(jsonrpc="2.0", id=id, result=dict(wrong=True)))
out([dict(jsonrpc="2.0", id=message["id"], result=dict(batched=True))])
"""
    heard = Heard()
    assert (await call(await connect(script(body), listener=heard), "any"))["batched"]
    assert heard == []


async def test_a_batch_is_heard_whole_and_each_request_in_it_is_answered(connect):
    body = """
pings = [dict(jsonrpc="2.0", id=id, method="ping") for id in "ab"]
out([pings[0], "not a message", pings[1]])
pongs = [json.loads(sys.stdin.readline()) for _ in pings]
report = dict(progressToken=message["id"], progress=1)
out([
    dict(jsonrpc="2.0", method="notifications/progress", params=report),
    dict(jsonrpc="2.0", id=message["id"], result=dict(pongs=[pong["id"] for pong in pongs])),
])
"""
    connection, heard = await connect(script(body)), Heard()
    result = await call(
        connection, "any", RequestOptions(notify=heard.notified), {"progressToken": "t"}
    )
    assert result["pongs"] == ["a", "b"]
    assert heard == [("progress", {"progressToken": "t", "progress": 1})]


async def test_a_byte_order_mark_does_not_cost_the_first_answer(start, connect):
    fake = start("modern stdio", banner="\ufeff")
    connection = await connect(fake.server | {"env": {"LC_ALL": "C.UTF-8"}})
    assert text(await call(connection, "echo", text="hello")) == "hello"


async def test_stderr_fills(start, connect, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2-hunter2")
    fake = start("legacy stdio", stderr="x" * 2**20 + "\x1b[2J hunter2-hunter2 ")
    heard = Heard()
    connection = await connect(fake.server | {"env": {"TOKEN": "${MY_TOKEN}"}}, listener=heard)
    assert text(await call(connection, "echo", text="hello")) == "hello"
    with pytest.raises(ServerError, match="exited with status 3") as failure:
        await call(connection, "crash")
    message = failure.value.message
    assert "the fake has crashed" in message
    assert len(message) < 2200
    assert "\x1b" not in message
    assert "hunter2" not in message
    assert (connection.alive, heard.deaths) == (False, 1)


async def test_an_answer_just_before_an_exit_arrives(connect):
    body = "out(json.dumps(dict(jsonrpc='2.0', id=message['id'], result={})).encode()); os._exit(0)"
    assert await call(await connect(script(body)), "any") == {"resultType": "complete"}


async def test_a_server_that_cannot_start_says_why(connect):
    with pytest.raises(ServerError, match=r"status 1\. Its last output:\nNo API key") as failure:
        await connect(
            {"command": sys.executable, "args": ["-ISc", "raise SystemExit('No API key')"]}
        )
    assert (failure.value.stage, failure.value.may_have_run) == ("handshake", False)
    with pytest.raises(ServerError, match=r"'absent' was found on PATH \(/nowhere\)"):
        await connect({"command": "absent", "env": {"PATH": "/nowhere"}})
    with pytest.raises(ServerError, match="working folder"):
        await connect({"command": sys.executable, "cwd": "absent"})


async def test_a_child_gets_only_what_it_declares_and_needs(start, connect, monkeypatch, tmp_path):
    for name in ("AWS_SECRET_ACCESS_KEY", "LOCKGATE_SECRET_KEY", "NODE_OPTIONS", "no_proxy"):
        monkeypatch.setenv(name, "set")
    connection = await connect(start("modern stdio").server | {"env": {"MINE": "1"}})
    seen = said(await call(connection, "env"))
    assert [name for name, value in seen["env"].items() if value == "set"] == ["no_proxy"]
    assert {"MINE", "PATH"} <= seen["env"].keys()
    assert seen["cwd"] == str(tmp_path)


def wrapped(fake, folder):
    """The fake behind a wrapper whose other child ignores EOF and TERM and holds the pipes."""
    stubborn = f"trap '' TERM; echo $$ >> {folder}/grandchild; exec sleep 600"
    wrapper = 'sh -c "$0" & "$@"; exit'
    return {"command": "sh", "args": ["-c", wrapper, stubborn, *fake.command]}


async def grandchildren(folder, count=1):
    path = folder / "grandchild"
    await eventually(lambda: path.exists() and path.read_text().count("\n") == count)
    return [int(line) for line in path.read_text().split()]


@pytest.mark.parametrize("ending", ["close", "exit"])
async def test_orphans(start, connect, tmp_path, ending):
    fake, before = start("modern stdio"), set(psutil.Process().children())
    connection = await connect(wrapped(fake, tmp_path), BRISK)
    [grandchild] = await grandchildren(tmp_path)
    assert running(grandchild)
    if ending == "close":
        await connection.close()
    else:
        with pytest.raises(ServerError, match="exited with status 3"):
            await call(connection, "crash")
    await eventually(lambda: not running(grandchild) and not running(fake.pids[0]))
    await eventually(lambda: set(psutil.Process().children()) <= before)


async def test_orphans_when_lockgate_is_killed(start, tmp_path):
    fake = start("modern stdio")
    program = f"""
import asyncio, pathlib, uvloop
from tests.upstream.peers import Opener
async def main():
    connect = Opener(pathlib.Path({str(tmp_path)!r}))
    for _ in range(3):
        await connect({wrapped(fake, tmp_path)!r})
    print(flush=True)
    await asyncio.sleep(600)
uvloop.run(main())
"""
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, cwd=needs.ROOT, stdout=subprocess.PIPE) as host:
        try:
            assert host.stdout.readline() == b"\n"
            stubborn = await grandchildren(tmp_path, 3)
            assert len(psutil.Process(host.pid).children()) == 3 + 1  # One watchdog for all.
            family = [child.pid for child in psutil.Process(host.pid).children(recursive=True)]
        finally:
            host.send_signal(signal.SIGKILL)
    assert set(stubborn) < set(family)
    await eventually(lambda: not any(map(running, family)))


async def test_giving_up_on_a_start_leaves_no_process(start, connect):
    fake = start("modern stdio", start_seconds=600)
    opening = asyncio.create_task(connect(fake.server, BRISK))
    [pid] = await eventually(lambda: fake.pids)
    opening.cancel()
    await asyncio.wait([opening])
    assert not running(pid)


async def test_slow_npx_gets_a_first_starts_time(start, connect):
    fake, limits = start("legacy stdio", start_seconds=0.6), BRISK | {"handshake_seconds": 0.2}
    assert (await connect(fake.server, limits)).alive
    known = Handshake(version="2025-11-25", transport="stdio")
    assert (await connect(fake.server, limits, known=known)).alive
    with pytest.raises(ServerError, match="timeout"):
        await connect(fake.server, limits | {"first_start_seconds": 0.2}, known=known)


async def test_a_server_that_stops_reading_is_not_written_to_without_end(connect):
    connection = await connect(
        script("reply({}); time.sleep(600)"), BRISK | {"message_bytes": 1000}
    )
    await call(connection, "any")
    first = asyncio.create_task(call(connection, "any", text="x" * 2**22))
    await eventually(lambda: connection.busy)
    with pytest.raises(ServerError, match="not reading"):
        await call(connection, "any")
    first.cancel()


def test_windows_npx():
    env = launch.environment(
        {"Path": r'C:\Windows;"C:\Program Files\nodejs"', "PathExt": ".EXE;.CMD", "Secret": "s"},
        {"Mine": "1"},
        windows=True,
    )
    assert env.keys() == {"PATH", "PATHEXT", "MINE"}
    batch = r"C:\Program Files\nodejs\fake.cmd"
    files = {batch, r"C:\Program Files\nodejs\fake", r"C:\work\fake.exe"}

    def find(program):
        return launch.find_windows(program, env, r"C:\work", files.__contains__)

    assert find("fake") == find("fake.cmd") == batch
    assert find(r".\fake") == r"C:\work\fake.exe"
    assert find("other") is None
    assert launch.is_batch(batch) and launch.is_batch("x.BAT. ") and not launch.is_batch("x.exe")
    line = launch.batch_line([batch, "a&b", "", "C:\\dir\\"])
    assert line == rf'"{batch}" "a&b" "" "C:\dir\\"'
    for argument in ("%PATH%", 'a"&calc', "a\nb"):
        with pytest.raises(ValueError, match="argument 1 holds"):
            launch.batch_line([batch, argument])
