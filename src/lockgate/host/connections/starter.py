"""Starting a local server: its locked copy, its sandbox and its process."""

import asyncio
import contextlib
import functools
from dataclasses import dataclass

from lockgate.host.connections.early import EarlyStart
from lockgate.host.inventory import confinement
from lockgate.host.inventory.server import Server
from lockgate.host.runtime import Runtime
from lockgate.host.signals import Signal
from lockgate.model.code import Tree
from lockgate.model.server import Target
from lockgate.net.firewall import Refused
from lockgate.policy.masking import Masker
from lockgate.protocol.wire import Json, Trace
from lockgate.upstream import egress, sandbox
from lockgate.upstream.channel import Channel
from lockgate.upstream.egress import Egress
from lockgate.upstream.egress.launching import Launcher
from lockgate.upstream.multiplexer import Multiplexer
from lockgate.upstream.stdio import StdioTransport


@dataclass(eq=False)
class Starter:
    runtime: Runtime

    def __post_init__(self) -> None:
        self.refused: Signal[[Server, Refused]] = Signal()
        self.early = EarlyStart(self.runtime, self._launch)

    async def to_run(self, server: Server, target: Target, code: Tree | None) -> Target:
        """With its locked copy, which has just been checked, and its sandbox."""
        if code:
            installer = self.runtime.installer
            target = await installer.locked(target, code, self.runtime.limits.install_seconds)
            from_lock = server.pin is not None and not server.pin.approved_at
            installer.copies.hold(code.digest, self.runtime.config.lock_file if from_lock else None)
        if target.copy or target.permissions is not None:
            target = await asyncio.to_thread(confinement.applied, server, target)
        return target

    def egress(self, server: Server, target: Target) -> Egress | None:
        if (given := target.permissions) is None or isinstance(given.network, bool):
            return None
        # A host's name is kept in lower case, and so is a secret in it.
        runtime, own = self.runtime, Masker(secret.lower() for secret in target.secrets)
        return Egress(
            server.name,
            lambda: runtime.net,
            lambda: server.permissions.network,
            functools.partial(self.refused.emit, server),
            lambda host: runtime.masker.text(own.text(host)),
        )

    def trace(self, server: Server, target: Target) -> Trace | None:
        if not self.runtime.trace:
            return None
        return functools.partial(self._traced, server.name, Masker(target.secrets))

    def _traced(self, server: str, own: Masker, direction: str, message: Json) -> None:
        if trace := self.runtime.trace:
            trace(f"{server} {direction}", self.runtime.masker.value(own.value(message)))

    async def _launch(self, server: Server) -> Multiplexer:
        with contextlib.ExitStack() as stack:
            launcher = None
            if server.pin and server.pin.permissions is not None:
                # These two are other processes, so the copy is checked meanwhile.
                self.runtime.spawn(asyncio.to_thread(sandbox.problem))
                if not (isinstance(server.permissions.network, bool) or egress.unavailable()):
                    with contextlib.suppress(OSError):  # The start tries again, and says why.
                        launcher = stack.enter_context(contextlib.closing(await Launcher.start()))
            target = await self.to_run(server, server.located(), server.code)
            channel = Channel(target, self.runtime.limits, self.trace(server, target))
            channel.egress, mux = self.egress(server, target), Multiplexer(channel)
            channel.transport = await StdioTransport.start(mux, launcher)
            return mux
