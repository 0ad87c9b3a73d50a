"""Reaching a server, and finding out which transport and version it speaks.

1. Probe with `server/discover`. Only a recognised modern answer means modern.
2. On any other answer, or none in time, send `initialize`. A late answer to the probe still counts.
3. A child that exits on the probe is started once more, and sent `initialize` alone.
4. A URL that refuses both as Streamable HTTP is tried as HTTP+SSE.

For a legacy client `initialize` goes first, since a server of both eras may do more in that one.
A remembered era or transport is tried first, and forgotten if it fails. If legacy was chosen after
no answer or a server error, it is tentative. No common version is an error, never a downgrade.
"""

import asyncio
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from lockgate.config.limits import Limits
from lockgate.model.server import Handshake, Target
from lockgate.protocol import errors, messages, versions, wire
from lockgate.protocol.errors import LockgateError, RpcError, ServerError
from lockgate.protocol.identity import IMPLEMENTATION
from lockgate.protocol.versions import MODERN
from lockgate.protocol.wire import Json, Trace, as_object
from lockgate.upstream.call import RequestOptions
from lockgate.upstream.channel import Channel
from lockgate.upstream.egress import Egress
from lockgate.upstream.multiplexer import Multiplexer
from lockgate.upstream.peer import Peer
from lockgate.upstream.remote import Throttled
from lockgate.upstream.stdio import StdioTransport

if TYPE_CHECKING:
    from lockgate.auth.credentials import Credentials
    from lockgate.net.client import Client, Net

_MODERN_REFUSALS = (errors.HEADER_MISMATCH, errors.MISSING_CAPABILITY)
_WRONG_TRANSPORT = (400, 404, 405)
# The server was reached and did not understand, so something else is worth trying.
_MISUNDERSTOOD = ("http_error", "bad_response", "handshake_refused", "server_exited")
_OTHER_ERA = (*_MISUNDERSTOOD, "no_common_version")


def client_info(peer: Peer | None) -> Json:
    return (peer.hello.info if peer else None) or IMPLEMENTATION


def modern_meta(capabilities: Json, peer: Peer | None = None) -> Json:
    return {
        versions.VERSION_KEY: MODERN,
        versions.CLIENT_INFO_KEY: client_info(peer),
        versions.CAPABILITIES_KEY: capabilities,
    }


class _Attempt:
    """One opening request, running beside another."""

    def __init__(self, mux: Multiplexer, method: str, params: Json, seconds: float) -> None:
        self.call = mux.begin(method, params, RequestOptions(), seconds)
        self.result: Json = {}
        self.error: RpcError | LockgateError | None = None
        self.task = mux.channel.spawn(self._run(mux))

    async def _run(self, mux: Multiplexer) -> None:
        try:
            self.result = await mux.run(self.call)
        except (RpcError, LockgateError) as error:
            self.error = error

    @property
    def offered(self) -> list[Any] | None:
        """The server's versions, if it answered as only a modern server does."""
        if isinstance(self.error, RpcError) and self.error.code == errors.UNSUPPORTED_VERSION:
            return self.supported
        return found if type(found := self.result.get("supportedVersions")) is list else None

    @property
    def supported(self) -> list[Any] | None:
        """The versions that it names in a refusal, as servers of either era do."""
        data = self.error.data if isinstance(self.error, RpcError) else None
        found = as_object(data).get("supported")
        return found if type(found) is list else None

    @property
    def inconclusive(self) -> bool:
        status, error = self.call.status, self.error
        broken = isinstance(error, ServerError) and error.code == "disconnected"
        return not self.task.done() or broken or status >= 500 or status == 408


@dataclass
class Handshaker:
    target: Target
    net: "Net"
    credentials: "Credentials"
    limits: Limits
    capabilities: Json
    known: Handshake | None = None  # The last handshake.
    pins: tuple[str, ...] = ()
    written: bool = True
    trace: Trace | None = None
    peer: Peer | None = None
    prefer_legacy: bool = False  # For a server of both eras.
    egress: Egress | None = None
    started: Multiplexer | None = None  # A child that runs already, and has been sent nothing.

    _channel: Channel = field(init=False)
    _mux: Multiplexer = field(init=False)
    _connected: bool = field(init=False, default=False)
    _deadline: float = field(init=False)
    _attempts: list[_Attempt] = field(init=False, default_factory=list)

    async def connect(self) -> tuple[Multiplexer, Handshake]:
        if self.target.roots:
            self.capabilities = {**self.capabilities, "roots": {}}
        try:
            return await self._find_transport()
        except ServerError as error:
            self._channel.with_context(error.never_ran())
            raise

    async def _find_transport(self) -> tuple[Multiplexer, Handshake]:
        transport = "stdio" if self.target.command else self.target.entry.transport
        if transport != "auto":
            return await self._try_transport(transport)
        remembered = self.known is not None and self.known.transport == "sse"
        try:
            return await self._try_transport("sse" if remembered else "http")
        except ServerError as first:
            status = self._attempts[-1].call.status if self._attempts else 0
            if first.code not in _MISUNDERSTOOD or not (remembered or status in _WRONG_TRANSPORT):
                raise
            self.known = None
            try:
                return await self._try_transport("http" if remembered else "sse")
            except ServerError as second:
                if remembered or second.code not in (*_MISUNDERSTOOD, "timeout", "disconnected"):
                    raise
                first.message += f". As HTTP+SSE: {second.message}"
                raise first from None

    async def _try_transport(self, transport: str) -> tuple[Multiplexer, Handshake]:
        await self._connect(transport)
        try:
            handshake = await self._negotiate()
        except BaseException:
            await asyncio.shield(self._close())
            raise
        for attempt in self._attempts:
            attempt.task.cancel()
        return self._mux, handshake

    async def _connect(self, transport: str) -> None:
        started, self.started = self.started, None
        if started and started.channel.ended:
            await asyncio.shield(started.close())
            started = None
        mux = started or Multiplexer(Channel(self.target, self.limits, self.trace, self.peer))
        self._mux, self._channel = mux, (channel := mux.channel)
        # Any start of a program may be slow, and an editor has a timeout of its own.
        patient = self.peer is not None or transport == "stdio"
        seconds = self.limits.first_start_seconds if patient else self.limits.handshake_seconds
        self._deadline, self._attempts = channel.loop.time() + seconds, []
        if started:
            cast(StdioTransport, channel.transport).introduce(self.peer)
        elif transport == "stdio":
            channel.egress = self.egress
            channel.transport = await StdioTransport.start(mux)
        elif transport == "http":
            from lockgate.upstream.http import HttpTransport

            channel.transport = HttpTransport(mux, self._client(), self.credentials)
        else:
            from lockgate.upstream.sse import SseTransport

            channel.transport = sse = SseTransport(mux, self._client(), self.credentials)
            await sse.open(seconds)
        self._connected = True

    def _client(self) -> "Client":
        return self.net.client(
            self.target.url,
            ca_file=self.target.ca_file,
            certificate=self.target.certificate,
            allow_http=self.target.entry.allow_http,
            written=self.written,
            pins=self.pins,
        )

    async def _close(self) -> None:
        for attempt in self._attempts:
            attempt.task.cancel()
        if self._connected:
            self._connected = False
            await self._mux.close()

    async def _reconnect(self) -> None:
        await self._close()
        await self._connect(self._channel.transport.name)

    async def _negotiate(self) -> Handshake:
        entry, known = self.target.entry, self.known
        if entry.era == "legacy" or self._channel.transport.name == "sse":
            return await self._legacy(self._initialize())
        if entry.era == "modern" or entry.min_version == MODERN:
            return await self._modern(self._discover())
        remembered = known is not None and known.legacy and not known.tentative
        if self.peer.hello.legacy if self.peer else remembered or self.prefer_legacy:
            opening = self._initialize()
            try:
                return await self._legacy(opening)
            except ServerError as error:
                if isinstance(error, Throttled) or error.code not in _OTHER_ERA:
                    raise
                if opening.offered is None:  # Otherwise it is modern, and needs no new connection.
                    await self._reconnect()
        return await self._probe()

    async def _probe(self) -> Handshake:
        probe, patience = self._discover(), self.limits.probe_seconds
        if self._channel.transport.name == "http" or (self.known and not self.known.legacy):
            patience = max(
                patience, self._seconds_left() / 2
            )  # Here no answer most likely means that it is slow.
        await asyncio.wait([probe.task], timeout=patience)
        fallback = None
        if not probe.task.done() and not self._channel.ended:
            fallback = self._initialize()
            await asyncio.wait([probe.task, fallback.task], return_when=asyncio.FIRST_COMPLETED)
            if fallback.offered is not None:
                await asyncio.wait([probe.task])
        error = probe.error
        if probe.offered is not None or (
            isinstance(error, RpcError) and error.code in _MODERN_REFUSALS
        ):
            if fallback:
                await asyncio.wait([fallback.task], timeout=self.limits.probe_seconds)
                if fallback.result:  # A server of both eras may now stay in the old era.
                    await self._reconnect()
                    probe = self._discover()
            return await self._modern(probe)
        understood = isinstance(error, LockgateError) and error.code not in _MISUNDERSTOOD
        if error and (isinstance(error, Throttled) or (understood and not probe.inconclusive)):
            raise error
        try:
            return await self._legacy(fallback or self._initialize(), probe.inconclusive)
        except ServerError as error:
            if error.code != "server_exited":
                raise
        await self._reconnect()
        return await self._legacy(self._initialize())

    async def _modern(self, probe: _Attempt) -> Handshake:
        await probe.task
        if probe.error and MODERN in (probe.offered or ()):  # It names the version that it refused.
            probe = self._discover()
            await probe.task
        if (offered := probe.offered) is None:
            raise self._refusal(probe)
        version = self._common(offered)
        if version != MODERN:
            return await self._legacy(self._initialize(version))
        if probe.error:
            raise self._refusal(probe)
        self._channel.agree(MODERN)
        info = as_object(probe.result.get("_meta")).get(versions.SERVER_INFO_KEY)
        supported = tuple(name for name in offered if type(name) is str)
        return self._handshake(probe.result, info, supported=supported)

    async def _legacy(self, opening: _Attempt, tentative: bool = False) -> Handshake:
        await opening.task
        if (supported := opening.supported) is not None:
            wanted = self._common([it for it in supported if it in versions.LEGACY] or supported)
            if wanted not in (MODERN, opening.call.params["protocolVersion"]):
                opening = self._initialize(wanted)
                await opening.task
        channel, result = self._channel, opening.result
        if opening.error or type(version := result.get("protocolVersion")) is not str:
            raise self._refusal(opening)
        channel.agree(self._common([version] if version != MODERN else []))
        try:
            async with asyncio.timeout(self._seconds_left()):
                await channel.tell(messages.notification("notifications/initialized"))
        except TimeoutError:
            raise channel.error("timeout", "The server did not finish the handshake") from None
        return self._handshake(result, result.get("serverInfo"), tentative=tentative)

    def _discover(self) -> _Attempt:
        return self._attempt(
            "server/discover", {"_meta": modern_meta(self.capabilities, self.peer)}
        )

    def _initialize(self, version: str | None = None) -> _Attempt:
        hello = self.peer.hello if self.peer else None
        version = version or (hello.version if hello and hello.legacy else versions.LEGACY[0])
        params = {"capabilities": self.capabilities, "clientInfo": client_info(self.peer)}
        return self._attempt("initialize", {"protocolVersion": version, **params})

    def _attempt(self, method: str, params: Json) -> _Attempt:
        self._attempts.append(_Attempt(self._mux, method, params, self._seconds_left()))
        return self._attempts[-1]

    def _seconds_left(self) -> float:
        return max(self._deadline - self._channel.loop.time(), 0.001)

    def _common(self, offered: list[Any]) -> str:
        entry = self.target.entry
        minimum = MODERN if entry.era == "modern" else entry.min_version
        ours = versions.LEGACY if entry.era == "legacy" else versions.ALL
        accepted = [version for version in ours if version >= minimum]  # Newest first.
        if version := next((it for it in accepted if it in offered), None):
            return version
        raise self._channel.error(
            "no_common_version",
            f"The server speaks {self._channel.excerpt(wire.dumps(offered))},"
            f" and Lockgate accepts {wire.text(accepted)}",
            "Update the server or Lockgate, or change the entry's era or min_version.",
        )

    def _refusal(self, attempt: _Attempt) -> LockgateError:
        channel, error, method = self._channel, attempt.error, attempt.call.method
        if isinstance(error, LockgateError):
            return error
        if error is None:
            return channel.malformed(f"its answer to {method} names no protocol version")
        said = channel.excerpt(error.message.encode(errors="replace"))
        message = f"The server refused {method} with {error.code}: {said}"
        remedy = ""
        if self.target.entry.era != "auto" or self.target.entry.min_version == MODERN:
            remedy = "If it is of the other era, take era and min_version out of its entry."
        return channel.error("handshake_refused", message + channel.transport.stderr_tail(), remedy)

    def _handshake(
        self, result: Json, info: Any, *, supported: tuple[str, ...] = (), tentative: bool = False
    ) -> Handshake:
        instructions = result.get("instructions")
        assert self._channel.version
        return Handshake(
            version=self._channel.version,
            transport=self._channel.transport.name,
            capabilities=as_object(result.get("capabilities")),
            server_info=as_object(info),
            instructions=instructions if type(instructions) is str else None,
            supported_versions=supported,
            tentative=tentative,
        )
