"""Whether a name that matches nothing was clearly meant for another.

This is much narrower than a suggestion, since what it finds is blocked: `create_issue` is no
typo of `get_issue`, nor `set_mode` of `get_mode`, nor `db2` of `db1`.
"""

import fnmatch

from lockgate.protocol import lazy

_NOT_ALPHANUMERIC = lazy.regex(r"[\W_]+")
_NOT_A_DIGIT = lazy.regex(r"\D+")
_LONG = 12  # From this length on, two edits are still a typo.


def is_typo(written: str, name: str) -> bool:
    first, second = _plain(written), _plain(name)
    if first[:1] != second[:1] or _NOT_A_DIGIT.sub("", first) != _NOT_A_DIGIT.sub("", second):
        return False
    return _within(first, second, 2 if min(len(first), len(second)) >= _LONG else 1)


def means_tool(written: str, tool: str, prefixes: tuple[str, ...]) -> bool:
    """Also as a pattern, as `tool(argument)`, or under a name that a gateway or editor gives it."""
    if is_typo(written.partition("(")[0], tool) or fnmatch.fnmatchcase(tool, written):
        return True
    return any(_plain(written).endswith(_plain(prefix + tool)) for prefix in prefixes if prefix)


def _plain(name: str) -> str:
    return _NOT_ALPHANUMERIC.sub("", name).casefold()


def _within(first: str, second: str, slips: int) -> bool:
    """An edit adds, drops or replaces a character, or swaps two."""
    if first == second:
        return True
    if not slips or abs(len(first) - len(second)) > slips:
        return False
    pairs = enumerate(zip(first, second, strict=False))
    start = next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
    first, second = first[start:], second[start:]
    rests = [(first[1:], second), (first, second[1:]), (first[1:], second[1:])]
    if first[:2] == second[1::-1]:
        rests.append((first[2:], second[2:]))
    return any(_within(*rest, slips - 1) for rest in rests)
