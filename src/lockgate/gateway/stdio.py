"""The stdio door: one client of either era, one message to a line.

Nothing but messages reaches the output. When the input ends, the requests under way get
`drain_seconds` to finish, so that a pipe of requests gets all its answers.
"""

import asyncio
import codecs
import contextlib
import io
import os
import queue
import re
import threading

from lockgate.gateway import dialect, legacy, modern
from lockgate.gateway.common import (
    EXPENDABLE,
    Trace,
    overloaded,
    problem_of,
    stopped,
    too_large,
)
from lockgate.gateway.dialect import Session
from lockgate.host.core import Core
from lockgate.model.caller import Caller
from lockgate.protocol import framing, messages, wire
from lockgate.protocol.errors import RpcError
from lockgate.protocol.messages import RequestId
from lockgate.protocol.wire import Json

# The id of a message too long to parse. Clients put it at one end or the other.
_OTHER = rb'"(?:jsonrpc|method)"\s*:\s*"[^"\\]*"\s*'
_ID = rb'"id"\s*:\s*(0|-?[1-9][0-9]*|"[ !#-\[\]-~]*")\s*'
_ID_FIRST = re.compile(rb"\s*\{\s*(?:%s,\s*)*%s," % (_OTHER, _ID))
_ID_LAST = re.compile(rb"%s(?:,\s*%s)*\}\s*\Z" % (_ID, _OTHER))


class Pipes:
    """Two descriptors. Threads serve a pipe, a file and a terminal alike, on every system."""

    def __init__(self, source: int, sink: int, backlog: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._backlog = backlog
        self._chunks: asyncio.Queue[bytes] = asyncio.Queue()
        self._room = threading.Semaphore(2)  # Chunks that may be read ahead.
        self._outbox: queue.Queue[bytes | None] = queue.Queue()
        self.closed = asyncio.Event()  # Everything has been written, or nobody reads any more.
        threading.Thread(target=self._read, args=(source,), daemon=True).start()
        threading.Thread(target=self._write, args=(sink,), daemon=True).start()

    @property
    def full(self) -> bool:
        return self._outbox.qsize() >= self._backlog

    async def read(self) -> bytes:
        chunk = await self._chunks.get()
        self._room.release()
        return chunk

    def write(self, data: bytes) -> None:
        self._outbox.put(data)

    def close(self) -> None:
        self._outbox.put(None)

    def _read(self, source: int) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            with contextlib.suppress(OSError):
                while self._room.acquire() and (chunk := os.read(source, 256 * 1024)):
                    self._loop.call_soon_threadsafe(self._chunks.put_nowait, chunk)
                    if self.full:  # A client that reads no answers gets no more requests read.
                        self._outbox.join()
            self._loop.call_soon_threadsafe(self._chunks.put_nowait, b"")

    def _write(self, sink: int) -> None:
        with contextlib.suppress(OSError), io.BufferedWriter(io.FileIO(sink, "w")) as output:
            while data := self._outbox.get():
                output.write(data)
                output.flush()
                self._outbox.task_done()
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.closed.set)


class Door:
    def __init__(self, core: Core, caller: Caller, pipes: Pipes, trace: Trace | None) -> None:
        self._core = core
        self._caller = caller
        self._pipes = pipes
        self._trace = trace
        self._session: Session | None = None
        self._pending = legacy.Pending()
        self._changes = legacy.Changes(core, caller, self._emit)
        self._tasks: dict[asyncio.Task[None], RequestId] = {}
        self._ending = asyncio.Event()
        self._overflow: set[bytes] = set()  # Changes told to a slow reader. Once is enough.

    async def serve(self, stop: asyncio.Event) -> None:
        """Until the input has ended and been answered, the output has closed, or `stop` is set."""
        ends = (self._converse(), self._pipes.closed.wait(), stop.wait())
        waits = [asyncio.create_task(end) for end in ends]
        try:
            for done in (await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED))[0]:
                done.result()
        finally:
            for task, id in self._tasks.items():
                if task.cancel() and task.cancelling() == 1:
                    self._emit(messages.error(id, stopped()))
            for wait in waits:
                wait.cancel()
            await asyncio.gather(*waits, *self._tasks, return_exceptions=True)
            await self._changes.close()
            self._pipes.close()
        with contextlib.suppress(TimeoutError):
            limits = self._core.config.limits
            async with asyncio.timeout(
                limits.stop_seconds if stop.is_set() else limits.stall_seconds
            ):
                await self._pipes.closed.wait()

    async def _converse(self) -> None:
        lines = framing.Lines(self._core.config.limits.request_bytes, self._refuse)
        while chunk := await self._pipes.read():
            for line in lines.feed(chunk):
                if isinstance(line, bytes):
                    self._receive(line)
                elif line.tail is not None:
                    self._refuse(line)
            await asyncio.sleep(0)
        self._receive(lines.end())
        self._ending.set()
        self._pending.give_up_questions()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=self._core.config.limits.drain_seconds)

    def _refuse(self, line: framing.Oversize) -> None:
        found = _ID_FIRST.match(line.head) or _ID_LAST.search(line.tail or b"")
        id = wire.loads(found[1], 1) if found else None
        refusal = messages.error(id, too_large(self._core.config.limits.request_bytes))
        if not self._pending.hear("", refusal) or id is None:  # Unless it answered our question.
            self._emit(refusal)

    def _receive(self, line: bytes) -> None:
        if not line or line.isspace():
            return
        limits, id = self._core.config.limits, None
        try:
            message = wire.loads(line.removeprefix(codecs.BOM_UTF8), limits.json_depth)
            id = messages.id_of(message)
            if self._trace:
                self._trace("client ->", self._core.masker.value(message))
            if messages.kind(message) != "request" or id is None:
                self._pending.hear("", message)
            elif len(self._tasks) >= limits.calls_in_flight:
                raise overloaded(f"{limits.calls_in_flight} requests at once")
            else:
                self._start(id, message["method"], message.get("params") or {})
        except RpcError as error:
            self._emit(messages.error(id, error))

    def _start(self, id: RequestId, method: str, params: Json) -> None:
        task = asyncio.create_task(self._respond(id, method, params))
        self._tasks[task] = id
        # Registered now, since its cancellation may be the very next line.
        forget = self._pending.track("", id, task.cancel)

        def done(_: object) -> None:
            del self._tasks[task]
            forget()

        task.add_done_callback(done)

    async def _respond(self, id: RequestId, method: str, params: Json) -> None:
        greeted = self._session is not None or method in ("initialize", "ping")
        try:
            if modern.is_modern(params) or not greeted:
                result = await self._modern(id, method, params)
            else:
                result = await self._legacy(method, params)
            self._emit(messages.result(id, result))
        except Exception as error:
            self._emit(messages.error(id, problem_of(error)))

    async def _modern(self, id: RequestId, method: str, params: Json) -> Json:
        request = modern.request_of(self._caller, method, params, self._emit)
        if method != modern.LISTEN:
            return modern.signed(await self._core.handle(request))
        until = self._ending.wait
        return modern.signed(await modern.listen(self._core, id, request, self._emit, until))

    async def _legacy(self, method: str, params: Json) -> Json:
        core, size = self._core, self._core.config.limits.session_bytes
        if method == "initialize":
            self._session = dialect.opened(params, size)
            await self._changes.follow(())
            return await legacy.greet(core, self._caller, self._session)
        if self._session is None:
            return {}  # A ping, which may come before the handshake.
        if method in dialect.AMENDING:
            self._session = dialect.amended(self._session, method, params, size)
            await self._changes.follow(self._session.uris)
            return {}
        return await legacy.answer(
            core, self._pending, self._caller, self._session, method, params, self._emit
        )

    def _emit(self, message: Json) -> None:
        line = wire.dumps(message) + b"\n"
        if not self._pipes.full:
            self._overflow.clear()
        elif "id" not in message:
            if message["method"] in EXPENDABLE or line in self._overflow:
                return
            self._overflow.add(line)
        if self._trace:
            self._trace("client <-", self._core.masker.value(message))
        self._pipes.write(line)
