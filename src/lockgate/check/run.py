"""One check of one server, from the first request to the finished report.

- A fault of the server is a finding. Only a fault in what the user asked for is raised.
- The server is connected to twice, one after the other: as it prefers, then by `initialize`.
- No tool is called but those in `calls`, and each of those once.
"""

import contextlib
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

from msgspec.structs import replace

from lockgate.auth.credentials import Credentials
from lockgate.check import design
from lockgate.check.authorization import OPEN, check_authorization
from lockgate.check.calls import CAPABILITIES, check_call
from lockgate.check.endpoint import Endpoint, check_guards
from lockgate.check.listing import (
    GRACE_SECONDS,
    LISTS,
    check_cache_hints,
    check_stability,
    read_list,
)
from lockgate.check.published import Publishers, SiteCheck
from lockgate.check.report import Report
from lockgate.config.files import Config
from lockgate.config.limits import Limits
from lockgate.config.schema import PROFILES, Rules
from lockgate.discovery.manifests import Manifests, Site
from lockgate.discovery.pastes import short_name
from lockgate.model.pin import INSTRUCTIONS, Definitions
from lockgate.model.server import Handshake, Target
from lockgate.net.client import Net
from lockgate.policy.cost import context_cost
from lockgate.policy.masking import Masker
from lockgate.protocol.errors import ConfigError, RpcError, ServerError
from lockgate.protocol.wire import Json, Trace
from lockgate.trust.definitions import KINDS
from lockgate.upstream.connection import Connection
from lockgate.upstream.handshake import Handshaker

_REFUSED_CREDENTIALS = ("credentials_rejected", "forbidden", "needs_login")


@dataclass(kw_only=True)
class Check:
    target: Target
    config: Config  # For its limits and private networks.
    publishers: Publishers
    profile: str = "local"
    calls: Sequence[tuple[str, Json]] = ()
    ignore: Collection[str] = ()
    prefix: str | None = None  # Default: what `lockgate add` makes of the server's own name.
    public_url: str | None = None
    sign_in: Callable[[Net], AbstractAsyncContextManager[Credentials]] | None = None
    trace: Trace | None = None

    handshake: Handshake | None = field(init=False, default=None)  # With both eras' versions.

    def __post_init__(self) -> None:
        self._limits = self.config.limits
        seconds = self._limits.handshake_seconds + GRACE_SECONDS
        self._patient = replace(self._limits, handshake_seconds=seconds)
        self._report = Report(self.target.endpoint, self.profile)
        self._credentials = Credentials(self.target.headers)
        self._masker = Masker(self.target.secrets)
        self._stray: str | None = None  # The first line on stdout that is not JSON-RPC.
        self._seconds: list[float] = []  # Of each handshake.
        self._net = Net(self._rules("local"), self._patient)

    async def run(self) -> Report:
        report = self._report
        try:
            if self.target.url:
                await self._check_http()
            elif self.profile == "hosted":
                report.add("hosted-local", "The server is a command")
            async with self._signed_in():
                await self._examine()
        except ServerError as error:
            if error.stage == "login" or error.code in _REFUSED_CREDENTIALS:
                report.add("auth-needed", error.message)
            else:
                report.add("connect-failed", f"{error.message.rstrip()} ({error.code})")
        finally:
            await self._net.close()
        if self._stray:
            first = self._masker.text(self._stray)[:100]
            report.add("stdout-noise", f"The first such line is {first!r}")
        report.finish(self._masker, self.ignore)
        return report

    async def _check_http(self) -> None:
        """The HTTP checks that come before a connection."""
        hosted = self.profile == "hosted"
        error = await self._refusal_under(self._rules("hosted")) if hosted else None
        if error and error.code in ("plain_http_refused", "address_refused"):
            self._report.add("hosted-url", error.message)
        error = await self._refusal_under(replace(self._rules("local"), redirects=False))
        if error and error.code == "redirect_refused":
            message = error.message.removesuffix(", which is not followed")
            self._report.add("hosted-redirect" if hosted else "redirect", message)
        await check_authorization(self._endpoint(self._net), self.target.headers, self._report)

    @contextlib.asynccontextmanager
    async def _signed_in(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            try:
                if self.sign_in:
                    self._credentials = await stack.enter_async_context(self.sign_in(self._net))
            except ServerError as error:
                if self._report.facts.get("authorization") != OPEN:
                    raise
                self._report.facts["login"] = f"not done: {error.message}"
            bearer = (await self._credentials.headers()).get("Authorization", "")
            self._masker = Masker({*self.target.secrets, bearer.rpartition(" ")[2]})
            yield

    async def _examine(self) -> None:
        report = self._report
        async with self._connected(self.target) as connection:
            self.handshake = handshake = connection.handshake
            self._check_handshake(handshake)
            tools, live = await self._list(connection)
            await self._call(connection, tools)
        await self._connect_again(handshake, tools)
        if self.target.url:
            credentials = await self._credentials.headers()
            endpoint = self._endpoint(self._net, self._patient)
            report.findings += [it async for it in check_guards(endpoint, handshake, credentials)]
            site = Site(self.target.url, self.target.ca_file, self.target.entry.allow_http)
            url = (self.public_url or self.target.url).partition("?")[0]
            manifests = Manifests(self._net)
            await SiteCheck(manifests, site, url, handshake, live, self.publishers, report).check()

    def _check_handshake(self, handshake: Handshake) -> None:
        info, report = handshake.server_info, self._report
        report.facts["server"] = " ".join(str(info[k]) for k in ("name", "version") if info.get(k))
        report.facts["transport"] = handshake.transport
        report.facts["versions"] = list(handshake.supported_versions or [handshake.version])
        if handshake.transport == "sse":  # Which has no newer version, whatever the SDK.
            report.add("sse-transport", "It answers only as HTTP+SSE")
        elif handshake.legacy:
            report.add(
                "legacy-only", f"The newest version that it agrees to is {handshake.version}"
            )
        if handshake.capabilities.get("tools") is None:
            declared = ", ".join(handshake.capabilities) or "nothing"
            report.add("no-tools-capability", f"It declares {declared}")

    async def _list(self, connection: Connection) -> tuple[list[Json], Definitions]:
        report, handshake = self._report, connection.handshake
        if not handshake.legacy:
            with contextlib.suppress(RpcError):
                discovered = await connection.request("server/discover", {})
                report.findings += check_cache_hints("server/discover", [discovered])
        lists = {it: await read_list(connection, it, self._limits, report) for it in LISTS}
        report.facts |= {LISTS[method][1]: len(items) for method, items in lists.items()}
        live: Definitions = {
            f"{kind}:{item.get(name)}": item
            for kind, (method, name) in KINDS.items()
            for item in lists[method]
        }
        if handshake.instructions:
            live[INSTRUCTIONS] = {"instructions": handshake.instructions}
        tools = lists["tools/list"]
        report.findings += check_stability(tools, await self._tools(connection), whole=True)
        prefix = self.prefix or short_name(str(handshake.server_info.get("name", "")))
        cost = report.facts["tokens"] = context_cost(tools, handshake.instructions)
        report.findings += design.check_tools(tools, prefix, PROFILES[self.profile].names)
        report.findings += design.check_texts(live)
        report.findings += design.check_size(len(tools), cost)
        return tools, live

    async def _call(self, connection: Connection, tools: list[Json]) -> None:
        if not tools and self._report.counts["error"]:
            return  # The report says why there is nothing to call.
        by_name = {str(tool.get("name")): tool for tool in tools}
        if unknown := [name for name, _ in self.calls if name not in by_name]:
            remedy = f"It lists: {', '.join(list(by_name)[:50]) or 'nothing'}."
            raise ConfigError("unknown_name", f"The server has no {unknown[0]!r}", remedy=remedy)
        for name, arguments in self.calls:
            outcome = await check_call(
                connection, by_name[name], arguments, self._limits, self._masker, self._report
            )
            self._report.facts.setdefault("calls", []).append(f"{name}: {outcome}")

    async def _connect_again(self, first: Handshake, tools: list[Json]) -> None:
        report, declared = self._report, self.target.declared
        older = replace(declared, entry=replace(declared.entry, era="legacy"))
        slow = self._seconds[0] > self._limits.handshake_seconds
        try:
            async with self._connected(replace(self.target, declared=older), first) as connection:
                again = await self._tools(connection)
        except ServerError as error:
            if first.legacy:
                raise
            report.add("modern-only", error.message)
            if slow:  # A first start may have been an install.
                async with self._connected(self.target, first):
                    pass
        else:
            report.findings += check_stability(tools, again, whole=first.legacy)
            both = sorted({*report.facts["versions"], connection.handshake.version}, reverse=True)
            report.facts["versions"] = both
            self.handshake = replace(first, supported_versions=tuple(both))
        if (seconds := min(self._seconds)) > self._limits.handshake_seconds:
            report.add("slow-handshake", f"The quicker of two took {seconds:.0f} s")

    async def _tools(self, connection: Connection) -> list[Json]:
        """One more listing, whose faults were reported the first time."""
        return await read_list(connection, "tools/list", self._limits, Report("", ""))

    @contextlib.asynccontextmanager
    async def _connected(
        self, target: Target, known: Handshake | None = None
    ) -> AsyncIterator[Connection]:
        started = time.monotonic()
        handshaker = Handshaker(
            target,
            net=self._net,
            credentials=self._credentials,
            limits=self._patient,
            capabilities=CAPABILITIES,
            known=known,
            trace=self._on_message,
        )
        connection = await Connection.open(handshaker)
        self._seconds.append(time.monotonic() - started)
        try:
            yield connection
        finally:
            await connection.close()

    def _on_message(self, direction: str, message: Json) -> None:
        if direction == "stray":
            self._stray = self._stray or message["line"]
        if self.trace:
            self.trace(direction, self._masker.value(message))

    async def _refusal_under(self, rules: Rules) -> ServerError | None:
        net = Net(rules, self._limits)
        try:
            await self._endpoint(net).probe("discover", self.target.headers)
        except ServerError as error:
            return error
        finally:
            await net.close()
        return None

    def _endpoint(self, net: Net, limits: Limits | None = None) -> Endpoint:
        url, entry = self.target.url, self.target.entry
        client = net.client(url, ca_file=self.target.ca_file, allow_http=entry.allow_http)
        return Endpoint(client, url, limits or self._limits)

    def _rules(self, profile: str) -> Rules:
        return replace(PROFILES[profile], private_networks=self.config.rules.private_networks)
