"""The steps of `lockgate install`.

An editor never loses a tool: its file changes last, and gives up only the servers that were
approved and that connected through Lockgate, to an entry that the editor will start.
"""

import asyncio
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from lockgate.cli import output, prompts
from lockgate.cli.add_steps import ask_inputs, save
from lockgate.cli.approve import review
from lockgate.config.edit import ConfigDraft, Draft, is_read_only
from lockgate.config.schema import ConsentMode
from lockgate.discovery import configs, dialect, editors, takeover
from lockgate.discovery.adding import Additions
from lockgate.discovery.configs import EditorFile, Table
from lockgate.discovery.editors import Editor
from lockgate.discovery.takeover import RECEIPTS, Receipt, Taken, Takeover
from lockgate.host import reviews
from lockgate.host.server import Server
from lockgate.model.candidate import Candidate
from lockgate.protocol.errors import ConfigError, LockgateError, NeedsLogin
from lockgate.protocol.text import one_line
from lockgate.store import SECRETS

if TYPE_CHECKING:
    from lockgate.host.core import Core


@dataclass
class _List:
    """One list of servers in one of the editor's files."""

    path: Path
    table: Table
    taken: Taken
    wanted: bool  # It gets Lockgate's entry even if nothing moves.
    extra: list[str]  # Servers that Lockgate had already.
    moving: dict[str, str] = field(default_factory=dict)  # The editor's names, and Lockgate's.


class Install:
    def __init__(
        self, core: "Core", editor: Editor, receipts: Mapping[str, Receipt], dry_run: bool
    ) -> None:
        self.failed = False
        self._core, self._editor, self._receipts, self._dry_run = core, editor, receipts, dry_run
        self._lists: list[_List] = []
        self._draft = draft = ConfigDraft(core.config.main_file)
        others = {name for name, it in core.servers.items() if it.declared.scope != "user"}
        self._additions = Additions(draft, core.servers.secrets, others)

    def plan(self, files: list[EditorFile], names: list[str]) -> None:
        """Settle which lists get an entry. The user's own is given the servers in `names`, and
        an editor that has no servers starts with all of the user's."""
        core, editor = self._core, self._editor
        names = [core.servers.named(name).name for name in names]
        places = [(file.path, table) for file in files for table in file.tables]
        empty = not any(table.lockgate or _has_servers(table) for _, table in places)
        if empty and not names and editor.id not in core.agents:
            names = self._users_servers()
        home = takeover.home_table(editor, files) if names or empty else None
        for place in [*places, home] if home and home not in places else places:
            path, table = place
            known = self._installed(path, table)
            if known or place == home or _has_servers(table) or table.lockgate:
                taken = known or self._new(path, table, places)
                wanted = bool(known) or place == home or taken.entry in table.lockgate
                self._lists.append(_List(path, table, taken, wanted, names * (place == home)))
            else:
                for candidate in table.candidates:
                    self._stays(candidate.name, "it is disabled")

    async def gather(self, given: Mapping[str, str]) -> None:
        for one in list(self._lists):
            if obstacle := _obstacle(one):
                self._lists.remove(one)
                if one.extra or _has_servers(one.table):
                    self.failed = True
                    output.note(one_line(f"{one.path} stays as it is: {obstacle}"), "yellow")
                continue
            project = one.table.project
            suffix = Path(project).name if project else self._editor.id
            for candidate in map(takeover.as_in_editor, one.table.candidates):
                name = candidate.name
                if why := _why_it_stays(candidate, one.table):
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

    async def offer_consent(self) -> ConsentMode | None:
        moving = any(one.moving for one in self._lists)
        if not moving or not prompts.interactive() or self._editor.id in self._core.agents:
            return None
        question = f"If {self._editor.title} asks before each tool, leave the asking to it?"
        return "editor" if await prompts.confirm(question, otherwise="") else None

    async def hand_over(self, consent: ConsentMode | None) -> None:
        """Write the agents, and then the editor's files."""
        takeovers: dict[Path, Takeover] = {}
        for one in self._lists:
            if one.path not in takeovers:
                receipt = self._receipts.get(str(one.path))
                takeovers[one.path] = Takeover(self._editor, one.path, receipt)
                self._drop_changed(one.path)
            if one.moving or one.wanted:
                # Editing a file of megabytes would hold up the store's own timers.
                await asyncio.to_thread(self._replace, one, takeovers[one.path], consent)
        if self._dry_run:
            output.line(self._draft.diff() or "lockgate.toml would stay as it is.")
            return
        agents_changed = self._draft.text != self._draft.before
        self._draft.save()
        changed = [it for it in takeovers.values() if it.draft.text != it.draft.before]
        for it in changed:
            it.receipt.config = str(self._draft.path)
            await self._core.store.put(RECEIPTS, str(it.draft.path), it.receipt)
            it.draft.save()
            _report(it.draft)
        if agents_changed:
            output.line(f"Wrote {self._draft.path}.")
        moved = (self._draft.settings.servers[n] for it in self._lists for n in it.moving.values())
        if any(entry.command and not entry.roots for entry in moved):
            output.note("A server that works in the editor's open folders now needs `roots` set.")
        title = self._editor.title
        output.line(f"Restart {title}." if changed else "The editor's files are as they were.")

    def _users_servers(self) -> list[str]:
        """All in the user's file, but those that were moved there for projects alone."""
        settings = self._draft.settings
        local = {it.agent for one in self._receipts.values() for it in one.tables if it.project}
        theirs = {n for name, it in settings.agents.items() if name in local for n in it.servers}
        theirs -= {
            n for name, it in settings.agents.items() if name not in local for n in it.servers
        }
        return [name for name in settings.servers if name not in theirs]

    def _installed(self, path: Path, table: Table) -> Taken | None:
        if not (receipt := self._receipts.get(str(path))):
            return None
        if receipt.config != str(self._draft.path):  # Its agent and its servers are not here.
            problem = f"{path} was installed with another config, {receipt.config}"
            remedy = f"Name that one with -c, or run `lockgate uninstall {receipt.editor}` first."
            raise ConfigError("config_invalid", problem, remedy=remedy)
        return next((one for one in receipt.tables if one.keys == table.keys), None)

    def _new(self, path: Path, table: Table, places: list[tuple[Path, Table]]) -> Taken:
        entries = {n for _, it in places if it.project == table.project for n in it.names}
        entries |= {it.taken.entry for it in self._lists if it.table.project == table.project}
        agents = {taken.agent for it in self._receipts.values() for taken in it.tables}
        agents |= {it.taken.agent for it in self._lists}
        entry, agent = takeover.new_names(self._editor, path, table, entries, agents)
        return Taken(table.keys, entry, agent, agent not in self._core.agents, table.project)

    def _replace(self, one: _List, file: Takeover, consent: ConsentMode | None) -> None:
        draft, taken, config = self._draft, one.taken, self._core.config
        known = draft.settings.agents.get(taken.agent)
        names = dict.fromkeys((*(known.servers if known else ()), *one.extra, *one.moving.values()))
        draft.set_agent(taken.agent, servers=[*names], **({"consent": consent} if consent else {}))
        entries = [entry for name, entry in draft.settings.servers.items() if name in names]
        entry = takeover.own_entry(
            self._editor, taken.agent, config, entries, old := file.entry(taken)
        )
        file.move(taken, list(one.moving), entry)
        for name, ours in one.moving.items():
            renamed = "" if name == ours else f" as {ours}"
            output.line(one_line(f"{'Would move' if self._dry_run else 'Moved'} {name}{renamed}."))
        if self._dry_run and entry != old:  # Not as a diff, which would show the file's secrets.
            own = takeover.own_entry(self._editor, taken.agent, config, entries, {})
            output.line(f"{one.path} would start {taken.entry}: {json.dumps(own)}")
        if one.moving:
            needed = takeover.variables_read(config, entries) & os.environ.keys()
            self._warn(one, needed - {"HOME", *entry.get(self._editor.env_key, ())})

    def _warn(self, one: _List, not_passed: set[str]) -> None:
        """Of what the editor will do otherwise than before."""
        title, warnings = self._editor.title, []
        if not_passed and not self._editor.forward:
            names = ", ".join(sorted(not_passed))
            warnings.append(f"{title} may not pass {names} on. Use `lockgate secret set`.")
        for name in sorted(one.table.lockgate.keys() - {one.taken.entry}):
            warnings.append(f"{name} in {one.path} leads to Lockgate too, so tools may show twice.")
        if project := one.table.project:
            users = {name for it in self._lists if not it.table.project for name in it.moving}
            for name in sorted(users & {*one.table.names}):
                warnings.append(f"In {project}, its {name} no longer hides your own.")
        for warning in warnings:
            output.note(one_line(warning), "yellow")

    def _drop_changed(self, path: Path) -> None:
        """Approving takes a while, and what was edited meanwhile is not what was approved."""
        lists = [one for one in self._lists if one.path == path and one.moving]
        if not lists:
            return
        project = None if path in editors.user_files(self._editor) else lists[0].table.project
        tables = configs.read(path, self._editor, Path(project) if project else None).tables
        now = {(table.keys, it.name): it for table in tables for it in table.candidates}
        for one in lists:
            for old in one.table.candidates:
                if old.name in one.moving and old != now.get((one.table.keys, old.name)):
                    del one.moving[old.name]
                    self._stays(old.name, "it was edited meanwhile")

    def _stays(self, name: str, why: str) -> None:
        output.note(one_line(f"{name} stays in {self._editor.title}: {why}"), "yellow")


def _has_servers(table: Table) -> bool:
    return any(candidate.enabled for candidate in table.candidates)


def _obstacle(one: _List) -> str | None:
    """Why a list cannot be handed over at all."""
    table, entry = one.table, one.taken.entry
    if is_read_only(one.path):
        return "it is read-only"
    if table.switches.is_off(entry, table.project) or dialect.is_disabled(
        table.lockgate.get(entry)
    ):
        return (
            f"the editor would not start {entry}. Switch it on, or add it to the allowed servers."
        )
    return None


def _why_it_stays(candidate: Candidate, table: Table) -> str | None:
    if candidate.problem or not candidate.enabled:
        return candidate.problem or "it is disabled"
    if not table.project and (projects := table.switches.projects_without(candidate.name)):
        return f"it is switched off in {projects[0]}, and behind Lockgate would be on everywhere"
    return None


async def _connects(core: "Core", server: Server, yes: bool, *, signed_in: bool = False) -> bool:
    if server.state == "denied":
        return False
    try:
        if not server.usable:
            return await review(core, server, yes=yes)
        await reviews.inspect(core, server)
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
