"""The judge of the conformance runs is stricter than the suite's own exit code."""

import json

import pytest

from tests.conformance import suite


def check(status, name="sample"):
    return {"id": name, "status": status, "description": "A sample check"}


def test_success_passes_beside_notes():
    assert suite.judge([check("INFO"), check("SUCCESS")]) == []


@pytest.mark.parametrize("status", ["WARNING", "FAILURE"])
def test_one_bad_check_fails_the_scenario(status):
    assert suite.judge([check("SUCCESS"), check(status)]) == [f"{status} sample: A sample check"]


@pytest.mark.parametrize(
    "checks", [[], [check("SKIPPED")], [check("INFO"), check("SUCCESS", "wire-schema-valid")]]
)
def test_a_scenario_that_proved_nothing_fails(checks):
    assert suite.judge(checks) == ["no check succeeded"]


def test_a_scenario_that_never_ran_fails():
    assert suite.Outcome({"ran"}, {}, {}, 0, "").failures(["ran", "lost"]).keys() == {"lost"}


@pytest.mark.parametrize(
    ("leg", "stem", "name"),
    [
        ("server", "server-server-stateless", "server-stateless"),
        ("client", "auth/basic-cimd", "auth/basic-cimd"),
    ],
)
def test_scenarios_are_named_after_their_folders(tmp_path, leg, stem, name):
    folder = tmp_path / f"{stem}-2026-07-28T10-20-30-400Z"
    folder.mkdir(parents=True)
    (folder / "checks.json").write_text(json.dumps([check("SUCCESS")]))
    assert suite.read_checks(tmp_path, leg) == {name: [check("SUCCESS")]}
