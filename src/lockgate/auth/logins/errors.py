"""The ways in which signing in fails, each with its remedy."""

from collections.abc import Sequence

from lockgate.model.server import Target
from lockgate.protocol.errors import NeedsLogin, ServerError
from lockgate.protocol.text import command, one_line

_AUDIENCE = "The provider may want `oauth.resource`, or an audience in `oauth.authorize_params`."
REMEDIES = {
    "needs_login": "Run `{login}`.",
    "login_failed": "Run `{login}` again.",
    "login_denied": "Run `{login}` again, and allow the access.",
    "login_expired": "Start the sign-in again, in one browser from start to end.",
    "login_unavailable": "Try again later. Any stored tokens are kept.",
    "login_discovery_failed": "Check the URL. If the server names no provider, set `oauth.issuer`.",
    "login_port_busy": "Free the port, or register another and set `oauth.redirect_port`.",
    "address_refused": "If that is the provider you mean, set `oauth.issuer`.",
    "plain_http_refused": "Use https:// (in `public_url` too), or set `allow_http = true`.",
    "issuer_required": "If the client was registered there, set `oauth.issuer` to it.",
    "issuer_mismatch": "Set `oauth.issuer` to the provider's own spelling, if you trust it.",
    "resource_mismatch": "Check the URL, or set `oauth.resource`.",
    "pkce_unsupported": "If it supports S256 but lists no methods, set `oauth.assume_pkce`.",
    "registration_unsupported": "Register a client, and set `oauth.client_id` and `oauth.issuer`.",
    "client_credentials_rejected": "Check `oauth.client_id`, and its secret or key.",
    "scope_not_granted": "Have the provider allow those scopes, and list them in `oauth.scopes`.",
    "token_rejected": _AUDIENCE,
}


def failure(target: Target, code: str, problem: str) -> ServerError:
    """`problem` may quote a server."""
    kind = NeedsLogin if code == "needs_login" else ServerError
    remedy = REMEDIES[code].format(login=command("login", target.declared.name))
    error = kind(code, one_line(problem), stage="login", endpoint=target.endpoint, remedy=remedy)
    return error.never_ran()


def needs_login(target: Target, why: str | None = None) -> ServerError:
    return failure(target, "needs_login", why or "The server wants a sign-in")


def token_rejected(target: Target) -> ServerError:
    if target.entry.auth == "client_credentials":
        return failure(target, "token_rejected", "The server refuses a token that was just issued")
    error = needs_login(target, "The server refuses the token")
    error.remedy += f" If it refuses a new one too, signing in again will not help. {_AUDIENCE}"
    return error


def scope_not_granted(target: Target, scopes: Sequence[str]) -> ServerError:
    problem = (
        f"The server wants scopes that were not granted: {' '.join(scopes)[:200] or 'unnamed'}"
    )
    return failure(target, "scope_not_granted", problem)
