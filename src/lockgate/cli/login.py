"""login and logout."""

import asyncio
import contextlib
import os
import secrets
import sys
import threading
import webbrowser
from typing import Annotated

import typer

from lockgate.auth.logins import Logins, errors, loopback, owner_of
from lockgate.auth.logins.records import slot_of
from lockgate.cli import output, prompts
from lockgate.cli.options import flag
from lockgate.cli.runtime import open_core
from lockgate.config.variables import templates, variables
from lockgate.host.inventory.server import Server
from lockgate.model.caller import LOCAL_USER
from lockgate.model.server import Target
from lockgate.protocol.errors import ConfigError, LockgateError
from lockgate.protocol.text import one_line

Name = Annotated[str, typer.Argument(help="The server.")]


async def login(
    name: Name,
    browser: Annotated[bool, typer.Option(help="Open a browser, or only print the link.")] = True,
    yes: Annotated[bool, flag("Agree to what the entry sends.")] = False,
) -> None:
    """Sign in to a server. It need not be approved yet.

    The BROWSER variable chooses the browser. Over SSH, open the link anywhere, and paste the
    address at which the browser ends up.

    Examples:
      lockgate login crm
      lockgate login crm --no-browser
    """
    async with open_core(reviewing=True) as core:
        server = core.servers.named(name)
        target = server.located()
        if server.state == "denied":
            raise server.refusal()
        if not yes:
            await _agree(server)
        if target.entry.auth == "client_credentials":  # Nobody signs in, but it can be tried.
            await core.logins.credentials(lambda: target, owner_of(target, LOCAL_USER)).headers()
        else:
            await sign_in(core.logins, target, browser=browser)
        output.line(f"Signed in to {one_line(name)}.")


async def logout(
    name: Name,
    user: Annotated[str, typer.Option(help="Whose sign-in, on a per-user server.")] = LOCAL_USER,
) -> None:
    """Revoke and forget a server's tokens, and the client that was registered for them.

    Examples:
      lockgate logout crm
      lockgate logout crm --user an
    """
    async with open_core(reviewing=True) as core:
        target = core.servers.named(name).located()
        if user != LOCAL_USER and not target.entry.per_user:
            raise typer.BadParameter("this server's sign-in is shared", param_hint="--user")
        logins, owner = core.logins, owner_of(target, user)
        # A sign-in is kept under its config's path, which may be another on the gateway.
        here = {it.key for it in core.servers.values()}
        elsewhere = await logins.entries_signed_in(target, owner) - here
        keys = [target.declared.key, *(elsewhere if user != LOCAL_USER else ())]
        outcomes = {await logins.logout(target, owner, user=LOCAL_USER, key=key) for key in keys}
        if outcomes == {None} and (elsewhere or user != LOCAL_USER):
            raise _not_found(name, user)
    if outcomes == {None}:
        return output.line(f"There was no sign-in to {one_line(name)}.")
    output.line(f"Signed out of {one_line(name)}.")
    if False in outcomes:
        output.note("The provider did not revoke the tokens. Remove the access in its settings.")
    return None


def _not_found(name: str, user: str) -> LockgateError:
    if user == LOCAL_USER:
        problem = f"The sign-in to {one_line(name)} was made under a config at another path"
        return LockgateError("login_not_found", problem, remedy="Name that file with -c.")
    return LockgateError(
        "login_not_found",
        f"This store has no sign-in of {one_line(user)} to {one_line(name)}",
        remedy="Spell the user as the log does, and use the gateway's store and server URL.",
    )


async def sign_in(logins: Logins, target: Target, *, browser: bool = True) -> None:
    """Sign the machine's own user in. Several at once open one tab, and all end with it."""
    owner, seconds = owner_of(target, LOCAL_USER), logins.limits.answer_seconds
    before = await logins.signed_in_at(target, owner)
    slot = slot_of(logins.store, target, owner)
    try:
        async with asyncio.timeout(seconds), contextlib.AsyncExitStack() as stack:
            with output.progress("Waiting for any other sign-in to this server to end"):
                await stack.enter_async_context(logins.store.lock(f"login {slot}"))
            if await logins.signed_in_at(target, owner) not in (None, before):
                return
            try:
                await _attempt(logins, target, owner, browser)
            except LockgateError as error:
                if error.code != "client_credentials_rejected" or target.oauth.client_id:
                    raise
                output.note("The provider has forgotten this client. Registering again.")
                await _attempt(logins, target, owner, browser)
    except TimeoutError:
        problem = f"The sign-in was not finished within {seconds:g} s"
        raise errors.failure(target, "login_expired", problem) from None


async def _attempt(logins: Logins, target: Target, owner: str, browser: bool) -> None:
    slot, secret = slot_of(logins.store, target, owner), secrets.token_urlsafe()
    ended: asyncio.Queue[LockgateError | None] = asyncio.Queue()

    async def answer(url: str) -> str | None:
        attempt = await logins.attempt(url)
        if not attempt or not attempt.began_in(secret):
            return None
        try:
            await logins.finish(target, url, browser=secret)
        except LockgateError as error:
            ended.put_nowait(error)
            return f"The sign-in failed: {error.message}"
        ended.put_nowait(None)
        return "Signed in. You can close this tab."

    async def read_pasted() -> None:
        question = "If the browser is on another machine, paste the address that it ends at:"
        with contextlib.suppress(EOFError):
            while not await answer((await prompts.ask(question, otherwise="")).strip()):
                question = "That is not this sign-in's address. Paste the whole of it:"

    async with loopback.listening(logins.store, target, slot, answer) as redirect_uri:
        with output.progress(f"Asking {target.endpoint} where to sign in"):
            url = await logins.begin(
                target, owner, user=LOCAL_USER, browser=secret, redirect_uri=redirect_uri
            )
        if browser and _has_browser():
            # Some browsers do not return until they are closed.
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        elif browser and not prompts.interactive():
            remedy = "Set BROWSER, or pass --no-browser to print the link and wait."
            raise ConfigError("no_terminal", "There is no browser to sign in with", remedy=remedy)
        output.note(f"Sign in to {one_line(target.declared.name)} at:\n\n  {url}\n")
        pasting = asyncio.create_task(read_pasted()) if prompts.interactive() else None
        try:
            failure = await ended.get()
        finally:
            if pasting and pasting.cancel():
                output.note()  # Ends the line of the question.
    if failure:
        raise failure


def _has_browser() -> bool:
    """Without a display, `webbrowser` would hand the terminal to a text browser."""
    named = any(os.environ.get(name) for name in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))
    return named or (sys.platform in ("darwin", "win32") and "SSH_CONNECTION" not in os.environ)


async def _agree(server: Server) -> None:
    """`login` is consent to contact a server, but not to send it what a cloned repository picked
    out of the environment."""
    if server.declared.own or server.state in ("trusted", "restricted"):
        return
    sent = [text for place, text in templates(server.entry) if place.startswith(("url", "oauth."))]
    if not (names := [name for text in sent for name in variables(text)]):
        return
    to = server.entry.oauth.issuer
    where = f"{server.origin} and {to}" if to else server.origin
    output.note(one_line(f"{server.declared.source} has this sign-in send {', '.join(names)}"))
    if not await prompts.confirm(f"Send that to {where}?", otherwise="Pass --yes."):
        raise typer.Exit(1)
