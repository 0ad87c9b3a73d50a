"""A run as a Pydantic AI toolset, for the `ask` extra."""

from typing import TYPE_CHECKING, Any

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

from lockgate.library.errors import CallError, ConsentRequired
from lockgate.library.values import whole
from lockgate.protocol.wire import Json

if TYPE_CHECKING:
    from lockgate.library.run import Run

# The host checks arguments, against the pinned schema.
_ANY_OBJECT = SchemaValidator(core_schema.dict_schema())


class Toolset(AbstractToolset[Any]):
    def __init__(self, run: "Run") -> None:
        self._run = run

    @property
    def id(self) -> str:
        return "lockgate"

    async def get_instructions(self, ctx: RunContext[Any]) -> str | None:
        return self._run.instructions or None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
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
            for tool in self._run.tools
        }

    async def call_tool(
        self, name: str, tool_args: Json, ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> str:
        try:
            result = await self._run.call(name, tool_args)
        except (CallError, ConsentRequired) as error:
            raise ToolFailed(whole(error.message)) from None
        if result.is_error:
            raise ToolFailed(result.text)
        return result.text or "The tool returned no text."
