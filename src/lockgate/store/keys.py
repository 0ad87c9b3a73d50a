"""The store's keys.

The user's key (LOCKGATE_SECRET_KEY, the OS keyring or a file) encrypts one random root key, which
the store holds. Every other key is derived from the root for one purpose. So the user's key can be
replaced without rewriting a record, and digests and audit chains outlive the change.
"""

import contextlib
import hmac
import os
import secrets
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from lockgate.config.files import data_folder, home
from lockgate.protocol.errors import ConfigError
from lockgate.store.database import Connection

VARIABLE = "LOCKGATE_SECRET_KEY"
PREVIOUS_VARIABLE = "LOCKGATE_PREVIOUS_SECRET_KEY"
FILE_NAME = "secret.key"
KEYRING_ENTRY = ("lockgate", "secret-key")
MIN_CHARACTERS = 32
NONCE_BYTES = 12
MAKE_ONE = "Make one with: openssl rand -base64 32"


class Cipher:
    """AES-256-GCM. What is encrypted for one context cannot be used in another."""

    def __init__(self, key: bytes) -> None:
        self._aead = AESGCM(key)

    def encrypt(self, data: bytes, context: bytes, nonce: bytes = b"") -> bytes:
        nonce = nonce or os.urandom(NONCE_BYTES)
        return nonce + self._aead.encrypt(nonce, data, context)

    def decrypt(self, data: bytes, context: bytes) -> bytes | None:
        try:
            return self._aead.decrypt(data[:NONCE_BYTES], data[NONCE_BYTES:], context)
        except (InvalidTag, ValueError, TypeError):
            return None


def derive(key: bytes, purpose: str) -> bytes:
    return hmac.digest(key, purpose.encode(), "sha256")


def from_environment(*, required: bool) -> str | None:
    key = os.environ.get(VARIABLE, "").strip()
    if not key and required:
        raise ConfigError(
            "secret_key_missing",
            f"A PostgreSQL store needs {VARIABLE}, the same on every replica.",
            remedy=MAKE_ONE,
        )
    if key and len(key) < MIN_CHARACTERS:
        raise ConfigError(
            "secret_key_short",
            f"{VARIABLE} has fewer than {MIN_CHARACTERS} characters.",
            remedy=MAKE_ONE,
        )
    return key or None


def from_machine(folder: Path) -> str | None:
    """The key in this machine's file or keyring."""
    try:
        return (folder / FILE_NAME).read_text("utf-8-sig", errors="replace").strip()
    except FileNotFoundError:
        if not _uses_keyring(folder):
            return None
    import keyring

    with contextlib.suppress(Exception):  # Each backend fails in its own way when it is absent.
        return keyring.get_password(*KEYRING_ENTRY)
    return None


def known(key: str | None) -> frozenset[str]:
    """The user's key, and the one that it replaces."""
    return frozenset(filter(None, (key, os.environ.get(PREVIOUS_VARIABLE, "").strip())))


def unwrap(sql: Connection, key: str | None) -> bytes | None:
    """The root key, if this key opens it."""
    rows = sql.execute("SELECT wrapped FROM root_key")
    return _wrapper(key).decrypt(rows[0][0], b"") if rows and key else None


def at_rest(root: bytes) -> Cipher:
    return Cipher(derive(root, "at rest"))


def root_key(sql: Connection, key: str | None, folder: Path, store_name: str) -> bytes:
    """Unwrap the root key, or make one for a new store. Runs in a write transaction."""
    if not sql.execute("SELECT 1 FROM root_key"):
        root = os.urandom(32)
        key = key or from_machine(folder) or _create(folder)
        sql.execute("INSERT INTO root_key (wrapped) VALUES (?)", _wrapper(key).encrypt(root, b""))
        return root

    key = key or from_machine(folder)  # Another process may have just made it.
    if not key:
        raise ConfigError(
            "secret_key_missing",
            "The key that this store was made with is not there.",
            endpoint=store_name,
            remedy=f"Unlock the OS keyring, restore {folder / FILE_NAME}, or set {VARIABLE}.",
        )
    if opened := unwrap(sql, key):
        return opened
    if opened := unwrap(sql, os.environ.get(PREVIOUS_VARIABLE, "").strip()):
        sql.execute("UPDATE root_key SET wrapped = ?", _wrapper(key).encrypt(opened, b""))
        sql.request_scrub()  # Or the previous key would still open a copy of the files.
        return opened
    raise ConfigError(
        "secret_key_wrong",
        "This store was made with another key.",
        endpoint=store_name,
        remedy=f"Set {VARIABLE} to that key. To replace it, put it in {PREVIOUS_VARIABLE}.",
    )


def _wrapper(key: str) -> Cipher:
    return Cipher(derive(key.encode(errors="surrogateescape"), "root key"))


def _uses_keyring(folder: Path) -> bool:
    return home() is None and folder == data_folder()


def _create(folder: Path) -> str:
    key = secrets.token_urlsafe(32)
    if _uses_keyring(folder):
        import keyring

        with contextlib.suppress(Exception):
            keyring.set_password(*KEYRING_ENTRY, key)
            if keyring.get_password(*KEYRING_ENTRY) == key:  # The null backend keeps nothing.
                return key
    draft = folder / f"{FILE_NAME}.new"
    draft.touch(0o600)
    with draft.open("w", encoding="utf-8") as file:
        print(key, file=file, flush=True)
        os.fsync(file.fileno())
    draft.replace(folder / FILE_NAME)
    return key
