"""One request on its way to a server, and the interface of every transport."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec import Struct

from lockgate.model import server
from lockgate.net.flight import NO_SHARE, Share
from lockgate.protocol.errors import LockgateError
from lockgate.protocol.messages import RequestId
from lockgate.protocol.wire import Json

Outcome = Json | bytes | LockgateError  # A response, a large one unread, or why none will come.


class RequestOptions(Struct, kw_only=True):
    """Who a request is for, and where its notifications go."""

    caller: str = ""
    capabilities: Json = {}
    log_level: str | None = None
    notify: Callable[[str, Json], None] | None = None  # Progress and log messages.
    headers: Mapping[str, str] = {}  # Mcp-Param-*
    identity: str = ""  # The token that says who calls.
    seconds: float | None = None  # The hard deadline. Time spent parked does not count.
    keep_raw: bool = False  # Whether the bulk of a large tool result may stay undecoded.


class InputRequest(Struct):
    """A legacy server's request to its client."""

    id: RequestId
    method: str
    params: Json


class Call(Struct, eq=False):
    """A request from when it is sent until its caller has the outcome."""

    id: int  # Also the progress token that the server sees.
    method: str
    params: Json
    options: RequestOptions
    seconds: float = math.inf
    idle_seconds: float = math.inf
    progress_token: Any = None  # The caller's own.
    outcome: Outcome | None = None
    share: Share = NO_SHARE  # Of the bytes in flight.
    status: int = 0  # Of its HTTP response.

    deadline: float = math.inf
    heard: float = 0.0
    extended: bool = False  # Its deadline passed while this process was stalled.

    waiter: asyncio.Future[None] | None = None
    reader: asyncio.Task[Any] | None = None  # The task that reads its HTTP response.
    interrupted: bool = False  # Its reader was cancelled because the call had ended.

    questions: dict[str, InputRequest] = {}
    parked_at: float | None = None
    expiry: asyncio.TimerHandle | None = None  # Of its wait for an answer, while it is parked.

    @property
    def due(self) -> float:
        """When it times out, unless the server reports progress first."""
        return min(self.deadline, self.heard + self.idle_seconds)

    def wake(self) -> None:
        if self.waiter is not None and not self.waiter.done():
            self.waiter.set_result(None)


class Transport(ABC):
    """A way to reach a server. It passes whatever arrives to its Multiplexer."""

    name: server.Transport

    @property
    def chain(self) -> tuple[str, ...]:
        """Public-key hashes of the server's verified certificates."""
        return ()

    @abstractmethod
    def send(self, call: Call, body: bytes) -> Awaitable[None]:
        """Send a request. A failure is not raised: it finishes the call."""

    @abstractmethod
    async def tell(self, body: bytes) -> None:
        """Send a notification or a response."""

    def pause(self, paused: bool) -> None:  # noqa: B027
        """Stop or go on reading the stream that all calls share, if there is one."""

    def stderr_tail(self) -> str:
        """The end of the server's stderr, to append to an error message."""
        return ""

    @abstractmethod
    async def close(self) -> None: ...
