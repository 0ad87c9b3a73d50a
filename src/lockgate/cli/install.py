"""`lockgate install` and `lockgate uninstall`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from lockgate.cli import output, prompts
from lockgate.cli.add_steps import DryRun, Inputs, check_inputs, pairs
from lockgate.cli.install_steps import Install
from lockgate.cli.runtime import open_core
from lockgate.config.edit import ConfigDraft
from lockgate.config.schema import ConsentMode
from lockgate.discovery import configs, editors
from lockgate.discovery.takeover import RECEIPTS, Takeover
from lockgate.protocol.errors import ConfigError
from lockgate.protocol.text import one_line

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
        ConsentMode | None,
        typer.Option(help="Who asks before a tool that writes. Default: client."),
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
    candidates = [one for file in files for one in file.candidates]
    check_inputs(given, candidates)
    async with open_core() as core:
        work = Install(core, editor, await core.store.items(RECEIPTS), dry_run)
        work.plan(files, server or [])
        if not (yes or dry_run or prompts.interactive()) and any(it.enabled for it in candidates):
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
            await asyncio.to_thread(_restore, one, dry_run)
            if not dry_run:
                config = ConfigDraft(Path(one.receipt.config))
                for taken in one.receipt.tables:
                    if taken.own_agent:
                        config.remove_agent(taken.agent)
                config.save()
                await core.store.delete(RECEIPTS, str(one.draft.path))


def _restore(file: Takeover, dry_run: bool) -> None:
    draft, receipt = file.draft, file.receipt
    if not draft.path.exists():
        backup = f" Its backup is {draft.backup}." if draft.backup.exists() else ""
        output.line(f"{draft.path} is gone.{backup}")
    elif receipt.created and receipt.original is not None:
        if not dry_run:
            draft.path.resolve().unlink()
        output.line(f"{'Would remove' if dry_run else 'Removed'} {draft.path}.")
    else:
        for name in file.undo():
            output.note(f"{draft.path} has a newer {one_line(name)}, which stays.", "yellow")
        if not dry_run:
            draft.save()
        output.line(f"{'Would restore' if dry_run else 'Restored'} {draft.path}.")
