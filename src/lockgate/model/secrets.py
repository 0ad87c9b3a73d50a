"""The secret detector. Everything that prints or stores an entry, an error or a call asks here.

is_secret(name, value)    whether a variable, header or flag holds a credential
is_random(value)          whether it is too long and random to turn up in a text by chance
find(text, name)          the secrets in a URL, or in the value of a variable or header
find_in_command(words)    the same for each word of a command line
replace(entry, change)    an entry with something else in place of each secret that it spells out

It goes by names and shapes. A value that is not random, under an innocent name, is not found.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from msgspec import structs

from lockgate.model.entry import Entry
from lockgate.protocol import lazy
from lockgate.protocol.wire import Json

HIDDEN = "<secret>"

# Pins and lockfiles depend on this pattern: a change to it would ask for new approvals.
_NAME = lazy.regex(
    r"secret|token|passw|passphrase|credential|authorization|cookie|api.?key"
    r"|(?:^|[_.-])(?:key|pat|pass|auth|dsn)(?:$|[_.-])",
    re.IGNORECASE,
)
# A switch, or a setting about a secret.
_NOT_THE_SECRET = lazy.regex(
    r"^-+(?:no|skip|disable|enable|use|require|allow|with|without)-|tokeniz"
    r"|[_.-](?:file|path|dir|url|uri|endpoint|host|port|server|mcp|type|mode|method|provider"
    r"|name|user|username|scopes?|limit|count|ttl|env|var|stdin|(?:client|tenant|project).id)$",
    re.IGNORECASE,
)
_VAGUE_NAME = lazy.regex(r"(?:^|[_.-])(?:key|auth)$", re.IGNORECASE)
_SWITCH = frozenset({"", "true", "false", "yes", "no", "on", "off", "none", "null", "0", "1"})
_PATH = lazy.regex(r"(?:~|\.\.?)/|[A-Za-z]:\\|/[\w.-]++/(?=.*[._-])")

_KNOWN_TOKEN = lazy.regex(
    r"(?<![\w.-])(?:gh[pousr]_|github_pat_|glpat-|sk-|[sr]k_(?:live|test)_|xox[abp]-|AKIA|AIza"
    r"|ntn_|eyJ)[\w.-]{16,}+"
)
_LETTERS = lazy.regex(r"[A-Z]?[a-z]{3,}+|[A-Z]{4,}(?![a-z])")
# Each letter, and those that often follow it in English words.
_FOLLOWERS = """
    a:bcdfgiklmnprstuvwxy b:aeijloprsuy c:acehiklmorstuy d:abdeilmorstuy e:abcdefgiklmnopqrstuvwxy
    f:aefilorstuy g:aeghilnorsu h:aeiortu i:abcdefglmnoprstvxz j:aeou k:aeis l:adefilopstuy
    m:abeimopsuy n:acdefgiklnopstuvy o:abcdfgiklmnoprstuvwx p:adehiloprstuy q:lu
    r:abcdefgiklmnoprstuvy s:acehiklmopqstuwy t:acehilmoprstuwy u:abcdefgilmnprst v:aeio
    w:aehinors x:cipt y:eimnopst z:aeio
"""
_COMMON_PAIRS = frozenset((row[0], then) for row in _FOLLOWERS.split() for then in row[2:])
_ID = lazy.regex(r"[0-9a-f-]+", re.IGNORECASE)

_SCHEME = lazy.regex(r"(?:(?:Bearer|Basic|Token) )?", re.IGNORECASE)
_FLAG = lazy.regex(r"--?[\w.-]+")
_ONE_SETTING = lazy.regex(r"([\w.-]++)(?:=|:(?!//) ?)(?!.*; ?[\w ]+=)(?=(?:\w+ )?\S+$)")
URL_PASSWORD = lazy.regex(r"(://[^/:@\s]*+:)([^/@\s]++)(?=@)")
_URL = lazy.regex(r"://(?:([^/:@\s]++):?@)?[^/?#\s]*+([^?#\s\"']*+)")
_SEGMENT = lazy.regex(r"(?<=/)[\w~-]{20,}+=*+(?=/|$)")
_COMMIT = lazy.regex(r"[0-9a-f]{40}")
_IN_SCRIPT = lazy.regex(r"""(?<=")[^"]*+|(?<=')[^']*+|(?:Bearer |Basic )?[^\s;"']*+""")
# A name, and the value that follows it: in a query, in JSON, and in a script or connection string.
_SETTINGS = (
    (lazy.regex(r"[?&]([\w.-]++)="), lazy.regex(r"[^&#\s\"']*+")),
    (lazy.regex(r'"([\w.-]++)"\s*+:\s*+"'), lazy.regex(r'(?:[^"\\]|\\.)*+')),
    (lazy.regex(r"(?<![\w.{?&-])([\w.-]++)(?:=|: )[\"']?"), _IN_SCRIPT),
    (lazy.regex(r"(?<!\S)(--[\w.-]++) (?!-)[\"']?"), _IN_SCRIPT),
)
_VARIABLE = lazy.regex(r"(?<!\$)\$\{[^{}]++\}")


class Found(NamedTuple):
    """A secret at `text[start:end]`."""

    text: str
    start: int
    end: int
    name: str  # What it is given as, such as "api-key". Empty if only its shape tells.
    guess: bool = False  # A random part of a URL's path, which may as well be an id.

    @property
    def value(self) -> str:
        return self.text[self.start : self.end]


# Takes a secret and its place ("args", "url", or the name of its variable or header).
Change = Callable[[Found, str], str]


def looks_secret(name: str) -> bool:
    """Whether a name has to do with credentials at all. Where the value is known, ask is_secret."""
    return bool(_NAME.search(name))


def is_secret(name: str, value: str) -> bool:
    if not _may_name_one(name):
        return False
    if value.lower() in _SWITCH or _PATH.match(value) or (name == "PWD" and value[0] == "/"):
        return False
    if value.isdigit() and "tokens" in name.lower():
        return False
    return not (_VAGUE_NAME.search(name) and value.isalpha() and value.islower() and len(value) < 9)


def is_random(value: str) -> bool:
    """Whether it has 16 characters or more, and is not made of words."""
    if len(value) < 16 or len(set(value)) < 6 or "://" in value or len(value.split()) > 1:
        return False
    if _KNOWN_TOKEN.fullmatch(value) and sum(map(str.isdigit, value)) > 2:
        return True
    characters = len(value) - sum(map(value.count, "-_./"))
    loose = characters - sum(len(it) for it in _LETTERS.findall(value) if _is_word(it))
    return loose >= 12 or (loose >= 9 and loose * 5 > characters * 2)


def is_token(value: str) -> bool:
    """Whether it is a token of a well-known kind, such as ghp_ or sk-."""
    return bool(_KNOWN_TOKEN.fullmatch(value)) and is_random(value)


def is_id(value: str) -> bool:
    """Whether it is a UUID, a hash or a number, as the names of things often are."""
    return bool(_ID.fullmatch(value))


def find(text: str, name: str = "") -> list[Found]:
    """In order, and without overlaps. `name` is that of the variable, header or flag."""
    found: list[Found] = []
    for one in sorted(_candidates(text, name), key=lambda it: (it.start, -it.end, it.guess)):
        if not found or one.start >= found[-1].end:
            found.append(one)
    return found


def find_in_command(words: Sequence[str]) -> list[list[Found]]:
    """The secrets in each word."""
    return [
        find(word, before if _FLAG.fullmatch(before) and not word.startswith("-") else "")
        for before, word in zip(("", *words), words, strict=False)
    ]


def replace(entry: Entry, change: Change) -> Entry:
    """A value that a `${variable}` supplies is not spelled out, and stays."""

    def one(text: str, place: str, name: str = "") -> str:
        return _replaced(text, find(text, name), change, place)

    oauth = {
        name: _replaced(value, [Found(value, 0, len(value), name)], change, name)
        for name in ("client_secret", "private_key")
        if (value := getattr(entry.oauth, name))
    }
    return structs.replace(
        entry,
        args=tuple(_in_command(entry.args, change)),
        env={name: one(value, name, name) for name, value in entry.env.items()},
        url=entry.url and one(entry.url, "url"),
        sse_post_url=entry.sse_post_url and one(entry.sse_post_url, "url"),
        manifest=entry.manifest and one(entry.manifest, "manifest"),
        headers={name: one(value, name, name) for name, value in entry.headers.items()},
        oauth=structs.replace(entry.oauth, **oauth) if oauth else entry.oauth,
    )


def replace_in_fields(fields: Json, change: Change) -> Json:
    """`replace` for an entry as a pin or the lockfile holds it."""

    def one(value: Any, place: str, name: str = "") -> Any:
        if type(value) is dict and place in ("env", "headers", "oauth"):
            return {key: one(child, key, key) for key, child in value.items()}
        if type(value) is list and place == "args" and all(type(it) is str for it in value):
            return _in_command(value, change)
        return _replaced(value, find(value, name), change, place) if type(value) is str else value

    return {place: one(value, place) for place, value in fields.items()}


def hide(text: str, name: str = "") -> str:
    """A URL, or the value of a variable or header, fit to print."""
    return _replaced(text, find(text, name), hidden, name)


def hide_in_command(words: Sequence[str]) -> list[str]:
    return _in_command(words, hidden)


def hidden(found: Found, place: str) -> str:
    return HIDDEN


def _in_command(words: Sequence[str], change: Change) -> list[str]:
    pairs = zip(words, find_in_command(words), strict=True)
    return [_replaced(word, found, change, "args") for word, found in pairs]


def _replaced(text: str, found: list[Found], change: Change, place: str) -> str:
    parts: list[str] = []
    done = 0
    for one in found:
        if not (HIDDEN in one.value or _VARIABLE.search(one.value)):
            parts += text[done : one.start], change(one, place)
            done = one.end
    return "".join(parts) + text[done:]


def _candidates(text: str, name: str) -> Iterator[Found]:
    yield from _named(text, 0, len(text), name)
    if setting := _ONE_SETTING.match(text):
        yield from _named(text, setting.end(), len(text), setting[1])
    yield from _settings(text)
    for match in _KNOWN_TOKEN.finditer(text):
        if is_token(match[0]):
            yield Found(text, *match.span(), "")
    for match in URL_PASSWORD.finditer(text):
        yield Found(text, *match.span(2), "password")
    for url in _URL.finditer(text):
        if url[1] and is_random(url[1]):
            yield Found(text, *url.span(1), "token")
        for segment in _SEGMENT.finditer(text, *url.span(2)):
            if is_random(segment[0]) and not ("git" in text and _COMMIT.fullmatch(segment[0])):
                yield Found(text, *segment.span(), "token", guess=True)


def _settings(text: str) -> Iterator[Found]:
    for names, values in _SETTINGS:
        done = 0
        for name in names.finditer(text):
            wanted = name.start() >= done and _may_name_one(name[1])
            if wanted and (value := values.match(text, name.end())):
                done = value.end()
                yield from _named(text, *value.span(), name[1])


def _may_name_one(name: str) -> bool:
    return (looks_secret(name) or name.lower() == "pwd") and not _NOT_THE_SECRET.search(name)


def _named(text: str, start: int, end: int, name: str) -> Iterator[Found]:
    if scheme := _SCHEME.match(text, start, end):
        start = scheme.end()
    if is_secret(name, text[start:end]):
        yield Found(text, start, end, name.lstrip("-"))


def _is_word(letters: str) -> bool:
    letters = letters.lower()
    vowels = sum(map(letters.count, "aeiouy"))
    rare_pairs = sum(pair not in _COMMON_PAIRS for pair in pairwise(letters))
    return vowels * 6 >= len(letters) and rare_pairs * 6 <= len(letters)
