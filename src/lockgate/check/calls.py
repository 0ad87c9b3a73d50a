"""Making the calls that the user asked for. Every question that a tool asks is declined."""

from functools import partial

from lockgate.check import results
from lockgate.check.report import Report
from lockgate.config.limits import Limits
from lockgate.host.calls import schema_checks
from lockgate.policy import schemas, shaping
from lockgate.policy.cost import size
from lockgate.policy.masking import Masker
from lockgate.protocol import errors, headers
from lockgate.protocol.errors import RpcError, ServerError
from lockgate.protocol.wire import Json, as_object
from lockgate.upstream import input_loop
from lockgate.upstream.call import RequestOptions
from lockgate.upstream.connection import Connection

CAPABILITIES: Json = {"elicitation": {"form": {}, "url": {}}}
# The protocol's own ways to say that a client must do something first.
_PROPER_ERRORS = (errors.MISSING_CAPABILITY, errors.LEGACY_URL_ELICITATION_REQUIRED)


async def check_call(
    connection: Connection,
    tool: Json,
    arguments: Json,
    limits: Limits,
    masker: Masker,
    report: Report,
) -> str:
    """Returns how the call ended, in words."""
    execution = tool.get("execution")
    if connection.handshake.legacy and execution == {"taskSupport": "required"}:
        return "not called, since it runs only as a task"
    faults: list[tuple[str, str]] = []
    try:
        result = await _call(connection, tool, arguments, limits.input_rounds, faults)
    except RpcError as error:
        outcome = f"the protocol error {error.code}"
        if error.code not in _PROPER_ERRORS:
            faults += results.check_error(error, masker)
    except ServerError as error:
        outcome = "no answer"
        faults.append(("call-failed", error.message))
    else:
        kind = "an isError result" if result.get("isError") else "a result"
        outcome = f"{kind} with {size(shaping.text_of(result)):,} bytes of text"
        # Otherwise a misspelt argument would look like a check of the tool's real answer.
        if not schemas.broken(tool) and (
            fault := schema_checks.fault(tool["inputSchema"], arguments)
        ):
            outcome += f", to arguments that do not fit its schema: {fault}"
        faults += results.check_result(tool, result, masker, hosted=report.profile == "hosted")
    for rule, message in faults:
        report.add(rule, message, f"tool:{tool['name']}")
    return outcome


async def _call(
    connection: Connection, tool: Json, arguments: Json, rounds: int, faults: list[tuple[str, str]]
) -> Json:
    mirrored = () if schemas.broken(tool) else headers.declared(tool["inputSchema"])
    options = RequestOptions(capabilities=CAPABILITIES, headers=headers.mirror(mirrored, arguments))

    async def decline(result: Json) -> Json:
        asked = as_object(result.get("inputRequests"))
        for question in asked.values():
            match question:
                case {"method": "elicitation/create", "params": dict(form)}:
                    faults.extend(results.check_form(form))
                case _:
                    problem = "It asks for something that this client did not offer"
                    raise ServerError("bad_response", problem)
        return {key: {"action": "decline"} for key in asked}

    params = {"name": tool["name"], "arguments": arguments}
    send = partial(connection.request, "tools/call", options=options)
    if (result := await input_loop.run(params, send, decline, rounds)) is None:
        raise ServerError("bad_response", f"It still asks after being declined {rounds} times")
    return result
