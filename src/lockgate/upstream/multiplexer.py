"""The calls in flight on one connection: how each begins and ends.

- Ids and progress tokens are created here and never reused, so callers cannot collide.
- A call finishes once. Whatever arrives for it afterwards is dropped.
- A call that its caller abandons, or that passes its deadline, is cancelled at the server.
"""

import asyncio
import itertools
import math
from collections.abc import Callable

from lockgate.net import flight
from lockgate.net.polling import wait_while
from lockgate.protocol import messages
from lockgate.protocol.errors import LockgateError, ServerError
from lockgate.protocol.wire import Json
from lockgate.upstream.call import Call, Outcome, RequestOptions
from lockgate.upstream.channel import Channel
from lockgate.upstream.clock import Clock
from lockgate.upstream.inbox import Inbox
from lockgate.upstream.questions import ASKING, InputRequests

_HANDSHAKE = ("server/discover", "initialize")  # Never cancelled: the era is not yet known.


class Multiplexer:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._clock = Clock(channel, self.abandon)
        self.questions = InputRequests(channel, self._clock, self.abandon)
        self._inbox = Inbox(channel, self.questions, self.finish)
        self.receive = self._inbox.receive
        self.on_end: Callable[[], None] | None = None
        self._ids = itertools.count(1)
        self._without_room = 0  # Calls whose answers have come, and wait for room.

    def begin(
        self,
        method: str,
        params: Json,
        options: RequestOptions,
        seconds: float = math.inf,
        idle_seconds: float = math.inf,
    ) -> Call:
        if self.channel.ended:
            raise self._copy(self.channel.ended).never_ran()
        call = Call(next(self._ids), method, params, options, seconds, idle_seconds)
        self.channel.calls[call.id] = call
        self._clock.start(call, seconds)
        return call

    async def run(self, call: Call, *, send: bool = True) -> Json:
        """The call's result, which is `input_required` if a legacy server's question parks it."""
        channel = self.channel
        if call.options.caller:  # Lockgate's own requests serve everyone, and are not counted.
            call.share = flight.current()
        try:
            if send and call.outcome is None:
                message = messages.request(call.id, call.method, call.params)
                share, encode = call.share, channel.encode
                body = await share.work(encode, message) if share.size else encode(message)
                if call.outcome is None:
                    await channel.transport.send(call, body)
            while call.outcome is None and not call.questions:
                call.waiter = channel.loop.create_future()
                await call.waiter
        except BaseException:
            self.abandon(call, channel.error("cancelled", "The caller cancelled the request"))
            raise
        if call.outcome is None:
            return self.questions.park(call)
        if isinstance(call.outcome, LockgateError):
            raise channel.with_context(call.outcome)
        if isinstance(call.outcome, bytes):
            call.outcome = await self._read(call, call.outcome)
        try:
            result = messages.unwrap(call.outcome)
        except ValueError as problem:
            raise channel.malformed(str(problem)) from None
        if channel.legacy or type(result.get("resultType")) is not str:
            result["resultType"] = "complete"
        elif result["resultType"] == "input_required" and call.method not in ASKING:
            raise channel.malformed(f"{call.method} may not ask for input")
        return result

    async def hold(self, call: Call, size: int) -> None:
        """Wait until there is room for this much of a call's answer."""

        def in_the_way() -> bool:
            shares = (it.share for it in self.channel.calls.values())
            return any(it.flight and it.user != call.share.user for it in shares)

        one_stream = self.channel.transport.name != "http"
        try:
            await call.share.hold(call, size, in_the_way if one_stream else None)
        except flight.NoRoom:
            raise self.channel.error(
                "no_room_for_result",
                "The server answered, but other large messages left no room for its result"
                f" within the limit of {self.channel.limits.bytes_in_flight} bytes",
                "Make fewer large calls at once, or raise bytes_in_flight under [limits].",
            ) from None

    async def _read(self, call: Call, data: bytes) -> Json:
        work, trace = call.share.work, self.channel.trace
        if call.options.keep_raw and not trace:
            await self._hold_arrived(call, len(data))
            if message := await work(self._inbox.read, call, data, True):
                return message
        await self._hold_arrived(call, flight.decoded_size(data))
        message = await work(self._inbox.read, call, data, False)
        assert message
        if trace:
            trace("<-", message)
        return message

    async def _hold_arrived(self, call: Call, size: int) -> None:
        transport = self.channel.transport
        self._without_room += 1
        transport.pause(True)
        try:
            await self.hold(call, size)
        finally:
            self._without_room -= 1
            transport.pause(bool(self._without_room))

    def finish(self, call: Call, outcome: Outcome) -> None:
        if self.channel.calls.pop(call.id, None) is None:
            return
        call.outcome = outcome
        if call.reader is not None and call.reader is not asyncio.current_task(self.channel.loop):
            call.interrupted = call.reader.cancel()
        if call.parked_at is None:
            if call.questions:
                self.questions.pass_on(call)
            call.wake()

    def abandon(self, call: Call, why: ServerError) -> None:
        # Modern HTTP has no such notification: closing the response is the signal.
        notify = self.channel.legacy or self.channel.transport.name != "http"
        if notify and call.outcome is None and call.method not in _HANDSHAKE:
            params = {"requestId": call.id, "reason": why.message.partition("\n")[0]}
            self.channel.post(messages.notification("notifications/cancelled", params))
        self.questions.abandoned(call)
        self.finish(call, why)

    def end(self, why: ServerError, *, linger: bool = False) -> None:
        """Mark the connection unusable. With `linger`, calls in flight still wait for answers."""
        channel = self.channel
        first, channel.ended = channel.ended is None, channel.ended or why
        if not linger:
            for call in list(channel.calls.values()):
                self.finish(call, self._copy(why))
        if first and self.on_end:
            self.on_end()

    async def close(self) -> None:
        channel = self.channel
        why = channel.error("disconnected", "The connection to the server was closed")
        if channel.ended:  # Each call that an expired session rejects must learn that it never ran.
            await wait_while(lambda: channel.calls, channel.limits.handshake_seconds)
        for call in list(channel.calls.values()):
            self.abandon(call, self._copy(why))
        self.end(why)
        self._clock.stop()
        self.questions.close()
        await channel.close()

    def _copy(self, why: ServerError) -> ServerError:
        """Each call gets an error of its own, since its caller may mark it."""
        return self.channel.error(why.code, why.message, why.remedy).disconnected()
