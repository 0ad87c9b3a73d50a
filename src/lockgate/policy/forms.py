"""Forms that a person sees: our request for consent, servers' questions, and the answers."""

import json
import re
from typing import Any, Literal

from lockgate.protocol.text import one_line, visible
from lockgate.protocol.wire import Json, at

_STRING_LENGTH = 2000
_ARGUMENTS_LENGTH = 20_000
_CREDENTIAL = re.compile(
    r"\b(?:pass(?:word|wd|phrase|code)|secret|token|credentials?|pin|otp|cvv|card.number"
    r"|(?:api|access|private|ssh).?key|seed.phrase)\b",
    re.IGNORECASE,
)
_WARNING = "Warning: this form seems to ask for a password or key. Servers must not do that."
_OFFERS = {
    "remember": ("remember", "Remember this answer", "Until it lapses or the tool changes."),
    "run": ("allow_for_run", "Allow for this run", "Do not ask again about this server."),
}


def consent(
    server: str,
    tool: str,
    arguments: Any,
    *,
    reason: str = "",
    offer: Literal["remember", "run"] | None = "remember",
) -> Json:
    """The params of an elicitation/create. No field is required, so a bare accept is a yes."""
    paragraphs = [f"Lockgate: allow {one_line(tool)} on the server {one_line(server)}?"]
    if reason:
        paragraphs.append(visible(reason))
    paragraphs.append(f"Arguments: {show(arguments)}" if arguments else "It has no arguments.")
    properties = {}
    if offer:
        name, title, text = _OFFERS[offer]
        properties[name] = {
            "type": "boolean",
            "title": title,
            "description": text,
            "default": False,
        }
    return {
        "mode": "form",
        "message": "\n\n".join(paragraphs),
        "requestedSchema": {"type": "object", "properties": properties},
    }


def show(arguments: Any) -> str:
    """Arguments for a person to judge. Strings are shortened one by one, so that a long one
    cannot push the others out of sight, and whatever is left out is owned up to."""
    text = json.dumps(_shortened(arguments), ensure_ascii=False)
    if 80 < len(text) <= _ARGUMENTS_LENGTH:
        text = json.dumps(json.loads(text), ensure_ascii=False, indent=2)
    return visible(_shorten(text, _ARGUMENTS_LENGTH))


def labelled(server: str, params: Json) -> Json:
    """A server's own elicitation, headed so that it cannot pass for a question of ours."""
    heading = f"The server {one_line(server)} asks (this is not a question from Lockgate):"
    message = visible(str(params.get("message") or ""))
    schema = params.get("requestedSchema")
    if type(schema) is dict and _CREDENTIAL.search(f"{message} {_labels(schema)}"):
        heading = f"{_WARNING}\n{heading}"
    quoted = "\n".join(f"> {line}" for line in message.split("\n"))
    return {**params, "message": f"{heading}\n{quoted}"}


def with_defaults(request_params: Json, answer: Json) -> Json:
    """An accepted form's answer, in which unanswered fields have their schema's defaults."""
    fields = at(request_params, ("requestedSchema", "properties"))
    content = answer.get("content") or {}
    if answer.get("action") != "accept" or type(fields) is not dict or type(content) is not dict:
        return answer
    defaults = {
        name: field["default"]
        for name, field in fields.items()
        if type(field) is dict and field.get("default") is not None and content.get(name) is None
    }
    return {**answer, "content": content | defaults}


def _labels(schema: Json) -> str:
    """A form's field names and texts, as separate words."""
    return re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", json.dumps(schema.get("properties")))


def _shortened(value: Any) -> Any:
    if type(value) is dict:
        return {key: _shortened(child) for key, child in value.items()}
    if type(value) is list:
        return [_shortened(child) for child in value]
    return _shorten(value, _STRING_LENGTH) if type(value) is str else value


def _shorten(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    half = length // 2
    return f"{text[:half]} [{len(text) - length} CHARACTERS NOT SHOWN] {text[-half:]}"
