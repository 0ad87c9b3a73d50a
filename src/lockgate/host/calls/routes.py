"""Finding where a request goes: by lookup in the caller's own catalog, never by splitting a name.

What is outside that catalog is unknown, in the same words as what does not exist.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from lockgate.host.calls.call import Route
from lockgate.host.inventory.catalog import NEEDS_TASK, Catalog, Item
from lockgate.host.request import Refusal, Request
from lockgate.host.resources.resources import Resources
from lockgate.model.caller import Caller
from lockgate.policy import apps, permissions
from lockgate.protocol.errors import INVALID_PARAMS, ConfigError, RpcError
from lockgate.protocol.messages import field
from lockgate.protocol.wire import Json, as_object

# The first two belong to a round. `task` is the legacy era's, which only `lockgate wrap` relays.
_NOT_RELAYED = frozenset(("requestState", "inputResponses", "task"))


FindRoute = Callable[[Request, Catalog], Route | Awaitable[Route]]


@dataclass(eq=False)
class Router:
    resources: Resources

    def __post_init__(self) -> None:
        self.by_method: dict[str, FindRoute] = {
            "tools/call": self.tool,
            "prompts/get": self.prompt,
            "resources/read": self.resource,
            "completion/complete": self.completion,
        }

    def tool(self, request: Request, catalog: Catalog) -> Route:
        name = field(request.params, "name", str)
        if (page := as_object(request.params.get("_meta")).get(apps.PAGE_KEY)) is not None:
            meta = {key: it for key, it in request.params["_meta"].items() if key != apps.PAGE_KEY}
            request = replace(request, params=request.params | {"_meta": meta})
            return self._to_tool(request, catalog, _of_page(catalog, page, name))
        # A client sends its pages' calls like any other, and under the tools' own names.
        if not (request.via_editor or apps.shows_pages(request.capabilities)):
            return self.found_tool(request, catalog)
        item = catalog.tools.get(name) or self._by_alias(request.caller, catalog, name)
        return self._to_tool(request, catalog, item)

    def found_tool(self, request: Request, catalog: Catalog) -> Route:
        """A call that is known to be a model's, which may not use the tools that are for pages."""
        item = catalog.tools.get(field(request.params, "name", str))
        return self._to_tool(request, catalog, item if item and item.for_model else None)

    def prompt(self, request: Request, catalog: Catalog) -> Route:
        item = _find(catalog.prompts, "prompt", field(request.params, "name", str))
        field(request.params, "arguments", dict, required=False)
        return _to(item, _params(request, name=item.name))

    async def resource(self, request: Request, _: Catalog) -> Route:
        place = await self.resources.locate(request.caller, field(request.params, "uri", str))
        return Route(
            server=place.server,
            name=place.uri,
            params=_params(request, uri=place.uri),
            permissions=place.permissions,
            item=place.template,
        )

    def completion(self, request: Request, catalog: Catalog) -> Route:
        ref, caller = field(request.params, "ref", dict), request.caller
        field(request.params, "argument", dict)
        if ref.get("type") == "ref/prompt":
            item = _find(catalog.prompts, "prompt", field(ref, "name", str))
            return _to(item, _params(request, ref={**ref, "name": item.name}))
        if ref.get("type") == "ref/resource":
            item = _find(
                self.resources.templates(caller), "resource template", field(ref, "uri", str)
            )
            return _to(item, _params(request, ref={**ref, "uri": item.name}))
        raise RpcError(INVALID_PARAMS, '"ref.type" must be "ref/prompt" or "ref/resource"')

    def other(self, request: Request, catalog: Catalog) -> Route:
        """A method that Lockgate does not know, for the one server of `lockgate wrap`."""
        (server,) = catalog.servers
        rights = permissions.of_read(
            server.entry, "trusted" if server.state == "trusted" else "restricted"
        )
        rights = replace(rights, read_only=False, replay=False)
        return Route(
            server=server, name=request.method, params=_params(request), permissions=rights
        )

    def _by_alias(self, caller: Caller, catalog: Catalog, name: str) -> Item | None:
        items = [it for it in catalog.aliases.get(name, ()) if caller.holds(it.permissions.scopes)]
        if len(items) > 1 and (server := self.resources.opened.among(caller, items)):
            items = [item for item in items if item.server is server]
        if len(items) > 1:
            owners = " and ".join(item.server.name for item in items)
            problem = f"The pages of {owners} all call {name}. Serve each with `lockgate wrap`"
            raise RpcError(INVALID_PARAMS, problem, {"code": "tool_ambiguous"})
        return next(iter(items), None)

    def _to_tool(self, request: Request, catalog: Catalog, item: Item | None) -> Route:
        caller, name = request.caller, request.params["name"]
        if item is None:
            _explain(catalog, caller, name)
            raise _unknown("tool", name)
        if fault := catalog.blocking(item):
            raise fault.error()
        if catalog.is_withheld(item):
            raise Refusal("tool_withheld", f"{name} is withheld: {NEEDS_TASK}", stage="admit")
        field(request.params, "arguments", dict, required=False)
        if item.server in catalog.pages and not item.alias:
            self.resources.opened.note(caller, item.server, called=True)
        params = _params(request, name=item.name)
        if catalog.verbatim and "task" in request.params:
            params["task"] = request.params["task"]
        return _to(item, params)


def _of_page(catalog: Catalog, page: object, name: str) -> Item | None:
    owner = next((s for s, known in catalog.pages.items() if page in known.values()), None)
    item = catalog.item(owner.key, f"tool:{name}") if owner else None
    return item if item and apps.visible_to(item.approved.definition, "app") else None


def _explain(catalog: Catalog, caller: Caller, name: str) -> None:
    """Raise the likely reason that a tool is unknown, where a person could fix it."""
    # Those in service come first, since an unapproved entry may claim any prefix.
    for server in sorted(catalog.servers, key=lambda server: not server.usable):
        start = "" if catalog.verbatim else f"{server.prefix}_"
        own = name if catalog.verbatim else name.removeprefix("mcp_").removeprefix(start)
        if not caller.holds(server.entry.caller_scopes):
            continue
        if server.usable and f"tool:{own}" in server.held_from(caller).keys() - server.approved:
            raise server.holding(name[:200], "is new")
        if not server.usable and name.removeprefix("mcp_").startswith(start):
            raise server.refusal()
        for fault in catalog.unmatched(server):
            if own in fault.blocks and name.removeprefix("mcp_").startswith(start):
                raise fault.error()
    if faults := catalog.agent_faults:
        problem = f"Unknown tool: {name[:200]}. {faults[0].message}"
        raise ConfigError(faults[0].code, problem, stage="admit", remedy=faults[0].remedy)


def _find(items: dict[str, Item], kind: str, name: str) -> Item:
    if (item := items.get(name)) is None:
        raise _unknown(kind, name)
    return item


def _unknown(kind: str, name: str) -> RpcError:
    return RpcError(INVALID_PARAMS, f"Unknown {kind}: {name[:200]}", {"code": "unknown_name"})


def _to(item: Item, params: Json) -> Route:
    return Route(item.server, item.name, params, item.permissions, item)


def _params(request: Request, **own: object) -> Json:
    params = request.params | own
    if _NOT_RELAYED.isdisjoint(params):
        return params
    return {name: value for name, value in params.items() if name not in _NOT_RELAYED}
