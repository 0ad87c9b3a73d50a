"""`lockgate call`, `read` and `prompt`: one request, down the same path as any client's."""

from functools import partial
from typing import Annotated, Any

import typer

from lockgate.cli import output, prompts, questions
from lockgate.cli.options import AsAgent, AsJson, Locked, flag
from lockgate.cli.runtime import caller_of, open_core
from lockgate.host.core import Core
from lockgate.host.request import CONSENT_KEY, SERVER_KEY, Request, final_result
from lockgate.policy import forms, shaping
from lockgate.protocol import wire
from lockgate.protocol.errors import INVALID_PARAMS, LockgateError, RpcError, TrustError
from lockgate.protocol.text import suggestion
from lockgate.protocol.wire import Json, as_object

Arguments = Annotated[
    str, typer.Option("--args", metavar="JSON", help="The arguments as an object; - reads stdin.")
]
Yes = Annotated[bool, flag("Consent to this one request without asking.")]


async def call(
    tool: Annotated[str, typer.Argument(metavar="TOOL", help="As `lockgate tools` lists it.")],
    arguments: Arguments = "{}",
    yes: Yes = False,
    agent: AsAgent = None,
    locked: Locked = False,
    as_json: AsJson = False,
) -> None:
    """Call a tool and print its result. Consent and the server's questions are asked here.

    Examples:
      lockgate call git_git_status --args '{"repo_path": "."}'
      lockgate call files_write_file --args - --yes < arguments.json
    """
    result = await _request("tools/call", {"name": tool}, arguments, yes, agent, locked)
    if as_json:
        output.document(result)
    else:
        show = output.note if result.get("isError") else output.line
        show(_text(result.get("content"), result.get("structuredContent")))
    if result.get("isError"):
        raise typer.Exit(1)


async def read(
    uri: str,
    yes: Yes = False,
    agent: AsAgent = None,
    locked: Locked = False,
    as_json: AsJson = False,
) -> None:
    """Read a resource and print its text. --json gives it exactly, binary content included.

    Examples:
      lockgate read demo://resource/dynamic/text/1
    """
    result = await _request("resources/read", {"uri": uri}, None, yes, agent, locked)
    if as_json:
        output.document(result)
    else:
        parts = wire.objects(result.get("contents"))
        output.line(_text([{"type": "resource", "resource": part} for part in parts]))


async def prompt(
    name: Annotated[str, typer.Argument(metavar="NAME", help="With its server's prefix.")],
    arguments: Arguments = "{}",
    yes: Yes = False,
    agent: AsAgent = None,
    locked: Locked = False,
    as_json: AsJson = False,
) -> None:
    """Get a prompt and print its messages.

    Examples:
      lockgate prompt everything_args-prompt --args '{"city": "Hue"}'
    """
    result = await _request("prompts/get", {"name": name}, arguments, yes, agent, locked)
    if as_json:
        output.document(result)
    else:
        for turn in wire.objects(result.get("messages")):
            output.line([(f"{turn.get('role')}: ", "bold"), (_text([turn.get("content")]), "")])


def parse_arguments(core: Core, text: str) -> Json:
    limits = core.config.limits
    data = text.encode(errors="surrogateescape")
    if text == "-":
        data = prompts.piped(limits.request_bytes)
    try:
        if len(data) > limits.request_bytes:
            raise RpcError(INVALID_PARAMS, f"It is over the limit of {limits.request_bytes} bytes")
        wire.require_utf8(data)
        value = wire.loads(data, limits.json_depth, exact=True)
    except RpcError as error:
        raise typer.BadParameter(error.message, param_hint="--args") from None
    if type(value) is not dict:
        raise typer.BadParameter("It must be a JSON object", param_hint="--args")
    return value


async def _request(
    method: str, params: Json, arguments: str | None, yes: bool, agent: str | None, locked: bool
) -> Json:
    async with open_core(locked=locked, agent=agent) as core:
        if arguments is not None:
            params["arguments"] = parse_arguments(core, arguments)
        params["_meta"] = {"progressToken": 1}
        request = Request(caller=caller_of(core, agent), method=method, params=params)
        if yes or prompts.interactive():
            request.capabilities = {"elicitation": {"form": {}, "url": {}}}
        rounds = core.config.limits.input_rounds
        return await final_result(request, partial(_round, core), partial(_answer, yes), rounds)


async def _answer(yes: bool, result: Json) -> Json:
    meta = as_object(result.get("_meta"))
    ours, answers = meta.get(CONSENT_KEY), {}
    for key, question in result.get("inputRequests", {}).items():
        form = question.get("params") or {}
        if ours and yes:
            answers[key] = forms.answer("once")
        elif ours:
            covers = {it["answer"]: it["covers"] for it in ours["options"]}
            choice = await questions.consent(form["message"], ours["reason"], covers)
            answers[key] = forms.answer(choice)
        elif prompts.interactive():
            answers[key] = await questions.elicit(form, meta.get(SERVER_KEY, "The server"))
        else:
            answers[key] = {"action": "cancel"}
    return answers


async def _round(core: Core, request: Request) -> Json:
    waiting = f"Waiting for {request.params.get('name') or request.params['uri']}"
    with output.progress(waiting) as say:

        def notify(_method: str, params: Json) -> None:
            total = f" of {params['total']}" if "total" in params else ""
            say(f"{waiting}: {params.get('progress')}{total} {params.get('message') or ''}")

        request.notify = notify
        try:
            return await core.handle(request)
        except RpcError as error:
            if type(error.data) is dict and error.data.get("trust") is True:
                output.note(f"Error: {error.message}", "red")
                raise typer.Exit(TrustError.exit_status) from None
            if error.data == {"code": "unknown_name"} and "name" in request.params:
                raise _unknown(core, request, error) from None
            raise


def _unknown(core: Core, request: Request, error: RpcError) -> LockgateError:
    catalog, caller = core.catalog(request.caller), request.caller
    items = catalog.tools if request.method == "tools/call" else catalog.prompts
    known = [item.exported for item in catalog.shown(items.values(), caller)]
    remedy = suggestion(request.params["name"], known) or "Run `lockgate status`."
    return LockgateError("unknown_name", error.message, remedy=remedy)


def _text(content: Any, structured: Any = None) -> str:
    """The text of each block, and a line in place of each that has none."""
    lines = []
    for block in wire.objects(content):
        inner = block["resource"] if type(block.get("resource")) is dict else block
        if "data" in inner or "blob" in inner:
            lines.append(f"[{inner.get('mimeType') or 'binary'}: see --json]")
        else:
            lines.append(shaping.text_of({"content": [block]}))
    text = "\n".join(lines) if lines or structured is None else wire.text(structured)
    return text.replace("\r\n", "\n").removesuffix("\n")
