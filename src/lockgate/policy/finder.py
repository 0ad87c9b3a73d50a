"""Finding any of many secrets in one pass, with the Aho-Corasick algorithm."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

from msgspec import Raw, json

from lockgate.policy.alternation import Alternation
from lockgate.protocol import lazy, raw

_leftmost: Callable[[list[bytes]], Any]
_overlapping: Callable[[list[bytes]], Any]
if find_spec("ahocorasick_rs"):
    from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

    # Each signed-in user has one, and the default kind takes six times the memory.
    _overlapping = partial(BytesAhoCorasick, implementation=Implementation.ContiguousNFA)
    # Only the leftmost kinds use vector instructions, and only the standard one finds overlaps.
    _leftmost = partial(_overlapping, matchkind=MatchKind.LeftmostFirst)
else:
    _leftmost = _overlapping = Alternation

_WINDOW = 256 * 1024  # Bounds the list of matches, and ends a search soon after the first.
_PLAIN = lazy.regex(rb"[ !#-\[\]-~]+")  # JSON needs no escape for these,
_PLAIN_ESCAPED = (b"\\/", *(b"\\u00%d" % digit for digit in range(2, 8)))  # but allows one.
# Not UTF-8. With under four first bytes the library stops at each, which is ten times slower.
_NEVER = (b"\xf8" * 4, b"\xf9" * 4, b"\xfa" * 4, b"\xfb" * 4)
_encode = json.Encoder(enc_hook=str).encode  # The hook is for a wire.Number.


class Finder:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = sorted({_utf8(secret) for secret in secrets if secret})
        self.count = len(self._secrets)
        self.longest = max(map(len, self._secrets), default=0)  # In bytes.

    def holds(self, value: Any) -> bool:
        """Whether a secret is in any key or string of a JSON value."""
        return self.may_hold(value) and self.in_strings(value)

    def in_strings(self, value: Any) -> bool:
        """As `holds`, without the quick test, which would copy a raw value in one long step."""
        if not self._secrets:
            return False
        strings: list[str] = []
        raws: list[Raw] = []
        _gather((value,), strings, raws)
        return self._finds(self._first, _utf8("\0".join(strings))) or any(map(self.in_json, raws))

    def may_hold(self, value: Any) -> bool:
        """A quick test, since encoding a value is much faster than walking it."""
        if not self._secrets:
            return False
        try:
            data = _encode(value)
        except (TypeError, ValueError, OverflowError):  # Such as a lone surrogate.
            return True
        if len(data) <= _WINDOW:
            return bool(self._first_or_escape.find_matches_as_indexes(data))
        return self._finds(self._first_or_escape, data)

    def may_be_in(self, data: bytes | Raw) -> bool:
        """Whether it holds a secret, or an escape of JSON that could be part of one."""
        return bool(self._secrets) and self._finds(self._first_or_escape, data)

    def in_json(self, data: bytes | Raw) -> bool:
        """However it is escaped. Raises ValueError for an escape that JSON does not have."""
        return self.may_be_in(data) and self._finds(self._first, raw.unescaped(data))

    def replace(self, text: str, mask: str) -> str:
        masked = self.replace_bytes(data := _utf8(text), mask)
        return text if masked is data else masked.decode(errors="surrogatepass")

    def replace_bytes(self, data: bytes, mask: str) -> bytes:
        """Secrets that overlap get one mask together, so that no part of either is left."""
        if not (self._secrets and self._finds(self._first, data)):
            return data
        spans = sorted(it[1:] for it in self._all.find_matches_as_indexes(data, overlapping=True))
        kept, done = [], 0
        for start, end in spans:
            if start >= done:
                kept.append(data[done:start])
            done = max(done, end)
        return _utf8(mask).join((*kept, data[done:]))

    def _finds(self, automaton: Any, data: bytes | Raw) -> bool:
        if len(data) <= _WINDOW:
            return bool(automaton.find_matches_as_indexes(data))
        view, size = memoryview(data), _WINDOW + self.longest + len(_PLAIN_ESCAPED[-1])
        starts = range(0, len(view), _WINDOW)
        return any(automaton.find_matches_as_indexes(view[at : at + size]) for at in starts)

    @cached_property
    def _first(self) -> Any:
        return _leftmost(self._secrets)

    @cached_property
    def _first_or_escape(self) -> Any:
        plain = all(_PLAIN.fullmatch(it.replace(b"\\/", b"/")) for it in self._secrets)
        escapes = _PLAIN_ESCAPED if plain else (b"\\",)
        return _leftmost([*self._secrets, *escapes, *_NEVER])

    @cached_property
    def _all(self) -> Any:
        return _overlapping(self._secrets)


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _gather(values: Iterable[Any], strings: list[str], raws: list[Raw]) -> None:
    for value in values:
        if isinstance(value, str):
            strings.append(value)
        elif isinstance(value, dict):
            strings += value
            _gather(value.values(), strings, raws)
        elif isinstance(value, (list, tuple)):
            _gather(value, strings, raws)
        elif type(value) is Raw:
            raws.append(value)
