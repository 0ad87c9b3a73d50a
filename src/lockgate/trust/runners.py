"""What a command line such as `npx -y some-server` asks for, and whether that can be locked.

An option that is not known here might change what runs, so such a command is left as it is.
"""

import re
from collections.abc import Sequence

from msgspec import Struct

from lockgate.model.code import Kind
from lockgate.protocol import lazy
from lockgate.trust import packages

OWN = "it is a local program"

# Options by what becomes of them. A name that ends in "=" takes a value.
_DROPPED = {
    "npm": "-y --yes -q --quiet -s --silent --loglevel= --prefer-online --prefer-offline --offline"
    " --ignore-scripts --no-update-notifier --no-fund --no-audit --no-progress",
    "pypi": "-q -qq --quiet -v --verbose --isolated --refresh --refresh-package= -U --upgrade"
    " --reinstall -n --no-cache --no-progress --color= --link-mode= --compile-bytecode",
}
_FOR_INSTALLER = {
    "npm": "--registry= --userconfig= --cache= --legacy-peer-deps",
    "pypi": "--index= --default-index= -i= --index-url= --extra-index-url= --index-strategy="
    " --keyring-provider= --prerelease= --native-tls --system-certs --offline --cache-dir="
    " --no-config --allow-insecure-host=",
}
_PACKAGE = {"npm": "-p= --package=", "pypi": "--from= --spec="}
_OTHER = {"npm": "", "pypi": "-w= --with= -p= --python="}
_NEXT_REQUIREMENT = lazy.regex(r",\s*(?=[A-Za-z])(?![^\[]*\])")
_ARCHIVES = (".tgz", ".tar", ".tar.gz", ".whl", ".zip", ".py")
_INTERPRETER = lazy.regex(r"(?:python|pypy)[\d.w]*")


class Unlocked(Struct, frozen=True):
    reason: str


class Request(Struct, frozen=True, kw_only=True):
    kind: Kind
    runner: str  # The program as the entry has it, such as "npx".
    wanted: tuple[str, ...]  # In the installer's spelling, with the server's own package first.
    program: str = ""  # Empty for the package's own.
    args: tuple[str, ...] = ()  # The server's own.
    options: tuple[str, ...] = ()  # For the installer. For an image, all the words before it.
    python: str = ""

    @property
    def name(self) -> str:
        """Of the server's own package."""
        return name_of(self.kind, self.wanted[0])

    @property
    def exact(self) -> str | None:
        """The version of that package, if the entry names one."""
        return exact_version(self.kind, self.wanted[0])


def name_of(kind: Kind, wanted: str) -> str:
    spec = packages.SPEC[kind].fullmatch(wanted)
    name = spec["name"] if spec else wanted
    if kind == "image":
        return re.sub(r":[^:/]*$", "", name)
    return python_name(name.partition("[")[0]) if kind == "pypi" else name


def exact_version(kind: Kind, wanted: str) -> str | None:
    spec = packages.SPEC[kind].fullmatch(wanted)
    version = (spec and spec["version"]) or ""
    return version.lstrip("=v") if packages.EXACT[kind].fullmatch(version) else None


def python_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def parse(command: Sequence[str]) -> Request | Unlocked:
    words = _subcommand_first(list(command))
    if (found := packages.runner(words)) is None:
        return Unlocked(_indirect(words) or OWN)
    kind, start, end = found
    if packages.program(words[start]) == "yarn":
        return Unlocked("yarn has registry settings of its own")
    if kind == "image":
        index, image = packages.operand(kind, words, end)
        if not packages.SPEC[kind].fullmatch(image):
            return Unlocked("its image could not be told from its options")
        before, args = tuple(words[:index]), tuple(words[index + 1 :])
        return Request(kind=kind, runner=words[start], wanted=(image,), args=args, options=before)
    return _package(kind, words[start], words[end:])


def _subcommand_first(words: list[str]) -> list[str]:
    """`pnpm --package=a dlx b` is `pnpm dlx --package=a b`."""
    if packages.program(words[0]) not in ("npm", "pnpm", "bun", "uv"):
        return words
    index = 1
    while index < len(words) and words[index].startswith("-"):
        index += 2 if words[index] == "--package" else 1
    if found := packages.runner([words[0], *words[index:]]):
        end = index + found[2] - 1
        return [words[0], *words[index:end], *words[1:index], *words[end:]]
    return words


def _indirect(words: list[str]) -> str | None:
    """A shell or a helper that starts a runner fetches code too, which is not the user's own."""
    inner = " ".join(words[1:]).split()
    for index, word in enumerate(inner):
        if packages.runner(inner[index : index + 3]):
            outer, runner = packages.program(words[0]), packages.program(word)
            return f"{outer} starts it. To lock it, make {runner} the entry's command"
    return None


def _package(kind: Kind, runner: str, words: list[str]) -> Request | Unlocked:
    tables = (_DROPPED, _FOR_INSTALLER, _PACKAGE, _OTHER)
    known = {name for table in tables for name in table[kind].split()}
    options, operands = _split(words, known, to_the_end=packages.program(runner) == "npm")
    if unknown := [name for name, _ in options if name not in known]:
        return Unlocked(f"Lockgate does not know what {unknown[0]} makes it run")
    if not operands:
        return Unlocked("it names no package")

    def values(names: str) -> list[str]:
        return [value for name, value in options if name in names.split()]

    named = values(_PACKAGE[kind])
    wanted, program = named or operands[:1], operands[0] if named else ""
    if kind == "pypi":
        more = [it for value in values("-w= --with=") for it in _NEXT_REQUIREMENT.split(value)]
        wanted = [_requirement(it) for it in (*wanted, *more)]
        program = program or re.split(r"[\[@=<>~!]", operands[0])[0]
        if _INTERPRETER.fullmatch(program) and not named:
            return Unlocked(OWN)
    # A second line would be an option in the file that uv reads.
    odd = any(it.endswith(_ARCHIVES) or not it.isprintable() for it in wanted)
    if odd or not all(map(packages.SPEC[kind].fullmatch, wanted)):
        return Unlocked("it does not come from a registry")
    passed = _FOR_INSTALLER[kind].split()
    return Request(
        kind=kind,
        runner=runner,
        wanted=tuple(wanted),
        program=program,
        args=tuple(operands[1:]),
        options=tuple(name + value for name, value in options if name in passed),
        python="".join(values("-p= --python=")[-1:]) if kind == "pypi" else "",
    )


def _split(
    words: list[str], known: set[str], *, to_the_end: bool
) -> tuple[list[tuple[str, str]], list[str]]:
    """The runner's options, and the rest. Only `npm exec` reads options after the package."""
    options, operands, rest = [], [], iter(words)
    for word in rest:
        name, joined, value = word.partition("=")
        if word == "--":
            break
        if not word.startswith("-"):
            operands.append(word)
            if not to_the_end:
                break
        elif f"{name}=" in known:
            options.append((f"{name}=", value if joined else next(rest, "")))
        else:
            options.append((name if value in ("", "true") else f"{name} with a value", ""))
    return options, [*operands, *rest]


def _requirement(spec: str) -> str:
    """uvx also takes NAME@VERSION."""
    spec = spec.replace(" ", "").removesuffix("@latest")
    return re.sub(r"@(?=\d)", "==", spec)
