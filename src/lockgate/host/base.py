"""The lower part of the host: enough to know what is approved, and to start it.

`Core` is built on it. They are apart so that `lockgate wrap` can start its server first, and
import the rest meanwhile.
"""

import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import TYPE_CHECKING

from lockgate.host.connections.refusals import Refusals
from lockgate.host.connections.starter import Starter
from lockgate.host.inventory.entry_files import EntryFiles
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.pins.notices import Notices
from lockgate.host.reloading import ConfigFiles
from lockgate.host.runtime import Runtime
from lockgate.protocol.wire import Trace
from lockgate.store import Store

if TYPE_CHECKING:
    from lockgate.addons import Addon


class Base:
    def __init__(
        self, runtime: Runtime, servers: Inventory, files: ConfigFiles, *, serving: bool
    ) -> None:
        self.runtime, self.servers, self.files, self.serving = runtime, servers, files, serving
        self.entry_files = EntryFiles()
        self.notices = Notices(runtime.store, runtime.spawn)
        self.notices.enabled = serving
        self.starter = Starter(runtime)
        self.starter.refused.connect(Refusals(runtime, self.notices).record)
        servers.catalog_changed.connect(self.starter.early.reconcile)

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls,
        files: ConfigFiles,
        *,
        serving: bool = False,
        trace: Trace | None = None,
        agent: str | None = None,
        addons: "Iterable[Addon]" = (),
    ) -> AsyncIterator["Base"]:
        loaded, lock = files.read()
        async with contextlib.AsyncExitStack() as stack:
            store = await Store.of(loaded)
            stack.push_async_callback(store.close)
            runtime = Runtime(loaded, store, trace, addons)
            stack.push_async_callback(runtime.addons.close)  # After the last record is stored.
            base = cls(runtime, Inventory(runtime, lock, agent), files, serving=serving)
            stack.push_async_callback(lambda: runtime.audit.close())
            stack.push_async_callback(lambda: runtime.net.close())
            stack.push_async_callback(lambda: runtime.logins.close())
            stack.push_async_callback(runtime.background.close)
            stack.callback(base.starter.early.stop)
            stack.callback(base.servers.subscribe())
            stack.callback(runtime.users.subscribe())
            await runtime.users.load()
            await base.servers.load()
            base.entry_files.edited(it.declared for it in base.servers.values())  # The baseline.
            yield base
