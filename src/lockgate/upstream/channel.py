"""What the parts of one connection share: its state, sending messages, and building errors."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import Any

from lockgate.config.limits import Limits
from lockgate.model.server import Target
from lockgate.policy.masking import MASK, Masker
from lockgate.protocol import text, wire
from lockgate.protocol.errors import LockgateError, ServerError
from lockgate.protocol.identity import IDENTITY_PATTERN
from lockgate.protocol.versions import MODERN
from lockgate.protocol.wire import Json, Trace
from lockgate.upstream.call import Call, Transport
from lockgate.upstream.egress import Egress
from lockgate.upstream.peer import Peer


class Channel:
    transport: Transport
    egress: Egress | None = None  # For a confined server with a list of hosts.

    def __init__(
        self, target: Target, limits: Limits, trace: Trace | None, peer: Peer | None = None
    ) -> None:
        self.target = target
        self.peer = peer
        self.limits = limits
        self.loop = asyncio.get_running_loop()
        self.version: str | None = None  # Set by the handshake.
        self.legacy = False
        self.stage = "handshake"
        self.calls: dict[int, Call] = {}  # In flight. Only the Multiplexer changes it.
        self.ended: ServerError | None = None
        self.on_change: Callable[[str, Json], None] | None = None
        self.trace = trace  # Its directions are "->", "<-" and "stray".
        self.mask_credentials: Callable[[bytes], bytes] | None = None
        self._forwards = target.entry.forward_identity
        self._tasks: set[asyncio.Task[None]] = set()

    def agree(self, version: str) -> None:
        self.version, self.legacy = version, version < MODERN

    @property
    def direct(self) -> Peer | None:
        """The client, if the server's own requests and notifications go straight to it."""
        return (
            self.peer if self.peer and self.peer.hello.legacy and self.version != MODERN else None
        )

    async def tell(self, message: Json) -> None:
        await self.transport.tell(self.encode(message))

    def post(self, message: Json) -> None:
        """Send a notification or a response that nobody waits for."""

        async def deliver() -> None:
            with contextlib.suppress(LockgateError, TimeoutError):
                async with asyncio.timeout(self.limits.handshake_seconds):
                    await self.tell(message)

        if not self.ended and len(self._tasks) - len(self.calls) < self.limits.stream_backlog:
            self.spawn(deliver())

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def encode(self, message: Json) -> bytes:
        if self.trace:
            self.trace(
                "->",
                wire.restore(self.without_tokens(wire.dumps(message)))
                if self._forwards
                else message,
            )
        return wire.encode(message)

    def without_tokens(self, data: bytes) -> bytes:
        """A caller who got a token back could use it at the server, past every rule."""
        if self._forwards:
            data = re.sub(IDENTITY_PATTERN, MASK.encode(), data)
        return self.mask_credentials(data) if self.mask_credentials else data

    async def close(self) -> None:
        try:
            if self._tasks:  # Give the cancellations time to be sent.
                await asyncio.wait(self._tasks, timeout=self.limits.stop_seconds)
        finally:
            for task in self._tasks:
                task.cancel()
            await self.transport.close()

    # Errors

    def error(self, code: str, message: str, remedy: str = "") -> ServerError:
        endpoint = self.target.endpoint
        return ServerError(code, message, stage=self.stage, endpoint=endpoint, remedy=remedy)

    def with_context(self, error: LockgateError) -> LockgateError:
        """Add the stage and the endpoint, which a lower layer cannot know."""
        error.stage = error.stage or self.stage
        error.endpoint = error.endpoint or self.target.endpoint
        return error

    def malformed(self, problem: str) -> ServerError:
        return self.error("bad_response", f"The server's answer is unusable: {problem}")

    def too_large(self, size: int, *, whole: bool = False) -> ServerError:
        return self.error(
            "message_too_large",
            f"The server sent a message of {'' if whole else 'at least '}{size} bytes,"
            f" and the limit is {self.limits.message_bytes}",
            "Ask for less, or raise message_bytes under [limits].",
        )

    def mask(self, data: bytes | bytearray) -> str:
        """Mask a server's output. Do it before truncating, since half a secret is not found."""
        return self._masker.text(self.without_tokens(bytes(data)).decode(errors="replace"))

    @cached_property
    def _masker(self) -> Masker:
        return Masker(self.target.secrets)

    def excerpt(self, data: bytes) -> str:
        return text.one_line(self.mask(data[:8192]).strip()[:200])
