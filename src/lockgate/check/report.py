"""What a check found, and its JSON and SARIF forms."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from lockgate.check.rules import RULES, SEVERITIES, Finding
from lockgate.policy.masking import Masker
from lockgate.protocol.identity import __version__
from lockgate.protocol.text import one_line
from lockgate.protocol.wire import Json

_SARIF_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_MESSAGE_LENGTH = 1000


@dataclass
class Report:
    target: str
    profile: str
    facts: Json = field(default_factory=dict)  # Observations that are not faults.
    findings: list[Finding] = field(default_factory=list)
    ignored: int = 0

    def add(self, rule: str, message: str, subject: str = "") -> None:
        self.findings.append(Finding(rule, message, subject))

    def finish(self, masker: Masker, ignore: Collection[str]) -> None:
        """Prepare it for display: masked, bounded, without repeats, and the worst first."""
        found = dict.fromkeys(
            Finding(rule, _bounded(masker.text(message)), masker.text(subject)[:200])
            for rule, message, subject in self.findings
        )
        order = list(RULES)
        self.findings = sorted(
            (finding for finding in found if finding.rule not in ignore),
            key=lambda finding: (SEVERITIES.index(finding.severity), order.index(finding.rule)),
        )
        self.ignored = len(found) - len(self.findings)
        self.target, self.facts = masker.text(self.target), masker.value(self.facts)

    @property
    def counts(self) -> dict[str, int]:
        return {level: sum(it.severity == level for it in self.findings) for level in SEVERITIES}

    def json(self) -> Json:
        return {
            "target": self.target,
            "profile": self.profile,
            "facts": self.facts,
            "findings": [
                finding._asdict() | {"severity": finding.severity, "remedy": finding.remedy}
                for finding in self.findings
            ],
            "counts": self.counts | {"ignored": self.ignored},
        }

    def sarif(self, source: str | None = None, lines: Sequence[str] = ()) -> Json:
        """SARIF 2.1.0. A running server has no lines, so results have logical locations; viewers
        that insist on a file get the URI reference `source`, whose text is `lines`."""
        rules = [
            {
                "id": id,
                "shortDescription": _text(rule.summary),
                "help": _text(rule.remedy),
                "defaultConfiguration": {"level": rule.severity},
            }
            for id, rule in RULES.items()
        ]
        run = {
            "tool": {"driver": {"name": "Lockgate", "version": __version__, "rules": rules}},
            "results": [
                _result(finding, fingerprint, source, lines)
                for finding, fingerprint in _fingerprints(self.findings)
            ],
            "properties": {"target": self.target, "profile": self.profile},
        }
        return {"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}


def _bounded(message: str) -> str:
    """The end stays, since that is where a server's last output names its error."""
    half = _MESSAGE_LENGTH // 2
    return message if len(message) <= _MESSAGE_LENGTH else f"{message[:half]}...{message[-half:]}"


def _fingerprints(findings: Iterable[Finding]) -> Iterator[tuple[Finding, str]]:
    seen: Counter[str] = Counter()
    for it in findings:
        # Without figures, so that a time or a size that moves is still the same result.
        identity = ascii((it.rule, it.subject, re.sub(r"[0-9,.]+", "", it.message)))
        digest = hashlib.sha256(identity.encode()).hexdigest()
        seen[digest] += 1
        yield it, digest if seen[digest] == 1 else f"{digest}:{seen[digest]}"


def _line_of(name: str, lines: Sequence[str]) -> int:
    """The line that defines a function of this name, or else the first that has it as a word."""
    word = rf"(?<![\w-]){re.escape(name)}(?![\w-])"
    for pattern in (rf"\b(?:def|function|func|fn) {word}", word) if name else ():
        for number, line in enumerate(lines, 1):
            if name in line and re.search(pattern, line):
                return number
    return 1


def _result(finding: Finding, fingerprint: str, source: str | None, lines: Sequence[str]) -> Json:
    kind, _, name = finding.subject.partition(":")
    place = {
        "name": one_line(name or kind or "server"),
        "fullyQualifiedName": one_line(finding.subject or "server"),
        "kind": "function" if kind in ("tool", "prompt") else "module",
    }
    if not name:
        del place["fullyQualifiedName"]
    location: Json = {"logicalLocations": [place]}
    if source:
        location["physicalLocation"] = {
            "artifactLocation": {"uri": source},
            "region": {"startLine": _line_of(name, lines)},
        }
    about = f"{name or kind}: " if kind else ""
    return {
        "ruleId": finding.rule,
        "ruleIndex": list(RULES).index(finding.rule),
        "level": finding.severity,
        "message": _text(f"{about}{finding.message.rstrip('.')}. {finding.remedy}"),
        "locations": [location],
        # GitHub reads only the second. By default it hashes the line, which results share.
        "partialFingerprints": {"finding/v1": fingerprint, "primaryLocationLineHash": fingerprint},
    }


def _text(text: str) -> Json:
    """In a SARIF message braces make placeholders (3.11.5) and brackets make links (3.11.6)."""
    escaped = re.sub(r"[\\\[\]]", r"\\\g<0>", one_line(text.replace("\n", " ")))
    return {"text": escaped.replace("{", "{{").replace("}", "}}")}
