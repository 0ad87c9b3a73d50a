"""The steps of `lockgate install`.

An editor never loses a tool: its file changes last, and only in the entries whose servers were
approved and connected through Lockgate.
"""

import asyncio
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from lockgate.cli import output, prompts
from lockgate.cli.add_steps import ask_inputs, check_inputs, store_secrets
from lockgate.cli.approve_flags import Flags
from lockgate.cli.approve_steps import Review
from lockgate.cli.install_files import EditorFiles, home_table, server_of, stays
from lockgate.config.edit import is_read_only
from lockgate.config.schema import ConsentMode
from lockgate.config.wrapline import WrapLine
from lockgate.discovery import configs, dialect, editor_prompts, editors, planning, wrapping
from lockgate.discovery.adding import secrets_of
from lockgate.discovery.configs import EditorFile, Table
from lockgate.discovery.editors import Editor, Keys
from lockgate.discovery.launcher import launcher
from lockgate.discovery.obstacles import Obstacles
from lockgate.discovery.planning import Planned, Planner
from lockgate.discovery.receipts import Change, EditorDraft, Rule
from lockgate.host.core import Core
from lockgate.host.inventory import wrapped as roster
from lockgate.host.inventory.server import Server
from lockgate.model.secrets import hide_in_command
from lockgate.model.server import Declared, Launch
from lockgate.protocol.errors import ConfigError
from lockgate.protocol.text import command, one_line, reason
from lockgate.protocol.wire import Json
from lockgate.store import SECRETS


@dataclass
class _Present:
    """An entry that is wrapped already."""

    editor: Editor
    path: Path
    table: Table
    name: str
    line: WrapLine


class Install:
    def __init__(
        self, core: Core, files: EditorFiles, consent: ConsentMode | None, dry_run: bool
    ) -> None:
        self.failed = self.held = False
        self._core, self._files, self._consent, self._dry_run = core, files, consent, dry_run
        self._planner = Planner(core.config, core.servers.secrets)
        self._planned: list[Planned] = []
        self._present: list[_Present] = []
        self._gifts: dict[str, list[str]] = {}  # Servers of lockgate.toml, by editor.
        self._drafts: dict[Path, EditorDraft] = {}

    def plan(self, chosen: Sequence[Editor], names: list[str], *, named: bool) -> None:
        """Each editor is given the servers in `names`. One that was `named` and has no servers
        starts with all of the user's."""
        seen: set[Path] = set()
        for editor in chosen:
            files = configs.scan(editor, Path.cwd())[0]
            obstacles = Obstacles(editor, files, Path.cwd())
            files = [file for file in files if file.path.resolve() not in seen]
            seen.update(file.path.resolve() for file in files)
            for file in files:
                self._plan_file(editor, file, obstacles)
            tables = [table for file in files for table in file.tables]
            if names and (named or files):
                self._gifts[editor.id] = names
            elif named and all(table.is_off(name) for table in tables for name in table.entries):
                self._gifts[editor.id] = self._users_servers()
        if not seen and not any(self._gifts.values()):
            output.note("No editor's servers were found. `lockgate add` adds one.")

    def check_inputs(self, given: Mapping[str, str]) -> None:
        check_inputs(given, [one.candidate for one in self._planned])

    def needs_review(self) -> bool:
        servers = map(self._server, self._planned)
        return any(not it or it.state in ("pending", "changed") for it in servers)

    async def review(
        self, declared: list[Declared], given: Mapping[str, str], *, yes: bool
    ) -> None:
        """Have the servers approved, by way of `declared`. Those that fail leave the plan."""
        core, new = self._core, self._planner.new_secrets
        working: set[Server] = set()
        answers = dict(given)

        for one in list(self._planned):
            try:
                declared.append(await _with_inputs(one, answers))
            except ConfigError as error:
                self._drop(one, f"{error.message}. {error.remedy}".strip(), failed=True)
        await store_secrets(core, new)
        try:
            await core.reload()
            for one in list(self._planned):
                if (server := self._server(one)) and (problem := server.problem):
                    unset = problem.code == "variable_unset" and "secret:" not in problem.message
                    remedy = "Set it here, and run this again." if unset else problem.remedy
                    self._drop(one, f"{problem.message}. {remedy}".strip(), failed=True)
            servers = list(dict.fromkeys(filter(None, map(self._server, self._planned))))
            servers = [it for it in servers if it.state != "denied"]
            review = Review(core, Flags(yes=yes), installing=True)
            await review.run(servers)
            failed = review.failed
            working = {it for it in servers if it.usable and it not in failed}
            self.failed |= bool(failed)
            self.held = yes and any(it.held() or not it.usable for it in {*servers} - {*failed})
        finally:
            needed = {key for server in working for key in secrets_of(server.entry)}
            for key in new.keys() - needed:
                await core.store.delete(SECRETS, key)
        for one in list(self._planned):
            if (server := self._server(one)) not in working:
                denied = server and server.state == "denied"
                why = "it was denied" if denied else "it was not approved, or did not connect"
                self._drop(one, f"{why}, and so runs outside Lockgate")

    async def write(self, ask_in_editor: bool | None) -> None:
        """`ask_in_editor` is None if the person has not said."""
        rules = [] if self._dry_run else list(self._rules(everything=bool(ask_in_editor)))
        if rules and not await _wants(rules, ask_in_editor):
            rules = []
        # Only now are the files read again: the questions may have taken a while.
        await asyncio.to_thread(self._edit, rules)
        for draft in () if self._dry_run else self._drafts.values():
            try:
                await self._files.save(draft)
            except ConfigError as error:
                output.problem(error)
                self.failed = True

    def _plan_file(self, editor: Editor, file: EditorFile, obstacles: Obstacles) -> None:
        for table in file.tables:
            if table.project and not os.path.isdir(table.project):  # noqa: PTH112
                continue
            for name, raw in table.entries.items():
                if line := wrapping.line_of(raw):
                    self._present.append(_Present(editor, file.path, table, name, line))
            for candidate in table.candidates:
                if not candidate.enabled:
                    stays(candidate.name, editor, "it is disabled")
                    continue
                try:
                    obstacles.check(file.path, table, candidate.name)
                    place = (editor, file.path, table, candidate.name)
                    self._planned.append(self._planner.plan(*place, self._consent or "editor"))
                except ValueError as error:
                    stays(candidate.name, editor, reason(error))
                    self.failed |= is_read_only(file.path)

    def _users_servers(self) -> list[str]:
        """All in the user's file, but those that an earlier version moved there from a project."""
        settings = self._core.config.settings
        receipts = self._files.receipts.values()
        local = {it.agent for one in receipts for it in one.tables if it.project}
        lines = (wrapping.line_of(it.after) for one in receipts for it in one.changes if it.project)
        theirs = {line.server for line in lines if line}
        theirs |= {n for name, it in settings.agents.items() if name in local for n in it.servers}
        return [name for name in settings.servers if name not in theirs]

    def _server(self, one: Planned) -> Server | None:
        return server_of(self._core, one.declared)

    def _drop(self, one: Planned, why: str, *, failed: bool = False) -> None:
        self._planned.remove(one)
        self.failed |= failed
        stays(one.name, one.editor, why)

    def _rules(self, *, everything: bool) -> Iterator[tuple[Editor, Path, Rule]]:
        """Those that would make an editor ask. Without `everything`, for new entries only."""
        places = [(it.editor, it.path, it.change.keys, self._server(it)) for it in self._planned]
        for it in self._present if everything else ():
            keys = (*it.table.keys, it.name)
            places.append((it.editor, it.path, keys, self._present_server(it)))
        for editor, path, keys, server in places:
            if server and editor.id in editor_prompts.SILENT and self._consent in (None, "editor"):
                approved = server.approved.items()
                tools = {k[5:]: it.definition for k, it in approved if k.startswith("tool:")}
                documents = {it.path: it.document for it in configs.scan(editor, Path.cwd())[0]}
                for rule in editor_prompts.rules(editor, path, keys, tools, documents):
                    yield editor, path, rule

    def _present_server(self, it: _Present) -> Server | None:
        if it.line.server:
            return self._core.servers.get(it.line.server)
        declared = planning.declared(it.editor, it.path, it.table, it.name)
        return server_of(self._core, declared) if declared else None

    def _draft(self, editor: Editor, path: Path) -> EditorDraft:
        if path not in self._drafts:
            self._drafts[path] = self._files.draft(editor, path)
        return self._drafts[path]

    def _edit(self, rules: list[tuple[Editor, Path, Rule]]) -> None:
        done: dict[tuple[str, Path], list[str]] = {}
        for one in list(self._planned):
            draft = self._draft(one.editor, one.path)
            if draft.get(one.change.keys) != one.change.before:
                self._drop(one, "it was edited meanwhile")
                continue
            try:
                draft.change(one.change)
            except ConfigError as error:
                self._drop(one, error.message, failed=True)
                continue
            done.setdefault((one.editor.title, one.path), []).append(one.name)
            if self._dry_run:
                output.line(one_line(f"Would start {one.name} in {one.path}: {_shown(one.change)}"))
        for (title, path), names in () if self._dry_run else done.items():
            output.line(one_line(f"Wrapped in {title} ({path}): {', '.join(names)}."))
        for present in self._present:
            self._refresh(present)
        for editor_id, names in self._gifts.items():
            for name in names:
                self._give(editors.EDITORS[editor_id], name)
        for editor, path, rule in rules:
            self._draft(editor, path).add_rule(rule)

    def _refresh(self, it: _Present) -> None:
        """Follow a Lockgate that has moved, and --consent."""
        keys: Keys = (*it.table.keys, it.name)
        raw: Json = it.table.entries[it.name]
        program = dialect.command_words(dialect.read_fields(raw))[0]
        gone = os.path.isabs(program) and not os.path.exists(program)  # noqa: PTH110, PTH117
        line = replace(it.line, consent=self._consent or it.line.consent)
        if not gone and line == it.line:
            return
        draft = self._draft(it.editor, it.path)
        try:
            start = launcher(it.editor, self._core.config, shared=draft.shared)
        except ValueError as error:
            stays(it.name, it.editor, error)
            return
        if draft.get(keys) == raw:
            start = replace(start, config=line.config)
            draft.amend(keys, wrapping.refreshed(raw, it.editor, start, line))
            verb = "Would update" if self._dry_run else "Updated"
            output.line(one_line(f"{verb} how {it.editor.title} starts {it.name}."))

    def _give(self, editor: Editor, name: str) -> None:
        path, keys = home_table(editor)
        line = WrapLine(server=name, consent=self._consent or "editor")
        server = self._core.servers.named(name)
        try:
            self._files.give(self._draft(editor, path), keys, self._core.config, line, server.entry)
        except ValueError as error:
            output.note(one_line(f"{name} was not given to {editor.title}: {error}"), "yellow")
            self.failed = True
            return
        output.line(
            one_line(f"{'Would give' if self._dry_run else 'Gave'} {name} to {editor.title}.")
        )
        if server.state == "pending":
            output.note(f"It waits for `{command('approve', name)}`.")


async def _with_inputs(one: Planned, answers: dict[str, str]) -> Declared:
    """The editor goes on asking for its inputs. The review needs them too, and keeps none."""
    declared, candidate = one.declared, one.candidate
    assert declared.wrapped
    if not candidate.inputs:
        return declared
    answers |= await ask_inputs(candidate, answers)
    entry = candidate.entry(answers)
    launch = Launch(roster.launchable(replace(declared, entry=entry)).entry, dict(os.environ))
    return replace(declared, wrapped=replace(declared.wrapped, launch=launch))


async def _wants(rules: list[tuple[Editor, Path, Rule]], said: bool | None) -> bool:
    titles = list(dict.fromkeys(editor.title for editor, _, _ in rules))
    for title in titles:
        count = len({repr(rule) for editor, _, rule in rules if editor.title == title})
        tools = "1 tool that is" if count == 1 else f"{count} tools that are"
        output.note(f"{title} asks nothing before it runs {tools} not read-only.", "yellow")
    if said is None and prompts.interactive():
        said = await prompts.confirm(f"Have {' and '.join(titles)} ask first?", otherwise="")
    if said:
        output.line(f"From now on {' and '.join(titles)} will ask first.")
    else:
        output.note(f"`{command('install', '--editor-prompts')}` turns the prompt on.")
    return bool(said)


def _shown(change: Change) -> str:
    return shlex.join(hide_in_command(dialect.command_words(dialect.read_fields(change.after))))
