"""What both servers share: settings from the environment, and the choice of stdio or HTTP."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from mcp.server.auth.settings import AuthSettings
from mcp.server.caching import CacheHint
from mcp.server.mcpserver import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from lockgate.serverkit import Audit, OAuthVerifier
from orders.sample import default_database

_LISTS = ("server/discover", "tools/list", "prompts/list", "resources/templates/list")


def options() -> dict[str, Any]:
    """The MCPServer arguments that do not depend on the server or its transport."""
    return {
        "version": "1.0.0",
        "middleware": [Audit()],
        "log_level": "WARNING",
        # Definitions change only with a deployment.
        "cache_hints": dict.fromkeys(_LISTS, CacheHint(ttl_ms=300_000)),
        "subscriptions": False,
    }


def description(tool: Callable[..., Any]) -> str:
    """The docstring on one line. Python 3.13 indents it unlike 3.11, and clients pin this text."""
    return " ".join((tool.__doc__ or "").split())


def serve(
    build: Callable[..., MCPServer[Any]], *, database_variable: str, scope: str, sessions: bool
) -> None:
    parser = argparse.ArgumentParser(description="Serves stdio, or HTTP if given a port.")
    parser.add_argument("--port", type=int, help="needs ORDERS_URL and ORDERS_ISSUER")
    parser.add_argument("--host", default="127.0.0.1")
    arguments = parser.parse_args()
    database = os.environ.get(database_variable) or default_database()
    if arguments.port is None:
        build(database).run("stdio")
        return

    url, issuer = _required("ORDERS_URL"), _required("ORDERS_ISSUER")
    auth = AuthSettings.model_validate(
        {
            "issuer_url": issuer,
            "resource_server_url": url,
            "required_scopes": [scope],
            "validate_token_resource": True,
        }
    )
    public = urlsplit(url)
    build(database, auth=auth, token_verifier=OAuthVerifier(issuer, audience=url)).run(
        "streamable-http",
        host=arguments.host,
        port=arguments.port,
        streamable_http_path=public.path or "/",
        stateless_http=not sessions,
        transport_security=TransportSecuritySettings(
            allowed_hosts=[public.netloc], allowed_origins=[f"{public.scheme}://{public.netloc}"]
        ),
    )


def _required(name: str) -> str:
    return os.environ.get(name) or sys.exit(f"Serving HTTP needs the variable {name}.")
