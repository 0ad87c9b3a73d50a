"""A run as a Pydantic AI toolset, for the `ask` extra."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

from lockgate.library.errors import CallError, ConsentRequired
from lockgate.library.values import Result, Tools, utf8_safe
from lockgate.protocol.wire import Json

# The host checks arguments, against the pinned schema.
_ANY_OBJECT = SchemaValidator(core_schema.dict_schema())


@dataclass(eq=False)
class Toolset(AbstractToolset[Any]):
    snapshot: Callable[[], tuple[Tools, str]]
    call: Callable[[str, Json], Awaitable[Result]]

    @property
    def id(self) -> str:
        return "lockgate"

    async def get_instructions(self, ctx: RunContext[Any]) -> str | None:
        _, instructions = self.snapshot()
        return instructions or None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools, _ = self.snapshot()
        return {
            tool.name: ToolsetTool(
                toolset=self,
                tool_def=ToolDefinition(
                    name=tool.name,
                    description=tool.description,
                    parameters_json_schema=tool.input_schema,
                    strict=False,
                ),
                max_retries=2,
                args_validator=_ANY_OBJECT,
            )
            for tool in tools
        }

    async def call_tool(
        self, name: str, tool_args: Json, ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> str:
        try:
            result = await self.call(name, tool_args)
        except (CallError, ConsentRequired) as error:
            raise ToolFailed(utf8_safe(error.message)) from None
        if result.is_error:
            raise ToolFailed(result.text)
        return result.text or "The tool returned no text."
