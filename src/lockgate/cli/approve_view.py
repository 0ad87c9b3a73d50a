"""Showing an entry, a definition or a change to the person who must judge it.

Nothing is left out, and each line of a server's text is indented, so none can pass for ours.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from lockgate.cli import output
from lockgate.host.facts import facts
from lockgate.host.server import Server
from lockgate.protocol.text import one_line
from lockgate.protocol.wire import Json
from lockgate.trust import definitions, diff, hints, state

_STYLES: dict[diff.Mark, output.Style] = {"same": "", "removed": "red", "added": "green"}
_VERBS: dict[str, output.Style] = {"new": "green", "changed": "yellow", "dropped": "red"}


def entry(server: Server, secrets: Mapping[str, str]) -> None:
    """What would run or be contacted, and which variable would go there."""
    declared, known = server.declared, list(facts(server, secrets))
    output.line(
        [
            (one_line(server.name), "bold"),
            (f" ({server.state}), from ", ""),
            (one_line(declared.source), ""),
        ]
    )
    if server.reason:
        output.line(f"  Changed: {one_line(server.reason)}", "yellow")
    if server.pin and server.pin.level != "denied":
        words(diff.words(server.pin.entry, state.pinned_entry(server.entry)))
    for label, text in known:
        _fact(label, text)
    warn(hints.entry(server.entry))


def change(it: definitions.Change, other_tools: Collection[str] = ()) -> int:
    """Gives the number of hints that it showed."""
    kind, name = definitions.split(it.key)
    output.line([(f"  {it.verb} ", _VERBS[it.verb]), (one_line(f"{kind} {name}").rstrip(), "bold")])
    if it.new is None:
        return 0
    if it.old is None:
        _whole(it.new)
    else:
        words(diff.words(definitions.normal(it.old), definitions.normal(it.new)))
    return warn(hints.poisoning(it.new, other_tools=other_tools, previous=it.old))


def words(changes: Iterable[diff.Edit]) -> None:
    for one in changes:
        marked = [(one_line(diff.marked(piece)), _STYLES[piece[0]]) for piece in one.pieces]
        output.line([(f"      {one_line(one.path)}: ", "dim"), *marked])


def warn(found: list[hints.Hint], about: str = "") -> int:
    for hint in found:
        output.line(one_line(f"  Hint: {about}{hint.path} {hint.message} [{hint.rule}]"), "yellow")
    return len(found)


def count(keys: Iterable[str]) -> str:
    """Such as "3 tools, 1 prompt"."""
    kinds = Counter(definitions.split(key)[0] for key in keys)
    counted = [f"{n} {kind}{'s' * (n > 1)}" for kind in definitions.KINDS if (n := kinds[kind])]
    return ", ".join(counted + ["instructions"] * kinds["instructions"]) or "no definitions"


def _whole(definition: Json) -> None:
    prose = definition.get("description", definition.get("instructions"))
    if type(prose) is str:
        for line in prose.split("\n"):
            output.line(f"      | {line}")
    for name, value in definition.items():
        if name != "name" and not (name in ("description", "instructions") and value == prose):
            output.line(one_line(f"      {name}: {_json(value)}"), "dim")


def _fact(label: str, text: str) -> None:
    output.line([(f"  {label:<9} ", "dim"), (one_line(text), "")])


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
