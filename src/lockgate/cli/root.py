"""`lockgate` itself: the global options, finding a command, and turning errors into statuses."""

import importlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from lockgate.cli import output
from lockgate.cli.options import flag
from lockgate.cli.runtime import OPTIONS, Options, report, run
from lockgate.protocol.identity import __version__

Table = Mapping[str, Mapping[str, tuple[str, str]]]

_HELP = {"help_option_names": ["-h", "--help"]}


def _print_version(wanted: bool) -> None:
    if wanted:
        output.line(f"lockgate {__version__}")
        raise typer.Exit


def _lockgate(
    config: Annotated[
        Path | None,
        typer.Option("--config", "-c", metavar="FILE", help="Use this config file alone."),
    ] = None,
    verbose: Annotated[bool, flag("Log details, and show tracebacks.")] = False,
    trace: Annotated[bool, flag("Print every JSON-RPC message to stderr, secrets masked.")] = False,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Finds MCP servers, proves that they are still what you approved, and serves them through
    one endpoint.

    Exit status: 0 fine, 1 failed, 2 wrong usage or config, 3 drift or a trust refusal.

    Examples:
      lockgate add -- uvx mcp-server-git
      lockgate approve --all
      lockgate tools
      lockgate serve
    """
    OPTIONS.set(Options(config, verbose, trace))


def _set_option(option: typer.CallbackParam, value: Any) -> None:
    if value:
        OPTIONS.set(OPTIONS.get()._replace(**{str(option.name): value}))


_Switch = Annotated[bool, typer.Option(callback=_set_option, expose_value=False, hidden=True)]
_Config = Annotated[
    Path | None,
    typer.Option("--config", "-c", callback=_set_option, expose_value=False, hidden=True),
]


def _switches(verbose: _Switch = False, trace: _Switch = False, config: _Config = None) -> None:
    """The global options that may also follow a command."""


class _Root(TyperGroup):
    """Holds a placeholder for each command, which is enough for help and for completion."""

    table: Table

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, placeholder, rest = super().resolve_command(ctx, args)
        for section in self.table.values():
            if name is not None and name in section:
                return name, _load(name, section[name][0]), rest
        return name, placeholder, rest

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, section in self.table.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), it[1]) for name, it in section.items()])

    def invoke(self, ctx: Any) -> None:
        try:
            if inspect.iscoroutine(work := super().invoke(ctx)):
                run(work)
        except typer.TyperException as error:
            _explain(error)
            raise
        except (typer.Exit, typer.Abort, BrokenPipeError, EOFError):
            raise
        except Exception as error:
            raise typer.Exit(report(error)) from None


def _explain(error: Any) -> None:
    """Say where an option belongs that is only in the wrong place."""
    if (option := getattr(error, "option_name", None)) is None or not error.ctx:
        return
    command = error.ctx.command
    if any(option in it.opts for it in command.params):
        return
    if option in ("-c", "--config"):
        error.message += f". Lockgate's own {option} FILE goes before `{command.name}`."
    if _takes_command_line(command):
        error.message = f"{error.message.rstrip('.')}. A server's command line goes after --."


def _takes_command_line(command: Any) -> bool:
    return any("-- COMMAND" in (it.metavar or "") for it in command.params)


def build(table: Table) -> TyperGroup:
    app = typer.Typer(rich_markup_mode=None, context_settings=_HELP)
    app.callback(cls=_Root, no_args_is_help=True)(_lockgate)
    root = typer.main.get_command(app)
    assert isinstance(root, _Root)
    root.table = table
    _tidy(root)
    for section in table.values():
        for name, (_, summary) in section.items():
            root.add_command(TyperCommand(name, help=summary))
    return root


def _load(name: str, module: str) -> Any:
    found = getattr(importlib.import_module(f"lockgate.cli.{module}"), name)
    holder = typer.Typer(rich_markup_mode=None)
    if isinstance(found, typer.Typer):
        holder.add_typer(found, name=name)
    else:
        holder.command(name)(found)
    holder.command("switches")(_switches)
    commands = typer.main.get_group(holder).commands
    command = commands[name]
    _tidy(command)
    switches = commands["switches"].params
    if _takes_command_line(command):  # There a -c may be the server's, as in `sh -c`.
        switches = [it for it in switches if it.name != "config"]
    for one in (command, *getattr(command, "commands", {}).values()):
        one.params += switches
    if isinstance(command, TyperGroup):
        command.no_args_is_help = not command.invoke_without_command
    return command


def _tidy(command: Any) -> None:
    """Spell a command's help as manuals do, where Typer would show Python's names and types."""
    # The mark stops the formatter from filling the examples into one paragraph.
    command.help = (command.help or "").replace("\n\nExamples:", "\n\n\b\nExamples:")
    for parameter in command.params:
        if isinstance(parameter, TyperArgument):
            parameter.__class__ = _Argument  # Typer has no way to choose the class.
            parameter.metavar = (parameter.metavar or parameter.name).upper()
        elif parameter.default is False:  # See options.flag.
            parameter.secondary_opts = []
        elif not (parameter.metavar or parameter.is_flag):
            parameter.metavar = _metavar(parameter)
    for subcommand in getattr(command, "commands", {}).values():
        _tidy(subcommand)


def _metavar(option: TyperOption) -> str:
    kind = option.type_descriptor
    if kind.choices:
        return "|".join(map(str, kind.choices))
    return "N" if kind.annotation is int else option.opts[0].rpartition("-")[2].upper()


class _Argument(TyperArgument):
    def get_usage_pieces(self, ctx: Any) -> list[str]:
        name = self.display_name_raw.strip("[].") + ("" if self.nargs == 1 else "...")
        if not self.required:
            return [f"[{name}]"]
        return [f"({name})" if " | " in name else name]

    def get_help_record(self, ctx: Any) -> tuple[str, str] | None:
        """The usage line has said all but the help and the default."""
        default = "" if self.default is None else f"  [default: {self.default}]"
        return (self.display_name_raw.strip("[]."), self.help + default) if self.help else None
