"""A server with nothing wrong with it, until a test changes one of its fields."""

import asyncio
import contextlib
import json
from datetime import UTC, datetime, timedelta

from aiohttp import web
from msgspec.structs import replace

from lockgate.check import published
from lockgate.check.run import Check
from lockgate.config.files import Config
from lockgate.config.limits import Limits
from lockgate.config.schema import Overrides, Publisher, Settings
from lockgate.config.variables import resolve
from lockgate.model.entry import Entry
from lockgate.model.server import Declared, Handshake
from lockgate.protocol import headers, messages, versions
from lockgate.protocol.errors import RpcError
from lockgate.trust import definitions, keys, manifest
from tests.support.issuer import serving

TOKEN = "the-right-token"
INFO = {"name": "shop", "version": "1.0.0"}
CARD = "/mcp/server-card"
RESOURCE = "/.well-known/oauth-protected-resource/mcp"
ISSUER = "/.well-known/oauth-authorization-server"


def tool(name="get_order", parameters=None, **fields):
    limit = {"type": "integer", "maximum": 50, "description": "How many items to show."}
    return {
        "name": name,
        "description": "Reads one order by its number, with its items.",
        "inputSchema": {"type": "object", "properties": parameters or {"limit": limit}},
        "annotations": {"readOnlyHint": True},
    } | fields


def text(words, **fields):
    return {"content": [{"type": "text", "text": words}]} | fields


async def run_check(entry, *, settings=None, **options):
    settings = settings or Settings(limits=Limits(handshake_seconds=60))
    target = resolve(Declared("server", entry, "test", "user"), {})
    config = Config(settings, {}, None)

    async def publishers():
        return settings.publishers

    return await Check(target=target, config=config, publishers=publishers, **options).run()


class Patient:
    def __init__(self):
        self.eras = {"modern", "legacy"}
        self.capabilities = {"tools": {}}
        self.instructions = "Use these tools for questions about orders."
        self.tools = [tool(), tool("search_orders")]
        self.page = self._page
        self.hints = {"ttlMs": 0, "cacheScope": "public"}
        self.answers = [text("One order.")]  # To tools/call, in turn. The last one repeats.
        self.delays = {}
        self.checks_origin = self.checks_headers = True
        self.accepts = lambda authorization: authorization == f"Bearer {TOKEN}"
        self.refusal = 401
        self.card_headers = {
            "Content-Type": "application/mcp-server-card+json",
            "Access-Control-Allow-Origin": "*",
        }
        self.key = keys.load(keys.generate())
        self.asked = []
        # How it is checked.
        self.path = "/mcp"
        self.sent = {"Authorization": f"Bearer {TOKEN}"}
        self.options = {"calls": [("get_order", {})]}
        self.seconds = 60
        self.knows_publisher = True
        self.networks = ()
        self.ca_file = None

    def publish(self, origin):
        self.origin, self.url = origin, origin + "/mcp"
        self.challenge = f'Bearer resource_metadata="{origin}{RESOURCE}"'
        handshake = Handshake(version=versions.MODERN, transport="http", server_info=INFO)
        self.documents = published.compose(self.url, handshake) | {
            RESOURCE: {"resource": self.url, "authorization_servers": [origin]},
            ISSUER: {
                "issuer": origin,
                "authorization_endpoint": origin + "/authorize",
                "token_endpoint": origin + "/token",
                "code_challenge_methods_supported": ["S256"],
                "client_id_metadata_document_supported": True,
            },
        }

    def sign(self, days=1):
        live = {f"tool:{it['name']}": it for it in self.tools}
        live["instructions:"] = {"instructions": self.instructions}
        signed = manifest.Manifest(
            endpoint=self.url,
            protocol_versions=(versions.MODERN,),
            definitions={k: manifest.Signed((definitions.digest(v),)) for k, v in live.items()},
            issued_at=datetime.now(UTC) - timedelta(days=2),
            expires_at=datetime.now(UTC) + timedelta(days=days),
        )
        self.documents[CARD] = manifest.sign(self.documents[CARD], signed, self.key)

    async def check(self):
        settings = Settings(
            limits=Limits(handshake_seconds=self.seconds, tools_per_server=100),
            rules=Overrides(private_networks=self.networks),
        )
        if self.knows_publisher:
            publisher = Publisher(key=keys.public(self.key), origins=(self.origin,))
            settings = replace(settings, publishers={"shop": publisher})
        entry = Entry(url=self.origin + self.path, headers=self.sent, ca_file=self.ca_file)
        return await run_check(entry, settings=settings, **self.options)

    async def handle(self, request):
        if request.path == "/mcp/":
            return web.Response(status=307, headers={"Location": "/mcp"})
        if (document := self.documents.get(request.path)) is not None:
            assert "Authorization" not in request.headers
            body = document if type(document) is str else json.dumps(document)
            own = self.card_headers if request.path == CARD else {}
            return web.Response(text=body, headers={"Content-Type": "application/json"} | own)
        if request.path != "/mcp":
            return web.Response(status=404)
        if not self.accepts(request.headers.get("Authorization")):
            challenge = {"WWW-Authenticate": self.challenge} if self.challenge else {}
            return web.Response(status=self.refusal, headers=challenge)
        if self.checks_origin and "Origin" in request.headers:
            return web.Response(status=403)
        if request.method != "POST":
            return web.Response(status=405)
        message = await request.json()
        if "id" not in message:
            return web.Response(status=202)
        self.asked.append(message)
        await asyncio.sleep(self.delays.get(message["method"], 0))
        try:
            result = self._answer(message["method"], message.get("params", {}), request.headers)
            return web.json_response(messages.result(message["id"], result))
        except RpcError as error:
            status = 400 if error.code == -32020 else 200
            return web.json_response(messages.error(message["id"], error), status=status)

    def _answer(self, method, params, sent):
        modern = versions.VERSION_KEY in params.get("_meta", {})
        if ("modern" if modern else "legacy") not in self.eras:
            raise RpcError(-32601, "Method not found")
        if modern and self.checks_headers:
            headers.check_standard(sent, versions.MODERN, method, params)
        about = {"capabilities": self.capabilities, "instructions": self.instructions}
        match method:
            case "initialize":
                return about | {"protocolVersion": versions.LEGACY[0], "serverInfo": INFO}
            case "server/discover":
                about["_meta"] = {versions.SERVER_INFO_KEY: INFO}
                return about | {"supportedVersions": [versions.MODERN]} | self.hints
            case "tools/list":
                return (self.hints if modern else {}) | self.page(params.get("cursor"))
            case "tools/call":
                answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
                if isinstance(answer, RpcError):
                    raise answer
                return answer
        raise RpcError(-32601, "Method not found")

    def _page(self, cursor):
        if cursor not in (None, "rest"):
            raise RpcError(-32602, "Unknown cursor")
        if cursor:
            return {"tools": self.tools[1:]}
        return {"tools": self.tools[:1], "nextCursor": "rest"}


@contextlib.asynccontextmanager
async def admitted(tls=None):
    patient = Patient()
    async with serving(patient.handle, tls) as origin:
        patient.publish(origin)
        yield patient
