"""Converting the one `lockgate stdio` entry that version 0.1 wrote into an entry for each server.

1. Nothing is launched and nothing is asked. Approvals and sign-ins are carried over.
2. A server that lockgate.toml still starts as the editor did goes back to the editor's file,
   wrapped, and its rules go to [wrapped.NAME].
3. Any other stays in lockgate.toml, and gets an entry that runs `lockgate wrap --server NAME`.
4. A file stays as it is if a rule applies to the merged entry that would not apply afterwards.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from lockgate.auth.keys import KEYS
from lockgate.cli import output
from lockgate.cli.add_steps import store_secrets
from lockgate.cli.install_files import EditorFiles
from lockgate.config.edit import ConfigDraft, is_read_only
from lockgate.config.files import LOCK_NAME
from lockgate.config.restrictions import tightened
from lockgate.config.schema import Agent, ConsentMode
from lockgate.config.variables import variables_of
from lockgate.config.wrapline import WrapLine
from lockgate.discovery import configs, dialect, editors, found, literals, switches, wrapping
from lockgate.discovery.adding import (
    as_in_editor,
    free_name,
    own_secrets,
)
from lockgate.discovery.configs import Table
from lockgate.discovery.editors import Editor
from lockgate.discovery.launcher import launcher
from lockgate.discovery.obstacles import Obstacles
from lockgate.discovery.planning import Planned, Planner
from lockgate.discovery.receipts import Change, EditorDraft, Merged
from lockgate.discovery.wrapped import OWN_VARIABLES
from lockgate.host.core import Core
from lockgate.host.inventory import wrapped as roster
from lockgate.host.inventory.records import PINS
from lockgate.host.pins import carrying
from lockgate.model.caller import LOCAL_USER
from lockgate.model.entry import QUESTION_KINDS, Entry, ServerRules
from lockgate.protocol.errors import ConfigError
from lockgate.protocol.text import one_line
from lockgate.protocol.wire import Json, as_object, at

_START = ("command", "args", "env", "env_file", "cwd", "url", "headers", "transport")
_NARROWING = ("tools", "default_tools_approval_mode")


@dataclass
class _Item:
    """One server of a merged entry."""

    draft: EditorDraft
    merged: Merged
    consent: ConsentMode
    passed: set[str]  # The variables that the merged entry asked for.
    server: str  # Its name in lockgate.toml.
    name: str | None = None  # Its name in the editor, if it came from there.
    planned: Planned | None = None  # If it goes back there.
    rules: ServerRules | None = None


class Conversion:
    def __init__(self, core: Core, files: EditorFiles, dry_run: bool) -> None:
        self._core, self._files, self._dry_run = core, files, dry_run
        self._planner = Planner(core.config, core.servers.secrets)
        self._drafts: list[tuple[EditorDraft, list[Merged]]] = []
        self._items: list[_Item] = []

    async def run(self, chosen: Sequence[Editor]) -> None:
        for path, receipt in self._files.receipts.items():
            editor = editors.EDITORS[receipt.editor]
            if receipt.tables and editor in chosen and path.exists():
                try:
                    draft = self._files.draft(editor, path)
                    tables = draft.receipt.tables
                    self._items += self._plan(draft)
                    self._drafts.append((draft, tables))
                except (ValueError, ConfigError) as error:
                    output.note(one_line(f"{path} keeps its one merged entry: {error}"), "yellow")
        if not self._drafts:
            return
        keyed = {key.agent for key in (await self._core.store.items(KEYS)).values()}
        agents = {it.agent for _, tables in self._drafts for it in tables if it.own_agent} - keyed
        kept = await self._settle(agents)
        for item in self._items:
            self._edit(item)
        if not self._dry_run:
            await self._save(agents, kept)

    def _plan(self, draft: EditorDraft) -> list[_Item]:
        settings, tables = self._core.config.settings, draft.receipt.tables
        if is_read_only(draft.path):
            raise ValueError("it is read-only")
        own = {it.keys: draft.get((*it.keys, it.entry)) for it in tables}
        for merged in tables:
            _check(draft, merged, own[merged.keys], settings.agents.get(merged.agent))
        launcher(draft.editor, self._core.config, shared=draft.shared)
        newer = draft.unmerge()
        restored = {table.keys: table for table in draft.tables(tables[0].project)}
        written = configs.parse(ConfigDraft(self._core.config.main_file).text, "", toml=True)
        items = []
        for merged in tables:
            fields = dialect.read_fields(own[merged.keys])
            passed = {*fields.env, *dialect.passed_names(fields)}
            agent = settings.agents[merged.agent]
            chosen = at(written, ("agents", merged.agent, "consent"))
            consent: ConsentMode = agent.consent if chosen else "editor"
            servers = agent.servers
            mine = []
            for name in (name for name in merged.servers if name not in newer):
                table = restored[merged.keys]
                if server := self._counterpart(draft.editor, table, name, servers):
                    mine.append(item := _Item(draft, merged, consent, passed, server, name))
                    self._plan_return(item, table, name)
                else:  # The user has taken it out since. Only `uninstall` brings it back.
                    draft.change(Change((*table.keys, name), table.entries[name], None))
            added = (it for it in servers if it not in {item.server for item in mine})
            items += mine + [_Item(draft, merged, consent, passed, it) for it in added]
        for item in items:
            if (entry := self._entry(item.server)) and not item.planned:
                launcher(draft.editor, self._core.config, shared=False, reads=variables_of(entry))
        return items

    def _entry(self, name: str) -> Entry | None:
        server = self._core.servers.get(name)
        return self._core.config.settings.servers.get(name) or (server.entry if server else None)

    def _counterpart(
        self, editor: Editor, table: Table, name: str, servers: Sequence[str]
    ) -> str | None:
        """The server of the agent that this entry became."""
        imported = _imported(table, name)
        suffix = Path(table.project).name if table.project else editor.id
        named = re.compile(rf"{re.escape(name)}(-{re.escape(suffix)}(-\d+)?)?")

        def likeness(server: str) -> tuple[bool, bool, bool]:
            entry = self._entry(server)
            same = similar = False
            if entry and imported:
                entry = literals.restore(entry, self._core.servers.secrets)
                same = found.identity(entry) == found.identity(imported)
                similar = _unversioned(entry) == _unversioned(imported)
            return same, bool(named.fullmatch(server)), similar

        best = max(servers, key=likeness, default=None)
        return best if best and any(likeness(best)) else None

    def _plan_return(self, item: _Item, table: Table, name: str) -> None:
        core, draft, imported = self._core, item.draft, _imported(table, name)
        server = core.servers.get(item.server)
        if not (imported and server and server.usable and server.declared.scope == "user"):
            return
        entry = literals.restore(server.entry, core.servers.secrets)
        same_start = replace(entry, **{key: getattr(imported, key) for key in _START})
        same_transport = (entry.transport == "sse") == (imported.transport == "sse")
        if found.identity(entry) != found.identity(imported) or not same_transport:
            return
        if roster.without_rules(same_start) != roster.without_rules(imported):
            return  # It has a setting, such as `sandbox`, that only lockgate.toml can hold.
        if (rules := _rules(entry)) != _rules(imported):
            item.rules = rules
            if draft.shared and _rules(tightened(roster.without_rules(entry), rules)) != rules:
                return  # A project's entry takes no permissions from [wrapped.NAME].
        try:
            files = configs.scan(draft.editor, Path(table.project or Path.cwd()))[0]
            Obstacles(draft.editor, files, Path.cwd()).check(draft.path, table, name)
            item.planned = self._planner.plan(draft.editor, draft.path, table, name, item.consent)
        except ValueError:
            return

    async def _settle(self, leaving: set[str]) -> set[str]:
        """Keep in lockgate.toml what would lose something by moving. Gives all that stays there."""
        core, settings = self._core, self._core.config.settings
        pins = await core.store.items(PINS)
        homes: dict[str, set[str]] = {}  # The keys that each server would have.
        for item in self._items:
            if item.planned and (pin := core.servers[item.server].pin):
                key = carrying.key_of(core.store, item.planned.declared)
                homes.setdefault(item.server, set()).add(key)
                namesakes = {it.server for it in self._items if it.name == item.name}
                taken = item.name in settings.wrapped or len(namesakes) > 1
                if not carrying.agree(pin, pins.setdefault(key, pin)) or (item.rules and taken):
                    item.planned = None
        kept = {
            n for name, it in settings.agents.items() if name not in leaving for n in it.servers
        }
        lines = (wrapping.line_of(table.entries[name]) for *_, table, name in self._files.entries())
        kept |= {line.server for line in lines if line}
        kept |= {item.server for item in self._items if not item.planned}
        if core.config.main_file.with_name(LOCK_NAME).exists():
            kept |= settings.servers.keys()
        for item in (it for it in self._items if it.planned):
            # A refresh token works once, so two copies of a sign-in would break each other.
            twice = item.server in kept or len(homes[item.server]) > 1
            if twice and await carrying.has_sign_in(core.store, core.servers[item.server].key):
                item.planned = None
                kept.add(item.server)
        return kept

    def _edit(self, item: _Item) -> None:
        draft, keys, entry = item.draft, item.merged.keys, self._entry(item.server)
        if item.planned:
            draft.change(item.planned.change)
            item.name = item.planned.name
        elif entry:
            line = WrapLine(server=item.server, consent=item.consent)
            reads, config = variables_of(entry), self._core.config
            start = launcher(draft.editor, config, shared=draft.shared, reads=reads)
            start = replace(start, passed=tuple(sorted({*start.passed, *(reads & item.passed)})))
            name = item.name or free_name([item.server], as_object(draft.get(keys)))
            before = draft.get((*keys, name))
            after = wrapping.serving(before or draft.editor.local, draft.editor, start, line)
            draft.change(Change((*keys, name), before, after, item.merged.project))
            item.name = name
        else:
            return
        verb = "Would give" if self._dry_run else "Gave"
        where = "" if item.planned else " It stays in lockgate.toml."
        output.line(one_line(f"{verb} {item.name} its own entry in {draft.editor.title}.{where}"))

    async def _save(self, agents: set[str], kept: set[str]) -> None:
        """The old records go last, so that the merged entry works until its file is written."""
        core, config = self._core, ConfigDraft(self._core.config.main_file)
        await store_secrets(core, self._planner.new_secrets)
        moving = [(item, item.planned) for item in self._items if item.planned]
        for item, planned in moving:
            old = core.servers[item.server].declared
            await core.pins.carry_over(old, planned.declared, by=LOCAL_USER)
            if item.rules and planned.name not in config.settings.wrapped:
                config.set_rules(planned.name, item.rules)
        config.save()
        for draft, _ in self._drafts:
            await self._files.save(draft)
        gone = [core.servers[name] for name in {item.server for item, _ in moving} - kept]
        for agent in agents:
            config.remove_agent(agent)
            await core.admin.forget_agent(agent, by=LOCAL_USER)
        config.remove_servers(*(server.name for server in gone))
        config.save()
        for server in gone:
            await core.admin.forget(server, by=LOCAL_USER, secrets=())
        await core.reload()
        own = {key for it in gone for key in own_secrets(it.name, it.entry)}
        await core.admin.drop_secrets(own - self._files.secrets_in_use())
        output.line(f"Wrote {config.path}.")


def _check(draft: EditorDraft, merged: Merged, raw: Json | None, agent: Agent | None) -> None:
    if raw is None or agent is None:
        raise ValueError(f"the entry {merged.entry} or its agent is gone. Run `lockgate uninstall`")
    if agent != Agent(servers=agent.servers, consent=agent.consent):
        raise ValueError(f"[agents.{merged.agent}] has settings that go with one entry only")
    fields = dialect.read_fields(raw)
    table = next(it for it in draft.tables(merged.project) if it.keys == merged.keys)
    own_rules = any(type(raw.get(key)) in (dict, str) for key in _NARROWING)
    if table.is_off(merged.entry) or fields.only is not None or fields.without or own_rules:
        raise ValueError(f"{merged.entry} is switched off, or has rules for its tools")
    if table.switches.allowed is not None:
        raise ValueError("its list of allowed servers names that entry. Run `lockgate uninstall`")
    for name, value in fields.env.items():
        if not OWN_VARIABLES.fullmatch(name) and not dialect.has_variable(str(value), draft.editor):
            raise ValueError(f"{merged.entry} sets {name} for all its servers")
    naming = re.compile(
        rf"\b(mcp_+)?{re.escape(merged.entry)}_[\w*.]|mcp__{re.escape(merged.entry)}\b"
    )
    for path, text in _rule_files(draft, merged.project):
        if naming.search(text) or re.search(rf"mcpName\W+{re.escape(merged.entry)}['\"]", text):
            remedy = "Write them with the servers' own names, and run this again"
            raise ValueError(f"{path} has rules for the tools of {merged.entry}. {remedy}")


def _rule_files(draft: EditorDraft, project: str | None) -> Iterator[tuple[Path, str]]:
    """Where a rule or a hook may name a tool. Losing one that only allows is harmless."""
    editor, folder = draft.editor, project or str(Path.cwd())
    if editor.id == "claude-code":
        for path in switches.claude_settings(folder):
            settings = switches.read(path)
            as_object(settings.get("permissions")).pop("allow", None)
            yield path, str(settings)
    elif editor.id in ("opencode", "gemini"):
        for file in configs.scan(editor, Path(folder))[0]:
            yield file.path, str({**file.document, "mcpServers": None})
            for path in file.path.parent.glob("policies/*.toml"):
                yield path, path.read_text("utf-8", "replace")


def _imported(table: Table, name: str) -> Entry | None:
    """What version 0.1 made of an entry."""
    candidate = next((as_in_editor(it) for it in table.candidates if it.name == name), None)
    return candidate.entry() if candidate and candidate.form and not candidate.inputs else None


def _unversioned(entry: Entry) -> tuple[str, ...]:
    words = (entry.command or entry.url or "", *entry.args)
    return tuple(re.sub(r"(?<=.)(@|==).*", "", word) for word in words)


def _rules(entry: Entry) -> ServerRules:
    rules = msgspec.convert(entry, ServerRules, from_attributes=True)
    as_before = entry.may_ask == Entry(command="-").may_ask  # The editor let it ask anything.
    return replace(rules, may_ask=QUESTION_KINDS) if as_before else rules
