"""A server on the official SDK that uses all of the protocol, in both eras: sdk_server.py PORT."""

import asyncio
import itertools
import json
import sys
import warnings

import uvicorn
from mcp.server.caching import CacheHint
from mcp.server.lowlevel import Server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ResourceUpdated
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from tests.conformance.fixture import asking
from tests.conformance.fixture.__main__ import CACHEABLE
from tests.conformance.fixture.catalog import say

SIGN_IN = {"mode": "url", "message": "Sign in", "url": "https://example.invalid/sign-in"}
REGION = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
NAMES = ["ask", "count", "hold", "region", "seen", "touch"]
PAGE = 4

changes = InMemorySubscriptionBus()
reads = itertools.count()
state = {"held": [], "cancelled": []}


def is_modern(ctx):
    return ctx.protocol_version in MODERN_PROTOCOL_VERSIONS


def era_of(ctx):
    return "modern" if is_modern(ctx) else "legacy"


async def list_tools(ctx, params):
    start = int(params.cursor) if params and params.cursor else 0
    tools = [
        {
            "name": name,
            "inputSchema": REGION if name == "region" else {"type": "object"},
            "annotations": {"readOnlyHint": True},
        }
        for name in NAMES[start : start + PAGE]
    ]
    more = {"nextCursor": str(start + PAGE)} if start + PAGE < len(NAMES) else {}
    return {"resultType": "complete", "tools": tools, **more}


async def call_tool(ctx, params):
    try:
        return say(json.dumps(await globals()[params.name](ctx, params, **params.arguments or {})))
    except asking.Unanswered as unanswered:
        return unanswered.result


async def ask(ctx, params):
    url = SIGN_IN if is_modern(ctx) else SIGN_IN | {"elicitationId": "1"}
    return await asking.ask(
        ctx,
        params,
        "the server's own state",
        form=asking.NAME,
        url={"method": "elicitation/create", "params": url},
        sample=asking.sample("Say hello"),
        roots=asking.ROOTS,
    )


async def count(ctx, params):
    for step, level in enumerate(("debug", "warning", "error")):
        await ctx.session.report_progress(step, 3)
        await ctx.session.send_log_message(level, step, related_request_id=ctx.request_id)
    return era_of(ctx)


async def hold(ctx, params, key):
    state["held"].append(key)
    try:
        await asyncio.Future()
    finally:
        state["cancelled"].append(key)


async def region(ctx, params, region):
    return ctx.request.headers.get("Mcp-Param-Region")


async def seen(ctx, params):
    return state


async def touch(ctx, params, uri):
    await changes.publish(ResourceUpdated(uri))
    if not is_modern(ctx):
        await ctx.session.send_resource_updated(uri)


async def list_resources(ctx, params):
    note = {"uri": f"{era_of(ctx)}://note", "name": "note"}
    return {"resultType": "complete", "resources": [note]}


async def list_templates(ctx, params):
    template = {"uriTemplate": f"{era_of(ctx)}://notes/{{id}}", "name": "notes"}
    return {"resultType": "complete", "resourceTemplates": [template]}


async def read_resource(ctx, params):
    return {"resultType": "complete", "contents": [{"uri": params.uri, "text": str(next(reads))}]}


async def list_prompts(ctx, params):
    return {
        "resultType": "complete",
        "prompts": [{"name": "greet", "arguments": [{"name": "who"}]}],
    }


async def get_prompt(ctx, params):
    try:
        answers = await asking.ask(ctx, params, form=asking.NAME)
    except asking.Unanswered as unanswered:
        return unanswered.result
    words = f"{answers['form']['content']['name']} greets {params.arguments['who']}"
    turn = {"role": "user", "content": {"type": "text", "text": words}}
    return {"resultType": "complete", "messages": [turn]}


async def complete(ctx, params):
    target = getattr(params.ref, "name", None) or params.ref.uri
    return {"resultType": "complete", "completion": {"values": [target, params.argument.value]}}


async def acknowledge(ctx, params):
    return {}


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # Logging, sampling and roots are deprecated.
    server = Server(
        "everything-in-both-eras",
        instructions="Count before you ask.",
        cache_hints=dict.fromkeys(CACHEABLE, CacheHint(ttl_ms=600_000, scope="private")),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_resources=list_resources,
        on_list_resource_templates=list_templates,
        on_read_resource=read_resource,
        on_list_prompts=list_prompts,
        on_get_prompt=get_prompt,
        on_completion=complete,
        on_subscriptions_listen=ListenHandler(changes),
        on_subscribe_resource=acknowledge,
        on_unsubscribe_resource=acknowledge,
        on_set_logging_level=acknowledge,
    )
    app = server.streamable_http_app()
    uvicorn.run(app, port=int(sys.argv[1]), log_level="warning", timeout_graceful_shutdown=1)
