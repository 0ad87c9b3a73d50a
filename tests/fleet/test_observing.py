"""Metrics and traces."""

import subprocess
import sys

import aiohttp
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from lockgate.protocol.errors import RpcError

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "00f067aa0ba902b7"
CONTEXT = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=b", "baggage": "c=d"}


async def scrape(served, key):
    """The status, and each sample by its name and its labels' values."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with aiohttp.request("GET", f"{served.base}/metrics", headers=headers) as response:
        text = await response.text() if response.status == 200 else ""
    samples = (it for family in text_string_to_metric_families(text) for it in family.samples)
    return response.status, {
        (it.name, *(value for _, value in sorted(it.labels.items()))): it.value for it in samples
    }


async def new_key(project, *words):
    return (await project.acli("key", "create", "--json", *words)).ok().json["secret"]


async def test_metrics_need_a_key_and_count_calls(project, peer):
    await project.write(servers={"peer": {"url": peer.url}}, agents={"none": {}}).aapprove()
    scraper = await new_key(project, "--agent", "none", "--scope", "metrics")
    others = {
        None: 401,
        scraper[:-4] + "wxyz": 401,
        await new_key(project, "--agent", "none"): 403,
        await new_key(project, "--scope", "crm:write"): 403,
        await new_key(project): 200,
    }
    async with project.gateway(no_auth=True) as served, served.client() as client:
        assert {key: (await scrape(served, key))[0] for key in others} == others
        for _ in range(3):
            await client.text("peer_echo")
        await client.call("peer_write")
        with pytest.raises(RpcError):
            await client.call("a name that the caller made up")
        _, samples = await scrape(served, scraper)
    assert {key[1:]: n for key, n in samples.items() if key[0] == "lockgate_calls_total"} == {
        ("tools/call", "ok", "peer"): 3,
        ("tools/call", "refused", "peer"): 1,
        ("tools/call", "refused", ""): 1,
    }
    assert samples["lockgate_call_seconds_count", "peer"] == 4
    assert samples["lockgate_server_state", "peer", "trusted"] == samples["lockgate_store_up",] == 1


@pytest.fixture
async def collector(project):
    spans = []

    async def receive(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        return web.Response()

    runner = web.ServerRunner(web.Server(receive))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    project.variables["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield spans
    await runner.cleanup()


async def test_a_span_stands_between_the_caller_s_and_the_server_s(project, peer, collector):
    await project.write(servers={"peer": {"url": peer.url}}).aapprove()
    async with project.gateway() as served, served.client() as client:
        await client.text("peer_echo", {"words": "confidential"}, meta=CONTEXT)
        await client.call("peer_give", {"result": {"content": [], "isError": True}})
        await client.text("peer_echo", meta={"traceparent": ["not a string"], "tracestate": 1})
    echo, give, _ = [span for span in collector if span.name.startswith("tools/call")]

    assert echo.name == "tools/call peer_echo"
    assert (echo.trace_id.hex(), echo.parent_span_id.hex()) == (TRACE, PARENT)
    onward = CONTEXT | {"traceparent": f"00-{TRACE}-{echo.span_id.hex()}-01"}
    assert onward.items() <= peer.calls[0]["_meta"].items()
    assert "confidential" not in str(collector)
    assert {it.key: it.value.string_value for it in give.attributes}["error.type"] == "tool_error"


async def test_without_tracing_the_context_passes_unchanged(project, peer):
    await project.write(servers={"peer": {"url": peer.url}}).aapprove()
    async with project.gateway() as served, served.client() as client:
        await client.text("peer_echo", meta=CONTEXT)
    assert CONTEXT.items() <= peer.calls[0]["_meta"].items()


def test_without_tracing_nothing_of_it_is_imported():
    program = (
        "import sys; from lockgate.host import telemetry;"
        "sys.exit(bool(telemetry.tracer()) or 'opentelemetry' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
