"""A web site and a registry on loopback, and the documents that they serve."""

import contextlib
import json
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

SCHEMAS = "https://static.modelcontextprotocol.io/schemas"
CARD_TYPE = "application/mcp-server-card+json"
OFFICIAL = "io.modelcontextprotocol.registry/official"


def card(name, url, **fields):
    return {
        "$schema": f"{SCHEMAS}/v1/server-card.schema.json",
        "name": name,
        "version": "1.0.0",
        "description": "A server for a test.",
        "remotes": [{"type": "streamable-http", "url": url}],
    } | fields


def catalog(*urls, type=CARD_TYPE):
    entries = [
        {"identifier": f"urn:air:test:{n}", "type": type, "url": u} for n, u in enumerate(urls)
    ]
    return {"specVersion": "1.0", "entries": entries}


def listing(name, **fields):
    about = {"name": name, "version": "1.0.0", "description": "A server for a test."}
    return {"$schema": f"{SCHEMAS}/2025-12-11/server.schema.json"} | about | fields


def package(kind, identifier, **fields):
    fields = {"version": "1.2.3", "transport": {"type": "stdio"}} | fields
    return {"registryType": kind, "identifier": identifier} | fields


class Site:
    """`pages` maps a path to a document, or to a function from a request to (status, headers,
    body). Under /v0.1 it is a registry of what was published."""

    def __init__(self):
        self.pages = {}
        self.headers = {}  # Of every document.
        self.requests = []
        self.replies = []  # What the registry has answered.
        self.rows = []
        self.token = None
        self.page_size = 2

    def publish(self, server, status="active", **standing):
        self.rows = [row for row in self.rows if row["server"].get("name") != server.get("name")]
        meta = {OFFICIAL: {"status": status, "isLatest": True, **standing}}
        self.rows.append({"server": server, "_meta": meta})

    def asked(self, path):
        return [request for request in self.requests if request.path == path]

    @contextlib.contextmanager
    def serve(self):
        with _Server(("127.0.0.1", 0), _Handler) as server:
            server.site = self
            self.domain = f"127.0.0.1:{server.server_port}"
            self.url = f"http://{self.domain}"
            thread = threading.Thread(target=server.serve_forever, args=(0.02,))
            thread.start()
            try:
                yield self
            finally:
                server.shutdown()
                thread.join()

    def answer(self, request):
        page = self.pages.get(request.path)
        if callable(page):
            return page(request)
        if page is None and request.path.startswith("/v0.1/servers"):
            if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
                return 401, {}, {"error": "A token is needed"}
            if page := self._registry(request):
                self.replies.append(page)
        return (404, {}, {"error": "Not found"}) if page is None else (200, self.headers, page)

    def _registry(self, request):
        if request.path != "/v0.1/servers":
            name, _, version = map(unquote, request.path.split("/")[3:])
            rows = (row for row in self.rows if row["server"]["name"] == name)
            return next((r for r in rows if version in ("latest", r["server"]["version"])), None)
        search = request.query.get("search", "").lower()
        rows = [row for row in self.rows if search in row["server"]["name"].lower()]
        start = int(request.query.get("cursor", "at:0").removeprefix("at:"))
        page = rows[start : (end := start + self.page_size)]
        more = {"nextCursor": f"at:{end}"} if end < len(rows) else {}
        return {"servers": page, "metadata": {"count": len(page), **more}}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(parts.query).items()}
        request = types.SimpleNamespace(path=parts.path, query=query, headers=self.headers)
        self.server.site.requests.append(request)
        status, headers, body = self.server.site.answer(request)
        if not isinstance(body, bytes):
            headers, body = (
                {"Content-Type": "application/json"} | headers,
                json.dumps(body).encode(),
            )
        with contextlib.suppress(OSError):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
