"""What `add` and `install` share: their options, asking for inputs, and saving."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import typer

from lockgate.cli import prompts
from lockgate.cli.options import flag
from lockgate.host.core import Core
from lockgate.model.candidate import Candidate
from lockgate.protocol.errors import ConfigError
from lockgate.store import SECRETS, Tx

DryRun = Annotated[bool, flag("Show the change, and make none.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=VALUE", help="A value that is asked for; repeatable."),
]


def pairs(options: Sequence[str] | None, separator: str, flag: str) -> dict[str, str]:
    parts = [option.partition(separator) for option in options or ()]
    if not all(name.strip() and found for name, found, _ in parts):
        raise typer.BadParameter(f"{flag} takes NAME{separator}VALUE")
    return {name.strip(): value.strip() for name, _, value in parts}


def check_inputs(given: Mapping[str, str], candidates: Sequence[Candidate]) -> None:
    known = [one.name for candidate in candidates for one in candidate.inputs]
    if unknown := given.keys() - known:
        remedy = f"Choose from {', '.join(known)}." if known else ""
        raise ConfigError("input_invalid", f"Nothing asks for {min(unknown)}", remedy=remedy)


async def ask_inputs(
    candidate: Candidate, given: Mapping[str, str], *, dry_run: bool = False
) -> dict[str, str]:
    """The answers: those given, and the user's own to the required inputs that remain."""
    answers = {one.name: given[one.name] for one in candidate.inputs if one.name in given}
    for one in () if dry_run else candidate.missing:
        about = ", ".join(filter(None, (one.description[:200], " | ".join(one.choices))))
        question = f"{candidate.name} needs {one.name}{f' ({about})' if about else ''}:"
        while not answers.get(one.name):
            otherwise = f"Pass --input {one.name}=VALUE."
            answers[one.name] = await prompts.ask(question, otherwise=otherwise, hidden=one.secret)
    for one in candidate.inputs:
        answer = answers.get(one.name)
        if answer is not None and one.choices and answer not in one.choices and "${" not in answer:
            problem = f"{one.name} must be one of {', '.join(one.choices)}"
            raise ConfigError("input_invalid", problem)
    return answers


async def store_secrets(core: Core, secrets: Mapping[str, str]) -> None:
    """Before their entries are saved, so that a running gateway never sees one without its own."""

    def keep(tx: Tx) -> None:
        for key, value in secrets.items():
            tx.put(SECRETS, key, value)

    await core.store.write(keep)
