"""`lockgate outdated` and `lockgate upgrade`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from lockgate.cli import approve_code, output
from lockgate.cli import approve_screen as screen
from lockgate.cli import approve_view as view
from lockgate.cli.approve_flags import AcceptHints, AllowScripts, Flags, Newest, Yes
from lockgate.cli.approve_steps import Review, attempts, choose, declined, these
from lockgate.cli.options import AsJson, flag
from lockgate.cli.runtime import open_core
from lockgate.host.admin.locking import Choice, Code
from lockgate.host.inventory import lockfile
from lockgate.host.inventory.server import Server
from lockgate.host.pins.code import NOT_LOCKED, Update, remove_unused
from lockgate.model.pin import Pin
from lockgate.model.server import Failure
from lockgate.protocol.errors import LockgateError, TrustError
from lockgate.protocol.text import command, one_line
from lockgate.protocol.wire import Json
from lockgate.trust import trees

if TYPE_CHECKING:
    from lockgate.host.core import Core

Names = Annotated[list[str] | None, typer.Argument(metavar="NAME", help="Default: every server.")]
_MARKS: dict[str, output.Style] = {"+": "green", "-": "red", "@": "dim"}


async def outdated(names: Names = None, newest: Newest = False, as_json: AsJson = False) -> None:
    """List the locked servers that have newer packages. No server is launched.

    Examples:
      lockgate outdated
      lockgate outdated --json
    """
    async with open_core() as core:
        servers = _named(core, names) or [it for it in _local(core) if it.code]
        found = await attempts(
            "Looking up", servers, lambda it: core.upgrades.check(it, newest=newest)
        )
    if as_json:
        output.document([_document(*it) for it in found.items()])
    else:
        for server, update in found.items():
            _show(server, update)
        if any(isinstance(it, Update) and it.changes for it in found.values()):
            output.note(f"`{command('upgrade')}` shows more, and asks before it switches.")
        elif not found:
            output.note("No server has locked code.")
    raise typer.Exit(int(any(isinstance(it, LockgateError) for it in found.values())))


async def upgrade(
    names: Names = None,
    yes: Yes = False,
    diff: Annotated[bool, flag("Also show how the server's own code changes.")] = False,
    back: Annotated[bool, flag("Return to the code before the last upgrade.")] = False,
    newest: Newest = False,
    allow_scripts: AllowScripts = False,
    accept_hints: AcceptHints = False,
) -> None:
    """Show what newer packages would change, then switch to them. It also locks a server that was
    approved without a lock.

    Examples:
      lockgate upgrade
      lockgate upgrade --diff files
      lockgate upgrade --back files
    """
    if back and not names:
        raise typer.BadParameter("name the server that is to go back")
    async with open_core() as core:
        servers = _named(core, names) or _local(core)
        before = [it.code for it in servers]
        flags = Flags(
            yes=yes,
            accept_hints=accept_hints,
            allow_scripts=allow_scripts,
            code=Choice(upgrade=True, newest=newest),
        )
        steps = _Upgrade(core, flags, diff=diff)
        await (steps.go_back(servers) if back else steps.run(servers))
        await remove_unused(core.runtime)  # Such as what an earlier review declined.
        if not servers:
            output.note("No approved server runs on this computer.")
        moved = (s for s, old in zip(servers, before, strict=True) if s.code != old)
        if core.config.lock_file.exists() and any(lockfile.covers(core.config, s) for s in moved):
            output.note(f"Run `{command('lock')}` to put that in {core.config.lock_file}.")
    raise typer.Exit(steps.status)


class _Upgrade(Review):
    """The first question is about the packages. The second is asked only if definitions change."""

    def __init__(self, core: "Core", flags: Flags, *, diff: bool) -> None:
        super().__init__(core, flags)
        self._diff = diff

    async def run(self, servers: Sequence[Server]) -> None:
        approved = []
        for server in servers:
            with self._reported(server):
                if not server.usable:
                    raise server.refusal()
                approved.append(server)
        codes: dict[Server, Code] = {}
        for server, code in (await self._prepare(approved)).items():
            with self._reported(server):
                codes |= {server: code} if await self._is_new(server, code) else {}
        inspections = await self._inspect_all(await self._with_scripts(await self._ask(codes)))
        offers = screen.offers(inspections, list(self._core.servers.values()))
        for offer in offers:
            if not offer.changes:
                with self._reported(offer.server):
                    await self._approve(offer, "yes", {})
        if changed := [it for it in offers if it.changes]:
            screen.summary(changed, code=False)
            await self._decide(changed)
        for offer in offers:
            if (pin := offer.server.pin) and pin.code and pin.code == offer.inspection.code.tree:
                self._announce(offer.server, pin)

    async def go_back(self, servers: Sequence[Server]) -> None:
        for server in servers:
            with self._reported(server):
                self._announce(server, await self._core.upgrades.go_back(server))

    async def _is_new(self, server: Server, code: Code) -> bool:
        old, name = server.code, one_line(server.name)
        if code.tree is None:
            view.folded("", f"{name}: {f'{NOT_LOCKED}: {code.reason}' if code.reason else _REMOTE}")
            return False
        if old and not trees.changes(old, code.tree):
            output.line(f"{name} is up to date.")
            approve_code.hints(code.hints)
            await self._core.upgrades.confirm(server, code)
            return False
        if old:
            output.line(name, "bold")
        else:  # Locking may also confine it.
            screen.entries([server], self._core.servers.secrets, self._flags.code)
        approve_code.show(server, code)
        if self._flags.holds_hinted and any(it.republished for it in trees.changes(old, code.tree)):
            problem = f"{server.name} has a package that was published again, with other bytes"
            remedy = "If you know why, pass --accept-hints."
            raise TrustError("approval_declined", problem, stage="verify", remedy=remedy)
        return True

    async def _ask(self, codes: dict[Server, Code]) -> dict[Server, Code]:
        if not codes:
            return codes
        answer = "diff" if self._diff else ""
        while answer in ("", "diff"):
            if answer:
                await self._show_diffs(codes)
            answers = ["yes", *["each"] * (len(codes) > 1), "diff", "no"]
            question = f"Run the new code of {these(list(codes))}, and switch to it?"
            answer = "yes" if self._flags.yes else await choose(question, answers)
        chosen = dict(codes) if answer == "yes" else {}
        self._diff = False
        for server, code in codes.items():
            if answer == "each":
                chosen |= await self._ask({server: code})
            elif answer == "no":
                with self._reported(server):
                    raise declined(server)
        return chosen

    async def _show_diffs(self, codes: dict[Server, Code]) -> None:
        for server, code in codes.items():
            if server.code is None:
                continue
            with self._reported(server):
                files = await self._core.upgrades.diff(server, code)
                for file in files:
                    output.line(one_line(f"{server.name}: {file.path}"), "bold")
                    for line in file.lines:
                        style = _MARKS.get(line[:1], "")
                        view.folded("  | ", line.rstrip("\r").expandtabs(4), style, indent="  |   ")
                if not files:
                    output.line(f"{one_line(server.name)}: no file of its own package to show.")

    def _announce(self, server: Server, pin: Pin) -> None:
        assert pin.code
        view.folded("", f"{server.name} now runs {trees.summary(pin.code)}.", "green")


_REMOTE = "it is a remote server, and has no code here"


def _named(core: "Core", names: list[str] | None) -> list[Server]:
    return list(dict.fromkeys(core.servers.named(name) for name in names or ()))


def _local(core: "Core") -> list[Server]:
    return [it for it in core.servers.values() if it.usable and it.entry.command]


def _show(server: Server, update: Update | LockgateError) -> None:
    if isinstance(update, LockgateError):
        output.problem(update, one_line(server.name))
        return
    count = len(update.changes)
    said = f"{count} {'package changes' if count == 1 else 'packages change'}"
    output.line([(one_line(server.name), "bold"), (f": {said if count else 'up to date'}", "")])
    approve_code.package_changes(update.changes)
    approve_code.hints(update.hints)


def _document(server: Server, update: Update | LockgateError) -> Json:
    found: Json = {"name": server.name, "changes": [], "hints": [], "failure": None}
    if isinstance(update, LockgateError):
        return found | {"failure": msgspec.to_builtins(Failure.of(update))}
    return found | {"changes": msgspec.to_builtins(update.changes), "hints": list(update.hints)}
