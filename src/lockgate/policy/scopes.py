"""Which scopes to ask a server's issuer for: only those that the enabled tools need."""

from lockgate.model.entry import Entry
from lockgate.model.pin import Pin
from lockgate.policy import permissions
from lockgate.protocol.wire import Json, as_list, at, objects


def needed(entry: Entry, pin: Pin | None) -> tuple[str, ...]:
    """From the config, else the signed manifest, else the approved definition."""
    if pin is None:
        rules = (rule for rule in entry.tools.values() if rule.enabled and rule.policy != "deny")
        return tuple(sorted({scope for rule in rules for scope in rule.server_scopes}))
    scopes: set[str] = set()
    for key, approved in pin.definitions.items():
        kind, _, name = key.partition(":")
        if (
            kind == "tool"
            and permissions.of_tool(entry, pin.level, name, approved).policy != "deny"
        ):
            own = entry.rule(name).server_scopes or approved.scopes
            scopes.update(own or _declared(approved.definition))
    return tuple(sorted(scopes))


def _declared(tool: Json) -> list[str]:
    """MCP has no field for this. Servers use `securitySchemes`, in the tool or its `_meta`."""
    schemes = tool.get("securitySchemes") or at(tool, ("_meta", "securitySchemes"))
    oauth = (it for it in objects(schemes) if it.get("type") == "oauth2")
    return [scope for it in oauth for scope in as_list(it.get("scopes")) if type(scope) is str]
