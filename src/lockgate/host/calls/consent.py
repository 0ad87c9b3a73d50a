"""Getting a person's yes for a call.

1. A yes is for one call, and is spent in the transaction of that call's audit record.
2. Only an answer that comes with the sealed state of its question counts.
3. Nothing lifts the flow guard but a yes to the flow guard's own question.
4. A yes covers only what was shown, so a call is always shown whole.
5. Only the form's own "No" is a person's no. Editors also decline forms that nobody saw.
6. An addon's question is answered only by a yes to that question, and only for that one call.
7. A rule's question is like an addon's. If the rule names approvers, the caller is never asked.
8. An urgent warning asks whatever was remembered, and whatever an editor would decide.
"""

import time
from dataclasses import dataclass

from msgspec.structs import replace

from lockgate.host.calls import approvals, rounds
from lockgate.host.calls.approvals import APPROVALS, Approval
from lockgate.host.calls.assessment import Assessment
from lockgate.host.calls.call import FIRST_ROUND, Call
from lockgate.host.calls.runs import Runs
from lockgate.host.calls.sending import NO_COMPLETIONS
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.pins.notices import Notices
from lockgate.host.request import CONSENT_KEY, Refusal, Request
from lockgate.host.runtime import Runtime
from lockgate.policy import forms, provenance
from lockgate.protocol import questions, wire
from lockgate.protocol.text import command
from lockgate.protocol.wire import Json, as_object
from lockgate.store import Tx

QUESTION = "lockgate_consent"
_CALLER_DIGITS = 4  # An approval's id starts with its caller's digest, so that they can be counted.


@dataclass(eq=False)
class Consent:
    runtime: Runtime
    inventory: Inventory
    notices: Notices
    runs: Runs

    async def require(self, call: Call) -> Json | None:
        """None if the call may go on, or else the question to ask. Raises Refusal."""
        round, route, share = call.round, call.route, call.share
        objection = ""
        if "egress" in route.permissions.labels and not round.sent:
            objection = await self.runs.objection(call.run, route.server.key)
        free = await share.work(_is_free, call) if share.size else _is_free(call)
        if free and round is FIRST_ROUND and not (objection or call.addon_reason):
            return None
        agent = self.inventory.catalog(call.request.caller).agent_for(route.server, route.item)
        mode = "out_of_band" if call.approvers else agent.consent
        # If both object, one question gives both reasons.
        reason = f"{call.addon_reason} {objection}".strip()
        same_question = round.addon_reason == call.addon_reason

        if round.works_once:
            call.spending.append(lambda tx: rounds.spend(tx, round))
        if round.consent and same_question and (round.cleared or not objection):
            call.consent, call.cleared = round.consent, round.cleared
            return None
        asked = round.asked == "flow" or (round.asked == "consent" and not objection)
        answer = _answer(call) if asked and same_question and mode != "out_of_band" else None
        editor = mode == "editor" and call.request.via_editor and route.permissions.editor_decides
        if free and not (reason or answer):
            return None
        if call.request.method == "completion/complete" and (reason or not editor):
            return NO_COMPLETIONS  # They fire on each keystroke, so return none instead of asking.

        facts = await Assessment(self.runtime, self.runs.readings, call, editor=editor).read()
        if not (reason or answer) and await self._is_covered(call, facts, editor):
            facts.note_sent(allowed=False)
            return None
        wanted = await self._described(self._approval(call, reason), facts)
        if wanted.warnings:
            call.record.detail = (call.record.detail or {}) | {"warnings": list(wanted.warnings)}
        if await self._is_allowed(call, wanted, answer, objection):
            facts.note_sent(allowed=True)
            return None
        if answer:
            await self.runtime.store.write(lambda tx: rounds.spend(tx, round))
            why = "The question was dismissed, or nobody could be asked."
        elif not (why := _cannot_ask(call.request, mode, wanted)):
            if call.request.via_editor and await facts.edits_again():
                wanted = _project_first(wanted)
            return self._question(call, wanted, "flow" if objection else "consent")
        call.record.detail = (call.record.detail or {}) | {"approval": wanted.id}
        raise await self._wait_for_approval(wanted, why)

    async def foresee(self, call: Call, *, editor: bool) -> str | None:
        """How the first call of a run would get its consent, or None if it would ask."""
        if not call.addon_reason and _is_free(call):
            return ""
        if await self._is_allowed(call, self._approval(call, call.addon_reason), None, ""):
            return call.consent
        if call.addon_reason:
            return None
        facts = await Assessment(self.runtime, self.runs.readings, call, editor=editor).read()
        return call.consent if await self._is_covered(call, facts, editor) else None

    async def _is_covered(self, call: Call, facts: Assessment, editor: bool) -> bool:
        """Whether the call needs no yes of its own."""
        hosts = await facts.new_hosts()
        if hosts and not await self.runs.readings.has_read(call.run):
            # Only the person can have named them.
            self._remember(call, replace(self._approval(call, ""), hosts=hosts), "once")
            return True
        consent = "" if facts.is_read else "editor"
        if hosts or not (facts.is_read or editor):
            if not (earlier := await facts.answer(self._approval(call, ""))):
                return False
            consent = "run" if earlier.run else "remembered"
        if not call.round.sent and await facts.warnings(only_urgent=True):
            return False
        call.consent = consent
        return True

    async def _described(self, it: Approval, facts: Assessment) -> Approval:
        """With all that a person is told and offered."""
        texts = (self.runtime.masker.text(warning.text) for warning in await facts.warnings())
        it = replace(it, warnings=tuple(texts))
        if it.reason:
            return it
        options, hosts = await facts.options(), await facts.new_hosts()
        return replace(it, options=options, hosts=hosts, destinations=facts.destination_keys)

    async def _is_allowed(
        self, call: Call, wanted: Approval, answer: Json | None, objection: str
    ) -> bool:
        """Whether a person has said yes to this call, in its form or elsewhere. A no is raised."""
        if answer and answer["action"] == "accept":
            offer: forms.Offer = "run" if call.round.asked == "flow" else "remember"
            offer = "once" if call.addon_reason else offer
            if choice := forms.chosen(answer.get("content"), offer, wanted.options):
                await self._follow(call, choice, wanted)
                return True
        there = await self.runtime.store.get(APPROVALS, wanted.id)
        return bool(there and there.call == wanted.call and _decided(call, there, objection))

    async def _follow(self, call: Call, choice: forms.Choice, it: Approval) -> None:
        """Act on what the person chose in the form. A no is a Refusal."""

        def refuse(tx: Tx) -> None:
            rounds.spend(tx, call.round)
            tx.delete(APPROVALS, it.id)

        if choice == "no":
            await self.runtime.store.write(refuse)
            raise Refusal("consent_declined", "The user did not allow this call")
        call.consent, call.cleared = "once", call.round.asked == "flow"
        call.spending.append(lambda tx: tx.delete(APPROVALS, it.id))  # It may wait there too.
        if choice == "run":
            call.consent = "run"
            call.spending.append(lambda tx: approvals.allow_egress(tx, it))
        elif it.hosts or it.option(choice):
            call.consent = "remembered"
            self._remember(call, it, choice)

    def _remember(self, call: Call, it: Approval, choice: forms.Choice) -> None:
        until = time.time() + self.runtime.limits.remember_seconds
        call.spending.append(lambda tx: approvals.remember(tx, it, it.option(choice), until))

    def _question(self, call: Call, it: Approval, asked: str) -> Json:
        form = forms.consent(
            it.server,
            it.tool,
            it.arguments,
            reason=it.reason,
            warnings=it.warnings,
            offer=it.offer if it.reason or it.options else "once",
            options=it.options,
            always_remembers=bool(it.hosts),
            elsewhere=command("approvals") if call.request.via_editor else "",
        )
        requests = {QUESTION: {"method": "elicitation/create", "params": form}}
        result = rounds.ask(self.runtime, call, requests, asked=asked)
        about = {name: getattr(it, name) for name in ("server", "tool", "arguments", "reason")}
        about |= {"warnings": list(it.warnings), "options": [one.shown for one in it.options]}
        return result | {"_meta": {CONSENT_KEY: about}}

    async def _wait_for_approval(self, wanted: Approval, why: str) -> Refusal:
        limit = self.runtime.limits.waiting_approvals

        def write(tx: Tx) -> bool:
            there = tx.get(APPROVALS, wanted.id)
            if there and there.call == wanted.call:
                return False
            theirs = tx.items(APPROVALS, wanted.id[:_CALLER_DIGITS]).values()
            if sum(it.status == "waiting" and it.user == wanted.user for it in theirs) >= limit:
                problem = f"{limit} calls of yours already wait for approval"
                raise Refusal("too_many_approvals", problem)
            tx.put(APPROVALS, wanted.id, wanted, expires=wanted.expires)
            return True

        if await self.runtime.store.write(write):
            self.notices.call_waits(wanted.server)
        where = f"run `{command('approvals', 'grant', wanted.id)}`"
        if self.runtime.public_url:
            where += f" or open {self.runtime.public_url.rstrip('/')}/console/approvals"
        who = "an approver, who cannot be the user," if wanted.approvers else "the user"
        said = [wanted.reason, "This call needs a person's approval, and has not run.", why]
        said += (it.removesuffix(".") + "." for it in wanted.warnings[:1])
        return Refusal(
            "consent_required",
            " ".join(filter(None, said)),
            remedy=f"Ask {who} to {where}. Then make the same call again.",
        )

    def _approval(self, call: Call, objection: str) -> Approval:
        request, route = call.request, call.route
        digest, limits, now = self.runtime.store.digest, self.runtime.limits, time.time()
        # Each objection makes it another question, which an earlier yes must not answer.
        whole = digest(rounds.binding(request, route) + objection.encode(errors="replace"))
        return Approval(
            id=digest(wire.dumps(request.caller.id))[:_CALLER_DIGITS] + whole[:8],
            user=request.caller.user,
            key=request.caller.key,
            agent=request.caller.agent,
            run=call.run.id,
            server=route.server.name,
            tool=route.name,
            arguments=self.runtime.masker.result(call.arguments),
            reason=objection,
            approvers=call.approvers,
            created=now,
            expires=now + (limits.approver_seconds if call.approvers else limits.answer_seconds),
            call=whole,
            subject=digest(wire.dumps(rounds.subject(request, route))),
            server_key=route.server.key,
            run_key=call.run.key,
            run_lifetime=call.run.lifetime,
        )


def _is_free(call: Call) -> bool:
    """Whether the call needs no look at its arguments."""
    rights = call.route.permissions
    if rights.never_asks or call.rule_allows:
        return True
    if rights.policy != "allow":
        return False
    reaches_out = rights.world == "open" or provenance.may_hold_url(call.arguments)
    return call.round.sent or not reaches_out


def _project_first(it: Approval) -> Approval:
    """Real work spreads over many folders, and a question for each teaches people not to read."""
    options = sorted(it.options, key=lambda option: option.answer != "remember_folder")
    return replace(it, options=tuple(options))


def _cannot_ask(request: Request, mode: str, it: Approval) -> str:
    """Why no form can be shown for this call, or nothing."""
    if it.approvers:
        return f"It waits for {forms.members_of(it.approvers)}."
    if mode == "out_of_band":
        return "This agent's calls are not approved in its client."
    if questions.lacking(request.capabilities, "elicitation/create", {}):
        return "Nobody could be asked."
    if request.via_editor and not forms.fits(it.tool, it.arguments):
        return "Nobody could be asked, because the call is too long to show in a form."
    return ""


def _answer(call: Call) -> Json | None:
    answer = as_object(as_object(call.request.params.get("inputResponses")).get(QUESTION))
    return answer if answer.get("action") in ("accept", "decline", "cancel") else None


def _decided(call: Call, approval: Approval, objection: str) -> bool:
    if approval.status == "refused":
        raise Refusal("consent_declined", "A person refused this call")
    if approval.status != "granted" or (objection and not approval.reason):
        return False

    def spend(tx: Tx) -> None:
        if tx.get(APPROVALS, approval.id) != approval:
            problem = "The approval of this call has been used already"
            raise Refusal("consent_required", problem)
        tx.delete(APPROVALS, approval.id)

    call.consent, call.cleared = "approval", bool(objection)
    call.spending.append(spend)
    return True
