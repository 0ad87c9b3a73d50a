"""Opening a connection to a server, for the pool or for a review."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lockgate.host.connections import refused_files
from lockgate.host.connections.starter import Starter
from lockgate.host.inventory.server import Server
from lockgate.host.runtime import Runtime
from lockgate.model.code import Tree
from lockgate.model.server import Target
from lockgate.policy.masking import Masker
from lockgate.protocol.errors import LockgateError, ServerError, TrustError
from lockgate.protocol.wire import Json
from lockgate.upstream.connection import Connection
from lockgate.upstream.handshake import Handshaker
from lockgate.upstream.peer import Peer

if TYPE_CHECKING:
    from lockgate.auth.credentials import Credentials
    from lockgate.host.connections.pooled import PooledConnection


@dataclass(eq=False)
class Connector:
    runtime: Runtime
    starter: Starter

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
        if started := await self.starter.early.take(server) if pooled else None:
            first = started.channel.target
        else:
            first = await self.starter.to_run(server, first, code)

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
            trace=self.starter.trace(server, first),
            peer=server.peer if pooled else peer,
            prefer_legacy=legacy,
            egress=started.channel.egress if started else self.starter.egress(server, first),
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
