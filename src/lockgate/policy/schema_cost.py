"""How much work a JSON Schema can ask of a validator, for each byte of the value."""

from typing import Any
from urllib.parse import unquote

from lockgate.protocol.wire import Json

_HEAVIEST = 5000
# With these, the work does not follow from the sizes of the schema and the value.
_UNBOUNDED = frozenset(
    {"patternProperties", "unevaluatedProperties", "unevaluatedItems"}
    | {"$dynamicRef", "$recursiveRef", "multipleOf"}
)


def weight(schema: Json) -> int | None:
    """Its number of values with each `$ref` written out. None if it refers to itself, is very
    large, or has a keyword whose cost is unknown."""
    count = 0
    waiting: list[Any] = [schema]
    try:
        while waiting:
            count += 1
            if count + len(waiting) > _HEAVIEST:
                return None
            if type(one := waiting.pop()) is list:
                waiting += one
            elif type(one) is dict:
                waiting += _children(one, schema)
    except (LookupError, TypeError, ValueError):  # Also a reference that leads nowhere.
        return None
    return count


def _children(one: Json, root: Json) -> list[Any]:
    # A nested id changes what the references below it mean.
    rebased = one is not root and str in (type(one.get("$id")), type(one.get("id")))
    searches = type(one.get("pattern")) is str or one.get("uniqueItems") is True
    if rebased or searches or not _UNBOUNDED.isdisjoint(one):
        raise ValueError("its cost is unknown")
    children = list(one.values())
    if type(reference := one.get("$ref")) is str:
        children.append(_target(reference, root))
    return children


def _target(reference: str, root: Json) -> Any:
    if not reference.startswith("#/"):
        raise ValueError("it refers to another document")
    target: Any = root
    for step in unquote(reference[2:]).split("/"):
        name = step.replace("~1", "/").replace("~0", "~")
        target = target[int(name) if type(target) is list else name]
    return target
