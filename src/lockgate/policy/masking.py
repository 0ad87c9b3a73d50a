"""Keeping secrets out of results, errors and logs.

A known secret is masked as it is, and as JSON and URLs spell it. That stops accidents, such as a
server that echoes its environment. It cannot stop a server that encodes a secret on purpose.
"""

import functools
import json
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import quote, quote_plus

from lockgate.config.variables import looks_secret

MASK = "[masked]"
SHORTEST = 6  # Masking every "1" or "true" would wreck results and hide nothing.

# A password such as "content" must not cost a result its shape.
_PROTOCOL_WORDS = (
    "resultType complete input_required inputRequests requestState structuredContent isError "
    "contents messages resource_link mimeType annotations assistant description"
)
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
_NAME_LENGTH = 200  # Only so much of an argument's name is judged, and kept in the cache.


class Masker:
    """`names` are patterns, such as "*_ssn", for arguments to mask beside the usual suspects."""

    def __init__(self, secrets: Iterable[str] = (), names: Iterable[str] = ()) -> None:
        spellings = {
            spelling
            for secret in secrets
            if len(secret) >= SHORTEST and secret not in _PROTOCOL_WORDS
            for spelling in _spellings(secret)
        }
        # Longest first, so that a secret which contains another goes whole.
        self._secrets = sorted(spellings, key=lambda secret: (-len(secret), secret))
        self._names = tuple(names)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return text

    def value(self, value: Any) -> Any:
        """A JSON value with known secrets masked: the very same object if it holds none."""
        if not self._secrets:
            return value
        strings: list[str] = []
        _gather((value,), strings)
        whole = "\0".join(strings)
        return self._masked(value) if any(map(whole.__contains__, self._secrets)) else value

    def arguments(self, arguments: Any, extra: tuple[str, ...] = ()) -> Any:
        """A copy for the log, which also masks each value whose name suggests a secret."""
        return self.value(_by_name(arguments, self._names + extra))

    def _masked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.text(key): self._masked(child) for key, child in value.items()}
        if isinstance(value, list | tuple):
            return [self._masked(child) for child in value]
        return value


def _spellings(secret: str) -> set[str]:
    data = secret.encode(errors="backslashreplace")
    in_json = {json.dumps(secret, ensure_ascii=escaped)[1:-1] for escaped in (True, False)}
    return {secret, quote(data, safe=""), quote_plus(data), *in_json}


def _gather(values: Iterable[Any], strings: list[str]) -> None:
    for value in values:
        if isinstance(value, str):
            strings.append(value)
        elif isinstance(value, dict):
            strings += value
            _gather(value.values(), strings)
        elif isinstance(value, (list, tuple)):
            _gather(value, strings)


def _by_name(value: Any, patterns: tuple[str, ...]) -> Any:
    if isinstance(value, dict):
        return {
            name: MASK if _sensitive(name[:_NAME_LENGTH], patterns) else _by_name(child, patterns)
            for name, child in value.items()
        }
    if isinstance(value, list):
        return [_by_name(child, patterns) for child in value]
    return value


@functools.lru_cache(maxsize=4096)
def _sensitive(name: str, patterns: tuple[str, ...]) -> bool:
    if any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns):
        return True
    words = _WORD_START.sub("_", name).lower()
    return looks_secret(words.replace("max_tokens", ""))  # A model's budget, not a credential.
