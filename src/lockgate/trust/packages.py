"""Finding the package or image that a command line fetches, when its version is not pinned."""

from collections.abc import Sequence
from pathlib import PureWindowsPath

from msgspec import Struct

from lockgate.model.code import Kind
from lockgate.model.entry import Entry
from lockgate.protocol import lazy

_RUNNERS: dict[tuple[str, ...], Kind] = {
    ("npx",): "npm",
    ("bunx",): "npm",
    ("bun", "x"): "npm",
    ("npm", "exec"): "npm",
    ("npm", "x"): "npm",
    ("pnpm", "dlx"): "npm",
    ("pnpx",): "npm",
    ("yarn", "dlx"): "npm",
    ("uvx",): "pypi",
    ("uv", "tool", "run"): "pypi",
    ("pipx", "run"): "pypi",
    ("docker", "run"): "image",
    ("docker", "container", "run"): "image",
    ("podman", "run"): "image",
    ("podman", "container", "run"): "image",
}
_NAMES_PACKAGE = {"npm": ("-p", "--package"), "pypi": ("--from", "--spec"), "image": ()}
# Of the other options, npx has few that take a value, and the rest have few that do not.
_NPM_VALUED = ("--registry", "--cache", "--prefix", "--loglevel", "--userconfig", "-c", "--call")
_SWITCH = lazy.regex(
    r"-[ditqvnUP]+|--(?:rm|init|interactive|tty|detach|privileged|read-only|quiet|verbose|isolated"
    r"|publish-all|sig-proxy|oom-kill-disable|disable-content-trust|use-api-socket|replace|rmi"
    r"|tls-verify|env-host|http-proxy|read-only-tmpfs"
    r"|offline|refresh|upgrade|reinstall|native-tls|system-certs|managed-python|no-[a-z-]+|)"
)
_VALUE_ATTACHED = lazy.regex(r"-[ditqP]*[acehlmpuvw].+")  # As in `docker run -eTOKEN`.
SPEC = {
    "npm": lazy.regex(r"(?P<name>(?:@[\w.-]+/)?\w[\w.-]*)(?:@(?P<version>[\w.+^~*<>= -]*))?"),
    "pypi": lazy.regex(r"(?P<name>\w[\w.-]*(?:\[[\w,.-]*\])?)(?P<version>[@=<>~!][^/:]*)?"),
    "image": lazy.regex(r"(?P<name>\w[\w.:/-]*)(?:@(?P<version>.*))?"),
}
EXACT = {
    "npm": lazy.regex(r"[=v]?\d+\.\d+\.\d+(?:[-+][\w.+-]+)?"),
    "pypi": lazy.regex(r"(?:@|===?)\d[\w.+!-]*"),
    "image": lazy.regex(r"sha256:[0-9a-f]{64}"),
}


class Floating(Struct, frozen=True):
    kind: Kind
    name: str
    wanted: str  # As written, such as "some-server@latest".
    index: int  # Of the argument that ends in `wanted`.

    def pinned(self, args: Sequence[str], version: str) -> tuple[str, ...]:
        """The arguments with this version, or this digest, in place."""
        spec = f"{self.name}{'==' if self.kind == 'pypi' else '@'}{version}"
        exact = args[self.index].removesuffix(self.wanted) + spec
        return (*args[: self.index], exact, *args[self.index + 1 :])


def floating(entry: Entry) -> Floating | None:
    """Paths, URLs and variables are not checked."""
    words = [entry.command or "", *entry.args]
    if found := runner(words):
        kind, _, end = found
        index, wanted = operand(kind, words, end)
        spec = SPEC[kind].fullmatch(wanted)
        if spec and not EXACT[kind].fullmatch(spec["version"] or ""):
            return Floating(kind, spec["name"], wanted, index - 1)
    return None


def runner(words: list[str]) -> tuple[Kind, int, int] | None:
    """What a command fetches, and where the words such as `npm exec` start and end."""
    start = 2 if program(words[0]) == "cmd" and [*map(str.lower, words[1:2])] == ["/c"] else 0
    called = [*map(program, words[start : start + 1]), *words[start + 1 : start + 3]]
    for name, kind in _RUNNERS.items():
        if tuple(called[: len(name)]) == name:
            return kind, start, start + len(name)
    return None


def program(command: str) -> str:
    return PureWindowsPath(command).stem.lower()  # It reads both kinds of slash.


def operand(kind: Kind, words: list[str], index: int) -> tuple[int, str]:
    while index < len(words):
        word = words[index]
        option, joined, value = word.partition("=")
        if option in _NAMES_PACKAGE[kind]:
            return (index, value) if joined else (index + 1, "".join(words[index + 1 : index + 2]))
        if not word.startswith("-"):
            return index, word
        index += 2 if not joined and _takes_value(kind, word) else 1
    return index, ""


def _takes_value(kind: Kind, option: str) -> bool:
    if kind == "npm":
        return option in _NPM_VALUED
    if kind == "image" and _VALUE_ATTACHED.fullmatch(option):
        return False
    return (kind, option) == ("image", "-v") or not _SWITCH.fullmatch(option)
