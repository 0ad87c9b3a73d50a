"""The official conformance suite, as a client of the gateway, with the fixture server behind it."""

import functools
import os
import subprocess
import sys

import pytest

from tests.conformance import suite
from tests.support import needs, processes

MODERN, LEGACY = "2026-07-28", "2025-11-25"
# The suite has no check for this scenario yet: it reports a skip without sending a request.
PLACEHOLDER = "tasks-status-notifications"

CONFIG = """
[servers.fixture]
url = "http://127.0.0.1:{port}/mcp"
prefix = ""
policy = "allow"
may_ask = ["elicitation", "sampling", "roots"]
"""


@pytest.fixture(scope="module")
def fixture_port():
    needs.node_command("conformance")
    port = processes.free_port()
    command = [sys.executable, "-m", "tests.conformance.fixture", port]
    with processes.listening(command, port, cwd=needs.ROOT):
        yield port


@pytest.fixture(scope="module")
def url(fixture_port, tmp_path_factory):
    config = tmp_path_factory.mktemp("project") / "lockgate.toml"
    config.write_text(CONFIG.format(port=fixture_port))
    env = os.environ | {"LOCKGATE_HOME": str(tmp_path_factory.mktemp("home"))}
    lockgate = [sys.executable, "-m", "lockgate", "-c", config]
    subprocess.run([*lockgate, "approve", "--all", "--yes"], env=env, check=True)
    port = processes.free_port()
    with processes.listening([*lockgate, "serve", "--port", port, "--no-auth"], port, env=env):
        yield f"http://127.0.0.1:{port}/mcp"


@pytest.fixture(scope="module")
def outcome(url):
    """The outcome of a revision. One run covers its scored and its unscored scenarios."""
    return functools.cache(
        lambda revision: suite.run("server", "--url", url, "--requirements", revision)
    )


@pytest.mark.parametrize(("revision", "count"), [(MODERN, 37), (LEGACY, 30)])
def test_every_scored_scenario_passes(outcome, revision, count):
    scored = suite.scored(revision, "server")
    assert outcome(revision).failures(scored) == {}
    assert len(outcome(revision).passed.intersection(scored)) == count


@pytest.mark.parametrize("revision", [MODERN, LEGACY])
def test_no_scored_check_is_skipped(outcome, revision):
    # A server that does not declare listChanged, for one, would pass with those checks left out.
    skipped = [
        check["id"]
        for name in suite.scored(revision, "server")
        for check in outcome(revision).checks[name]
        if check["status"] == "SKIPPED"
    ]
    assert skipped == []


@pytest.mark.parametrize(("revision", "count"), [(MODERN, 3), (LEGACY, 3)])
def test_unscored_core_scenarios_pass(outcome, revision, count):
    names = [name for name in suite.unscored(revision, "server") if not name.startswith("tasks-")]
    assert outcome(revision).failures(names) == {}
    assert len(names) == count


def test_tasks_scenarios_pass(outcome):
    names = {name for name in suite.unscored(MODERN, "server") if name.startswith("tasks-")}
    assert outcome(MODERN).failures(names - {PLACEHOLDER}) == {}
    assert len(names) == 10
    assert [check["status"] for check in outcome(MODERN).checks[PLACEHOLDER]] == ["SKIPPED"]
