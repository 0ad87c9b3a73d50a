"""Keeping known secrets out of results, errors and logs.

1. A result is the user's data, and may be written back. It is altered only for a long, random
   secret, and its mask is one that no other text holds, so that a call with it can be refused.
2. Errors and logs lose weak secrets too. One that is a plain word, such as "postgres", goes only
   where it stands as a password: elsewhere a mask would damage the text and reveal the word.

A secret is masked as it is, and as JSON and URLs spell it. That stops accidents, such as a server
that echoes its environment. It cannot stop a server that encodes a secret on purpose.
"""

import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import quote, quote_plus

from msgspec import Raw

from lockgate.model.secrets import find, is_id, is_random, is_secret, is_token
from lockgate.model.server import Target
from lockgate.policy.finder import Finder
from lockgate.protocol import lazy, raw

MASK = "[masked]"

_PLAIN_WORD = lazy.regex(r"[A-Z]?[a-z]{1,14}|[A-Z]{1,15}|[0-9]{1,11}|.{1,5}")
_BEFORE_PASSWORD = (
    r"://[^/:@\s]*+:|(?i:secret|token|pass(?:word|wd)?|pwd|key|bearer)[\\\"']*+[=: ] ?[\\\"']*+"
)
_BETWEEN_PARTS = lazy.regex(r"""\\n|[\s"']""")
_WORD_START = lazy.regex(r"(?<=[a-z])(?=[A-Z])")
# Arguments that mostly say what a call is about, such as an object's key or a page's token.
_NAMES_A_THING = lazy.regex(
    r"(?<!api)(?<!api[_.-])(?<!access[_.-])(?<!secret[_.-])(?<!private[_.-])(?<!signing[_.-])keys?$"
    r"|(?:page|next|continuation|sync)[_.-]?token$|[_.-](?:ids?|address|symbol|prefix)$"
)
_KEY_LENGTH = 32  # A store's key is at least this long, and may be a phrase.
_NAME_LENGTH = 200  # Only this much of an argument's name is checked, and kept in the cache.
_TOKEN_LENGTH = 16  # No token or URL with a secret is shorter.
_VALUE_LENGTH = 2048  # A longer argument is a document, and not a token or a URL.
_LONG_LIST = 1000
# Only this many of a call's URLs are searched, since other callers wait meanwhile.
_URLS = range(100, 0, -1)


class Masker:
    """`names` are patterns, such as "*_ssn", for arguments to mask besides the default ones.
    `in_results` are the secrets that results lose, by default the random ones. `tag` makes the
    mask in results this installation's own."""

    def __init__(
        self,
        secrets: Iterable[str] = (),
        names: Iterable[str] = (),
        *,
        in_results: Iterable[str] | None = None,
        tag: str = "",
    ) -> None:
        known = {secret for secret in secrets if secret.strip()}
        strong = random_parts(known) if in_results is None else set(in_results)
        words = {secret for secret in known - strong if _PLAIN_WORD.fullmatch(secret)}
        anywhere = _spellings(strong | (known - words))
        self._strong, self._anywhere = Finder(_spellings(strong)), Finder(anywhere)
        self._known = Finder(anywhere | words)
        self._has_weak = self._known.count > self._strong.count
        either = "|".join(map(re.escape, sorted(words)))
        self._words = re.compile(rf"({_BEFORE_PASSWORD})(?:{either})(?!\w)") if words else None
        self._names = tuple(names)
        self.tool_name = functools.lru_cache(1024)(self.text)  # For an approved one.
        self._mark = Finder([f"lockgate-masked-{tag}"])
        self.result_mask = f"[lockgate-masked-{tag}]"

    @classmethod
    def of(
        cls,
        approved: Iterable[Target],
        *,
        tokens: Iterable[str],
        keys: Collection[str],
        names: Iterable[str],
        tag: str,
    ) -> "Masker":
        """For a host: its approved entries, its sign-ins' tokens and the keys of its store."""
        known = {*tokens, *keys}
        strong = random_parts(known) | {key for key in keys if len(key) >= _KEY_LENGTH}
        for target in approved:
            known |= target.secrets
            address = " ".join((target.url, *target.command))
            # An id in a URL's path may be a token, or name the workspace that results speak of.
            strong |= {
                part
                for part in random_parts(target.secrets)
                if not (is_id(part) and f"/{part}" in address)
            }
        return cls(known, names, in_results=strong, tag=tag)

    # Results

    def is_clean(self, value: Any) -> bool:
        """A quick test that no secret is in it, weak or strong. It would copy raw JSON whole."""
        return not self._known.may_hold(value)

    def result(self, value: Any) -> Any:
        """A JSON value without the long, random secrets: the very same object if it holds none."""
        strong = self._strong
        if not (strong.in_strings(value) if raw.is_in(value) else strong.holds(value)):
            return value
        return _each_string(value, lambda text: self._strong.replace(text, self.result_mask))

    def failed_result(self, value: Any) -> Any:
        """What a tool says of its own error, without any known secret."""
        return self._without_any(value, self.result_mask)

    def holds_mask(self, value: Any) -> bool:
        """Whether a mask from a result is in it."""
        return self._mark.holds(value)

    # Errors and logs

    def text(self, text: str, mask: str = MASK) -> str:
        text = self._anywhere.replace(text, mask)
        return self._words.sub(lambda match: match[1] + mask, text) if self._words else text

    def value(self, value: Any) -> Any:
        """A JSON value without any known secret: the very same object if it holds none."""
        return self._without_any(value, MASK)

    def logged_result(self, result: Any, length: int) -> Any:
        """A masked result for the log, which keeps no weak secret either. Of each string, only
        the first `length` characters may be used."""
        if not (self._has_weak and (raw.is_in(result) or self._known.may_hold(result))):
            return result
        # However many masks shorten it, a secret that this cut splits stays past `length`.
        longest = self._known.longest
        room = (length + longest) * (longest // len(MASK) + 1)
        return self.value(_each_string(result, lambda text: text[:room], raw.ESCAPE_BYTES * room))

    def arguments(self, arguments: Any, extra: tuple[str, ...] = ()) -> Any:
        """A copy for the log, which also masks each value that the detector considers a secret."""
        return self._without_any(_detected(arguments, self._names + extra, iter(_URLS)), MASK)

    def _without_any(self, value: Any, mask: str) -> Any:
        if not self._known.holds(value):
            return value
        masked = _each_string(value, lambda text: self.text(text, mask))
        return value if masked == value else masked


def random_parts(secrets: Iterable[str]) -> set[str]:
    """The secrets that are long and random. Of a key file or a URL, the parts that are."""
    parts = set()
    for secret in secrets:
        if is_random(secret) and not secret.startswith("{"):
            parts.add(secret)
        else:
            inside = (*_BETWEEN_PARTS.split(secret), *(found.value for found in find(secret)))
            parts.update(filter(is_random, inside))
    return parts


def _spellings(secrets: Iterable[str]) -> set[str]:
    spellings: set[str] = set()
    for secret in secrets:
        data = secret.encode(errors="backslashreplace")
        in_json = (json.dumps(secret, ensure_ascii=escaped)[1:-1] for escaped in (True, False))
        spellings.update((secret, quote(data, safe=""), quote_plus(data), *in_json))
    return spellings


def _each_string(value: Any, change: Callable[[str], str], raw_bytes: int = 0) -> Any:
    """With `raw_bytes`, raw JSON is only cut to that size."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): _each_string(it, change, raw_bytes) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return [_each_string(it, change, raw_bytes) for it in value]
    if type(value) is Raw:
        data = raw.start(value, raw_bytes) if raw_bytes else raw.each_string(bytes(value), change)
        return Raw(data)
    return value


def _detected(value: Any, patterns: tuple[str, ...], urls_left: Iterator[int]) -> Any:
    if isinstance(value, dict):
        copy = dict(value)
        for name, child in value.items():
            if _sensitive(name[:_NAME_LENGTH], patterns):
                copy[name] = MASK
            elif type(child) is not int and (type(child) is not str or len(child) >= _TOKEN_LENGTH):
                copy[name] = _detected(child, patterns, urls_left)
        return copy
    if isinstance(value, list):
        copies = (_detected(child, patterns, urls_left) for child in value)
        if len(value) < _LONG_LIST:
            return list(copies)
        # A second copy of a million small objects would double a request's memory.
        return [old if old == new else new for old, new in zip(value, copies, strict=True)]
    if (
        not isinstance(value, str)
        or not _TOKEN_LENGTH <= len(value) <= _VALUE_LENGTH
        or " " in value
    ):
        return value
    if "://" in value and next(urls_left, 0):
        for found in reversed(find(value)):
            if not found.guess and (not found.name or _sensitive(found.name[:_NAME_LENGTH], ())):
                value = value[: found.start] + MASK + value[found.end :]
    return MASK if is_token(value) else value


@functools.lru_cache(maxsize=4096)
def _sensitive(name: str, patterns: tuple[str, ...]) -> bool:
    if any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns):
        return True
    words = _WORD_START.sub("_", name).lower()
    # Asked with a number, so that "max_tokens" counts as the budget that it is.
    return is_secret(words, "1234") and not _NAMES_A_THING.search(words)
