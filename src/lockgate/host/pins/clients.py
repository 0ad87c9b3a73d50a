"""The clients that a review presents to a server, and the processes that serve real clients."""

import os
import socket
from dataclasses import dataclass

from lockgate.policy import apps
from lockgate.protocol.errors import METHOD_NOT_FOUND, RpcError
from lockgate.protocol.wire import Json
from lockgate.upstream.peer import Hello

# All that an editor may declare. Servers add tools for these, or change them.
_CAPABILITIES: Json = {
    "elicitation": {"form": {}, "url": {}},
    "roots": {"listChanged": True},
    "sampling": {"context": {}, "tools": {}},
    "tasks": {
        "list": {},
        "cancel": {},
        "requests": {"sampling": {"createMessage": {}}, "elicitation": {"create": {}}},
    },
    "extensions": {"io.modelcontextprotocol/tasks": {}},
}
WIDEST = apps.offering(_CAPABILITIES)
# What editors commonly declare, widest first.
COMMON: tuple[Json, ...] = (
    {"roots": {"listChanged": True}, "elicitation": {"form": {}, "url": {}}},
    {"roots": {"listChanged": True}, "elicitation": {"form": {}}},
    {"roots": {}, "elicitation": {}},
    {"roots": {"listChanged": True}},
    {"roots": {}},
)


@dataclass(frozen=True)
class Reviewer:
    """An upstream.Peer that introduces itself as a client, and gives the server nothing."""

    hello: Hello

    async def ask(self, method: str, params: Json) -> Json:
        if method == "roots/list":
            return {"roots": []}
        raise RpcError(METHOD_NOT_FOUND, "This client only lists")

    def notify(self, method: str, params: Json) -> None:
        pass

    def log(self, line: str) -> None:
        pass


def this_process() -> str:
    return f"{os.getpid()}@{socket.gethostname()}"


def is_running(process: str) -> bool:
    """One on another machine is taken to be running."""
    pid, _, host = process.partition("@")
    if not process or host != socket.gethostname():
        return bool(process)
    import psutil

    return psutil.pid_exists(int(pid))
