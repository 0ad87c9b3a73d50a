"""Publishers' Ed25519 keys, and detached JWS (RFC 7515 appendix F, RFC 8037).

There is one algorithm, and a key never comes from the document that it is to verify.
"""

import base64
import hashlib

import msgspec
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from lockgate.protocol import wire

_PREFIX = "ed25519:"
_TYPE = "lockgate-manifest"  # Keeps a signature made for anything else from counting here.


class _Header(msgspec.Struct, forbid_unknown_fields=True):
    alg: str
    kid: str
    typ: str


def generate() -> str:
    """A new private key, as PKCS #8 PEM."""
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return Ed25519PrivateKey.generate().private_bytes(*form, serialization.NoEncryption()).decode()


def load(pem: str) -> Ed25519PrivateKey:
    """Raises ValueError."""
    try:
        key = serialization.load_pem_private_key(pem.encode(), password=None)
    except TypeError:
        raise ValueError("it is encrypted with a password") from None
    except (ValueError, UnsupportedAlgorithm):
        raise ValueError("it is not a private key in PEM form") from None
    if not isinstance(key, Ed25519PrivateKey):
        raise ValueError("it is not an Ed25519 key")
    return key


def public(key: Ed25519PrivateKey) -> str:
    """The public half, as one line that fits in lockgate.toml."""
    return _PREFIX + _encode(key.public_key().public_bytes_raw())


def key_id(public_key: str) -> str:
    """The key's JWK thumbprint (RFC 7638)."""
    jwk = {"crv": "Ed25519", "kty": "OKP", "x": _encode(_raw(public_key))}
    return _encode(hashlib.sha256(wire.dumps(jwk)).digest())


def sign(key: Ed25519PrivateKey, payload: bytes) -> str:
    header = _encode(msgspec.json.encode(_Header("EdDSA", key_id(public(key)), _TYPE)))
    return f"{header}..{_encode(key.sign(_signing_input(header, payload)))}"


def signer(unverified: str) -> str:
    """The id of the key that a signature names. Raises ValueError."""
    encoded, payload, _ = unverified.split(".")
    header = msgspec.json.decode(_decode(encoded), type=_Header)
    if payload or (header.alg, header.typ) != ("EdDSA", _TYPE):
        raise ValueError(f"it is not a detached EdDSA signature of type {_TYPE}")
    return header.kid


def verify(public_key: str, unverified: str, payload: bytes) -> None:
    """Raises ValueError."""
    header, _, signature = unverified.split(".")
    key = Ed25519PublicKey.from_public_bytes(_raw(public_key))
    try:
        key.verify(_decode(signature), _signing_input(header, payload))
    except InvalidSignature:
        raise ValueError("the signature does not match") from None


def _signing_input(header: str, payload: bytes) -> bytes:
    return f"{header}.{_encode(payload)}".encode()


def _raw(public_key: str) -> bytes:
    return _decode(public_key.removeprefix(_PREFIX).strip())


def _encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _decode(text: str) -> bytes:
    return base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
