"""Resource URIs: which template fits one, and how a contested one is qualified."""

import functools
import re
from urllib.parse import quote, unquote

_SCHEME = "lockgate://"
_EXPRESSION = re.compile(r"\{[^{}]*\}")


def qualified(server: str, uri: str) -> str:
    return f"{_SCHEME}{quote(server, safe='', errors='replace')}/{uri}"


def unqualified(uri: str) -> tuple[str | None, str]:
    """The server that a URI names, if any, and the server's own URI."""
    server, slash, own = uri.removeprefix(_SCHEME).partition("/")
    return (unquote(server), own) if uri.startswith(_SCHEME) and slash else (None, uri)


def fit(template: str, uri: str) -> int | None:
    """How many literal characters of an RFC 6570 template a URI matches, or None if it does not.

    This only picks the server, which has the last word. So an expression matches anything, and
    the search never backtracks.
    """
    first, *rest = _literals(template)
    if not rest:
        return len(uri) if uri == first else None
    *middle, last = rest
    position, end = len(first), len(uri) - len(last)
    if position > end or not (uri.startswith(first) and uri.endswith(last)):
        return None
    for literal in middle:
        if (position := uri.find(literal, position, end)) < 0:
            return None
        position += len(literal)
    return len(first) + sum(map(len, rest))


@functools.lru_cache(maxsize=4096)
def _literals(template: str) -> tuple[str, ...]:
    return tuple(_EXPRESSION.split(template))
