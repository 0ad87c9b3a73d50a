"""The pipeline. Every tool call, prompt, read and completion, from every face, takes this path.

1. A call that can be refused without its server is refused before the server is started.
2. A call that writes is recorded before it is sent, in the transaction that spends its consent.
3. Whatever becomes of a call, it leaves one audit record.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from lockgate.host.calls import failures, refused_hosts, results, rounds, signin
from lockgate.host.calls.call import Call, Outdated, Route, Stage
from lockgate.host.calls.checks import Checks
from lockgate.host.calls.consent import Consent
from lockgate.host.calls.recorder import Recorder
from lockgate.host.calls.relay import Relay
from lockgate.host.calls.results import Results
from lockgate.host.calls.routes import FindRoute
from lockgate.host.calls.runs import Runs
from lockgate.host.calls.sending import Sender
from lockgate.host.calls.tasks import Tasks
from lockgate.host.connections.pooled import PooledConnection
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.request import Request
from lockgate.host.runtime import Runtime
from lockgate.protocol.errors import LockgateError, NeedsLogin, RpcError, ServerError
from lockgate.protocol.wire import Json


@dataclass(eq=False)
class Pipeline:
    runtime: Runtime
    inventory: Inventory
    runs: Runs
    relay: Relay
    recorder: Recorder
    results: Results
    checks: Checks
    consent: Consent
    sender: Sender
    tasks: Tasks

    async def handle(self, request: Request, find: FindRoute, *, again: bool = False) -> Json:
        call = Call(request, self.recorder.begin(request))
        try:
            result = await self._run(call, find, again)
        except BaseException as error:
            if isinstance(error, Outdated) and not (again or call.committed):
                if not self.runtime.audit.withdraw(call.record):  # The log shows it as sent.
                    self.recorder.finish(call, error)
                return await self.handle(request, find, again=True)
            self.recorder.finish(call, error)
            if isinstance(error, RpcError | LockgateError):
                return failures.reply(self.runtime, request, error, call)
            raise
        self.recorder.finish(call, result)
        return result

    async def _run(self, call: Call, find: FindRoute, again: bool) -> Json:
        request, runtime, step = call.request, self.runtime, self.runtime.turns.step
        share = call.share

        # 1. Route: find the server and the approved definition in the caller's own catalog.
        call.run = await self.runs.of(request.caller, call.record.time)
        call.record.run, call.catalog = call.run.id, self.inventory.catalog(request.caller)
        found = find(request, call.catalog)
        call.route = route = found if isinstance(found, Route) else await found
        if request.caller.agents:
            caller = call.catalog.caller_for(request.caller, route.server, route.item)
            call.request = request = replace(request, caller=caller)
            call.record.agent = caller.agent
        describe = self.recorder.describe
        await share.work(describe, call) if share.size else describe(call)

        # 2. Check: the trust state and scopes, then the arguments, rates and addons.
        await step()
        self.checks.access(call)
        call.round = rounds.unseal(runtime, request, call.route)
        if call.round.replica not in ("", runtime.store.id):
            return await self._hand_over(call)
        await self.checks.judge(call, counted=again)
        if runtime.addons.see_calls or call.round.addon_reason:
            await self.checks.ask_addons(call)

        try:
            # 3. Verify: the server must still list the definition that was approved.
            await step()
            if call.round.asked == "login":
                await signin.await_login(runtime, call)
            pooled = await self.sender.connection_for(call)

            # 4. Consent: if a person must be asked, the call goes on in a later round.
            if question := await self.consent.require(call):
                return question

            # 5. Record the intent.
            await self.recorder.record_intent(call)

            # 6. Forward.
            await step()
            self.runs.readings.expect(call.run)
            try:
                result, pooled = await self.sender.send(call, pooled)
            except RpcError as error:
                raise refused_hosts.in_error(call, pooled, error) from None
        except NeedsLogin as error:
            return await signin.ask(runtime, call, error)
        except (RpcError, ServerError) as error:
            if call.sent and isinstance(error, RpcError):  # A model reads errors too.
                await self.runs.readings.note(call.run, call.source, error.to_json())
            if call.hooks and call.sent:
                raise await call.hooks.failure(error) from None
            raise

        # 7. Finish: mask and check the result, pass it to addons, and shape it.
        await step()
        return await self._finish(call, pooled, result)

    async def _finish(self, call: Call, pooled: PooledConnection, result: Json) -> Json:
        request, route = call.request, call.route
        match result["resultType"]:
            case "complete":
                # The first result of a legacy task only names the task.
                is_tool = request.method == "tools/call" and "task" not in route.params
                tool = route.item if is_tool else None
                result = refused_hosts.in_result(call, pooled, result)
                result = await self.results.complete(
                    request, route.server, tool, result, call.record, call.hooks
                )
                if request.method != "completion/complete":
                    await self.runs.readings.note(call.run, call.source, result)
                return result
            case "input_required":
                return self.results.question(call, pooled, result)
            case "task":
                return await self.tasks.adopt(call, pooled, result)
        raise results.misbehaved("protocol_error", "The server's result is of an unknown type")

    async def _hand_over(self, call: Call) -> Json:
        """To the replica that holds the parked call."""
        call.stage = Stage.ELSEWHERE
        try:
            return await self.relay.forward(call.round.replica, call.request)
        except LockgateError as error:
            call.stage = Stage.SENT if isinstance(error, ServerError) else Stage.CHECKING
            raise
