"""What would happen to a tool call, and why.

The call goes through the pipeline's own checks as the first of a new run. No server is contacted,
no addon runs, no rate is used up, and nothing is recorded.
"""

import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from lockgate.auth.users import BLOCKS, PROFILES
from lockgate.host.calls.call import FIRST_ROUND, Call
from lockgate.host.calls.checks import Checks
from lockgate.host.calls.consent import Consent
from lockgate.host.calls.routes import Router
from lockgate.host.calls.runs import Run
from lockgate.host.inventory.catalog import Item, shows
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.request import Refusal, Request
from lockgate.host.runtime import Runtime
from lockgate.model.caller import LOCAL_USER, Caller
from lockgate.model.record import Record
from lockgate.policy import forms
from lockgate.policy.rules import Result
from lockgate.protocol.errors import LockgateError, RpcError, StoreUnavailable
from lockgate.protocol.text import one_line, suggestion
from lockgate.protocol.wire import Json

Outcome = Literal["runs", "editor", "asks", "waits", "refused"]
_SSO = "sso:"


class Explanation(Struct, kw_only=True):
    outcome: Outcome = "refused"
    code: str | None = None  # Of the refusal.
    summary: str = ""
    steps: list[str] = []
    rules: list[Result] = []  # Those that name the tool.


@dataclass(eq=False)
class Explainer:
    runtime: Runtime
    inventory: Inventory
    router: Router
    checks: Checks
    consent: Consent

    async def caller(
        self, tool: str, user: str, groups: list[str] | None = None, agent: str | None = None
    ) -> Caller:
        """As the gateway would know them. Without `groups`, they have those of their last token."""
        self.inventory.require_agent(agent)
        if groups is None:
            profile = await self.runtime.store.get(PROFILES, user)
            groups = list(profile.groups) if profile else []
        caller = Caller(user=user, agent=agent, groups=frozenset(groups))
        if agent is not None or not user.startswith(_SSO):
            return caller
        theirs = [replace(caller, agent=name) for name in self._agents_of(caller)]
        having = (it for it in theirs if tool in self.inventory.catalog(it).tools)
        return next(having, theirs[0] if theirs else caller)

    async def explain(self, caller: Caller, tool: str, arguments: Json) -> Explanation:
        found = Explanation(steps=[_describe_caller(caller)])
        try:
            await self._follow(caller, tool, arguments, found)
        except StoreUnavailable:
            raise
        except LockgateError as error:
            found.code, found.summary = error.code, f"{error.message.rstrip('.')}. {error.remedy}"
        except RpcError as error:
            found.code, found.summary = error.stable_code, f"{error.message}."
            if found.code == "unknown_name":
                found.summary += f" {self._why_unknown(caller, tool)}"
        mask = self.runtime.masker.text
        found.summary = one_line(mask(found.summary)).strip()
        found.steps = [one_line(mask(it)) for it in found.steps]
        return found

    async def _follow(self, caller: Caller, tool: str, arguments: Json, found: Explanation) -> None:
        await self._admit(caller)
        params = {"name": tool, "arguments": arguments}
        request = Request(caller=caller, method="tools/call", params=params)
        call, name, now = Call(request, Record(kind="call")), secrets.token_hex(8), time.time()
        call.run, call.round = Run(name, name, 0, now, now), FIRST_ROUND
        call.catalog = self.inventory.catalog(caller)
        call.route = self.router.found_tool(request, call.catalog)
        item = call.route.item
        assert item
        found.steps += _describe_tool(item)
        self.checks.access(call)
        if not shows(item.server, item.key, item.permissions, caller):
            raise item.server.holding(tool, "has changed")
        found.rules = list((await self.checks.rules.verdict(item, caller, arguments)).results)
        found.steps += map(_describe_rule, found.rules)
        await self.checks.judge(call, counted=True)
        found.outcome, found.summary = await self._ending(call, item)
        if "egress" in (rights := item.permissions).labels:
            found.steps.append("It can send data out, so the flow guard may ask later in a run.")
        if found.outcome in ("runs", "editor") and not (call.rule_allows or rights.never_asks):
            found.steps.append("Later in a run, a new host or a value from a result may ask.")
        if self.runtime.addons.see_calls:
            found.steps.append("Addons were not run. They may deny the call, or ask.")

    async def _ending(self, call: Call, item: Item) -> tuple[Outcome, str]:
        # What `lockgate wrap` does by default.
        wrapped = item.server.declared.wrapped and call.request.caller.agent is None
        mode = "editor" if wrapped else call.catalog.agent_for(item.server, item).consent
        editor = mode == "editor" and item.permissions.editor_decides
        match await self.consent.foresee(call, editor=editor):
            case "" if call.rule_allows:
                return "runs", "It runs, since a rule allows it."
            case "":
                return "runs", "It runs."
            case "approval":
                return "runs", "It runs once, since a person has granted this call."
            case "editor":
                return "editor", "Lockgate does not ask. The editor decides by its own rules."
            case str():
                return "runs", "It runs, since a remembered answer covers these arguments."
        if call.approvers:
            return "waits", f"It waits for {forms.members_of(call.approvers)}."
        if mode == "out_of_band":
            return "waits", "It waits for a yes in the console or `lockgate approvals`."
        return "asks", "The caller is asked first."

    async def _admit(self, caller: Caller) -> None:
        if await self.runtime.store.get(BLOCKS, caller.user):
            raise Refusal("user_blocked", f"{caller.user} is blocked")
        if caller.user.startswith(_SSO) and caller.agent not in self._agents_of(caller):
            agent = f"the agent {caller.agent}" if caller.agent else "any agent"
            raise Refusal("agent_forbidden", f"None of their groups may use {agent}")

    def _agents_of(self, caller: Caller) -> list[str]:
        agents = self.inventory.agents.items()
        return [name for name, it in agents if not caller.groups.isdisjoint(it.groups)]

    def _why_unknown(self, caller: Caller, tool: str) -> str:
        catalog, name = self.inventory.catalog(caller), tool.removeprefix("mcp_")
        for server in self.inventory.values():
            own = name.removeprefix(f"{server.prefix}_") if server.prefix else name
            if (own != name or not server.prefix) and f"tool:{own}" in server.approved:
                if self.inventory.catalog(Caller()).item(server.key, f"tool:{own}") is None:
                    return f"{own} on {server.name} is denied or switched off."
                if catalog.item(server.key, f"tool:{own}") is None:
                    return f"The agent {caller.agent} does not have it."
        exported = [it.exported for it in catalog.tools.values() if it.name == tool]
        return f"Did you mean {exported[0]}?" if exported else suggestion(tool, catalog.tools)


def _describe_caller(caller: Caller) -> str:
    who = "this machine's user" if caller.who == LOCAL_USER else caller.user
    groups = ", ".join(sorted(caller.groups)) or "no group"
    agent = f", as the agent {caller.agent}" if caller.agent else ""
    return f"The caller is {who}, in {groups}{agent}."


def _describe_tool(item: Item) -> Iterator[str]:
    rights, server = item.permissions, item.server
    kind = "is read-only" if rights.read_only else "may write"
    yield f"{item.name} is on {server.name}, which is {server.state}."
    yield f'It {kind}, and its policy is "{rights.policy}".'
    if rights.scopes:
        yield f"The caller must hold the scopes {' '.join(rights.scopes)}."


def _describe_rule(result: Result) -> str:
    rule = result.rule
    name = f'The "{rule.policy}" rule ' + (f"`{rule.when}`" if rule.when else "with no condition")
    if result.outcome == "error":
        return f"{name} cannot be evaluated: {result.problem}."
    if result.outcome is None:
        return f"{name} does not match."
    return f"{name} matches. {rule.message or ''}".strip()
