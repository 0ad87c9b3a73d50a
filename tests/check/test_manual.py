import re

from lockgate.check.rules import RULES
from tests.support.needs import ROOT

MANUAL = (ROOT / "docs" / "writing-servers.md").read_text("utf-8")


def test_the_table_of_rules_is_current():
    rows = re.findall(r"^\| `([a-z-]+)` \| (error|warning|note) \| (.+) \| (.+) \|$", MANUAL, re.M)
    assert rows == [(id, *rule) for id, rule in RULES.items()]


def test_the_examples_run(monkeypatch):
    monkeypatch.setenv("CRM_KEY", "n" * 16)
    monkeypatch.setenv("CRM_OLD_KEY", "o" * 16)
    blocks = re.findall(r"```python\n(.+?)```", MANUAL, re.S)
    assert len(blocks) == 2
    for block in blocks:
        exec(block, made := {})
        assert made["app"].user_middleware
