"""A Server Card for a server that has none."""

import re
from urllib.parse import urlsplit

from lockgate.model.server import Handshake
from lockgate.protocol.versions import CARD_SCHEMA
from lockgate.protocol.wire import Json


def plain(url: str, handshake: Handshake) -> Json:
    """The lengths and the name's pattern are those of the card's schema."""
    info = {name: value for name, value in handshake.server_info.items() if type(value) is str}
    host = urlsplit(url).hostname or ""
    namespace = re.sub(r"[^A-Za-z0-9.-]", "-", ".".join(reversed(host.split("."))))
    name = re.sub(r"[^A-Za-z0-9._-]", "-", info.get("name") or "server")
    remote = {
        "type": "sse" if handshake.transport == "sse" else "streamable-http",
        "url": url,
        "supportedProtocolVersions": list(handshake.supported_versions or [handshake.version]),
    }
    return {
        "$schema": CARD_SCHEMA,
        "name": f"{namespace[:99]}/{name[:100]}",
        "version": (info.get("version") or "0.0.0")[:255],
        "description": (info.get("description") or info.get("title") or name)[:100],
        "remotes": [remote],
    }
