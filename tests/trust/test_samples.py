"""Files that version 1 wrote. Later versions must go on reading them, so never regenerate them."""

import json
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest
from cryptography.exceptions import InvalidSignature

from lockgate.config.schema import Publisher
from lockgate.model.entry import Entry
from lockgate.trust import lockfile, manifest
from tests.support.needs import ROOT

SAMPLES = Path(__file__).parent / "samples"
CARD = json.loads((SAMPLES / "card-v1.json").read_text("utf-8"))
KEY = (SAMPLES / "card-v1.pub").read_text("utf-8").strip()
LOCK = (SAMPLES / "v1.lock").read_text("utf-8")
URL = "https://mcp.example.com/mcp"


def test_the_lockfile_reads_and_still_matches_its_entry():
    servers = lockfile.loads(LOCK, "v1.lock", 128)
    entry = Entry(url=URL, headers={"X-API-Key": "written-out"})
    assert servers["orders"].entry == lockfile.portable(entry, "", "")
    assert servers["orders"].approved()["tool:cancel"].level == "restricted"
    assert servers["old"].level == "denied"
    assert lockfile.dumps(servers) == LOCK


def test_the_card_verifies_and_its_digests_still_match():
    known = {"acme": Publisher(key=KEY, origins=("https://mcp.example.com",))}
    verified = manifest.verify(CARD, URL, known, datetime(2027, 1, 1, tzinfo=UTC).timestamp())
    locked = lockfile.loads(LOCK, "v1.lock", 128)["orders"].definitions
    approved, error = verified.vouch({key: it.definition for key, it in locked.items()})
    assert (len(approved), error) == (5, None)


def test_the_verifier_in_the_manual_works():
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/signing.md").read_text("utf-8"), re.S
    )
    exec(code, defined := {})
    defined["check_signature"](CARD, KEY)
    with pytest.raises(InvalidSignature):
        defined["check_signature"](CARD | {"version": "2"}, KEY)


def test_the_lockfile_in_the_manual_reads():
    (text,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/trust.md").read_text("utf-8"), re.S)
    assert list(lockfile.loads(text, "trust.md", 128)["crm"].definitions) == ["tool:find"]
