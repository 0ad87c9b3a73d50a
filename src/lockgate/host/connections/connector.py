"""Opening a connection to a server, for the pool or for a review."""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lockgate.host.connections import refused_files
from lockgate.host.connections.early import EarlyStart
from lockgate.host.inventory import confinement
from lockgate.host.inventory.server import Server
from lockgate.host.runtime import Runtime
from lockgate.host.signals import Signal
from lockgate.model.code import Tree
from lockgate.model.server import Target
from lockgate.net.firewall import Refused
from lockgate.policy.masking import Masker
from lockgate.protocol.errors import LockgateError, ServerError, TrustError
from lockgate.protocol.wire import Json, Trace
from lockgate.upstream import Connection, Handshaker, Peer, sandbox
from lockgate.upstream.channel import Channel
from lockgate.upstream.egress import Egress
from lockgate.upstream.multiplexer import Multiplexer
from lockgate.upstream.stdio import StdioTransport

if TYPE_CHECKING:
    from lockgate.auth.credentials import Credentials
    from lockgate.host.connections.pooled import PooledConnection


@dataclass(eq=False)
class Connector:
    runtime: Runtime

    def __post_init__(self) -> None:
        self.refused: Signal[[Server, Refused]] = Signal()
        self.early = EarlyStart(self.runtime, self._launch)

    async def connect(
        self,
        server: Server,
        owner: str,
        capabilities: Json,
        tls: tuple[str, ...],
        pooled: "PooledConnection | None" = None,
        peer: Peer | None = None,
        *,
        code: Tree | None,
        legacy: bool = False,
    ) -> Connection:
        """A new connection, whatever the server's trust state."""
        if server.embedded:
            return server.embedded
        first, launch = server.located(), server.launch
        if started := await self.early.take(server) if pooled else None:
            first = started.channel.target
        else:
            first = await self._to_run(server, first, code)

        def target() -> Target:
            # Use rotated secrets only if the destination is unchanged.
            return server.target if server.target and server.launch == launch else first

        same = server.pin is not None and server.pin.launch == launch
        handshaker = Handshaker(
            first,
            net=self.runtime.net,
            credentials=self._credentials(target, owner),
            limits=self.runtime.config.limits,
            capabilities=capabilities,
            known=server.handshake if same else None,
            pins=tls,
            written=first.declared.may_be_private,
            trace=self._trace(server, first),
            peer=server.peer if pooled else peer,
            prefer_legacy=legacy,
            egress=started.channel.egress if started else self._egress(server, first),
            started=started,
        )
        if pooled:
            pooled.egress, pooled.confined = handshaker.egress, first.permissions is not None
        try:
            return await Connection.open(handshaker, pooled)
        except ServerError as error:
            if first.permissions is not None and error.code == "server_exited":
                note = await refused_files.of_error(server, error.message, [])
                error.remedy = " ".join(filter(None, (note, error.remedy)))
            raise

    async def _to_run(self, server: Server, target: Target, code: Tree | None) -> Target:
        """With its locked copy, which has just been checked, and its sandbox."""
        if code:
            installer = self.runtime.installer
            target = await installer.locked(target, code, self.runtime.limits.install_seconds)
            from_lock = server.pin is not None and not server.pin.approved_at
            installer.copies.hold(code.digest, self.runtime.config.lock_file if from_lock else None)
        if target.copy or target.permissions is not None:
            target = await asyncio.to_thread(confinement.applied, server, target)
        return target

    async def _launch(self, server: Server) -> Multiplexer:
        if server.pin and server.pin.permissions is not None:
            # The trial of the sandbox mostly waits, so the copy is checked meanwhile.
            self.runtime.spawn(asyncio.to_thread(sandbox.problem))
        target = await self._to_run(server, server.located(), server.code)
        channel = Channel(target, self.runtime.limits, self._trace(server, target))
        channel.egress, mux = self._egress(server, target), Multiplexer(channel)
        channel.transport = await StdioTransport.start(mux)
        return mux

    def _egress(self, server: Server, target: Target) -> Egress | None:
        if (given := target.permissions) is None or isinstance(given.network, bool):
            return None
        # A host's name is kept in lower case, and so is a secret in it.
        runtime, own = self.runtime, Masker(secret.lower() for secret in target.secrets)
        return Egress(
            server.name,
            runtime.net,
            lambda: server.permissions.network,
            functools.partial(self.refused.emit, server),
            lambda host: runtime.masker.text(own.text(host)),
        )

    def _credentials(self, target: Callable[[], Target], owner: str) -> "Credentials":
        runtime, mask = self.runtime, self.runtime.masker.result_mask
        if target().entry.exchanges_tokens:
            return runtime.exchanges.credentials(target, owner, mask)
        return runtime.logins.credentials(target, owner, mask)

    def with_context(self, error: LockgateError, server: Server) -> LockgateError:
        """Give a connection error its stage and endpoint, and mask its secrets."""
        error.stage = error.stage or ("verify" if isinstance(error, TrustError) else "handshake")
        error.endpoint = error.endpoint or server.endpoint
        # The host's masker does not know the secrets of a server that is still under review.
        for masker in (self.runtime.masker, Masker(server.target.secrets if server.target else ())):
            error.endpoint, error.message = masker.text(error.endpoint), masker.text(error.message)
        if isinstance(error, ServerError):
            error.never_ran()
        return error

    def _trace(self, server: Server, target: Target) -> Trace | None:
        if not self.runtime.trace:
            return None
        return functools.partial(self._traced, server.name, Masker(target.secrets))

    def _traced(self, server: str, own: Masker, direction: str, message: Json) -> None:
        if trace := self.runtime.trace:
            trace(f"{server} {direction}", self.runtime.masker.value(own.value(message)))
