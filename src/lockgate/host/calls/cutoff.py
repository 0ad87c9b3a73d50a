"""What each process does when a user is blocked: end their tasks, sessions and processes."""

import asyncio
import contextlib
from dataclasses import dataclass

from msgspec import Struct, convert

from lockgate.host.connections.pool import Pool
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.runtime import Runtime
from lockgate.model.caller import Caller
from lockgate.protocol.errors import LockgateError, RpcError
from lockgate.protocol.versions import TASKS_EXTENSION
from lockgate.protocol.wire import Json
from lockgate.upstream.call import RequestOptions


class OpenTask(Struct, frozen=True):
    server_key: str
    launch: str | None
    own_id: str
    replica: str  # Whose child process runs it. Empty for a remote server.


@dataclass(eq=False)
class Cutoff:
    runtime: Runtime
    inventory: Inventory
    pool: Pool

    def begin(self, user: str, tasks: list[Json]) -> None:
        self.runtime.spawn(self._run(user, convert(tasks, list[OpenTask])), finish=True)

    async def cancel(self, user: str, tasks: list[OpenTask], *, connect: bool = False) -> None:
        """Over the user's open connections, or with `connect` where there is none."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.runtime.limits.handshake_seconds):
                await asyncio.gather(
                    *(self._cancel(Caller(user=user), it, connect) for it in tasks)
                )

    async def _run(self, user: str, tasks: list[OpenTask]) -> None:
        await self.cancel(user, tasks)
        for pooled in list(self.pool.connections.values()):
            if pooled.slot.user == user:
                self.pool.retire(pooled)
        if self.inventory.exchanges:
            await self.runtime.exchanges.revoke(user)

    async def _cancel(self, caller: Caller, task: OpenTask, connect: bool) -> None:
        server = self.inventory.by_key(task.server_key)
        here = task.replica in ("", self.runtime.store.id)
        if server is None or server.launch != task.launch or not here:
            return
        if (self.pool.running(server, caller) is None) != connect:
            return
        options = RequestOptions(capabilities={"extensions": {TASKS_EXTENSION: {}}})
        with contextlib.suppress(LockgateError, RpcError):  # Nobody can get its result anyway.
            pooled = await self.pool.get(server, caller)
            if server.entry.forward_identity:
                options.identity = await self.runtime.forwarder.token(caller, "", server.located())
            await pooled.connection.request("tasks/cancel", {"taskId": task.own_id}, options)
