"""The fake server's HTTP transports. See fakes.py."""

import contextlib
import json
import select
import socket
import socketserver
import threading
import types
import uuid
from http.server import BaseHTTPRequestHandler

from tests.support.fakes_server import META, Crash, Folder, Session

STATUS = {-32020: 400, -32021: 400, -32022: 400, -32601: 404}  # Of a modern server's errors.


class Listener(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 512

    def __init__(self, fake, transport, tls, port):
        super().__init__(("127.0.0.1", port), Http)
        self.server_port = self.server_address[1]
        self.fake, self.transport, self.tls = fake, transport, tls
        self.folder = Folder(fake.folder)
        self.sessions = {}
        self.sockets = set()

    def finish_request(self, request, address):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if self.tls:
                request = stack.enter_context(self.tls.wrap_socket(request, server_side=True))
            self.sockets.add(request)
            stack.callback(self.sockets.discard, request)
            super().finish_request(request, address)

    def new_session(self):
        id = uuid.uuid4().hex
        self.sessions[id] = Session(self.folder)
        return id

    def forget_sessions(self):
        forgotten, self.sessions = self.sessions, {}
        for session in forgotten.values():
            session.closed = True

    def stop(self):
        self.shutdown()
        self.server_close()
        for each in list(self.sockets):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)
        self.forget_sessions()


class Http(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None):
        kind = "text/plain" if isinstance(body, bytes) else "application/json"
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._start(status, {"Content-Type": kind, "Content-Length": len(data), **(headers or {})})
        self.wfile.write(data)
        return True

    def open_stream(self, headers=None):
        self.streaming = True
        stream = {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}
        self._start(200, stream | (headers or {}))
        return True

    def event(self, message, id=None):
        head = "" if id is None else f"id: {id}\n"
        return self.write(f"{head}data: {json.dumps(message) if message else ''}\n\n".encode())

    def write(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        return True

    def hang_up(self):
        self.streaming, self.close_connection = False, True
        return True

    def gone(self):
        """A client that awaits a response sends nothing, unless it is hanging up."""
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        return bool(poll.poll(0))

    def _start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _serve(self):
        fake, self.streaming, self.verb = self.server.fake, False, self.command
        self.headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.message = json.loads(body) if body else {}
        seen = {name: getattr(self, name) for name in ("verb", "path", "headers", "message")}
        fake.requests.append(types.SimpleNamespace(**seen))
        required = fake.settings.get("require", {}).items()
        if any(self.headers.get(name.lower()) != value for name, value in required):
            self.reply(401, b"Unauthorized", {"WWW-Authenticate": "Bearer"})
            return
        if self.message:
            self.server.folder.record("received", self.message)
        try:
            if not (fake.intercept and fake.intercept(self)):
                (self._old if self.server.transport == "sse" else self._streamable)()
        except Crash:
            self.hang_up()
        if self.streaming:
            self.write(b"")

    do_GET = do_POST = do_DELETE = _serve

    def _streamable(self):
        server, message, settings = self.server, self.message, self.server.fake.settings
        meta = (message.get("params") or {}).get("_meta") or {}
        modern = settings["era"] == "both" and META + "protocolVersion" in meta
        if modern or settings["era"] == "modern":
            if self.verb != "POST":
                return self.reply(405)
            return self._answer(Session(server.folder), {}, STATUS)
        id = self.headers.get("mcp-session-id")
        if message.get("method") == "initialize":
            id = server.new_session()
        if (session := server.sessions.get(id)) is None:
            error = {"code": -32000, "message": "No valid session ID provided"}
            return self.reply(404 if id else 400, {"jsonrpc": "2.0", "id": None, "error": error})
        if self.verb == "POST":
            return self._answer(session, {"Mcp-Session-Id": id}, {})
        if self.verb == "DELETE":
            server.sessions.pop(id).closed = True
            return self.reply(200)
        if status := settings.get("get_status"):
            return self.reply(status, b"No stream here")
        return session.announce(self.event, self.gone, self.open_stream)

    def _answer(self, session, headers, statuses):
        answered = []

        def send(message):
            status = statuses.get(message.get("error", {}).get("code"), 200)
            plain = status != 200 or not self.server.fake.settings.get("stream")
            if not answered and "method" not in message and plain:
                self.reply(status, message, headers)
            else:
                if not answered:
                    self.open_stream(headers)
                self.event(message)
            answered.append(message)

        session.handle(self.message, send, self.gone)
        if "id" not in self.message or "method" not in self.message:
            self.reply(202)
        elif not answered:
            while not self.gone():
                select.select([], [], [], 0.05)
            self.hang_up()

    def _old(self):
        server, (path, _, id) = self.server, self.path.partition("?session=")
        if self.verb == "GET":
            return self._old_stream(server.new_session())
        if path != server.fake.settings.get("post_path", "/messages"):
            return self.reply(405 if path == "/sse" else 404, b"Not here")
        if (session := server.sessions.get(id)) is None:
            return self.reply(404, b"Unknown session")
        self.reply(202, b"Accepted")
        return threading.Thread(target=self._old_answer, args=(session, self.message)).start()

    def _old_stream(self, id):
        session, lock = self.server.sessions[id], threading.Lock()

        def send(message):
            with lock, contextlib.suppress(OSError, ValueError):
                self.event(message)

        def opened():
            self.open_stream()
            endpoint = self.server.fake.settings.get("endpoint", "/messages")
            self.write(f"event: endpoint\ndata: {endpoint}?session={id}\n\n".encode())

        session.send = send
        session.announce(send, self.gone, opened)
        session.closed = True

    @staticmethod
    def _old_answer(session, message):
        try:
            session.handle(message, session.send)
        except Crash:
            session.closed = True
