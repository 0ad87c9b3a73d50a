"""One line of the audit log."""

from typing import Any, Literal

from msgspec import Struct


class Record(Struct, kw_only=True):
    time: float
    # A write has two records with one `call` id: its intent ("sent"), and then its outcome.
    kind: Literal["call", "approval", "consent", "login", "config"] = "call"
    call: str = ""
    caller: str = ""
    agent: str | None = None
    run: str | None = None
    server: str | None = None
    method: str | None = None
    tool: str | None = None  # The server's own name for the tool or prompt, or the resource's URI.
    arguments: Any = None
    # For a call: sent, ok, error, failed, refused, cancelled, unknown, input_required or task.
    outcome: str = ""
    code: str | None = None
    consent: str | None = None  # How it was given: once, remembered, run, approval or editor.
    ms: float | None = None
    result: str | None = None  # Bounded and masked.
    detail: Any = None
