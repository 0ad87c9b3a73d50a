"""What a manifest declares about its server, and whether a handshake confirms it."""

from collections.abc import Collection
from typing import Any

from lockgate.model.candidate import Claims
from lockgate.model.server import Handshake
from lockgate.protocol.wire import Json, as_list, objects

_CAPABILITIES = ("tools", "prompts", "resources", "logging", "completions")


def claims_of(document: Json, remote: Json | None = None) -> Claims:
    """From a card of any shape. `remote` is the endpoint meant, where the card lists several."""
    info = document.get("serverInfo")
    about = info if type(info) is dict else document
    remotes = [remote] if remote else objects(document.get("remotes"))
    versions = [document.get("protocolVersion")]
    for part in (document, *remotes):
        versions += as_list(part.get("supportedProtocolVersions"))
    # Where there is no `serverInfo`, only the official formats' `version` is the server's own.
    versioned = about is info or "remotes" in document
    return Claims(
        name=_text(about.get("name")),
        version=_text(about.get("version")) if versioned else "",
        protocol_versions=tuple(dict.fromkeys(filter(None, map(_text, versions)))),
        capabilities=_capabilities(document.get("capabilities")),
        tools=_tools(document.get("tools")),
    )


def contradiction(
    claims: Claims, handshake: Handshake, tools: Collection[str] | None = None
) -> str | None:
    """The first claim that the live server denies. A missing value is no conflict."""
    info = handshake.server_info
    names = {_text(info.get(key)).casefold() for key in ("name", "title")} - {""}
    # A card's name has a namespace, which servers seldom repeat in the handshake.
    claimed = {claims.name.casefold(), claims.name.rpartition("/")[2].casefold()}
    if claims.name and names and names.isdisjoint(claimed):
        return _differs("name", claims.name, info.get("name"))
    if claims.version and _text(info.get("version")) not in ("", claims.version):
        return _differs("version", claims.version, info["version"])
    if declared := set(claims.protocol_versions):
        # A modern server may list only the modern versions, though it also speaks older ones.
        live = set(handshake.supported_versions)
        denied = {version for version in declared - live if live and version >= min(live)}
        if denied or handshake.version not in declared:
            spoken = sorted(live) or handshake.version
            return _differs("protocol versions", sorted(declared), spoken)
    for name, present in claims.capabilities.items():
        if present != (name in handshake.capabilities):
            return _differs(f"{name} capability", present, not present)
    if claims.tools is not None and tools is not None and set(claims.tools) != set(tools):
        return f"the manifest and the server differ on the tool {min({*claims.tools} ^ {*tools})!r}"
    return None


def _differs(what: str, claimed: Any, live: Any) -> str:
    return f"the manifest gives the {what} as {claimed!r}, and the server as {live!r}"


def _capabilities(declared: Any) -> dict[str, bool]:
    if type(declared) is not dict:
        return {name: True for name in _CAPABILITIES if name in as_list(declared)}
    said = (name for name in _CAPABILITIES if declared.get(name) is not None)
    return {name: declared[name] is not False for name in said}


def _tools(declared: Any) -> tuple[str, ...] | None:
    if type(declared) is not list or declared == ["dynamic"]:
        return None
    return tuple(_text(tool.get("name") if type(tool) is dict else tool) for tool in declared)


def _text(value: Any) -> str:
    return value if type(value) is str else ""
