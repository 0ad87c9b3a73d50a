"""The stdio transport of `lockgate wrap`: one server, with its own protocol version and names."""

import asyncio

from msgspec.structs import replace

from lockgate.config.schema import ConsentMode
from lockgate.gateway import dialect, legacy, modern
from lockgate.gateway.pipes import Pipes
from lockgate.gateway.stdio import StdioServer
from lockgate.host.core import Core
from lockgate.host.inventory.server import Server
from lockgate.model.caller import Caller
from lockgate.protocol import messages, versions
from lockgate.protocol.errors import INTERNAL_ERROR, METHOD_NOT_FOUND, RpcError
from lockgate.protocol.messages import RequestId
from lockgate.protocol.wire import Json, Trace, as_object
from lockgate.upstream.peer import Hello

_INITIALIZED = "notifications/initialized"


class WrapServer(StdioServer):
    def __init__(
        self,
        core: Core,
        server: Server,
        caller: Caller,
        consent: ConsentMode,
        pipes: Pipes,
        trace: Trace | None,
    ) -> None:
        super().__init__(core, caller, pipes, trace)
        self._initialized = asyncio.Event()
        self._early: list[Json] = []  # What the server sent before the client was ready.
        self._mirror = core.mirror(server, consent, self._ask, self._notify)

    async def _modern(self, id: RequestId, method: str, params: Json) -> Json:
        request = modern.request_of(self._caller, method, params, self._emit)
        if self._session is None and (method == "server/discover" or not self._mirror.met):
            info = as_object(params["_meta"].get(versions.CLIENT_INFO_KEY))
            self._mirror.meet(Hello(versions.MODERN, request.capabilities, info))
        result = await super()._modern(id, method, params)
        handshake = self._mirror.handshake
        if method == "server/discover" and handshake and handshake.legacy:
            raise RpcError(METHOD_NOT_FOUND, "Method not found")  # So the client sends initialize.
        return result

    async def _legacy(self, method: str, params: Json) -> Json:
        if method == "initialize":
            return await self._initialize(params)
        if session := self._session:
            handshake = self._mirror.handshake
            verbatim = handshake is not None and handshake.legacy
            self._session = session = replace(session, verbatim=verbatim)
            if verbatim and method == "logging/setLevel":
                return await self._forward(session, method, params)
        return await super()._legacy(method, params)

    async def _initialize(self, params: Json) -> Json:
        session = self._session = dialect.open_session(
            params, self._core.config.limits.session_bytes
        )
        capabilities, info = (as_object(params.get(key)) for key in ("capabilities", "clientInfo"))
        self._mirror.meet(Hello(session.version, capabilities, info))
        greeting = await legacy.greet(self._core, self._caller, session)
        await self._changes.follow(())
        if handshake := self._mirror.handshake:
            greeting["serverInfo"] = handshake.server_info
            if handshake.legacy:
                greeting["protocolVersion"] = handshake.version
                greeting["capabilities"] = handshake.capabilities
                self._session = replace(session, version=handshake.version)
        return greeting

    def _deliver(self, message: Json) -> None:
        method = message.get("method")
        if method == _INITIALIZED:
            self._initialized.set()
            while self._early:
                self._emit(self._early.pop(0))
        elif method in (None, legacy.CANCELLED):
            super()._deliver(message)
        else:
            self._mirror.tell(str(method), message.get("params"))

    async def _ask(self, method: str, params: Json) -> Json:
        await self._initialized.wait()
        try:
            return messages.unwrap(await self._pending.ask("", method, params, self._emit))
        except (ConnectionError, ValueError) as error:
            raise RpcError(INTERNAL_ERROR, f"The client did not answer: {error}") from None

    def _notify(self, method: str, params: Json) -> None:
        message = messages.notification(method, params)
        if self._initialized.is_set():
            self._emit(message)
        elif len(self._early) < self._core.config.limits.stream_backlog:
            self._early.append(message)
