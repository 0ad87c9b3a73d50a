"""An MCP server behind OAuth, and its provider, with the faults that real ones have.

Both run on this event loop, each on a loopback port. The provider is strict: PKCE is enforced,
redirect URIs match exactly, and a refresh token that is used twice revokes all of its family.
A test changes attributes, or sets `intercept`, to bring a fault about.
"""

import base64
import hashlib
import json
import secrets
import time
from types import SimpleNamespace
from urllib.parse import unquote, urlencode

from aiohttp import web

LOGIN_PAGE = '<form method="post"><input name="user"><button>Sign in</button></form>'


def refusal(error, status=400):
    return web.json_response({"error": error}, status=status)


class Protected:
    def __init__(self, name="server"):
        self.name = name
        self.seconds = 3600  # An access token's life.
        self.refreshable = True
        self.needs = {"read": "files:read", "write": "files:write"}  # A tool's scope.
        self.challenge_scope = None
        self.metadata_path = "/.well-known/oauth-authorization-server"
        self.clients = {}  # By id: its secret and redirect URIs.
        self.codes, self.access, self.refresh = {}, {}, {}
        self.issued = []  # Every token and secret ever handed out.
        self.requests = []
        self.intercept = None  # An async function of a request. A response from it is the answer.
        self._runners = []

    async def __aenter__(self):
        self.origin, self.issuer = (
            await self._listen(self._server),
            await self._listen(self._provider),
        )
        self.url = f"{self.origin}/mcp"
        self.resource = {"resource": self.url, "authorization_servers": [self.issuer]}
        self.metadata = {
            "issuer": self.issuer,
            "authorization_endpoint": f"{self.issuer}/authorize",
            "token_endpoint": f"{self.issuer}/v9/mint",
            "registration_endpoint": f"{self.issuer}/register",
            "revocation_endpoint": f"{self.issuer}/revoke",
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": ["client_secret_basic", "none"],
        }
        return self

    async def __aexit__(self, *_):
        for runner in self._runners:
            await runner.cleanup()

    def asked(self, path):
        return [request for request in self.requests if request.path == path]

    def grants(self, kind):
        return [it for it in self.asked("/v9/mint") if it.params["grant_type"] == kind]

    def authorizations(self):
        return [it.params for it in self.asked("/authorize") if it.method == "GET"]

    async def _listen(self, handle):
        async def serve(raw):
            is_json = raw.content_type == "application/json"
            body = await raw.json() if is_json else await raw.post()
            request = SimpleNamespace(
                method=raw.method, path=raw.path, headers=raw.headers, params={**raw.query, **body}
            )
            request.raw = raw
            self.requests.append(request)
            response = await self.intercept(request) if self.intercept else None
            return await handle(request) if response is None else response

        self._runners.append(runner := web.ServerRunner(web.Server(serve), shutdown_timeout=0.1))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}"

    # The MCP server

    async def _server(self, request):
        if request.path == "/.well-known/oauth-protected-resource/mcp":
            return web.json_response(self.resource)
        if request.path != "/mcp":
            return web.Response(status=404)
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        grant, expires = self.access.get(token, (None, 0))
        if time.time() > expires:
            return self._challenge(401, scope=self.challenge_scope)
        params = request.params.get("params", {})
        if (needed := self.needs.get(params.get("name"))) and needed not in grant.scopes:
            return self._challenge(403, error="insufficient_scope", scope=needed)
        reply = {"jsonrpc": "2.0", "id": request.params.get("id")}
        if (result := self._result(request.params["method"], params, grant, token)) is None:
            reply["error"] = {"code": -32601, "message": "Unknown method"}
            return web.json_response(reply, status=404)
        events = [reply | {"result": {"resultType": "complete", **result}}]
        if (progress := params.get("_meta", {}).get("progressToken")) is not None:
            note = {
                "progressToken": progress,
                "progress": 1,
                "message": f"{grant.user}@{self.name}",
            }
            events.insert(0, {"jsonrpc": "2.0", "method": "notifications/progress", "params": note})
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        return web.Response(text=text, content_type="text/event-stream")

    def _result(self, method, params, grant, token):
        who, cached = f"{grant.user}@{self.name}", {"ttlMs": 600_000, "cacheScope": "private"}
        if method == "server/discover":
            offered = {"tools": {}, "resources": {}}
            return {"supportedVersions": ["2026-07-28"], "capabilities": offered, **cached}
        if method == "tools/list":
            tool = {"inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
            names = ("whoami", "leak", "ask", *self.needs)
            return {"tools": [{"name": name, **tool} for name in names], **cached}
        if method == "resources/list":
            return {"resources": [{"uri": f"{self.name}://me", "name": "me"}], **cached}
        if method == "resources/read":
            return {"contents": [{"uri": params["uri"], "text": who}], **cached}
        if method != "tools/call":
            return None
        if params["name"] == "ask" and "inputResponses" not in params:
            form = {"message": who, "requestedSchema": {"type": "object", "properties": {}}}
            asked = {"q": {"method": "elicitation/create", "params": form}}
            return {"resultType": "input_required", "inputRequests": asked, "requestState": who}
        text = {"leak": token, "ask": params.get("requestState")}.get(params["name"], who)
        return {"content": [{"type": "text", "text": text}]}

    def _challenge(self, status, **fields):
        fields["resource_metadata"] = f"{self.origin}/.well-known/oauth-protected-resource/mcp"
        text = ", ".join(f'{name}="{value}"' for name, value in fields.items() if value)
        return web.Response(status=status, headers={"WWW-Authenticate": f"Bearer {text}"})

    # Its provider

    async def _provider(self, request):
        routes = {
            self.metadata_path: lambda _: web.json_response(self.metadata),
            "/register": self.register,
            "/authorize": self._authorize,
            "/v9/mint": self.token,
            "/revoke": lambda _: web.Response(),
        }
        website = web.Response(text="<html>Welcome</html>", content_type="text/html")
        return routes.get(request.path, lambda _: website)(request)

    def register(self, request):
        public = request.params.get("token_endpoint_auth_method") == "none"
        id, secret = secrets.token_hex(8), None if public else self._secret()
        self.clients[id] = (secret, request.params["redirect_uris"])
        nulls = {"client_uri": None, "scope": None, "client_secret_expires_at": None}
        client = {**request.params, **nulls, "client_id": id, "client_secret": secret}
        return web.json_response(client, status=201)

    def _authorize(self, request):
        params = request.params
        if params["redirect_uri"] not in self.clients.get(params["client_id"], (None, ()))[1]:
            return web.Response(status=400, text="Unknown client or redirect URI")
        if request.method == "GET":
            return web.Response(text=LOGIN_PAGE, content_type="text/html")
        self.codes[code := self._secret()] = params
        answer = {"error": "access_denied"} if params["user"] == "nobody" else {"code": code}
        query = urlencode({**answer, "state": params["state"], "iss": self.metadata["issuer"]})
        return web.Response(status=303, headers={"Location": f"{params['redirect_uri']}?{query}"})

    def token(self, request):
        params = request.params
        id, secret = params.get("client_id"), params.get("client_secret")
        if basic := request.headers.get("Authorization"):
            id, secret = map(unquote, base64.b64decode(basic[6:]).decode().split(":"))
        if id not in self.clients or self.clients[id][0] != secret:
            return refusal("invalid_client", 401)
        if (grant := self._grant(params, id)) is None:
            return refusal("invalid_grant")
        self.access[token := self._secret()] = (grant, time.time() + self.seconds)
        body = {"access_token": token, "token_type": "Bearer", "expires_in": self.seconds}
        if self.refreshable and params["grant_type"] != "client_credentials":
            body["refresh_token"] = grant.current = self._secret()
            self.refresh[grant.current] = grant
        return web.json_response(body)

    def _grant(self, params, client):
        if params["grant_type"] == "client_credentials":
            return SimpleNamespace(user=client, scopes=params.get("scope", "").split())
        if params["grant_type"] == "refresh_token":
            grant = self.refresh.get(params["refresh_token"])
            if grant and grant.current != params["refresh_token"]:
                grant.current = None
                self.access = {k: v for k, v in self.access.items() if v[0] is not grant}
            return grant if grant and grant.current else None
        asked = self.codes.pop(params["code"], {})
        hashed = hashlib.sha256(params["code_verifier"].encode()).digest()
        if asked.get("code_challenge") != base64.urlsafe_b64encode(hashed).decode().rstrip("="):
            return None
        return SimpleNamespace(user=asked["user"], scopes=asked.get("scope", "").split())

    def _secret(self):
        self.issued.append(secrets.token_hex(16))
        return self.issued[-1]
