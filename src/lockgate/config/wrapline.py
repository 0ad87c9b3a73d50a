"""The command line of `lockgate wrap`, which an editor's entry holds.

In its words and in the entry's variables, Lockgate fills in two references:

{{secret:NAME}}    a secret in the store
{{env:NAME}}       an environment variable, for a value that must stay out of the process list

OpenCode expands {env:NAME} wherever it stands, so there a reference is written {{ env:NAME }}.
"""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from lockgate.config.schema import ConsentMode
from lockgate.model.entry import TransportChoice
from lockgate.protocol import lazy

REFERENCE = lazy.regex(r"\{\{ ?(secret|env):([^{}\s]+) ?\}\}")
_PROGRAM = lazy.regex(r"(?:.*[\\/])?lockgate(?:\.exe|[@=].*)?", re.IGNORECASE)
_OPTIONS = ("--server", "--transport", "--consent")
_REPEATED = {"--header": "headers", "--env": "env"}


class WrapLine(Struct, frozen=True, kw_only=True):
    config: str | None = None
    command: tuple[str, ...] = ()
    url: str = ""
    server: str = ""  # One of lockgate.toml.
    headers: tuple[str, ...] = ()  # Each is "Name: value".
    env: tuple[str, ...] = ()  # Each is "NAME=value", for the server and not for Lockgate.
    transport: TransportChoice = "auto"
    consent: ConsentMode = "editor"

    def __post_init__(self) -> None:
        if sum(map(bool, (self.command, self.url, self.server))) != 1:
            raise ValueError("give one of -- COMMAND, a URL and --server NAME")
        if not self.url and (self.headers or self.transport != "auto"):
            raise ValueError("--header and --transport are for a URL")
        if not all(":" in header for header in self.headers):
            raise ValueError("write a header as 'Name: value'")
        if self.env and not (self.command and all(it.find("=") > 0 for it in self.env)):
            raise ValueError("--env takes NAME=VALUE, and is for a command")

    def words(self) -> list[str]:
        """What follows the program's name."""
        words = [*(("-c", self.config) if self.config else ()), "wrap"]
        words += ("--consent", self.consent) if self.consent != "editor" else ()
        words += ("--transport", self.transport) if self.transport != "auto" else ()
        words += (word for header in self.headers for word in ("--header", header))
        words += (word for pair in self.env for word in ("--env", pair))
        if self.command:
            return [*words, "--", *self.command]
        return [*words, self.url] if self.url else [*words, "--server", self.server]


def parse(words: Sequence[str]) -> WrapLine | None:
    """From what follows the program's name. None if that is not a valid `wrap`."""
    fields: dict[str, Any] = {"headers": [], "env": []}
    match list(words):
        case ["-c" | "--config", config, "wrap", *rest]:
            fields["config"] = config
        case ["wrap", *rest]:
            pass
        case _:
            return None
    while rest:
        word = rest.pop(0)
        option, equals, value = word.partition("=")
        if word == "--":
            fields["command"], rest = rest, []
        elif option in (*_OPTIONS, *_REPEATED) and (equals or rest):
            value = value if equals else rest.pop(0)
            if option in _REPEATED:
                fields[_REPEATED[option]].append(value)
            else:
                fields[option[2:]] = value
        elif "url" not in fields and ("://" in word or word.startswith(("$", "{"))):
            fields["url"] = word
        else:
            return None
    try:
        return msgspec.convert(fields, WrapLine)
    except msgspec.ValidationError:
        return None


def find(words: Sequence[str]) -> WrapLine | None:
    """From a whole command line, in which a launcher such as `uvx` may come first."""
    starts = (index for index, word in enumerate(words, 1) if _PROGRAM.fullmatch(word))
    return next(filter(None, (parse(words[start:]) for start in starts)), None)
