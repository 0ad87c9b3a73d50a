"""Plain functions as the tools of one server. The SDK turns signatures into schemas."""

import asyncio
import copy
import inspect
import logging
from collections.abc import Callable
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError, UnexpectedToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel

from lockgate.host.admin import embedded
from lockgate.host.core import Core
from lockgate.model.entry import Entry, ToolRule
from lockgate.protocol.errors import ServerError
from lockgate.protocol.messages import tool_error
from lockgate.protocol.wire import Json

log = logging.getLogger(__name__)


class Functions:
    def __init__(self, core: Core, name: str) -> None:
        self._core = core
        self._name = name
        self._server: MCPServer[None] = MCPServer(name, log_level=None)
        self._rules: dict[str, ToolRule] = {}
        self._adding = asyncio.Lock()

    async def add(self, function: Callable[..., Any], rule: ToolRule, *, read_only: bool) -> None:
        if not (name := getattr(function, "__name__", None)):
            raise TypeError(f"A tool is named after its function, and {function!r} has no name")
        async with self._adding:
            if name in self._rules:
                raise ValueError(f"The server {self._name} already has a tool named {name}")
            self._server.add_tool(
                function,
                description=inspect.getdoc(function),
                annotations=ToolAnnotations(read_only_hint=read_only),
            )
            tools = [_plain(tool) for tool in await self._server.list_tools()]
            rules = self._rules | {name: rule}
            entry = Entry(command="(this program)", strict_input=True, tools=rules)
            try:
                await embedded.attach(self._core.servers, self._name, entry, tools, self._call)
            except BaseException:
                self._server.remove_tool(name)
                raise
            self._rules = rules

    async def _call(self, name: str, arguments: Json) -> Json:
        seconds = self._core.config.limits.call_seconds
        try:
            async with asyncio.timeout(seconds):
                # A copy, or the function could change what the audit log is about to record.
                return _plain(await self._server.call_tool(name, copy.deepcopy(arguments)))
        except ToolError as error:
            if isinstance(error, UnexpectedToolError):  # Its text is generic: the cause stays here.
                log.error("The function %s failed", name, exc_info=error.__cause__)
            return tool_error(str(error))
        except TimeoutError:
            problem = f"The function {name} took more than {seconds:g} s"
            raise ServerError("timeout", problem, stage="call") from None


def _plain(model: BaseModel) -> Json:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)
