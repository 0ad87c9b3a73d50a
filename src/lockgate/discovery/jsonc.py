"""JSON with comments and trailing commas, read and edited in place.

Comments and trailing commas are blanked with spaces, so every offset in the blanked text is also
right in the original: errors get the true line and column, and an edit touches only its member.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lockgate.protocol import lazy

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'  # An open one matches too, so nothing is scanned twice.
# The first branch of each takes all that stays, up to the next thing to blank.
_COMMENT = lazy.regex(rf'(?:{_STRING}|[^"/]++)++|(//[^\r\n]*|/\*(?s:.*?)\*/)|/\*(?s:.*)')
_TRAILING_COMMA = lazy.regex(rf'(?:{_STRING}|[^",]++|,(?!\s*+[}}\]]))++|(,)')
_GAP = lazy.regex(r"[\s,:]*")
_REST_OF_LINE = lazy.regex(r"[ \t]*(,?)[ \t]*(?://[^\r\n]*)?(?=\r?\n)")
_decode = json.JSONDecoder().raw_decode


class _Member(NamedTuple):
    key: str
    start: int
    value: int
    end: int


def loads(text: str) -> Any:
    """Raises ValueError, with the line and column. A file of only comments is an empty object."""
    plain = _blanked(text)[1]
    try:
        return json.loads(plain) if plain.strip() else {}
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno}: {error.msg}") from None


def cut(text: str, path: Sequence[str], keys: Sequence[str]) -> tuple[str, dict[str, str]]:
    """Remove members of the object at `path`. Returns the rest, and each value's own text."""
    uncommented, plain = _blanked(text)
    opening, rest = _descend(plain, path)
    members = list(_members(plain, opening)) if not rest else []
    taken, spans = {}, []
    for member in members:
        if member.key in keys:
            taken[member.key] = text[member.value : member.end]
            spans.append(_with_line(text, member.start, member.end))
            if (comma := _comma_after(uncommented, member.end)) is not None:
                spans.append((comma, comma + 1))
    kept = [member for member in members if member.key not in keys]
    # The new last member ends as the old one did, so that plain JSON stays plain.
    lost_last = kept and kept[-1] != members[-1]
    if lost_last and _comma_after(uncommented, members[-1].end) is None:
        comma = uncommented.index(",", kept[-1].end)
        spans.append((comma, comma + 1))
    pieces, position = [], 0
    for start, end in sorted(spans):
        pieces.append(text[position:start])
        position = max(position, end)
    return "".join(pieces) + text[position:], taken


def put(text: str, path: Sequence[str], key: str, value: Any, *, raw: bool = False) -> str:
    """Set a member of the object at `path`, which is made if need be. `raw`: `value` is text."""
    newline = "\r\n" if "\r\n" in text else "\n"
    uncommented, plain = _blanked(text)
    if not plain.strip():
        text += f"{newline if text.strip() else ''}{{}}{newline}"
        return put(text, path, key, value, raw=raw)
    opening, rest = _descend(plain, path)
    if rest:
        return put(put(text, path[: -len(rest)], rest[0], {}), path, key, value, raw=raw)
    members = list(_members(plain, opening))
    if any(member.key == key for member in members):
        return put(cut(text, path, [key])[0], path, key, value, raw=raw)
    closing = plain.index("}", members[-1].end if members else opening)
    first_indent = re.search(r'^([ \t]+)"', plain, re.MULTILINE)
    step = first_indent[1] if first_indent else "  "
    outer = step * len(path)
    if not raw:
        value = json.dumps(value, indent=step).replace("\n", newline + outer + step)
    member = f"{newline}{outer}{step}{json.dumps(key)}: {value}"
    head = text[:closing].rstrip()
    tail = text[len(head) :] if "\n" in text[len(head) : closing] else None
    if members:
        end = members[-1].end
        if _comma_after(uncommented, end) is None:
            head = f"{head[:end]},{head[end:]}"
        else:
            member += ","
    return head + member + (tail or newline + outer + text[closing:])


def update(text: str, path: Sequence[str], value: dict[str, Any]) -> str:
    """Make the object at `path` say `value`, and touch only what differs."""
    plain = _blanked(text)[1]
    start = _descend(plain, path)[0]
    end = _decode(plain, start)[1]
    return text[:start] + _updated(text[start:end], value) + text[end:]


def _updated(text: str, new: Any) -> str:
    """`text` is one value."""
    old = loads(text)
    if old == new:
        return text
    if old and new and type(old) is type(new) is list:
        return _updated_list(text, new)
    if not (old and type(old) is type(new) is dict):
        return _dumps(new)
    for member in reversed(list(_members(_blanked(text)[1], 0))):
        if member.key in new:
            inner = _updated(text[member.value : member.end], new[member.key])
            text = text[: member.value] + inner + text[member.end :]
    previous = None
    for key, value in new.items():
        if key not in old:
            text = _inserted(text, previous, f"{_dumps(key)}: {_dumps(value)}")
        previous = key
    return cut(text, (), [key for key in old if key not in new])[0]


def _inserted(text: str, after: str | None, member: str) -> str:
    """With a new member, on a line of its own if its neighbour has one."""
    members = list(_members(_blanked(text)[1], 0))
    neighbour = next((it for it in members if it.key == after), members[-1])
    gap, end = _gap_before(text, neighbour.start), neighbour.end
    rest = _REST_OF_LINE.match(text, end)
    if not rest or "\n" not in gap:
        return f"{text[:end]},{gap}{member}{text[end:]}"
    if rest[1]:
        return f"{text[: rest.end()]}{gap}{member},{text[rest.end() :]}"
    return f"{text[:end]},{rest[0]}{gap}{member}{text[rest.end() :]}"


def _updated_list(text: str, new: list[Any]) -> str:
    """A command line grows and shrinks at its start, so the items are paired from the end."""
    plain, spans = _blanked(text)[1], []
    start = _skip(plain, 1)
    while plain[start] != "]":
        spans.append((start, end := _decode(plain, start)[1]))
        start = _skip(plain, end)
    for (start, end), value in zip(reversed(spans), reversed(new), strict=False):
        text = text[:start] + _updated(text[start:end], value) + text[end:]
    first, more = spans[0][0], len(new) - len(spans)
    gap = _gap_before(text, first)
    added = "".join(f"{_dumps(value)},{gap}" for value in new[: max(more, 0)])
    return text[:first] + added + text[spans[max(-more, 0)][0] :]


def _gap_before(text: str, position: int) -> str:
    """What separates items here: a line end with the indent, or a space."""
    head = text[:position].rstrip(" \t")
    newline = "\r\n" if head.endswith("\r\n") else "\n"
    return newline + text[len(head) : position] if head.endswith("\n") else " "


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _blanked(text: str) -> tuple[str, str]:
    """The text without its comments, and that without its trailing commas."""
    with contextlib.suppress(ValueError):  # The large files are plain, and this is far quicker.
        json.loads(text)
        return text, text
    uncommented = _blank(_COMMENT, text)
    return uncommented, _blank(_TRAILING_COMMA, uncommented)


def _blank(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: re.sub(".", " ", match[0]) if match[1] else match[0], text)


def _members(plain: str, opening: int) -> Iterator[_Member]:
    start = _skip(plain, opening + 1)
    while plain.startswith('"', start):
        key, after = _decode(plain, start)
        value = _skip(plain, after)
        end = _decode(plain, value)[1]
        yield _Member(key, start, value, end)
        start = _skip(plain, end)


def _descend(plain: str, path: Sequence[str]) -> tuple[int, Sequence[str]]:
    """Where the deepest object along `path` opens, and the keys that are missing below it."""
    opening = _skip(plain, 0)
    for depth, key in enumerate(path):
        inner = {member.key: member.value for member in _members(plain, opening)}.get(key)
        if inner is None or plain[inner] != "{":
            return opening, path[depth:]
        opening = inner
    return opening, ()


def _skip(plain: str, position: int) -> int:
    gap = _GAP.match(plain, position)
    return gap.end() if gap else position


def _comma_after(uncommented: str, position: int) -> int | None:
    found = uncommented.find(",", position, _skip(uncommented, position))
    return found if found >= 0 else None


def _with_line(text: str, start: int, end: int) -> tuple[int, int]:
    """A member's span, widened to whole lines where it has them to itself."""
    left = start
    while text[left - 1] in " \t":
        left -= 1
    right = re.compile(r"[ \t,]*+\r?\n").match(text, end)
    return (left, right.end()) if right and text[left - 1] == "\n" else (start, end)
