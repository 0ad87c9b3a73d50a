"""Changing the servers and agents that live in the store, and switching any server's tools.

- What a file declares is never changed here.
- An admin is not the machine's operator: an entry made here reads no variable, no file and no
  secret but those that were typed in for it.
- Each change is written with its audit record, and is in force here when its function returns.
"""

import contextlib
import logging
import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lockgate.auth.keys import ApiKeys
from lockgate.config.schema import Agent, AgentName
from lockgate.config.variables import escape, variables, variables_of
from lockgate.discovery import checksums
from lockgate.discovery.adding import entry_for, own_secrets, secrets_of
from lockgate.discovery.manifests import Site
from lockgate.host.calls.approvals import APPROVALS, REMEMBERED, withdraw
from lockgate.host.connections.pool import Pool
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.inventory.records import AGENTS, ENTRIES, PINS
from lockgate.host.inventory.server import Server
from lockgate.host.inventory.wrapped import STARTED
from lockgate.host.pins.carrying import has_sign_in
from lockgate.host.pins.writer import PinWriter
from lockgate.host.runtime import Runtime
from lockgate.model.candidate import Candidate
from lockgate.model.entry import Entry, Policy, ToolRule
from lockgate.model.record import Record
from lockgate.model.server import Declared
from lockgate.protocol import wire
from lockgate.protocol.errors import ConfigError, LockgateError
from lockgate.protocol.text import one_line
from lockgate.protocol.wire import Json
from lockgate.store import SECRETS, Table, Tx
from lockgate.trust import state

log = logging.getLogger(__name__)


class Draft(Struct, frozen=True):
    """An entry that is not saved yet."""

    name: str
    entry: Entry
    secrets: dict[str, str]
    old: Entry | None  # What it replaces.


@dataclass(eq=False)
class Admin:
    runtime: Runtime
    inventory: Inventory
    pins: PinWriter
    pool: Pool

    def takes_commands(self) -> bool:
        return self.runtime.rules.local_servers and self.runtime.config.settings.profile != "hosted"

    async def draft(
        self,
        name: str,
        candidate: Candidate,
        answers: Mapping[str, str],
        *,
        site: Site | None = None,
        old: Entry | None = None,
    ) -> Draft:
        """The entry for a candidate that `site` listed, or for a new form of `old`."""
        if old is None:
            _check_name(name, "server", self.inventory)
        assert candidate.form
        await checksums.verify(candidate)
        # A replaced secret keeps its name, so that the entry stays as it was approved.
        free = own_secrets(name, old) - secrets_of(candidate.form) if old else set()
        new: dict[str, str] = {}
        entry = entry_for(candidate, answers, name, self.inventory.secrets.keys() - free, new)
        if entry.command and not self.takes_commands():
            problem = "This gateway takes no local commands from the browser"
            raise ConfigError("local_server_refused", problem, remedy="Serve it over HTTP.")
        allowed = {f"secret:{key}" for key in new.keys() | (secrets_of(old) if old else set())}
        if variables_of(entry) - allowed or any(map(variables, answers.values())):
            remedy = "Type the value itself, or declare the server in lockgate.toml."
            raise ConfigError("variable_refused", "${...} is only for files", remedy=remedy)
        made = Draft(name, replace(entry, enabled=candidate.form.enabled or not old), new, old)
        target = self.unsaved(made).located()
        if site and target.url:  # Once it is saved, it counts as an address that an admin wrote.
            await self.runtime.manifests.vouches(site, target.url)
        if entry.oauth.client_id and not entry.oauth.issuer:
            oauth = replace(entry.oauth, issuer=escape(await self.runtime.logins.issuer(target)))
            made = replace(made, entry=replace(made.entry, oauth=oauth))
        return made

    async def save_server(self, it: Draft, *, by: str) -> Server:
        def write(tx: Tx) -> None:
            if tx.get(ENTRIES, it.name) != it.old:
                raise _overtaken(it.name)
            for key, value in it.secrets.items():
                tx.put(SECRETS, key, value)
            tx.put(ENTRIES, it.name, it.entry)

        detail = {"entry": state.pinned_entry(it.entry), "secrets": sorted(it.secrets)}
        outcome = "server_changed" if it.old else "server_added"
        await self._commit(write, by, outcome, detail, server=it.name)
        if it.old:
            await self.drop_secrets(own_secrets(it.name, it.old))
        return self.inventory.named(it.name)

    async def remove_server(self, server: Server, *, by: str) -> None:
        require_stored(server)

        def write(tx: Tx) -> None:
            tx.delete(ENTRIES, server.name)
            # Or a later server of this name would inherit its callers.
            for name, agent in tx.items(AGENTS).items():
                if server.name in agent.servers:
                    kept = tuple(one for one in agent.servers if one != server.name)
                    tx.put(AGENTS, name, replace(agent, servers=kept))

        await self.sign_out(server, by=by)
        await self._commit(write, by, "server_removed", {}, server=server.name)
        await self.forget(server, by=by)

    async def sign_out(self, server: Server, *, by: str) -> None:
        """Revoke every user's tokens. A provider that is down does not stop a removal."""
        if not await has_sign_in(self.runtime.store, server.key):
            return
        try:
            revoked = await self.runtime.logins.revoke_all(server.located(), user=by)
        except LockgateError:
            revoked = False
        if not revoked:
            name = one_line(server.name)
            log.warning(
                "The tokens for %s were not revoked. Remove the access at its provider.", name
            )

    async def forget(
        self, server: Server, *, by: str, secrets: Collection[str] | None = None
    ) -> None:
        """Clear what the store holds for a server that is no longer declared. `secrets` are its
        own, if their names do not tell."""
        await self.pins.forget(server, by=by, also=lambda tx: withdraw(tx, server.key))
        await self.runtime.store.delete(STARTED, f"{self.runtime.config.main_file}\n{server.key}")
        own = own_secrets(server.name, server.entry) if secrets is None else secrets
        await self.drop_secrets(own, gone=[server])

    async def drop_secrets(self, names: Collection[str], gone: Collection[Server] = ()) -> None:
        """Delete those that nothing else reads: no server here, none that a project's hides, none
        that was approved in another folder or config, and no other setting."""
        if not names:
            return
        settings, keys = self.runtime.config.settings, {server.key for server in gone}
        left = {it.name for it in gone if it.declared.source == str(self.runtime.config.main_file)}
        readers = [
            replace(settings, servers={k: v for k, v in settings.servers.items() if k not in left}),
            [server.entry for server in self.inventory.values() if server not in gone],
            await self.runtime.store.items(ENTRIES),
            [
                pin.entry
                for key, pin in (await self.runtime.store.items(PINS)).items()
                if key not in keys and not self.inventory.by_key(key)
            ],
        ]
        read = set(variables(wire.text(msgspec.to_builtins(readers))))
        for name in names:
            if f"secret:{name}" not in read:
                await self.runtime.store.delete(SECRETS, name)

    async def switch_tools(self, server: Server, switches: Mapping[str, bool], *, by: str) -> None:
        """Switch approved definitions on or off, by key. This is kept in the pin, so it works for
        a server from a file too."""
        self.require_unlocked()
        if (pin := server.pin) is None or not server.usable:
            raise server.refusal()
        changed = {}
        for key, on in switches.items():
            it = pin.definitions[key]
            if on == (it.level == "denied"):
                # Off and on again must not give a restricted tool read-only standing.
                reviewed = it.reviewed and it.level != "restricted"
                changed[key] = replace(it, level="trusted" if on else "denied", reviewed=reviewed)
        if not changed:
            return

        detail = {"levels": {key: it.level for key, it in changed.items()}}
        new = replace(pin, definitions=pin.definitions | changed)
        if not await self.pins.swap(
            server, new, was=(pin, None), by=by, outcome="switched", detail=detail
        ):
            raise _overtaken(server.name)
        if any(switches.values()):  # Nobody followed its changes while it was off.
            self.runtime.spawn(self.pool.recheck([server], by))

    async def set_policies(
        self, server: Server, policies: Mapping[str, Policy | None], *, by: str
    ) -> None:
        """By the tools' own names. None leaves a tool to the server's policy."""
        require_stored(server)
        old = server.entry
        rules = old.tools | {
            name: replace(old.rule(name), policy=it) for name, it in policies.items()
        }
        entry = replace(old, tools={name: it for name, it in rules.items() if it != ToolRule()})
        await self.save_server(Draft(server.name, entry, {}, old), by=by)

    async def save_agent(self, name: str, agent: Agent, *, new: bool, by: str) -> None:
        if new:
            _check_name(name, "agent", self.inventory.agents)
        self.require_stored_agent(name)

        def write(tx: Tx) -> None:
            if (tx.get(AGENTS, name) is None) != new:
                raise _overtaken(name)
            tx.put(AGENTS, name, agent)

        outcome = "agent_added" if new else "agent_changed"
        await self._commit(write, by, outcome, msgspec.to_builtins(agent), agent=name)

    async def remove_agent(self, name: str, *, by: str) -> None:
        self.require_stored_agent(name)
        await self.forget_agent(name, by=by)
        await self._commit(lambda tx: tx.delete(AGENTS, name), by, "agent_removed", {}, agent=name)

    async def forget_agent(self, name: str, *, by: str) -> None:
        """Its keys and remembered answers, which would otherwise serve a later agent so named."""

        def write(tx: Tx) -> None:
            tables: tuple[Table[Any], ...] = (APPROVALS, REMEMBERED)
            for table in tables:
                for key, answer in tx.items(table).items():
                    if answer.agent == name:
                        tx.delete(table, key)

        with contextlib.closing(ApiKeys(self.runtime.store, self.runtime.audit)) as keys:
            for key in await keys.list():
                if key.agent == name:
                    await keys.revoke(key.id, by=by)
        await self.runtime.store.write(write)

    def require_unlocked(self) -> None:
        if self.inventory.lock:
            remedy = "Approve it elsewhere, run `lockgate lock`, and deploy the new lockfile."
            raise ConfigError("locked", "This gateway serves only its lockfile", remedy=remedy)

    def require_stored_agent(self, name: str) -> None:
        if name in self.runtime.config.settings.agents:
            raise _read_only(name, str(self.runtime.config.main_file))

    def unsaved(self, it: Draft) -> Server:
        """A server that is on no inventory, under a key of its own."""
        declared = Declared(it.name, it.entry, f"draft {secrets.token_hex(8)}", "store")
        server = Server(declared, declared.key)
        known = self.inventory.secrets | it.secrets
        server.resolve(known, {}, self.runtime.rules, self.runtime.store.digest)
        return server

    async def _commit(
        self, write: Callable[[Tx], object], by: str, outcome: str, detail: Json, **about: Any
    ) -> None:
        """`about` names the `server` or the `agent`."""
        masked = self.runtime.masker.value(detail) or None
        record = Record(kind="config", caller=by, outcome=outcome, detail=masked, **about)
        await self.runtime.audit.commit(record, write)
        await self.inventory.load()


def require_stored(server: Server) -> None:
    if server.declared.scope != "store":
        raise _read_only(server.name, server.declared.source)


def _check_name(name: str, what: str, taken: Mapping[str, Any]) -> None:
    try:
        msgspec.convert(name, AgentName)
    except msgspec.ValidationError:
        problem = "A name is 1 to 64 letters, digits, dots, dashes and underscores"
        raise ConfigError("name_invalid", problem, remedy="Start with a letter or digit.") from None
    if name in taken:
        problem = f"The name {name} belongs to another {what}"
        raise ConfigError("name_taken", problem, remedy="Choose another.")


def _read_only(name: str, source: str) -> ConfigError:
    return ConfigError("read_only", f"{name} is declared by {source}", remedy="Change it there.")


def _overtaken(name: str) -> ConfigError:
    problem = f"Somebody else changed {name} just now"
    return ConfigError("overtaken", problem, remedy="Look at it again.")
