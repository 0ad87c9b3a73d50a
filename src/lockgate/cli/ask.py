import asyncio
from typing import Annotated

import typer

from lockgate.cli import output, prompts, questions
from lockgate.cli.options import AsAgent, AsJson, Locked
from lockgate.cli.runtime import open_core
from lockgate.library.callbacks import Callbacks, Consent, Decision, Question
from lockgate.library.host import Host
from lockgate.model.record import Record
from lockgate.protocol.text import one_line
from lockgate.protocol.wire import Json


async def ask(
    question: str,
    model: Annotated[
        str | None, typer.Option(help="PROVIDER:NAME, as Pydantic AI spells it.")
    ] = None,
    agent: AsAgent = None,
    locked: Locked = False,
    as_json: AsJson = False,
) -> None:
    """Let a model answer a question with the approved tools. Needs the `ask` extra.

    The model proposes calls, and consent is asked here. Without a terminal, a call that needs it
    waits in `lockgate approvals`. The question, the tools and their results go to the model's
    provider, whose key is read from its usual variable.

    Examples:
      lockgate ask "Where is order SO-000002?" --model openai:gpt-5.5
      lockgate ask "What changed today?" --model ollama:qwen3 --agent coder --json
    """
    if not question.strip():
        raise typer.BadParameter("It is empty", param_hint="QUESTION")
    person = _Person()
    callbacks = Callbacks(person.consent, person.elicit) if prompts.interactive() else Callbacks()
    async with open_core(locked=locked) as core, Host(core, callbacks).run(agent=agent) as run:
        core.recorder.finished.connect(_report)
        answer = await run.ask(question, model=model)
        if as_json:
            output.document({"answer": answer, "run": run.id, "trace": await run.trace()})
        else:
            output.line(answer)
            output.note(f"Trace: lockgate log --run {run.id}", "dim")


class _Person:
    """A model may make several calls at once, and a terminal holds one question at a time."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def consent(self, consent: Consent) -> Decision:
        async with self._turn:
            choice = await questions.consent(consent.message, consent.reason, consent.covers)
        if choice == "no" or choice == "once":
            return choice == "once"
        return "remember" if choice == "run" else choice

    async def elicit(self, question: Question) -> Json | None:
        async with self._turn:
            answer = await questions.elicit(question.params, question.server)
        return answer.get("content", {}) if answer["action"] == "accept" else None


def _report(record: Record) -> None:
    if record.outcome != "input_required":
        what = one_line(" ".join(filter(None, (record.server, record.tool))))
        output.note(f"{what}: {record.code or record.outcome}", "dim")
