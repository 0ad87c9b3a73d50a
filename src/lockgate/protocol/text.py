"""Showing untrusted text to a person."""

import contextlib
import os
import shlex
import unicodedata
from collections.abc import Collection, Iterator
from contextvars import ContextVar

from lockgate.protocol import lazy

# Letters and marks that draw nothing (Unicode's Default_Ignorable_Code_Point outside class C).
_BLANK = lazy.regex(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
UNUSUAL = lazy.regex(r"[^\n\t -~]")  # Whatever may be hidden.
_ADVICE = lazy.regex(r"((?:[Rr]un|[Ss]ee|with) `lockgate (?!add\b|check\b|wrap\b|keygen\b)[^`]+)`")
_CONFIG_OPTION = ContextVar("config_option", default="")


def is_hidden(character: str) -> bool:
    """Whether a character controls the terminal, changes direction or draws nothing."""
    category = unicodedata.category(character)
    return character not in "\n\t" and (
        category in ("Cc", "Cf", "Cs", "Co", "Zl", "Zp") or bool(_BLANK.match(character))
    )


def visible(text: str) -> str:
    """The text with each hidden character spelled out, such as <U+202E>."""
    return UNUSUAL.sub(lambda m: f"<U+{ord(m[0]):04X}>" if is_hidden(m[0]) else m[0], text)


def one_line(text: str) -> str:
    """Like `visible`, for a name or a cell that must not start a line of its own."""
    return visible(text).replace("\n", "<U+000A>").replace("\t", "<U+0009>")


def reason(error: Exception) -> str:
    """Why msgspec refused a value."""
    return str(error).replace(" - at `$.", " at `")


def suggestion(name: str, known: Collection[str]) -> str:
    """A question that offers the nearest name, if any. A server's prefix may have been left off."""
    import difflib

    near = [it for it in known if it.endswith(f"_{name}")] or difflib.get_close_matches(name, known)
    return f"Did you mean {one_line(near[0])}?" if near else ""


def command(*words: str) -> str:
    """A `lockgate` command line that is safe to paste, whatever a name in it holds."""
    return one_line(shlex.join(["lockgate", *words])) + _CONFIG_OPTION.get()


def naming_config(remedy: str) -> str:
    """Our own advice, with the config file added to each command that it suggests."""
    if not (option := _CONFIG_OPTION.get()):
        return remedy
    return _ADVICE.sub(lambda it: f"{it[1].removesuffix(option)}{option}`", remedy)


@contextlib.contextmanager
def using_config(file: os.PathLike[str] | str | None) -> Iterator[None]:
    """Within the block, suggested commands name this file. Without it they would use another."""
    path = file and os.path.abspath(file)  # noqa: PTH100 (a link must stay as it was named)
    token = _CONFIG_OPTION.set(one_line(f" -c {shlex.quote(path)}") if path else "")
    try:
        yield
    finally:
        _CONFIG_OPTION.reset(token)
