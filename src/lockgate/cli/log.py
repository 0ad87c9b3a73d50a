import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
import typer

from lockgate.audit import Filter, Head, Verdict
from lockgate.audit.rows import ERRORS, INTENT, REFUSED
from lockgate.cli import output, prompts
from lockgate.cli.options import AsJson, duration, flag
from lockgate.cli.runtime import open_log
from lockgate.config.files import read_text
from lockgate.model.record import Record, as_document
from lockgate.protocol import wire
from lockgate.protocol.errors import ConfigError, TrustError
from lockgate.protocol.text import one_line

_KINDS = get_args(Record.__annotations__["kind"])
_SHOWN_CHARACTERS = 120


class _Kept(msgspec.Struct):
    heads: list[Head]


def _moment(text: str) -> float:
    if (ago := duration(text)) is not None:
        return time.time() - ago
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise typer.BadParameter("give an age such as 2h, or a time such as 2026-12-01") from None


def _only(what: str) -> object:
    return typer.Option(metavar="NAME", help=f"Only {what}.")


log = typer.Typer()


@log.callback(invoke_without_command=True)
def _log(
    context: typer.Context,
    limit: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="How many of the last; 0 for all. Default: 100."),
    ] = None,
    after: Annotated[
        str | None,
        typer.Option(metavar="CURSOR", help="Every record after this one, or after `start`."),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for new records.")] = False,
    caller: Annotated[str | None, _only("this user's")] = None,
    agent: Annotated[str | None, _only("this agent's")] = None,
    run: Annotated[str | None, _only("this run")] = None,
    server: Annotated[str | None, _only("this server")] = None,
    tool: Annotated[str | None, _only("this tool, by the server's own name")] = None,
    outcome: Annotated[str | None, _only("this outcome, such as refused")] = None,
    kind: Annotated[str | None, _only("this kind of record, such as call or config")] = None,
    since: Annotated[
        float | None,
        typer.Option(parser=_moment, metavar="WHEN", help="Such as 2h or 2026-12-01T09:00."),
    ] = None,
    until: Annotated[
        float | None, typer.Option(parser=_moment, metavar="WHEN", help="Likewise.")
    ] = None,
    verify: Annotated[bool, flag("Check the whole log, and print its chains' heads.")] = False,
    heads: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="With --verify: what an earlier --verify --json printed."
        ),
    ] = None,
    as_json: AsJson = False,
) -> Any:
    """Show the audit log, oldest record first, or check that nobody has changed it.

    --verify exits with 3 if a record was edited or removed, or could not be written.

    Examples:
      lockgate log --follow --server crm
      lockgate log --limit 0 --since 1d --json > today.jsonl
      lockgate log --follow --json --after start
      lockgate log --verify --json > heads.json
      lockgate log --verify --heads heads.json
    """
    names = {"caller": caller, "agent": agent, "run": run, "server": server, "tool": tool}
    wanted = Filter(**names, outcome=outcome, kind=kind, since=since, until=until, ids=None)
    if context.invoked_subcommand:
        if wanted != Filter() or follow or verify or after or heads or limit is not None:
            raise typer.BadParameter(f"{context.invoked_subcommand} takes none of log's options")
        return None
    if after is not None and limit:
        raise typer.BadParameter("--after gives every later record: leave out --limit")
    if verify and (follow or after or wanted != Filter()):
        raise typer.BadParameter("--verify checks the whole log: leave out --follow and filters")
    if kind is not None and kind not in _KINDS:
        raise typer.BadParameter(f"--kind is one of {', '.join(_KINDS)}")
    if since is not None and until is not None and since > until:
        raise typer.BadParameter("--since is later than --until")
    if heads and not verify:
        raise typer.BadParameter("--heads needs --verify")
    if verify:
        return _verify(_read_heads(heads) if heads else [], as_json)
    return _show(wanted, after, 100 if limit is None else limit or None, follow, as_json)


@log.command()
async def erase(
    user: Annotated[str, typer.Option(metavar="NAME", help="As the log names the caller.")],
    yes: Annotated[bool, flag("Do not ask.")] = False,
) -> None:
    """Remove the arguments and results of one user's calls, for good.

    Who called what, and when, stays. The log still verifies, and records the erasure.
    """
    from lockgate.host.admin.erasing import erase_user

    question = f"Erase the arguments and results of every call by {one_line(user)}?"
    if not (yes or await prompts.confirm(question, otherwise="Pass --yes.")):
        output.note("Nothing was erased.")
        raise typer.Exit(1)
    async with open_log() as (_, audit):
        with output.progress("Erasing"):
            count = await erase_user(audit, user)
    output.line(f"Records erased: {count}.")


async def _verify(kept: list[Head], as_json: bool) -> None:
    async with open_log() as (_, audit):
        with output.progress("Checking the log"):
            verdict = await audit.verify(kept)
    _report(verdict, as_json)


async def _show(
    wanted: Filter, after: str | None, last: int | None, follow: bool, as_json: bool
) -> None:
    empty = True
    async with open_log() as (_, audit):
        if after is None:
            lines = audit.reader.latest(wanted, last, follow=follow)
        else:
            lines = audit.reader.since(after, wanted, follow=follow)
        async for cursor, record in lines:
            empty = False
            if as_json:
                output.document(as_document(record) | {"cursor": cursor}, compact=True)
            else:
                output.line(_line(record))
    if empty and not as_json:
        output.note("No records.")


def _line(record: Record) -> output.Text:
    when = datetime.fromtimestamp(record.time, UTC).astimezone()
    who = "/".join(filter(None, (record.caller, record.agent))) or "-"
    kind = record.method if record.kind == "call" else record.kind
    what = " ".join(
        filter(None, (None if kind == "tools/call" else kind, record.server, record.tool))
    )
    facts = [record.code, record.consent and f"consent:{record.consent}"]
    facts.append(None if record.ms is None else f"{record.ms:.0f} ms")
    if more := record.arguments or record.detail:
        facts.append(wire.text(more))
    warnings = wire.as_list(wire.at(record.detail, ("warnings",)))
    style: output.Style = "red" if record.outcome in ERRORS else ""
    if record.outcome in (REFUSED, INTENT):
        style = "yellow"
    return [
        (f"{when:%Y-%m-%d %H:%M:%S}  ", "dim"),
        (f"{_cut(record.outcome):<11} ", style),
        (f"{_cut(who)}  ", ""),
        (_cut(what), "bold"),
        ("".join(f"  {_cut(fact)}" for fact in facts if fact), "dim"),
        ("".join(f"  {one_line(str(it))}" for it in warnings), "yellow"),
    ]


def _cut(text: str) -> str:
    return one_line(text[:_SHOWN_CHARACTERS]) + ("..." if len(text) > _SHOWN_CHARACTERS else "")


def _read_heads(path: Path) -> list[Head]:
    try:
        return msgspec.json.decode(read_text(path), type=_Kept).heads
    except msgspec.DecodeError as error:
        raise ConfigError(
            "heads_invalid",
            f"{path} is not a list of heads: {error}",
            remedy="Give a file that `lockgate log --verify --json` wrote.",
        ) from None


def _report(verdict: Verdict, as_json: bool) -> None:
    if as_json:
        output.document(msgspec.to_builtins(verdict))
    elif verdict.faults:
        for fault in verdict.faults:
            subject = f"Record {fault.id}" if fault.id else "The log's count of its records"
            output.line(f"{subject} {fault.problem}.", "red")
    else:
        state = "The log has gaps" if verdict.gaps else "The log is intact"
        output.line(f"{state}. Records: {verdict.records}.", "red" if verdict.gaps else "green")
        if verdict.heads:
            output.table(("writer", "record", "head"), map(msgspec.structs.astuple, verdict.heads))
    for gap in () if as_json else verdict.gaps:
        when = datetime.fromtimestamp(gap.time, UTC).astimezone()
        output.line(f"Records not written from {when:%Y-%m-%d %H:%M:%S} on: {gap.records}.", "red")
    if verdict.faults:
        raise TrustError(
            "audit_tampered",
            "The audit log has been changed",
            remedy="Compare it with a backup, and find out who can write to the store.",
        )
    if verdict.gaps:
        raise TrustError(
            "audit_incomplete",
            "Some records could not be written to the audit log",
            remedy="A check with --heads reports only the gaps that came after those heads.",
        )
