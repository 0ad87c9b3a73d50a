"""`lockgate install` and `lockgate uninstall`."""

from pathlib import Path
from typing import Annotated

import typer

from lockgate.cli import output, prompts
from lockgate.cli.add_steps import DryRun, Inputs, pairs
from lockgate.cli.install_convert import Conversion
from lockgate.cli.install_files import EditorFiles, open_with
from lockgate.cli.install_steps import Install
from lockgate.cli.install_undo import Uninstall
from lockgate.cli.options import flag
from lockgate.config.schema import ConsentMode
from lockgate.discovery import configs, editors
from lockgate.discovery.editors import Editor
from lockgate.model.server import Declared
from lockgate.protocol.errors import ConfigError, LockgateError

Host = Annotated[
    str | None,
    typer.Argument(
        metavar="[EDITOR]", help=f"{', '.join(editors.EDITORS)}. Default: all that are here."
    ),
]


async def install(
    host: Host = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Approve every server.")] = False,
    server: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Give it this server of lockgate.toml; repeatable."),
    ] = None,
    consent: Annotated[
        ConsentMode | None,
        typer.Option(help="Who asks before a tool that writes. Default: editor."),
    ] = None,
    editor_prompts: Annotated[
        bool, flag("Have OpenCode and Codex ask before every write.")
    ] = False,
    inputs: Inputs = None,
    dry_run: DryRun = False,
) -> None:
    """Put your editors' servers behind Lockgate: yours, and those of the project you are in.

    Each entry keeps its name and settings, and starts through `lockgate wrap`. Only servers that
    you approve and that connect are changed. Run it again when an editor has gained a server.

    Examples:
      lockgate install
      lockgate install cursor --dry-run
    """
    given = pairs(inputs, "=", "--input")
    chosen, unreadable = _readable(host)
    planned: list[Declared] = []
    async with open_with(planned) as core:
        files = await EditorFiles.load(core)
        files.require_config(chosen)
        names = [_in_config(core.servers.named(name).declared) for name in server or ()]
        await Conversion(core, files, dry_run).run(chosen)
        work = Install(core, files, consent, dry_run)
        work.plan(chosen, names, named=host is not None)
        work.check_inputs(given)
        if not dry_run:
            if work.needs_review() and not (yes or prompts.interactive()):
                problem = "There is no terminal on which to approve the servers"
                raise ConfigError("no_terminal", problem, remedy="Look with --dry-run; pass --yes.")
            await work.review(planned, given, yes=yes)
        await work.write(editor_prompts or (False if yes else None))
        if not dry_run:
            files.report()
    raise typer.Exit(3 if work.held else int(work.failed or unreadable))


async def uninstall(host: Host = None, dry_run: DryRun = False) -> None:
    """Have your editors start their servers directly again.

    A file that nobody has edited since `install` comes back byte for byte. In any other, your
    edits stay.

    Examples:
      lockgate uninstall
      lockgate uninstall cursor
    """
    chosen = [editors.named(host)] if host else list(editors.EDITORS.values())
    known: list[Declared] = []
    async with open_with(known) as core:
        work = Uninstall(core, await EditorFiles.load(core), dry_run)
        if not work.plan(chosen):
            where = chosen[0].title if host else "any editor"
            raise ConfigError("not_installed", f"Lockgate is not installed in {where}")
        await work.run(known)
    raise typer.Exit(int(work.failed))


def _readable(host: str | None) -> tuple[list[Editor], bool]:
    """The editors to work on, and whether one was left out for a broken file."""
    chosen: list[Editor] = []
    problems: dict[str, LockgateError] = {}
    for editor in [editors.named(host)] if host else editors.EDITORS.values():
        errors = configs.scan(editor, Path.cwd())[1]
        for error in errors:
            error.remedy = f"Fix the file, then run `lockgate install {editor.id}`."
            if host:
                raise error
            problems.setdefault(error.message, error)
        chosen += [] if errors else [editor]
    for error in problems.values():
        output.problem(error)
    return chosen, bool(problems)


def _in_config(declared: Declared) -> str:
    if declared.wrapped:
        problem = f"{declared.name} is an entry in {declared.source}, and not in lockgate.toml"
        raise ConfigError("not_in_file", problem, remedy="Copy that entry to the other editor.")
    return declared.name
