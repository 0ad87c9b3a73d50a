"""Tools that live in this very process. The program's own code needs no approval, but its calls
take the same path as any server's."""

from collections.abc import Awaitable, Callable
from typing import cast

from lockgate.host.inventory.inventory import Inventory
from lockgate.host.inventory.server import Server
from lockgate.model.entry import Entry
from lockgate.model.pin import Approved, Pin
from lockgate.model.server import Declared, Handshake, Target
from lockgate.protocol.versions import MODERN
from lockgate.protocol.wire import Json
from lockgate.trust import definitions, state
from lockgate.upstream.call import RequestOptions
from lockgate.upstream.connection import Connection, Listing

Function = Callable[[str, Json], Awaitable[Json]]  # From a tool's name and arguments to its result.


class _Functions:
    """As much of a Connection as a server with nothing but tools needs."""

    handshake = Handshake(version=MODERN, transport="stdio", capabilities={"tools": {}})
    chain = ()
    alive = True
    busy = False

    def __init__(self, tools: list[Json], call: Function) -> None:
        self._tools = tools
        self._call = call

    async def list_all(self, method: str) -> Listing:
        return Listing(self._tools if method == "tools/list" else [], None, True)

    async def request(
        self, method: str, params: Json, exchange: RequestOptions | None = None
    ) -> Json:
        result = await self._call(params["name"], params.get("arguments") or {})
        return {"resultType": "complete", **result}

    async def close(self) -> None:
        """There is nothing to end."""


async def attach(
    inventory: Inventory, name: str, entry: Entry, tools: list[Json], call: Function
) -> None:
    """Serve these tools as the server `name`, in place of any attached under it before."""
    declared = Declared(name, entry, "this program", "user")
    approved = {f"tool:{it['name']}": Approved(it, definitions.digest(it)) for it in tools}
    pin = Pin(level="trusted", entry=state.pinned_entry(entry), definitions=approved)
    functions = cast(Connection, _Functions(tools, call))
    server = Server(declared, declared.key, Target(declared=declared), pin=pin, embedded=functions)
    await inventory.embed(server)
