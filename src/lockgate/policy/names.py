"""The names under which callers see tools and prompts.

1. A name holds only letters, digits, `_` and `-`, and fits its style's length.
2. A name that had to be altered, or that two servers want, ends in a hash of its server and its
   original name. So a contested name goes to nobody, and no server can take over another's.
3. The table does not depend on the order of its input. Calls are routed by it, never by splitting.
"""

import hashlib
import re
from collections.abc import Collection, Iterable

from lockgate.config.schema import Names
from lockgate.protocol import wire

ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")
_LONGEST = 64  # What model APIs accept.
_SHORT = 48  # Leaves room for the prefix that an editor adds.
_HASH_DIGITS = (0, 8, 40)  # Each is tried when the one before it is contested.

Key = tuple[str, str]


def export(
    wanted: Iterable[tuple[str, str, str]], style: Names, reserved: Collection[str] = ()
) -> dict[Key, str]:
    """From (server, prefix, original name) to {(server, original name): exported name}."""
    plain = {(server, name): _plain(prefix, name, style) for server, prefix, name in wanted}
    exported: dict[Key, str] = {}
    # Each name's strongest claim so far: its attempt, and its holder unless it is contested.
    claims: dict[str, tuple[int, Key | None]] = dict.fromkeys(reserved, (len(_HASH_DIGITS), None))
    waiting = [(key, int(not _fits(*plain[key]))) for key in plain]
    while waiting:
        key, attempt = waiting.pop()
        name = exported[key] = _spell(key, *plain[key], _HASH_DIGITS[attempt])
        rival_attempt, rival = claims.get(name, (-1, None))
        if attempt <= rival_attempt:
            waiting.append((key, attempt + 1))
        if attempt >= rival_attempt:
            claims[name] = attempt, key if attempt > rival_attempt else None
            if rival:
                waiting.append((rival, rival_attempt + 1))
    return {key: exported[key] for key in sorted(exported)}


def _plain(prefix: str, name: str, style: Names) -> tuple[str, int]:
    """The name as it would ideally be, and how long it may get."""
    if not prefix:
        return name, _LONGEST
    return (f"{prefix}_{name}", _SHORT) if style == "short" else (f"mcp_{prefix}_{name}", _LONGEST)


def _fits(name: str, limit: int) -> bool:
    return 0 < len(name) <= limit and not ILLEGAL.search(name)


def _spell(key: Key, name: str, limit: int, digits: int) -> str:
    if not digits:
        return name
    suffix = hashlib.sha256(wire.dumps(key)).hexdigest()[:digits]
    return f"{ILLEGAL.sub('_', name[: limit - digits - 1])}_{suffix}"
