"""`lockgate install` and `lockgate uninstall`.

An editor never loses a tool: its file changes last, and gives up only the servers that were
approved and that connected through Lockgate.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from lockgate.cli import output, prompts
from lockgate.cli.add import DryRun, Inputs, ask_inputs, check_inputs, pairs, save
from lockgate.cli.approve import review
from lockgate.cli.context import open_core
from lockgate.config.edit import ConfigDraft, Draft
from lockgate.discovery import configs, editors, takeover
from lockgate.discovery.adding import Additions
from lockgate.discovery.configs import Table
from lockgate.discovery.editors import Editor
from lockgate.discovery.takeover import RECEIPTS, Taken, Takeover
from lockgate.host import approval
from lockgate.host.server import Server
from lockgate.model.candidate import Candidate
from lockgate.protocol.errors import ConfigError, LockgateError, NeedsLogin
from lockgate.protocol.text import one_line
from lockgate.store import SECRETS

if TYPE_CHECKING:
    from lockgate.host.core import Core

Consent = Literal["client", "editor", "out_of_band"]
Host = Annotated[
    str, typer.Argument(metavar="HOST", help=", ".join(editors.EDITORS), show_default=False)
]


async def install(
    host: Host,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Approve every server.")] = False,
    server: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Give it this server of Lockgate's too; repeatable."),
    ] = None,
    consent: Annotated[
        Consent | None, typer.Option(help="Who asks before a tool that writes. Default: client.")
    ] = None,
    inputs: Inputs = None,
    dry_run: DryRun = False,
) -> None:
    """Put an editor's servers behind Lockgate: yours, and those of the project you are in.

    Each is shown for approval, and only those that connect are moved. Run it again to move
    servers that the editor has gained since.

    Examples:
      lockgate install cursor --dry-run
      lockgate install claude-code --consent editor
    """
    editor, given = editors.named(host), pairs(inputs, "=", "--input")
    files, errors = configs.scan(editor, Path.cwd())
    if errors:
        errors[0].remedy = "Mend the file first. Nothing was changed."
        raise errors[0]
    check_inputs(given, [one for file in files for one in file.candidates])
    async with open_core() as core:
        lists = [_List(file.path, table) for file in files for table in file.tables]
        work = _Install(core, editor, lists, dry_run)
        work.include(server or [], takeover.home_table(editor, files))
        if not (yes or dry_run or prompts.interactive()) and work.has_candidates:
            problem = "There is no terminal on which to approve the servers"
            raise ConfigError("no_terminal", problem, remedy="Look with --dry-run; pass --yes.")
        await work.gather(given)
        if not dry_run:
            await work.try_out(yes)
            consent = consent or (None if yes else await work.offer_consent())
        await work.hand_over(consent)
    raise typer.Exit(1 if work.failed else 0)


async def uninstall(host: Host, dry_run: DryRun = False) -> None:
    """Give an editor its own servers back, in every file that `install` changed.

    The servers also stay in lockgate.toml, with their approvals, until `lockgate remove`.

    Examples:
      lockgate uninstall cursor
    """
    editor = editors.named(host)
    async with open_core() as core:
        receipts = (await core.store.items(RECEIPTS)).items()
        if not (mine := {Path(path): it for path, it in receipts if it.editor == editor.id}):
            raise ConfigError("not_installed", f"Lockgate is not installed in {editor.title}")
        # Every file is read before any is written.
        takeovers = [Takeover(editor, path, receipt) for path, receipt in mine.items()]
        for one in takeovers:
            draft, receipt = one.draft, one.receipt
            exists = draft.path.exists()
            for name in one.undo() if exists else ():
                output.note(f"{draft.path} has a newer {one_line(name)}, which stays.", "yellow")
            verb = "Would restore" if dry_run else "Restored"
            output.line(f"{verb} {draft.path}." if exists else f"{draft.path} is gone.")
            if dry_run:
                continue
            draft.save()
            if receipt.original == b"" and receipt.created:
                draft.path.unlink(missing_ok=True)
            config = ConfigDraft(Path(receipt.config))
            for taken in receipt.tables:
                if taken.own_agent:
                    config.remove_agent(taken.agent)
            config.save()
            await core.store.delete(RECEIPTS, str(draft.path))


@dataclass
class _List:
    """One list of servers in one of the editor's files."""

    path: Path
    table: Table
    moving: dict[str, str] = field(default_factory=dict)  # The editor's names, and Lockgate's.
    extra: list[str] = field(default_factory=list)  # Servers that Lockgate had already.
    wanted: bool = False  # It gets Lockgate's entry even if nothing moves.


class _Install:
    def __init__(self, core: "Core", editor: Editor, lists: list[_List], dry_run: bool) -> None:
        self.failed = False
        self.has_candidates = any(c.enabled for one in lists for c in one.table.candidates)
        self._core, self._editor, self._lists, self._dry_run = core, editor, lists, dry_run
        self._draft = draft = ConfigDraft(core.config.main_file)
        others = {name for name, it in core.servers.items() if it.declared.scope != "user"}
        self._additions = Additions(draft, core.servers.secrets, others)

    def include(self, names: list[str], home: tuple[Path, Table]) -> None:
        """An editor that has no servers of its own starts with all of the user's."""
        core = self._core
        names = [core.servers.named(name).name for name in names]
        installed = any(len(it.table.names) > len(it.table.candidates) for it in self._lists)
        starts_empty = not installed and not self.has_candidates
        if starts_empty and not names and self._editor.id not in core.agents:
            names = list(self._draft.settings.servers)
        if names or starts_empty:
            own = next((one for one in self._lists if (one.path, one.table) == home), None)
            if own is None:
                self._lists.append(own := _List(*home))
            own.extra, own.wanted = names, True

    async def gather(self, given: Mapping[str, str]) -> None:
        for one in self._lists:
            project = one.table.project
            suffix = Path(project).name if project else self._editor.id
            for candidate in map(takeover.as_in_editor, one.table.candidates):
                name = candidate.name
                if why := candidate.problem or (None if candidate.enabled else "it is disabled"):
                    self._stays(name, why)
                    continue
                try:
                    answers = await ask_inputs(candidate, given, dry_run=self._dry_run)
                    wanted = (name, f"{name}-{suffix}")
                    one.moving[name] = self._additions.add(candidate, answers, wanted)
                except ConfigError as error:
                    self._stays(name, f"{error.message} {error.remedy}".strip())
                    self.failed = True
        self._additions.apply()

    async def try_out(self, yes: bool) -> None:
        """Declare the servers and have them approved. Those that fail are taken out again."""
        core, additions, working = self._core, self._additions, set()
        await save(core, additions)
        try:
            await core.reload()
            for name in dict.fromkeys(name for one in self._lists for name in one.moving.values()):
                try:
                    if await _connects(core, core.servers.named(name), yes):
                        working.add(name)
                except LockgateError as error:
                    output.problem(error)
                    self.failed = True
        finally:
            self._draft.reread()  # A review may have pinned a version in it.
            unused = additions.withdraw(additions.added.keys() - working)
            self._draft.save()
            for key in unused:
                await core.store.delete(SECRETS, key)
        for one in self._lists:
            for name in [name for name, ours in one.moving.items() if ours not in working]:
                del one.moving[name]
                self._stays(name, "it was not approved, or did not connect")

    async def offer_consent(self) -> Consent | None:
        moving = any(one.moving for one in self._lists)
        if not moving or not prompts.interactive() or self._editor.id in self._core.agents:
            return None
        question = f"If {self._editor.title} asks before each tool, leave the asking to it?"
        return "editor" if await prompts.confirm(question, otherwise="") else None

    async def hand_over(self, consent: Consent | None) -> None:
        """Write the agents, and then the editor's files."""
        store, takeovers = self._core.store, dict[Path, Takeover]()
        for one in self._lists:
            if one.path not in takeovers:
                receipt = await store.get(RECEIPTS, str(one.path))
                takeovers[one.path] = Takeover(self._editor, one.path, receipt)
            self._replace(one, takeovers[one.path], consent)
        changed = [it for it in takeovers.values() if it.draft.text != it.draft.before]
        if self._dry_run:
            return output.line(self._draft.diff() or "lockgate.toml would stay as it is.")
        self._draft.save()
        for it in changed:
            it.receipt.config = str(self._draft.path)
            await store.put(RECEIPTS, str(it.draft.path), it.receipt)
            it.draft.save()
            _report(it.draft)
        output.line(
            f"Restart {self._editor.title}." if changed else "The editor's files are as they were."
        )
        return None

    def _replace(self, one: _List, file: Takeover, consent: Consent | None) -> None:
        draft, table = self._draft, one.table
        taken = file.taken(table.keys)
        self._drop_changed(one)
        if not (one.moving or one.wanted or taken):
            return
        if taken is None:
            agent = takeover.agent_name(self._editor, one.path, table)
            own = agent not in self._core.agents
            taken = Taken(table.keys, takeover.entry_name(table), agent, own)
        known = draft.settings.agents.get(taken.agent)
        names = [
            *dict.fromkeys((*(known.servers if known else ()), *one.extra, *one.moving.values()))
        ]
        draft.set_agent(taken.agent, servers=names, **({"consent": consent} if consent else {}))
        entries = (entry for name, entry in draft.settings.servers.items() if name in names)
        entry = takeover.own_entry(self._editor, taken.agent, self._core.config, entries)
        file.move(taken, list(one.moving), entry)
        for name, ours in one.moving.items():
            renamed = "" if name == ours else f" as {ours}"
            output.line(one_line(f"{'Would move' if self._dry_run else 'Moved'} {name}{renamed}."))
        if self._dry_run:  # Not as a diff, which would show the file's secrets.
            output.line(f"{one.path} would start {taken.entry}: {json.dumps(entry)}")

    def _drop_changed(self, one: _List) -> None:
        """Approving takes a while, and what was edited meanwhile is not what was approved."""
        if one.moving:
            project = one.table.project
            tables = configs.read(one.path, self._editor, Path(project) if project else None).tables
            now: list[Candidate] = [
                c for t in tables if t.keys == one.table.keys for c in t.candidates
            ]
            for old in one.table.candidates:
                if old.name in one.moving and old not in now:
                    del one.moving[old.name]
                    self._stays(old.name, "it was edited meanwhile")

    def _stays(self, name: str, why: str) -> None:
        output.note(one_line(f"{name} stays in {self._editor.title}: {why}"), "yellow")


async def _connects(core: "Core", server: Server, yes: bool, *, signed_in: bool = False) -> bool:
    if server.state == "denied":
        return False
    try:
        if not server.usable:
            return await review(core, server, yes=yes)
        await approval.inspect(core, server)
    except NeedsLogin:
        if signed_in or server.entry.auth == "client_credentials":
            raise
        from lockgate.cli.login import sign_in

        await sign_in(core.logins, server.located())
        return await _connects(core, server, yes, signed_in=True)
    return True


def _report(draft: Draft) -> None:
    output.line(
        f"Wrote {draft.path}." + (f" Its backup is {draft.backup}." if draft.backed_up else "")
    )
