"""One request, as a page sees it: the user, their input, and ways to respond."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec
from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from lockgate.audit.survey import Survey
from lockgate.auth.tokens import USER_PREFIX
from lockgate.auth.users import PROFILES
from lockgate.console import text
from lockgate.console.sessions import Person
from lockgate.gateway.identify import Identifier
from lockgate.host.admin.probing import Probe
from lockgate.host.calls import approvals
from lockgate.host.core import Core
from lockgate.protocol.errors import ConfigError, LockgateError, StoreUnavailable
from lockgate.store import records

T = TypeVar("T")

PAGE_SIZE = 100
_FLASH_SECONDS = 60
_POSITION = ("page", "cursor", "through", "at", "before", "wait", "shown", "failed")
_STATUSES = {
    "page_unknown": 404,
    "approval_unknown": 404,
    "user_unknown": 404,
    "console_forbidden": 403,
    "form_expired": 403,
    "link_invalid": 403,
}


@dataclass(frozen=True)
class ListPage:
    items: Sequence[Any]
    number: int
    pages: int
    total: int


@dataclass
class PageContext:
    core: Core
    identifier: Identifier
    survey: Survey
    request: Request
    signed_in: Person | None = None
    session_path: str = ""  # See sessions.py.
    form: FormData = field(default_factory=FormData)
    problem: LockgateError | None = None  # Why the action failed, for the top of the page.

    @property
    def person(self) -> Person:
        assert self.signed_in
        return self.signed_in

    @property
    def user(self) -> str:
        return self.person.user

    @property
    def probe(self) -> Probe:
        core = self.core
        return Probe(core.runtime, core.inspector, core.pool, core.rechecks)

    async def waiting(self) -> list[approvals.Approval]:
        """The calls that this person may answer."""
        return await approvals.waiting(self.core.runtime, self.person.only, self.person.groups)

    async def users_named(self, typed: str) -> list[str]:
        """The known users that a name or an e-mail address may stand for, the closest first."""
        if not typed:
            return []
        names = [prefix + it for it in (typed, typed.lower()) for prefix in ("", USER_PREFIX)]
        if found := await self.survey.callers(list(dict.fromkeys(names))):
            return found
        return [
            user
            for user, it in (await self.core.store.items(PROFILES)).items()
            if user in names or typed.lower() in (it.name.lower(), it.email.lower())
        ]

    # What was sent

    def path(self, name: str) -> str:
        return str(self.request.path_params[name])

    def query(self, name: str) -> str:
        return self.request.query_params.get(name, "").strip()

    def number(self, name: str) -> int | None:
        return int(digits[0]) if (digits := re.fullmatch("[0-9]{1,18}", self.query(name))) else None

    def field(self, name: str) -> str:
        return str(self.form.get(name, "")).replace("\r\n", "\n").strip()

    def choice(self, name: str, kind: Any) -> Any:
        """A field that must be one of a Literal's values."""
        try:
            return msgspec.convert(self.field(name), kind)
        except msgspec.ValidationError:
            raise ConfigError("input_invalid", f"That is not a choice for {name}") from None

    def slice(self, items: Sequence[Any]) -> ListPage:
        pages = max(1, -(-len(items) // PAGE_SIZE))
        number = min(self.number("page") or 1, pages)
        shown = items[(number - 1) * PAGE_SIZE : number * PAGE_SIZE]
        return ListPage(shown, number, pages, len(items))

    # URLs

    @property
    def base(self) -> str:
        """The gateway's URL, as this browser knows it."""
        scope, host = self.request.scope, self.request.headers["host"]
        own = f"{scope['scheme']}://{host}{scope.get('root_path', '')}"
        return (self.core.config.settings.gateway.public_url or own).rstrip("/")

    @property
    def secure(self) -> bool:
        return self.base.startswith("https:")

    @property
    def plain_root(self) -> str:
        return f"{urlsplit(self.base).path}/console"

    @property
    def root(self) -> str:
        return self.plain_root + self.session_path

    def url(self, path: str, /, **query: Any) -> str:
        given = {name: value for name, value in query.items() if value not in (None, "")}
        return self.root + path + (f"?{urlencode(given, errors='replace')}" if given else "")

    def here(self, **changes: Any) -> str:
        """This page's query, with some of it changed."""
        query = {**self.request.query_params, **dict.fromkeys(_POSITION), **changes}
        return "?" + urlencode({k: v for k, v in query.items() if v}, errors="replace")

    # State that the browser carries

    @property
    def secret(self) -> str:
        cookie = self.cookie("session")
        return cookie and self.session_path + cookie

    @property
    def csrf(self) -> str:
        return self.core.store.digest(b"console form " + self.secret.encode(errors="replace"))

    def cookie(self, name: str) -> str:
        return self.request.cookies.get(self._cookie_name(name), "")

    def set_cookie(self, response: Response, name: str, value: str, seconds: float) -> None:
        response.set_cookie(
            self._cookie_name(name),
            value,
            max_age=int(seconds),
            path=self.root,
            secure=self.secure,
            httponly=True,
        )

    def seal(self, purpose: str, value: Any, seconds: float | None = None) -> str:
        """Encrypt a value that only this session can send back."""
        seconds = seconds or self.core.config.limits.console_session_seconds
        data = records.encode((time.time() + seconds, value))
        return self.core.store.seal(data, f"console {purpose} {self.csrf}".encode())

    def unseal(self, purpose: str, token: str, kind: type[T]) -> T | None:
        data = token and self.core.store.unseal(token, f"console {purpose} {self.csrf}".encode())
        if not data:
            return None
        pair: Any = tuple
        expires, value = records.decode(data, pair[float, kind])
        return value if time.time() < expires else None

    def sealed_field(self, name: str, kind: type[T]) -> T:
        """What a form's sealed field holds."""
        if (value := self.unseal(name, self.field(name), kind)) is None:
            raise stale_form()
        return value

    # Responses

    def render(self, template: str, /, **values: Any) -> str:
        found = text.environment().get_template(f"{template}.html")
        return found.render(values, ctx=self, url=self.url)

    async def page(self, template: str, /, **values: Any) -> Response:
        if self.problem:
            self.problem.message = self.core.runtime.masker.text(self.problem.message)
        waiting = 0
        if self.signed_in and not isinstance(self.problem, StoreUnavailable):
            waiting = len(await self.waiting())
        flash = self.unseal("flash", self.cookie("flash"), str)
        html = self.render(template, **values, flash=flash, waiting_count=waiting)
        response = HTMLResponse(html.encode(errors="replace"), _status(self.problem))
        if flash and "lockgate-peek" not in self.request.headers:  # Our script shows no message.
            self.set_cookie(response, "flash", "", 0)
        return response

    def redirect(self, path: str, said: str = "", /, **query: Any) -> Response:
        """`said` is shown once, at the top of that page."""
        response = RedirectResponse(self.url(path, **query), 303)
        if said:
            sealed = self.seal("flash", text.cut(said, 300), _FLASH_SECONDS)
            self.set_cookie(response, "flash", sealed, _FLASH_SECONDS)
        return response

    def _cookie_name(self, name: str) -> str:
        # Cookies ignore ports, and one machine may have several gateways.
        return f"lockgate_{name}_{self.core.store.digest(b'console cookie')[:8]}"


def unknown(what: str) -> ConfigError:
    return ConfigError("page_unknown", f"There is no such {what}")


def stale_form() -> ConfigError:
    remedy = "Open the page again."
    return ConfigError(
        "form_expired", "This form is too old, or from an earlier sign-in", remedy=remedy
    )


def _status(problem: LockgateError | None) -> int:
    if problem is None:
        return 200
    return 503 if isinstance(problem, StoreUnavailable) else _STATUSES.get(problem.code, 400)
