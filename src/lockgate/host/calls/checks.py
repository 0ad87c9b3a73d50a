"""The checks that can refuse a call before its server is started or anybody is asked."""

import math
import time
from dataclasses import dataclass

from lockgate.host.calls import rules
from lockgate.host.calls.call import Call
from lockgate.host.calls.schema_checks import TOO_COSTLY, SchemaChecks
from lockgate.host.inventory.catalog import Item
from lockgate.host.request import Refusal
from lockgate.host.runtime import Runtime
from lockgate.policy import rate
from lockgate.policy.schemas import TooCostly
from lockgate.protocol import headers
from lockgate.protocol.errors import REFUSED, RpcError


@dataclass(eq=False)
class Checks:
    runtime: Runtime
    schema_checks: SchemaChecks

    def __post_init__(self) -> None:
        self._limiter = rate.Limiter()
        self.rules = rules.Rules(self.schema_checks)

    async def ask_addons(self, call: Call) -> None:
        if (addons := self.runtime.addons).see_calls:
            caller, route = call.request.caller, call.route
            call.hooks = addons.for_call(
                caller, call.record, route.name, call.arguments, route.permissions
            )
            call.addon_reason = f"{call.addon_reason} {await call.hooks.check()}".strip()
        # A question that was asked stands, or a person's no to it would be ignored.
        call.addon_reason = call.addon_reason or call.round.addon_reason

    async def judge(self, call: Call, *, counted: bool) -> None:
        """Lockgate's own checks. If an earlier attempt has `counted` against the rates, they
        change nothing but the call."""
        await call.share.work(self._mask, call) if call.share.size else self._mask(call)
        item = call.route.item
        if item and (item.param_headers or item.server.entry.strict_input):
            await self._arguments(call, item)
        if not counted:
            self._rate(call)
        if item and item.rules:
            await self._rules(call, item)

    def access(self, call: Call) -> None:
        request, route = call.request, call.route
        if not route.server.usable:
            raise route.server.refusal()
        if not request.caller.holds(scopes := route.permissions.scopes):
            data = {"code": "insufficient_scope", "scopes": list(scopes)}
            raise RpcError(REFUSED, f"This needs the scopes {' '.join(scopes)}", data, status=403)

    def _mask(self, call: Call) -> None:
        masker = self.runtime.masker
        if masker.holds_mask((call.route.params, call.answers)):
            raise Refusal(
                "mask_in_arguments",
                f"This call was not sent. It holds {masker.result_mask}, which Lockgate put in an"
                " earlier result in place of a secret, so it could overwrite that secret.",
                remedy="Change only the parts without it, or ask the user to make this change.",
            )

    async def _arguments(self, call: Call, item: Item) -> None:
        request = call.request
        if request.method != "tools/call":
            return
        arguments = call.arguments or {}
        if request.headers is not None and item.param_headers:
            headers.check_params(request.headers, item.param_headers, arguments)
        if not item.server.entry.strict_input:
            return
        checks, asker = self.schema_checks, (request.caller.id, item.server.key)
        try:
            fault = await checks.fault(checks.schema(item, "inputSchema"), arguments, asker)
        except TooCostly:
            raise Refusal(
                "check_too_costly",
                f"The arguments could not be checked against the tool's schema: {TOO_COSTLY}.",
                remedy="Send smaller or less deeply nested arguments.",
            ) from None
        if fault:
            problem = f"The arguments do not fit the tool's schema: {fault}"
            raise Refusal("invalid_arguments", problem)

    async def _rules(self, call: Call, item: Item) -> None:
        verdict = await self.rules.verdict(item, call.request.caller, call.arguments or {})
        if refusal := rules.refusal(verdict):
            raise refusal
        call.rule_allows = rules.allows(verdict, item)
        if verdict.outcome == "ask":
            call.addon_reason, call.approvers = verdict.reason, verdict.approvers

    def _rate(self, call: Call) -> None:
        round, route, caller = call.round, call.route, call.request.caller
        if round.works_once or round.connection_id:
            return  # Counted when it began, and this state works once.
        limits = []
        if everything := self.runtime.config.settings.gateway.rate:
            limits.append((caller.user, everything))
        if own := call.catalog.agent_for(route.server, route.item).rate:
            limits.append((f"{caller.who}\n{caller.agent or ''}", own))
        is_tool = call.request.method == "tools/call"
        if is_tool and (one := route.server.entry.rule(route.name).rate):
            limits.append((f"{caller.user}\n{route.server.key}\n{route.name}", one))
        if limits and (wait := math.ceil(self._limiter.take(limits, time.monotonic()))):
            raise RpcError(
                REFUSED,
                f"Too many calls. Try again in {wait} s",
                {"code": "rate_limited", "retryAfter": wait},
                status=429,
                headers={"Retry-After": str(wait)},
            )
