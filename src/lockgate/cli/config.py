"""`lockgate config check`."""

from typing import Annotated

import msgspec
import typer

from lockgate.cli import output
from lockgate.cli.options import AsJson, flag
from lockgate.cli.runtime import load_config, with_editors
from lockgate.host.admin import validating
from lockgate.host.inventory.lockfile import Lock
from lockgate.model.server import Failure
from lockgate.protocol.errors import ConfigError

config = typer.Typer(
    help="""Work with lockgate.toml.

    Examples:
      lockgate config check
    """
)


@config.command()
async def check(
    locked: Annotated[bool, flag("Fail without a lockfile.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check the config, its rules and the lockfile, with no store, secret or network.

    Addons are loaded, and so their code runs. The exit status is 2 for a fault in a file, and 3
    if the config and the lockfile only differ.

    Examples:
      lockgate -c deploy/config/lockgate.toml config check --locked
    """
    try:
        loaded = with_editors(load_config())
        files = [it for it in (loaded.main_file, loaded.project_file) if it and it.exists()]
        lock = Lock(loaded) if locked or loaded.lock_file.exists() else None
        if not (files or lock):
            problem = f"There is no {loaded.main_file}, and no lockgate.toml in this folder"
            raise ConfigError("config_invalid", problem, remedy="Name one with -c FILE.")
        faults = validating.faults(loaded, lock)
    except ConfigError as error:
        faults = [Failure.of(error)]
    if as_json:
        output.document(msgspec.to_builtins(faults))
    elif faults:
        for fault in faults:
            output.problem(fault)
    else:
        output.line(f"No fault in {', '.join(map(str, [*files, lock.path] if lock else files))}.")
        if not lock:
            output.note("There is no lockfile, so the names of tools were not checked.", "yellow")
    raise typer.Exit(min((3 if it.code == "lock_differs" else 2 for it in faults), default=0))
