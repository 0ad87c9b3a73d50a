"""A token issuer that can misbehave, and a way to serve any aiohttp handler on loopback."""

import contextlib
import json
import time
from collections import Counter

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec


@contextlib.asynccontextmanager
async def serving(handler, tls=None):
    """Answer every request with `handler`. Yields the origin."""
    runner = web.ServerRunner(web.Server(handler), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        yield f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


class Issuer:
    url = ""

    def __init__(self):
        self.keys = {}
        self.opaque = {}  # What introspection says of each token.
        self.metadata = {}  # Overrides.
        self.asked = Counter()
        self.authorization = None
        self.down = False
        self.missing = {"status": 404}  # The response for any other path.
        self.rotate()

    def rotate(self, *, keep=False):
        self.kid = f"key-{time.monotonic_ns()}"
        self.keys = (self.keys if keep else {}) | {
            self.kid: ec.generate_private_key(ec.SECP256R1())
        }

    def claims(self, audience, **changes):
        claims = {"iss": self.url, "aud": audience, "sub": "an", "exp": int(time.time()) + 3600}
        return {name: value for name, value in (claims | changes).items() if value is not None}

    def token(self, audience, **changes):
        payload = json.dumps(self.claims(audience, **changes)).encode()
        return jwt.PyJWS().encode(payload, self.keys[self.kid], "ES256", {"kid": self.kid})

    async def handle(self, request):
        self.asked[request.path] += 1
        if self.down:
            return web.Response(status=503)
        match request.path:
            case "/.well-known/openid-configuration":
                document = {"issuer": self.url, "jwks_uri": self.url + "/jwks"}
                return web.json_response(document | self.metadata)
            case "/jwks":
                to_jwk = jwt.algorithms.ECAlgorithm.to_jwk
                keys = [
                    to_jwk(key.public_key(), as_dict=True) | {"kid": kid}
                    for kid, key in self.keys.items()
                ]
                return web.json_response({"keys": keys})
            case "/introspect":
                self.authorization = request.headers.get("Authorization")
                claims = self.opaque.get((await request.post())["token"])
                return web.json_response({"active": bool(claims)} | (claims or {}))
        return web.Response(**self.missing)


@contextlib.asynccontextmanager
async def issuing(tls=None):
    issuer = Issuer()
    async with serving(issuer.handle, tls) as issuer.url:
        yield issuer
