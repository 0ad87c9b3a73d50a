"""`lockgate add` and `lockgate remove`."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer
from msgspec import structs

from lockgate.cli import output, prompts
from lockgate.cli.add_steps import DryRun, Inputs, ask_inputs, check_inputs, pairs, store_secrets
from lockgate.cli.discover import finder_of, finish, look
from lockgate.cli.install_files import EditorFiles, home_table, server_of
from lockgate.cli.options import flag
from lockgate.cli.runtime import open_core
from lockgate.config.edit import ConfigDraft
from lockgate.config.files import FILE_NAME, MAX_FILE_BYTES, Config
from lockgate.config.variables import escape, templates, variables
from lockgate.config.wrapline import WrapLine
from lockgate.discovery import checksums, editors, pastes, planning, wrapping
from lockgate.discovery.adding import (
    Additions,
    as_in_editor,
    own_secrets,
    secrets_of,
)
from lockgate.discovery.finder import preferred
from lockgate.discovery.found import Found
from lockgate.discovery.receipts import EditorDraft
from lockgate.host.core import Core
from lockgate.host.inventory.server import Server
from lockgate.model.caller import LOCAL_USER
from lockgate.model.candidate import Candidate, inputs_in
from lockgate.model.entry import Entry
from lockgate.model.server import endpoint_of
from lockgate.net import urls
from lockgate.protocol.errors import ConfigError, ServerError
from lockgate.protocol.text import command, one_line


async def add(
    thing: Annotated[list[str], typer.Argument(metavar="THING | -- COMMAND...")],
    name: Annotated[str | None, typer.Option(help="What to call it.")] = None,
    via: Annotated[
        str | None, typer.Option(help="How to run a listing: remote, npm, pypi, oci or nuget.")
    ] = None,
    inputs: Inputs = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="For a command; repeatable.")
    ] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="For a URL; repeatable.")
    ] = None,
    allow_http: Annotated[bool, flag("Let its URL be plain http:// beyond this machine.")] = False,
    agent: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Give it to this agent or editor; repeatable."),
    ] = None,
    project: Annotated[bool, flag("Write the project's lockgate.toml, not yours.")] = False,
    dry_run: DryRun = False,
) -> None:
    """Add a server to lockgate.toml. Nothing runs until it is approved.

    THING is a URL, a domain, a registry name, an install link, a JSON snippet, a file, or - to
    read one of these from stdin. Secrets go to the store, and ${VARIABLES} stay as they are.

    Examples:
      lockgate add https://mcp.example.com/mcp --header 'X-API-Key: ${CRM_KEY}'
      lockgate add com.example/crm --via npm --agent cursor
      lockgate add --name git -- uvx mcp-server-git
    """
    given = pairs(inputs, "=", "--input")
    extra = pairs(env, "=", "--env"), pairs(header, ":", "--header")
    async with open_core() as core:
        chosen = [_with(one, *extra, allow_http) for one in await _find(core, thing, via)]
        if name is not None and len(chosen) > 1:
            raise typer.BadParameter(f"--name is for one server, and this holds {len(chosen)}")
        check_inputs(given, chosen)
        config, agents = core.config, agent or []
        main = ConfigDraft(config.main_file)
        hosts = [it for it in agents if it in editors.EDITORS and it not in main.settings.agents]
        agents = [one for one in agents if one not in hosts]
        if unknown := [one for one in agents if one not in main.settings.agents]:
            remedy = f"Declare [agents.{unknown[0]}], or name an editor."
            raise ConfigError("agent_unknown", f"There is no agent {unknown[0]!r}", remedy=remedy)
        own = project and not config.explicit and _project_file(config) != main.path
        draft = ConfigDraft(_project_file(config)) if own else main
        others = {key for key, it in core.servers.items() if it.declared.source != str(draft.path)}
        additions = Additions(draft, core.servers.secrets, others)
        names = []
        for candidate in chosen:
            answers = await ask_inputs(candidate, given, dry_run=dry_run)
            names.append(_add(additions, _here(candidate, draft.path), answers, name))
        for entry in additions.added.values():
            _check_url(entry, config)
        additions.apply()
        for one in agents:
            servers = dict.fromkeys((*main.settings.agents[one].servers, *names))
            main.set_agent(one, servers=list(servers))
        files = await EditorFiles.load(core)
        entries = {added: draft.settings.servers[added] for added in names}
        given_to = [_give(files, host, config, entries, project=own) for host in hosts]
        if dry_run:
            output.line("\n".join(filter(None, (one.diff() for one in {draft, main}))))
            for file in given_to:
                output.line(f"Would give it an entry in {file.path}.")
            return
        await store_secrets(core, additions.secrets)
        draft.save()
        main.save()
        for file in given_to:
            await files.save(file)
    for added in names:
        endpoint = one_line(endpoint_of(draft.settings.servers[added]))
        verb = "Added" if added in additions.added else "Already there:"
        output.line(f"{verb} {one_line(added)}: {endpoint}")
    if additions.secrets:
        output.note(f"Kept in the store: {', '.join(additions.secrets)}.")
    if additions.added:
        output.note(f"Wrote {draft.path}. Next: {command('approve', *additions.added)}")
    if hosts:
        files.report()
    elif main.settings.agents and not agents:
        output.note("An agent or editor sees it once its `servers` list names it (--agent).")


async def remove(name: str, dry_run: DryRun = False) -> None:
    """Remove a server, with its approval, its sign-ins and the secrets that were kept for it.

    The entries that run it through Lockgate are taken out of the editors' files too.

    Examples:
      lockgate remove crm
    """
    async with open_core() as core:
        server = core.servers.named(name)
        if not (server.declared.in_file or server.declared.wrapped):
            by_hand = server.declared.scope == "store"
            problem = f"{name} is not in a file: it comes from the {server.declared.scope}"
            remedy = "Remove it in the console." if by_hand else f"Run `{command('deny', name)}`."
            raise ConfigError("not_in_file", problem, remedy=remedy)
        files = await EditorFiles.load(core)
        drafts = _without(core, files, server)
        config = ConfigDraft(Path(server.declared.source)) if server.declared.in_file else None
        if config:
            config.remove_servers(name)
        if dry_run:
            if config:
                output.line(config.diff())
            for draft in drafts:  # Not as a diff, which could show the file's secrets.
                output.line(f"Would remove {one_line(name)} from {draft.path}.")
            return
        changes = (it for receipt in files.receipts.values() for it in receipt.changes)
        moved = {key for change in changes for key in change.secrets} if not config else set()
        own = own_secrets(name, server.entry) | (secrets_of(server.entry) & moved)
        for draft in drafts:
            await files.save(draft)
        if config:
            config.save()
        await core.admin.sign_out(server, by=LOCAL_USER)
        await core.admin.forget(server, by=LOCAL_USER, secrets=own - files.secrets_in_use())
    places = ", ".join(str(it.path) for it in (config, *drafts) if it) or "the store"
    output.line(f"Removed {one_line(name)} from {places}.")


def _give(
    files: EditorFiles, host: str, config: Config, entries: Mapping[str, Entry], *, project: bool
) -> EditorDraft:
    editor = editors.EDITORS[host]
    if project:
        raise typer.BadParameter(f"{editor.title} would look for a project's server everywhere")
    files.require_config([editor])
    path, keys = home_table(editor)
    draft = files.draft(editor, path)
    for name, entry in entries.items():
        try:
            files.give(draft, keys, config, WrapLine(server=name), entry)
        except ValueError as error:
            raise ConfigError("not_addable", f"{name}: {error}") from None
    return draft


def _without(core: Core, files: EditorFiles, server: Server) -> list[EditorDraft]:
    """The editors' files that run a server, with those entries taken out."""
    drafts: dict[Path, EditorDraft] = {}
    config = str(core.config.main_file) if core.config.explicit else None
    for editor, path, table, name in files.entries():
        if not (line := wrapping.line_of(table.entries[name])) or line.config != config:
            continue
        declared = planning.declared(editor, path, table, name)
        by_name = line.server == server.name and server.declared.scope == "user"
        if by_name or (declared and server_of(core, declared) is server):
            if path not in drafts:
                drafts[path] = files.draft(editor, path)
            drafts[path].remove((*table.keys, name))
    return list(drafts.values())


async def _find(core: Core, words: list[str], via: str | None) -> list[Candidate]:
    """One way to run each server that the words stand for."""
    finder = finder_of(core)
    with output.progress("Looking"):
        if len(words) > 1 or (shutil.which(words[0]) and not re.search(r"\.(json|toml)", words[0])):
            found = Found([pastes.command(words)])
        elif words == ["-"]:
            found = await finder.locate(_read_stdin())
        else:
            found = await look(finder, words[0])
    finish(found)
    if not found.candidates:
        remedy = "If you have its MCP endpoint, give that whole URL."
        raise ConfigError("not_found", "No server was found there", stage="locate", remedy=remedy)
    listings: dict[tuple[str, str], list[Candidate]] = {}
    for one in found.candidates:
        listings.setdefault((one.name, one.sources[0].project or ""), []).append(one)
    chosen = []
    for ways in listings.values():
        if not (fitting := [way for way in ways if via in (None, way.via)]):
            offered = ", ".join(dict.fromkeys(way.via for way in ways if way.via)) or "no choice"
            raise typer.BadParameter(f"{ways[0].name} has no {via}; it offers {offered}")
        one = preferred(fitting)
        if len(listings) > 1 and (one.problem or not one.enabled):
            output.note(f"Left out {one_line(one.name)}: {one.problem or 'it is disabled'}")
            continue
        await checksums.verify(one)
        url = one.entry().url
        if url and found.site and not variables(url):
            # Once in the file, it counts as an address that the user wrote.
            await core.runtime.manifests.vouches(found.site, url)
        for note in one.notes:
            output.note(f"{one_line(one.name)}: {note}", "yellow")
        chosen.append(one)
    if not chosen:
        raise ConfigError("not_addable", "None of its servers can be added", stage="locate")
    return chosen


def _read_stdin() -> str:
    try:
        if len(data := prompts.piped(MAX_FILE_BYTES)) <= MAX_FILE_BYTES:
            return data.decode("utf-8-sig")
        problem = f"is larger than the limit of {MAX_FILE_BYTES} bytes"
    except UnicodeDecodeError:
        problem = "is not UTF-8 (PowerShell writes UTF-16)"
    raise ConfigError("paste_invalid", f"The input {problem}", stage="locate")


def _with(
    candidate: Candidate, env: dict[str, str], headers: dict[str, str], allow_http: bool
) -> Candidate:
    form = candidate.form
    assert form  # _find has raised for a candidate without one.
    if (env and form.url) or (headers and form.command):
        raise typer.BadParameter("--env is for a command, and --header for a URL")
    form = structs.replace(form, env=form.env | env, headers=form.headers | headers)
    if allow_http and form.url:
        form = structs.replace(form, allow_http=True)
    used = {name for _, template in templates(form) for name in inputs_in(template)}
    inputs = tuple(one for one in candidate.inputs if one.name in used)
    return structs.replace(candidate, form=form, inputs=inputs)


def _here(candidate: Candidate, file: Path) -> Candidate:
    """A command that names something in this folder must go on running in it."""
    source, form = candidate.sources[0], candidate.form
    if source.vector == "config":
        return as_in_editor(candidate)
    if source.vector != "paste" or not form or not form.command or form.cwd:
        return candidate
    words = [*form.args, form.command] if re.search(r"[\\/]", form.command) else form.args
    here = Path.cwd()
    if here == file.parent or not any(os.path.exists(w) and not os.path.isabs(w) for w in words):  # noqa: PTH110, PTH117
        return candidate
    folder = here.relative_to(file.parent) if here.is_relative_to(file.parent) else here
    return structs.replace(candidate, form=structs.replace(form, cwd=escape(str(folder))))


def _add(
    additions: Additions, candidate: Candidate, answers: Mapping[str, str], name: str | None
) -> str:
    listed = candidate.via or "/" in candidate.name
    wanted = name or (pastes.short_name(candidate.name) if listed else candidate.name)
    added = additions.add(candidate, answers, [wanted], reuse=name is None)
    if name and added != name:
        remedy = f"Choose another, or run `{command('remove', name)}`."
        raise ConfigError("name_taken", f"A server is already named {name}", remedy=remedy)
    return added


def _check_url(entry: Entry, config: Config) -> None:
    """Refuse now what could never be connected to."""
    if entry.url and not variables(entry.url):
        try:
            urls.check_url(entry.url, config.rules, allow_http=entry.allow_http)
        except ServerError as error:
            remedy = error.remedy.replace("set `allow_http = true`", "pass --allow-http")
            raise ConfigError(error.code, error.message, stage="locate", remedy=remedy) from None


def _project_file(config: Config) -> Path:
    return config.project_file or Path.cwd().resolve() / FILE_NAME
