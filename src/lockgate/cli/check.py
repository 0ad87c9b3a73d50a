"""`lockgate check`: find faults in a server."""

import contextlib
import difflib
import functools
from collections.abc import AsyncIterator
from itertools import groupby
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

import typer

from lockgate.auth.credentials import Credentials
from lockgate.auth.logins import Logins
from lockgate.check import published
from lockgate.check.report import Report
from lockgate.check.rules import RULES
from lockgate.check.run import Check
from lockgate.cli import output
from lockgate.cli.login import sign_in
from lockgate.cli.options import AsJson, flag, many
from lockgate.cli.runtime import OPTIONS, load_config, open_core, trace
from lockgate.cli.target import checked_url, target_of
from lockgate.config.limits import Limits
from lockgate.config.schema import Publisher
from lockgate.model.caller import LOCAL_USER
from lockgate.model.server import Target
from lockgate.net.client import Net
from lockgate.protocol import wire
from lockgate.protocol.errors import RpcError
from lockgate.protocol.text import one_line

_STYLES: dict[str, output.Style] = {"error": "red", "warning": "yellow", "note": "cyan"}
Profile = Literal["local", "hosted"]


async def check(
    server: Annotated[list[str], typer.Argument(metavar="URL | -- COMMAND...")],
    header: Annotated[list[str] | None, many("'NAME: VALUE'", "Send this header.")] = None,
    env: Annotated[list[str] | None, many("NAME=VALUE", "Set this for the command.")] = None,
    login: Annotated[bool, flag("Sign in for this check.")] = False,
    call: Annotated[
        list[str] | None, many("TOOL[=JSON]", "Really call this tool, and judge its answer.")
    ] = None,
    profile: Annotated[Profile, typer.Option(help="Add this profile's rules.")] = "local",
    ignore: Annotated[list[str] | None, many("RULE", "Leave out this rule.")] = None,
    prefix: Annotated[
        str | None, typer.Option(help="The name that hosts will give it. Default: its own.")
    ] = None,
    ca_file: Annotated[Path | None, typer.Option(help="Trust these certificates.")] = None,
    allow_http: Annotated[bool, flag("Allow plain HTTP beyond loopback.")] = False,
    public_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Its URL once published, if another.")
    ] = None,
    write: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write its Server Card, a catalog and mcp.json."),
    ] = None,
    force: Annotated[bool, flag("Let --write replace files.")] = False,
    as_json: AsJson = False,
    sarif: Annotated[bool, flag("Print SARIF 2.1.0.")] = False,
    source: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The file that SARIF results point to.")
    ] = None,
) -> None:
    """Find faults in a server: protocol, authorization, tool design and published documents.

    No tool is called unless --call names it. The exit status is 1 if there is an error.

    Examples:
      lockgate check https://mcp.example.com/mcp --login --profile hosted
      lockgate check --call 'get_order={"number": "SO-000001"}' -- python -m orders.support
      lockgate check https://mcp.example.com/mcp --write public/
    """
    target = target_of(server, header or [], env or [], ca_file, allow_http)
    if as_json and sarif:
        raise typer.BadParameter("give either --json or --sarif")
    if login and not target.url:
        raise typer.BadParameter("--login is for a URL")
    if write and not (public_url or target.url):
        raise typer.BadParameter("--write needs --public-url to describe a command")
    work = Check(
        target=target,
        config=load_config(),
        publishers=_publishers,
        profile=profile,
        calls=[_call(text) for text in call or ()],
        ignore=[_rule(text) for text in ignore or ()],
        prefix=prefix,
        public_url=public_url and checked_url(public_url),
        sign_in=functools.partial(_signed_in, target) if login else None,
        trace=trace if OPTIONS.get().trace else None,
    )
    with contextlib.nullcontext() if login else output.progress("Checking"):
        report = await work.run()
    if sarif:
        text = source.read_text("utf-8", "replace") if source and source.is_file() else ""
        output.document(report.sarif(_reference(source) if source else None, text.split("\n")))
    elif as_json:
        output.document(report.json())
    else:
        _show(report)
    if write and work.handshake:
        documents = published.compose(public_url or target.url, work.handshake)
        for file in published.write(write, documents, force=force):
            output.note(f"Wrote {file}")
    elif write:
        output.note("Nothing was written, since there was no handshake.")
    if report.counts["error"] or (write and not work.handshake):
        raise typer.Exit(1)


async def _publishers() -> dict[str, Publisher]:

    async with open_core() as core:
        return await core.signatures.known()


@contextlib.asynccontextmanager
async def _signed_in(target: Target, net: Net) -> AsyncIterator[Credentials]:
    """A sign-in that lasts for one check, and is then revoked."""

    async with open_core() as core:
        logins = Logins(core.store, net, core.audit, core.config.limits)
        try:
            await sign_in(logins, target)
            yield logins.credentials(lambda: target, "")
        finally:
            await logins.logout(target, "", user=LOCAL_USER)
            await logins.close()


def _call(text: str) -> tuple[str, wire.Json]:
    name, _, given = text.partition("=")
    try:
        arguments = wire.loads((given or "{}").encode(errors="replace"), Limits().json_depth)
    except RpcError as error:
        raise typer.BadParameter(f"--call {one_line(name)}: {error.message}") from None
    if type(arguments) is not dict:
        raise typer.BadParameter(f"--call {one_line(name)}: the arguments must be a JSON object")
    return name, arguments


def _rule(text: str) -> str:
    if text not in RULES:
        (nearest,) = difflib.get_close_matches(text, RULES, n=1, cutoff=0)
        raise typer.BadParameter(f"there is no rule {text!r}. The nearest is {nearest}")
    return text


def _reference(file: Path) -> str:
    return file.as_uri() if file.is_absolute() else quote(file.as_posix())


def _show(report: Report) -> None:
    output.line(one_line(report.target), "bold")
    for name, fact in report.facts.items():
        text = ", ".join(fact) or "none" if type(fact) is list else str(fact)
        label = {"resourceTemplates": "templates", "tokens": "tokens (about)"}.get(name, name)
        for row in fact if name == "calls" else [text]:
            output.line([(f"  {label:<15}", "dim"), (one_line(row), "")])
            label = ""
    for id, findings in groupby(report.findings, lambda finding: finding.rule):
        rule = RULES[id]
        output.line()
        output.line([(rule.severity, _STYLES[rule.severity]), (f" {id}", "bold")])
        output.line(f"  {rule.summary}")
        for finding in findings:
            about = finding.subject.removeprefix("tool:").removesuffix(":")
            lines = "\n    | ".join(map(one_line, finding.message.split("\n")))
            output.line(f"  - {one_line(f'{about}: ' if about else '')}{lines}")
        output.line(f"  {rule.remedy}", "dim")
    counts = [f"{n} {name}{'s' * (n != 1)}" for name, n in report.counts.items() if n]
    ignored = f" ({report.ignored} ignored)" if report.ignored else ""
    output.line()
    output.line(f"{', '.join(counts) or 'No findings'}{ignored}.", "" if counts else "green")
