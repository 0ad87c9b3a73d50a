"""`status`, `tools`, `call`, `read` and `prompt`."""

import json

import pytest

from tests.gateway import peer
from tests.support.gateway import Project

FORM = {
    "type": "object",
    "properties": {
        "age": {"type": "integer", "minimum": 1},
        "colour": {"type": "string", "enum": ["red", "green"], "default": "red"},
        "sure": {"type": "boolean"},
        "odd": {"type": "strng"},
        "tags": {"type": "array", "items": {"type": "string", "enum": ["a", "b"]}},
    },
    "required": ["age"],
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    servers = {"peer": peer.entry(), "waiting": peer.entry("modern")}
    return Project(tmp_path_factory.mktemp("cli")).write(servers=servers).approve("peer")


def test_status(project):
    states = {it["name"]: (it["state"], it["tools"]) for it in project.cli("status", "--json").json}
    assert states == {"peer": ("trusted", len(peer.TOOLS)), "waiting": ("pending", 0)}
    shown = project.cli("status").ok().out
    assert shown.splitlines()[1].split()[:4] == ["peer", "trusted", "ready", "2025-11-25"]
    assert "lockgate approve waiting" in shown


def test_status_can_retry_a_server(project):
    [retried, _] = project.cli("status", "--retry", "peer", "--json").ok().json
    assert retried["health"] == "connected"
    assert project.cli("status", "--retry", "waiting").status == 3


def test_tools(project):
    ran = project.cli("tools", "--json").ok()
    policies = {it["name"]: it["policy"] for it in ran.json}
    assert (policies["peer_echo"], policies["peer_write"]) == ("allow", "ask")
    assert "lockgate approve waiting" in ran.err
    assert len(project.cli("tools", "peer").ok().out.splitlines()) == len(peer.TOOLS) + 1
    assert project.cli("tools", "waiting", "--json").json == []
    assert project.cli("tools", "peer_echo").json["inputSchema"] == {"type": "object"}
    ran = project.cli("tools", "pear")
    assert (ran.status, "Did you mean peer?" in ran.err) == (2, True)


def test_call_prints_text_or_the_whole_result(project):
    picture = {"type": "image", "data": "AA==", "mimeType": "image/png"}
    result = {"content": [*peer.text("one\r\ntwo\x1b")["content"], picture]}
    arguments = json.dumps({"result": result})
    shown = project.cli("call", "peer_give", "--args", arguments).ok().out
    assert shown == "one\ntwo<U+001B>\n[image/png: see --json]\n"
    ran = project.cli("call", "peer_give", "--args", "-", "--json", stdin=f"\ufeff{arguments}\r\n")
    assert ran.ok().json["content"] == result["content"]


def test_exit_statuses_of_a_call(project):
    failure = json.dumps({"result": peer.text("It broke") | {"isError": True}})
    ran = project.cli("call", "peer_give", "--args", failure)
    assert (ran.status, ran.out, ran.err) == (1, "", "It broke\n")
    for command, name, meant in [
        ("call", "peer_ecko", "peer_echo"),
        ("call", "pid", "peer_pid"),
        ("prompt", "greet", "peer_greet"),
    ]:
        ran = project.cli(command, name)
        assert (ran.status, f"Did you mean {meant}?" in ran.err) == (1, True)
    for wrong, cause in [("{", "Not valid JSON"), ("[]", "object"), ('{"a":NaN}', "finite")]:
        ran = project.cli("call", "peer_echo", "--args", wrong)
        assert (ran.status, cause in ran.err) == (2, True)


def test_a_changed_server_is_a_trust_refusal(tmp_path):
    project = Project(tmp_path).write(servers={"peer": peer.entry()}).approve()
    project.write(servers={"peer": peer.entry("modern")})
    ran = project.cli("call", "peer_echo")
    assert (ran.status, "lockgate approve peer" in ran.err) == (3, True)


def test_without_a_terminal_consent_is_not_asked(project):
    ran = project.cli("call", "peer_write")
    assert ran.status == 1 and "lockgate approvals" in ran.err
    assert project.cli("call", "peer_write", "--yes").ok().json == {"tool": "write"}
    assert project.cli("call", "peer_ask", "--yes").ok().json == {"action": "cancel"}


def test_consent_on_a_terminal(project):
    ran = project.on_terminal("call", "peer_write", answers=[("Run it?", "")])
    assert ran.status == 1 and '"tool": "write"' not in ran.out
    ran = project.on_terminal("call", "peer_write", answers=[("Run it?", "y"), ("(y/n)", "")])
    assert '{"tool": "write"}' in ran.ok().out


def test_a_form_on_a_terminal(project):
    answers = [
        ("peer asks:", "y"),
        ("age:", ""),
        ("age:", "zero"),
        ("age:", "0"),
        ("age:", "30"),
        ("colour (red, green) [red]:", ""),
        ("sure (y/n):", "N"),
        ("odd:", "x"),
        ("tags (any of a, b", "b, a"),
    ]
    ran = project.on_terminal(
        "call", "peer_ask", "--args", json.dumps({"schema": FORM}), answers=answers
    )
    given = json.loads(ran.ok().out[ran.out.rindex('{"action"') :])
    expected = {"age": 30, "colour": "red", "sure": False, "odd": "x", "tags": ["b", "a"]}
    assert given["content"] == expected


def test_read_and_prompt(project):
    assert project.cli("read", "peer://note").ok().out == "A note.\n"
    assert project.cli("read", "peer://nothing").status == 1
    assert project.cli("prompt", "peer_greet").ok().out == "user: Hello\n"
    assert project.cli("prompt", "peer_greet", "--json").json["messages"][0]["role"] == "user"


def test_trace_shows_both_directions_and_masks_secrets(tmp_path):
    project = Project(tmp_path).write(
        servers={"peer": peer.entry() | {"env": {"TOKEN": "${API_TOKEN}"}}}
    )
    project.variables["API_TOKEN"] = secret = "a-secret-of-some-length"
    ran = project.approve().cli("--trace", "call", "peer_echo", "--args", json.dumps({"a": secret}))
    *_, sent, received = ran.ok().err.splitlines()
    assert sent.startswith("peer -> ") and '"arguments":{"a":' in sent
    assert received.startswith("peer <- ") and secret not in ran.err
