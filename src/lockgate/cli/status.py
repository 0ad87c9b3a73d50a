"""`lockgate status` and `lockgate tools`. Both answer from the store."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from lockgate.cli import output
from lockgate.cli.options import AsAgent, AsJson, Locked
from lockgate.cli.runtime import caller_of, open_core
from lockgate.config.files import Config
from lockgate.discovery import outside
from lockgate.discovery.editors import EDITORS
from lockgate.host.admin.discovered import failing
from lockgate.host.admin.monitoring import last_checks
from lockgate.host.inventory import unmatched
from lockgate.model.caller import Caller
from lockgate.protocol import wire
from lockgate.protocol.errors import ConfigError
from lockgate.protocol.text import command, one_line, suggestion
from lockgate.protocol.wire import Json

_STYLES: dict[str, output.Style] = {
    "trusted": "green",
    "restricted": "yellow",
    "pending": "yellow",
    "changed": "red",
    "needs_login": "yellow",
    "failing": "red",
    "unavailable": "red",
}


async def status(
    retry: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Connect to this server now, cooldown or not."),
    ] = None,
    agent: AsAgent = None,
    locked: Locked = False,
    as_json: AsJson = False,
) -> None:
    """Show each server's trust state and last known health, and what fixes any trouble.

    It also names the servers that an editor runs outside Lockgate. No server is contacted without
    --retry. `lockgate verify` checks them all.

    Examples:
      lockgate status
      lockgate status --json
      lockgate status --retry crm
    """
    async with open_core(locked=locked, agent=agent) as core:
        if retry is not None:
            with output.progress(f"Connecting to {retry}"):
                await core.pool.retry(core.servers.named(retry))
        checks = wire.builtins(await last_checks(core.runtime, core.servers))
        servers = core.status(caller_of(core, agent))
        servers = [it | {"last_check": checks.get(it["name"])} for it in servers]
        for failure in await failing(core.store, core.config):
            output.problem(failure, "Discovery")
        for name in [agent] if agent else core.servers.agents:
            for failure in core.catalog(Caller(agent=name)).agent_faults:
                output.problem(failure, f"Agent {name}")
        for failure in unmatched.of_tables(core.config):
            output.problem(failure, "Unused")
        refused = {it.server for it in await core.refused_hosts.waiting()}
        unguarded = [] if agent or locked else list(_outside(core.config))
    if as_json:
        output.document(servers)
    elif servers:
        headings = ("name", "state", "health", "version", "tools", "endpoint")
        output.table(headings, map(_row, servers))
        for server in servers:
            for trouble in _troubles(server):
                output.line([(f"\n{one_line(server['name'])}: ", "bold"), (trouble, "")])
            if (name := server["name"]) in refused:
                said = f"it was refused a host. Run `{command('grant', name)}`."
                output.line([(f"\n{one_line(name)}: ", "bold"), (said, "")])
        _about_code(servers)
        if unguarded:
            output.line()
    elif not unguarded:
        output.note("No servers yet. Find some with `lockgate discover`, or `lockgate add`.")
    for text in unguarded:
        (output.note if as_json else output.line)(one_line(text), "yellow")


async def tools(
    name: Annotated[
        str | None,
        typer.Argument(help="A server, or one tool to see whole."),
    ] = None,
    agent: AsAgent = None,
    locked: Locked = False,
    as_json: AsJson = False,
) -> None:
    """List the approved tools under the names that clients call them by.

    Examples:
      lockgate tools
      lockgate tools files
      lockgate tools files_read_text_file
    """
    async with open_core(locked=locked, agent=agent) as core:
        caller = caller_of(core, agent)
        catalog, servers = core.catalog(caller), core.status(caller)
        items = catalog.shown(catalog.tools.values(), caller)
    names = [server["name"] for server in servers]
    one_tool = name is not None and name not in names
    if one_tool:
        known = [*names, *(item.exported for item in items)]
        if not (items := [item for item in items if item.exported == name]):
            remedy = suggestion(str(name), known) or "Run `lockgate status`."
            raise ConfigError("name_unknown", f"No server or tool is named {name}", remedy=remedy)
    elif name is not None:
        items = [item for item in items if item.server.name == name]
    listed = [
        catalog.definition(item, caller)
        | {"server": item.server.name, "tool": item.name, "policy": item.permissions.policy}
        for item in items
    ]
    if as_json or one_tool:
        output.document(listed if as_json else listed[0])
    elif listed:
        rows = [(it["name"], it["policy"], _summary(it)) for it in listed]
        output.table(("name", "policy", "description"), rows)
    for server in servers:
        if name == server["name"] and server["state"] == "denied":
            output.note(f"It is denied. `{command('approve', server['name'])}` takes that back.")
        for trouble in _troubles(server) if name in (None, server["name"]) else ():
            output.note(f"{one_line(server['name'])}: {trouble}", "yellow")
    if not listed:
        output.note("No tools are in service.")


def _outside(config: Config) -> Iterator[str]:
    fixable: dict[str, list[str]] = {}
    found, errors = outside.servers(config, Path.cwd())
    for one in found:
        name = f"{one.name} (in {one.project})" if one.project else one.name
        if one.obstacle:
            yield f"{one.editor.title} runs {name} outside Lockgate: {one.obstacle}."
        else:
            fixable.setdefault(one.editor.id, []).append(name)
    for editor_id, names in fixable.items():
        title, remedy = EDITORS[editor_id].title, command("install", editor_id)
        yield f"{title} runs {', '.join(names)} outside Lockgate. Run `{remedy}`."
    for error in errors:
        yield f"An editor's servers are unknown, since its file cannot be read: {error.message}"


def _about_code(servers: list[Json]) -> None:
    """Servers of which the same is said share a line."""
    names: dict[str, list[str]] = {}
    for server in servers:
        if (code := server["code"]) and code["note"]:
            names.setdefault(f"{code['note']}. {code['remedy']}", []).append(server["name"])
        if reason := server["not_confined"]:
            names.setdefault(f"not confined: {reason}", []).append(server["name"])
    if names:
        output.line()
    for said, group in names.items():
        output.line(one_line(f"{', '.join(group)}: {said}".rstrip()), "dim")


def _row(server: Json) -> list[output.Cell]:
    state, health = ((server[it], _STYLES.get(server[it], "")) for it in ("state", "health"))
    return [server["name"], state, health, server["version"], server["tools"], server["endpoint"]]


def _troubles(server: Json) -> list[str]:
    found = []
    for failure in filter(None, (server["failure"], *server["unmatched"])):
        where = ", ".join(filter(None, (failure["code"], failure["stage"])))
        found.append(f"{failure['message']} [{where}] {failure['remedy']}".rstrip())
    if held := server["held"]:
        shown = ", ".join(map(one_line, held[:5])) + (", ..." if len(held) > 5 else "")
        found.append(
            f"{len(held)} held back ({shown}). Run `{command('approve', server['name'])}`."
        )
    found += [one_line(f"{key} is withheld: {why}") for key, why in server["broken"].items()]
    return found


def _summary(tool: Json) -> str:
    return str(tool.get("description") or "").strip().partition("\n")[0]
