"""Running the official conformance suite, and judging it by the checks that it records.

The suite's own verdict is too kind: it exits 0 on warnings, and ticks a scenario that ran no
check. Here a scenario passes only with at least one success, and no failure or warning.
"""

import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.support import needs

REQUIREMENTS = needs.NODE_MODULES / "@modelcontextprotocol" / "conformance" / "requirements"
# Added to any scenario that exchanged a message, so its success says nothing of the scenario.
WIRE_CHECK = "wire-schema-valid"


@dataclass(frozen=True)
class Outcome:
    passed: set[str]
    failed: dict[str, list[str]]  # Why each of the other scenarios did not pass.
    checks: dict[str, list[dict]]
    exit_code: int  # On the client leg, only this shows a client that crashed after its checks.
    output: str

    def failures(self, scenarios):
        """Why each of `scenarios` did not pass. Empty if they all did."""
        return {
            name: self.failed.get(name, [f"left no checks.json: {self.output[-500:]}"])
            for name in scenarios
            if name not in self.passed
        }


def scored(revision, leg):
    """The scenarios that a revision requires of a "server" or a "client"."""
    return _requirements(revision)[leg]


def unscored(revision, leg):
    return [
        each["scenario"] for each in _requirements(revision)["not_scored"] if each["leg"] == leg
    ]


def _requirements(revision):
    needs.node_command("conformance")
    return yaml.safe_load((REQUIREMENTS / f"{revision}.yaml").read_text("utf-8"))


def run(leg, *arguments, env=None):
    """Run `conformance LEG ARGUMENTS...` from the project's root."""
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.run(
            [*needs.node_command("conformance"), leg, *arguments, "--output-dir", folder],
            cwd=needs.ROOT,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        checks = read_checks(Path(folder), leg)
    failed = {name: reasons for name, each in checks.items() if (reasons := judge(each))}
    return Outcome(checks.keys() - failed, failed, checks, process.returncode, process.stdout)


def read_checks(folder, leg):
    """Checks by scenario, from `[server-]SCENARIO-TIME/checks.json`. A name may hold a slash."""
    checks = {}
    for file in sorted(folder.rglob("checks.json")):
        name = re.sub(r"-\d{4}-\d\d-\d\dT[\d-]+Z$", "", file.parent.relative_to(folder).as_posix())
        if leg == "server":
            name = name.removeprefix("server-")
        checks.setdefault(name, []).extend(json.loads(file.read_bytes()))
    return checks


def judge(checks):
    """The reasons why a scenario with these checks does not pass."""
    reasons = [
        f"{check['status']} {check['id']}: {check.get('errorMessage') or check['description']}"
        for check in checks
        if check["status"] in ("FAILURE", "WARNING")
    ]
    proved = any(check["status"] == "SUCCESS" and check["id"] != WIRE_CHECK for check in checks)
    return reasons if reasons or proved else ["no check succeeded"]
