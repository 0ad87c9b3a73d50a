"""Errors, divided by whose fault they are."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from lockgate.protocol.text import naming_config

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
LEGACY_RESOURCE_NOT_FOUND = -32002
LEGACY_URL_ELICITATION_REQUIRED = -32042
RESERVED = range(-32099, UNSUPPORTED_VERSION)  # For later versions. The modern one may send none.
# The specification keeps -32768..-32000 for itself, so Lockgate's own refusals lie outside.
REFUSED = -31000


@dataclass(eq=False, repr=False)
class RpcError(Exception):
    """A JSON-RPC error, passed on unchanged. `status` and `headers` are for the HTTP transport."""

    code: int
    message: str
    data: Any = None
    _: KW_ONLY
    status: int | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__init__(self.message)

    @property
    def stable_code(self) -> str | None:
        """The code that docs/reference/errors.md lists, if Lockgate gave this error one."""
        code = self.data.get("code") if type(self.data) is dict else None
        return code if type(code) is str else None

    def to_json(self) -> dict[str, Any]:
        error: dict[str, Any] = {"code": self.code, "message": self.message}
        if self.data is not None:
            error["data"] = self.data
        return error


class RelayedError(RpcError):
    """A server's error. A code in its `data` is the server's own, and must not be taken as ours."""

    @property
    def stable_code(self) -> None:
        return None


class LockgateError(Exception):
    """Something failed. `code` is stable and listed in docs/reference/errors.md."""

    exit_status = 1
    stage = ""  # locate, manifest, handshake, verify, login, admit or call

    def __init__(
        self, code: str, message: str, *, stage: str = "", endpoint: str = "", remedy: str = ""
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.stage = stage or self.stage
        self.endpoint = endpoint
        self.remedy = naming_config(remedy)

    def __reduce__(self) -> tuple[Any, ...]:
        """For process pools and task queues, which pickle what their work raises."""
        return type(self), (self.code, self.message), vars(self)

    def __str__(self) -> str:
        where = ", ".join(part for part in (self.code, self.stage, self.endpoint) if part)
        return f"{self.message} [{where}] {self.remedy}".rstrip()


class ConfigError(LockgateError):
    """The user's file or command line is wrong."""

    exit_status = 2


class TrustError(LockgateError):
    """Something is not what was approved, or was never approved."""

    exit_status = 3


class ServerError(LockgateError):
    """A server could not be reached, or misbehaved."""

    # False only when the server provably never ran the request.
    may_have_run = True
    # True when the connection broke, so that the same request could succeed on a new one.
    interrupted = False

    def never_ran(self) -> "ServerError":
        self.may_have_run = False
        return self

    def disconnected(self) -> "ServerError":
        self.interrupted = True
        return self


class NeedsLogin(ServerError):
    """The server wants a sign-in that only a person can give."""

    may_have_run = False


class StoreUnavailable(LockgateError):
    """The database is unavailable. What needs a durable record must not go on."""
