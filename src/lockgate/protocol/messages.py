"""JSON-RPC envelopes: building them, and telling what an untrusted one is."""

from typing import Any, Literal

from lockgate.protocol import lazy
from lockgate.protocol.errors import INVALID_PARAMS, INVALID_REQUEST, RpcError
from lockgate.protocol.wire import Json

RequestId = int | str

_OTHER = rb'"(?:jsonrpc|method)"\s*:\s*"[^"\\]*"\s*'
_ID = rb'"id"\s*:\s*(?:(0|-?[1-9][0-9]*)|"([ !#-\[\]-~]*)")\s*'
_ID_FIRST = lazy.regex(rb"\s*\{\s*(?:%s,\s*)*%s," % (_OTHER, _ID))
_ID_LAST = lazy.regex(rb"%s(?:,\s*%s)*\}\s*\Z" % (_ID, _OTHER))


def request(id: RequestId, method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def notification(method: str, params: Json | None = None) -> Json:
    message: Json = {"jsonrpc": "2.0", "method": method}
    if params is not None:
        message["params"] = params
    return message


def result(id: RequestId, value: Json) -> Json:
    return {"jsonrpc": "2.0", "id": id, "result": value}


def error(id: RequestId | None, problem: RpcError) -> Json:
    """Without an id where none could be read: MCP allows no null one."""
    return {"jsonrpc": "2.0", **({} if id is None else {"id": id}), "error": problem.to_json()}


def tool_text(text: str) -> Json:
    """A finished tool result of one text block."""
    return {"resultType": "complete", "content": [{"type": "text", "text": text}]}


def tool_error(text: str) -> Json:
    """A failed tool result, which the model gets to read."""
    return tool_text(text) | {"isError": True}


def id_of(message: Any) -> RequestId | None:
    """The id to answer under, even when the rest of the message is broken."""
    id = message.get("id") if type(message) is dict else None
    return id if type(id) is int or type(id) is str else None


def id_at_ends(head: bytes, tail: bytes | None) -> RequestId | None:
    """The id of a message that cannot be parsed. Every SDK puts it at one end or the other."""
    if found := _ID_FIRST.match(head) or _ID_LAST.search(tail or b""):
        return int(found[1]) if found[1] else found[2].decode()
    return None


def kind(message: Any) -> Literal["request", "notification", "response"]:
    """What a message is. Raises for anything that is not JSON-RPC 2.0 as MCP uses it."""
    if type(message) is not dict:
        raise RpcError(INVALID_REQUEST, "A message must be one JSON object")
    if message.get("jsonrpc") != "2.0":
        raise RpcError(INVALID_REQUEST, '"jsonrpc" must be "2.0"')
    if "method" not in message:
        if ("result" in message) == ("error" in message):
            raise RpcError(INVALID_REQUEST, 'A message needs "method", "result" or "error"')
        return "response"
    if type(message["method"]) is not str:
        raise RpcError(INVALID_REQUEST, '"method" must be a string')
    if (params := message.get("params")) is not None and type(params) is not dict:
        raise RpcError(INVALID_PARAMS, '"params" must be an object')
    if "id" not in message:
        return "notification"
    if type(message["id"]) not in (int, str):
        raise RpcError(INVALID_REQUEST, '"id" must be a string or an integer')
    return "request"


def unwrap(response: Json) -> Json:
    """A response's result. Raises its error, or ValueError when it is malformed."""
    if type(value := response.get("result")) is dict:
        return value
    problem = response.get("error")
    if type(problem) is not dict or type(problem.get("code")) is not int:
        raise ValueError("the response has neither a result object nor an error with a code")
    raise RpcError(problem["code"], str(problem.get("message", "")), problem.get("data"))


_TYPE_NAMES: dict[type, str] = {str: "a string", dict: "an object", list: "an array"}


def field(params: Json, name: str, expected: type, *, required: bool = True) -> Any:
    """One parameter of an untrusted request. Null counts as absent."""
    value = params.get(name)
    if type(value) is not expected and (required or value is not None):
        raise RpcError(INVALID_PARAMS, f'"{name}" must be {_TYPE_NAMES[expected]}')
    return value
