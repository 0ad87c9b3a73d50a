"""The stdio transport: one client of either era, one message to a line.

Nothing but messages reaches the output. When the input ends, the requests in progress get
`drain_seconds` to finish, so that a pipe of requests gets all its answers.
"""

import asyncio
from collections.abc import Awaitable
from typing import Any

from lockgate.gateway import batches, dialect, legacy, modern
from lockgate.gateway.common import (
    EXPENDABLE,
    Outgoing,
    hold_request,
    overloaded,
    problem_of,
    read_request,
    stopped,
    too_large,
)
from lockgate.gateway.dialect import Session
from lockgate.gateway.pipes import Pipes
from lockgate.host.calls import runs
from lockgate.host.core import Core
from lockgate.model.caller import Caller
from lockgate.net.flight import Share
from lockgate.net.polling import wait_until_set, wait_while
from lockgate.protocol import framing, messages, wire
from lockgate.protocol.errors import RpcError
from lockgate.protocol.messages import RequestId
from lockgate.protocol.wire import Json, Trace


class StdioServer:
    def __init__(self, core: Core, caller: Caller, pipes: Pipes, trace: Trace | None) -> None:
        self._core = core
        self._caller = caller
        self._pipes = pipes
        self._trace = trace
        self._session: Session | None = None
        self._pending = legacy.Pending()
        self._changes = legacy.Changes(core, caller, self._emit)
        self._tasks: dict[asyncio.Task[None], RequestId | None] = {}  # No id once answered.
        self._batches: set[asyncio.Future[Any]] = set()
        self._ending = asyncio.Event()

    async def serve(self, stop: asyncio.Event) -> None:
        """Until the input has ended and been answered, the output has closed, or `stop` is set."""
        ends = (self._read_input(), self._pipes.closed.wait(), stop.wait())
        waits = [asyncio.create_task(end) for end in ends]
        try:
            for done in (await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED))[0]:
                done.result()
        finally:
            for task, id in self._tasks.items():
                if task.cancel() and task.cancelling() == 1 and id is not None:
                    self._emit(messages.error(id, stopped()))
            for wait in (*waits, *self._batches):
                wait.cancel()
            await asyncio.gather(*waits, *self._tasks, *self._batches, return_exceptions=True)
            await self._changes.close()
            self._pipes.close()
        limits = self._core.config.limits
        seconds = limits.stop_seconds if stop.is_set() else limits.stall_seconds
        await wait_until_set(self._pipes.closed, seconds)

    async def _read_input(self) -> None:
        lines = framing.Lines(self._core.config.limits.request_bytes, self._refuse)
        while chunk := await self._pipes.read():
            for line in lines.feed(chunk):
                if isinstance(line, bytes):
                    await self._receive(line)
                elif line.tail is not None:
                    self._refuse(line)
            await asyncio.sleep(0)
        await self._receive(lines.end())
        self._ending.set()
        self._pending.fail_questions("its input has ended")
        if running := [*self._tasks, *self._batches]:
            await asyncio.wait(running, timeout=self._core.config.limits.drain_seconds)

    def _refuse(self, line: framing.Oversize) -> None:
        id = messages.id_at_ends(line.head, line.tail)
        refusal = messages.error(id, too_large(self._core.config.limits.request_bytes))
        if not self._pending.receive("", refusal) or id is None:  # Unless it answered our question.
            self._emit(refusal)

    async def _receive(self, line: bytes) -> None:
        if not line or line.isspace():
            return
        limits, id = self._core.config.limits, None
        try:
            with self._share() as share:
                message = await read_request(line, limits)
            id = messages.id_of(message)
            wire.require_utf8(line)
            if self._trace:
                self._trace("client ->", self._core.runtime.masker.value(message))
            if type(message) is list:
                await asyncio.sleep(0)  # An initialize on the line before has not started yet.
                self._start_batch(message)
            elif messages.kind(message) != "request" or id is None:
                self._deliver(message)
            elif self._pending.count >= limits.calls_in_flight:
                raise overloaded(f"{limits.calls_in_flight} requests at once")
            else:
                self._start(id, message["method"], message.get("params") or {}, share.size)
        except RpcError as error:
            if id is None and error.status in (413, 503):  # It was not decoded.
                id = messages.id_at_ends(line[:256], line[-256:])
            self._emit(messages.error(id, error))

    def _share(self) -> Share:
        return Share(self._core.runtime.flight, self._caller.who)

    def _deliver(self, message: Json) -> None:
        self._pending.receive("", message)

    def _start(self, id: RequestId, method: str, params: Json, size: int) -> None:
        task = asyncio.create_task(self._respond(id, method, params, size))
        self._tasks[task] = id
        task.add_done_callback(self._tasks.pop)
        self._pending.track_task("", id, task)

    def _start_batch(self, members: list[Any]) -> None:
        if self._session is None:
            raise batches.not_served()
        batch = batches.Batch(members, self._session, self._core.config.limits.calls_in_flight)
        for message in batch.others:
            self._deliver(message)

        def respond(done: asyncio.Future[Any]) -> None:
            self._batches.remove(done)
            if responses := batch.responses(stopped() if done.exception() else None):
                self._emit(responses)

        self._batches.add(running := batch.start(self._pending, self._legacy))
        running.add_done_callback(respond)

    async def _respond(self, id: RequestId, method: str, params: Json, size: int) -> None:
        self._caller = runs.in_session(self._caller, params)
        greeted = self._session is not None or method in ("initialize", "ping")
        limits = self._core.config.limits
        with self._share() as share:
            try:
                await hold_request(size, limits)
                if modern.is_modern(params) or not greeted:
                    result = await self._modern(id, method, params)
                else:
                    result = await self._legacy(method, params)
                self._emit(messages.result(id, result))
                if method == modern.LISTEN:  # On stdio a server must also say so when it ends one.
                    self._emit(messages.notification(legacy.CANCELLED, {"requestId": id}))
            except Exception as error:
                self._emit(messages.error(id, problem_of(error)))
            # A client that does not read must slow its servers down.
            if share.size and (task := asyncio.current_task()):
                self._tasks[task] = None
                await wait_while(lambda: self._pipes.full, limits.stall_seconds)

    async def _modern(self, id: RequestId, method: str, params: Json) -> Json:
        request = modern.request_of(self._caller, method, params, self._emit)
        if method != modern.LISTEN:
            return await modern.answer(self._core, request)
        return await modern.listen(self._core, id, request, self._emit, self._ending.wait)

    async def _legacy(self, method: str, params: Json) -> Json:
        core, size = self._core, self._core.config.limits.session_bytes
        if method == "initialize":
            self._session = dialect.open_session(params, size)
            await self._changes.follow(())
            return await legacy.greet(core, self._caller, self._session)
        if self._session is None:
            return {}  # A ping, which may come before the handshake.
        if method in dialect.AMENDING:
            self._session = dialect.amend_session(self._session, method, params, size)
            await self._changes.follow(self._session.uris)
            return {}
        return await self._forward(self._session, method, params)

    def _forward(self, session: Session, method: str, params: Json) -> Awaitable[Json]:
        core, caller = self._core, self._caller
        return legacy.answer(core, self._pending, caller, session, method, params, self._emit)

    def _emit(self, message: Outgoing) -> None:
        line = wire.encode(message) + b"\n"
        notice = type(message) is dict and "id" not in message and message.get("method")
        # For a slow reader, drop progress, log messages and repeats of the same change.
        if notice and self._pipes.full and (notice in EXPENDABLE or self._pipes.holds(line)):
            return
        if self._trace:
            self._trace("client <-", self._core.runtime.masker.value(message))
        self._pipes.write(line)
