"""Two tools that replace a long list: `find_tools` and `call_tool`.

- A search finds only what its caller's listing would show, judged at the moment of the search.
- `call_tool` is only an envelope. What is inside takes the path of any other call.
- No search waits for embeddings: until they are ready, it ranks by words alone.
"""

import asyncio
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lockgate.host.inventory.catalog import SEARCH_TOOLS, Catalog, Item
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.inventory.server import Server
from lockgate.host.request import Refusal
from lockgate.host.runtime import Runtime
from lockgate.model.caller import Caller
from lockgate.model.pin import INSTRUCTIONS
from lockgate.policy import schemas
from lockgate.protocol import wire
from lockgate.protocol.errors import ConfigError
from lockgate.protocol.messages import tool_text
from lockgate.protocol.wire import Json

if TYPE_CHECKING:  # At run time these wait for the first search: listing TOOLS must stay cheap.
    from lockgate.host.search.index import Index, Searchable
    from lockgate.host.search.vectors import Model, Vector

log = logging.getLogger(__name__)

FIND, CALL = SEARCH_TOOLS
DEFAULT_LIMIT = 5
_KEPT_VECTORS = 50_000  # So that a change to one tool does not embed them all again.

TOOLS: list[Json] = [
    {
        "name": FIND,
        "description": (
            "Search the many tools that are available but not listed. Returns the best matches"
            f" with their input schemas; run one with {CALL}. Search before concluding that"
            " something cannot be done, and try other words if nothing fits."
        ),
        "inputSchema": {
            "type": "object",
            "properties": {
                "query": {
                    "type": "string",
                    "maxLength": 1000,
                    "description": "What you want to do, such as: create a GitHub issue.",
                },
                "limit": {
                    "type": "integer",
                    "minimum": 1,
                    "maximum": 20,
                    "default": DEFAULT_LIMIT,
                    "description": "How many tools to return at most.",
                },
            },
            "required": ["query"],
        },
        "annotations": {"readOnlyHint": True, "openWorldHint": False},
    },
    {
        "name": CALL,
        "description": f"Run a tool that {FIND} returned.",
        "inputSchema": {
            "type": "object",
            "properties": {
                "name": {"type": "string", "description": "The tool's exact name."},
                "arguments": {
                    "type": "object",
                    "additionalProperties": True,
                    "description": "Its arguments, as its input schema describes them.",
                },
            },
            "required": ["name"],
            # Arguments put beside the name must not silently become a call without them.
            "additionalProperties": False,
        },
        "annotations": {"readOnlyHint": False, "destructiveHint": True},
    },
]


def unwrap(params: Json) -> Json:
    """The params of the call inside a `call_tool`. Raises Refusal."""
    inner = _checked(CALL, params)
    return params | {"name": inner["name"], "arguments": inner.get("arguments") or {}}


def found(definitions: Sequence[Json]) -> Json:
    """The result of `find_tools`: of each tool, what a model needs in order to call it."""
    keys = ("name", "description", "inputSchema")
    tools = [{key: tool[key] for key in keys if key in tool} for tool in definitions]
    text = wire.text({"tools": tools}) if tools else "No tool matches. Try other words."
    return tool_text(text)


@dataclass(eq=False)
class Search:
    """Keeps one index for each agent, built on its first search after its catalog changes."""

    runtime: Runtime
    inventory: Inventory

    def __post_init__(self) -> None:
        self._indexes: dict[tuple[str, ...] | str | None, tuple[Catalog, list[Item], Index]] = {}
        self._building = asyncio.Lock()
        self._embedding = asyncio.Lock()
        self._model = functools.lru_cache(1)(self._load)

    async def find(self, caller: Caller, params: Json) -> Json:
        """Raises Refusal."""
        arguments = _checked(FIND, params)
        catalog, items, index = await self._index(caller)

        limit = int(arguments.get("limit") or DEFAULT_LIMIT)
        best = index.search(arguments["query"], limit, lambda at: catalog.lists(items[at], caller))
        return found([catalog.definition(items[at], caller) for at in best])

    async def _index(self, caller: Caller) -> "tuple[Catalog, list[Item], Index]":
        from lockgate.host.search.index import Index, Searchable

        async with self._building:
            catalog = self.inventory.catalog(caller)
            known = self._indexes.get(caller.agents or caller.agent)
            if known is None or known[0] is not catalog:
                items = [item for item in catalog.tools.values() if item.for_model]
                tools = [
                    Searchable(
                        it.approved.definition | {"name": it.exported}, _instructions(it.server)
                    )
                    for it in items
                ]
                index = await asyncio.to_thread(Index, tools)
                known = self._indexes[caller.agents or caller.agent] = catalog, items, index
                if tools and (model := self.runtime.config.settings.search.embeddings):
                    self.runtime.spawn(self._embed(model, tools, index))
            return known

    async def _embed(self, name: str, tools: "list[Searchable]", index: "Index") -> None:
        async with self._embedding:
            try:
                model, embed = await asyncio.to_thread(self._model, name)
            except ConfigError as error:
                log.warning("Tools are searched by words alone. %s", error)
                return
            from lockgate.host.search.vectors import Vectors

            # One at a time, so that a shutdown waits for at most one.
            rows = [await asyncio.to_thread(embed, tool.summary()) for tool in tools]
            index.vectors = Vectors(model, rows)

    def _load(self, name: str) -> "tuple[Model, Callable[[str], Vector]]":
        try:
            from lockgate.host.search.vectors import Model

            model = Model(name, self.runtime.config.main_file.parent)
        except ImportError:
            problem = "Embeddings need ONNX Runtime"
            remedy = "Install the `embeddings` extra: `pip install '.[embeddings]'` in a clone."
            raise ConfigError("extra_missing", problem, remedy=remedy) from None
        return model, functools.lru_cache(_KEPT_VECTORS)(model.embed)


def _instructions(server: Server) -> str:
    approved = server.approved.get(INSTRUCTIONS)
    return approved.definition["instructions"] if approved and approved.level != "denied" else ""


def _checked(name: str, params: Json) -> Json:
    arguments: Json = params.get("arguments") or {}
    if fault := _checker(name)(arguments):
        raise Refusal("invalid_arguments", f"The arguments of {name} are wrong: {fault}")
    return arguments


@functools.cache
def _checker(name: str) -> Callable[[Json], str | None]:
    return schemas.checker(next(tool["inputSchema"] for tool in TOOLS if tool["name"] == name))
