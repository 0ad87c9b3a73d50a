"""The templates, and how values become text in them.

Every string that a template prints is escaped and has its hidden characters spelled out. No
template uses `safe`, and no code here makes Markup.
"""

import functools
import hashlib
import math
import re
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2

from lockgate.console import remedies
from lockgate.model.record import Record
from lockgate.model.server import endpoint_of
from lockgate.policy import forms
from lockgate.protocol import wire
from lockgate.protocol.text import visible
from lockgate.protocol.wire import Json
from lockgate.trust import trees

STATIC = Path(__file__).with_name("static")
_MOST_CHARACTERS = 20_000
_CONTEXT = 24
_CUT = re.compile(r" \[cut (?:at \d+ bytes|from \d+ bytes, SHA-256 \w+)\]")


def handle(key: str) -> str:
    """An id for a name in forms and URLs, which cannot carry every name unchanged."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:24]


def title_of(definition: Json) -> str:
    titles = (definition.get("title"), wire.at(definition, ("annotations", "title")))
    return next((it for it in titles if type(it) is str and it.strip()), definition["name"])


def owner(record: Record) -> str:
    """An answer to a waiting call belongs to the run's user, whoever gave it."""
    about = record.detail if record.kind == "consent" and type(record.detail) is dict else {}
    return str(about.get("user", record.caller))


def is_number(typed: str, digits: int) -> bool:
    return bool(re.fullmatch(rf"-?[0-9]{{1,{digits}}}", typed))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(ms: float | None) -> str:
    if ms is None:
        return ""
    if ms < 1000:
        return f"{ms:.1f} ms" if ms < 10 else f"{ms:.0f} ms"
    for unit, size, below in (("s", 1, 120), ("min", 60, 7200), ("h", 3600, 172_800)):
        if ms / 1000 < below:
            return f"{ms / 1000 / size:.{1 if ms < 10_000 else 0}f} {unit}"
    return f"{ms / 86_400_000:.0f} days"


def _left(until: float) -> str:
    return duration(max(math.ceil(until - time.time()), 1) * 1000)


def cut(value: Any, most: int = _MOST_CHARACTERS) -> str:
    text = str(value or "")
    return text if len(text) <= most else text[:most] + "\N{HORIZONTAL ELLIPSIS}"


def _long_texts(value: Any, path: str = "") -> list[tuple[str, str]]:
    """The strings with several lines, which JSON shows on one, each with its place."""
    if type(value) is str:
        return [(path, value)] if "\n" in value.strip() else []
    inner = value.items() if type(value) is dict else enumerate(wire.as_list(value))
    return [it for key, one in inner for it in _long_texts(one, f"{path}.{key}".lstrip("."))]


def _around(record: Record, wanted: str) -> tuple[str, str, str] | None:
    """A search's match, and a little of the text on each side."""
    for value in filter(None, (record.arguments, record.result, record.detail)):
        whole = value if type(value) is str else wire.show(value)
        if found := re.search(re.escape(wanted), whole, re.IGNORECASE):
            start = max(found.start() - _CONTEXT, 0)
            before = "\N{HORIZONTAL ELLIPSIS}" * bool(start) + whole[start : found.start()]
            return before, found[0], cut(whole[found.end() :], 4 * _CONTEXT)
    return None


def _was_cut(value: Any) -> bool:
    """Whether the log has marked it, or a part of it."""
    return bool(_CUT.search(value if type(value) is str else wire.text(value)))


def _shown(value: Any) -> Any:
    if type(value) is str:
        return visible(value.replace("\r\n", "\n"))
    return "" if value is None else value


def compile_templates() -> None:
    """The first page's and the log's, with the parts that all pages share."""
    for name in ("base", "parts", "charts", "overview", "runs", "results"):
        environment().get_template(f"{name}.html")


@functools.cache
def environment() -> jinja2.Environment:
    made = jinja2.Environment(
        loader=jinja2.PackageLoader("lockgate.console"),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        optimized=False,  # It would slow a page's first showing, and there is little to fold.
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # In the static files' URLs, so that browsers can keep them and still get a new release's.
    assets = b"".join(path.read_bytes() for path in sorted(STATIC.iterdir()))
    made.globals["assets"] = hashlib.sha256(assets).hexdigest()[:8]
    made.filters |= {
        "advice": remedies.advice,
        "around": _around,
        "compact": wire.show,
        "count": count,
        "cut": cut,
        "duration": duration,
        "endpoint": endpoint_of,
        "handle": handle,
        "left": _left,
        "long_texts": _long_texts,
        "members": forms.members_of,
        "number": "{:,}".format,
        "owner": owner,
        "pairs": lambda values: [(value, value) for value in values],
        "pretty": functools.partial(wire.show, indent=2),
        "summary": trees.summary,
        "title_of": title_of,
        "utc": lambda moment: datetime.fromtimestamp(moment, UTC),
        "was_cut": _was_cut,
        "without_commands": remedies.without_commands,
    }
    return made
