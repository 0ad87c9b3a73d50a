"""From a listing to a command line or URL."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockgate.config.variables import templates, variables
from lockgate.discovery import documents
from lockgate.model.candidate import Source
from lockgate.protocol.errors import LockgateError
from tests.support.sites import listing, package

SOURCE = Source("registry", "https://registry.example/page")


def way(*packages, **fields):
    (one,) = documents.candidates(
        listing("com.example/x", packages=list(packages), **fields), SOURCE
    )
    return one


def line(candidate, **answers):
    entry = candidate.entry(answers)
    return " ".join((entry.command, *entry.args))


def named(name, **fields):
    return {"type": "named", "name": name, **fields}


def positional(value):
    return {"type": "positional", "value": value}


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        (package("npm", "@a/b", runtimeHint="sh"), "npx -y @a/b@1.2.3"),
        (package("npm", "b", runtimeArguments=[positional("-y")]), "npx -y b@1.2.3"),
        (package("pypi", "b", packageArguments=[named("--n", value="1")]), "uvx b==1.2.3 --n 1"),
        (package("nuget", "A.B"), "dnx A.B@1.2.3 --yes"),
        (package("nuget", "A", packageArguments=[positional("go")]), "dnx A@1.2.3 --yes -- go"),
        (package("oci", "r.example:5000/a/b"), "docker run -i --rm r.example:5000/a/b:1.2.3"),
        (package("oci", "a/b@sha256:ab12"), "docker run -i --rm a/b@sha256:ab12"),
        (
            package("oci", "b:2", runtimeArguments=[positional("run"), named("-v", value="a:b")]),
            "docker run -i --rm -v a:b b:2",
        ),
        (
            package("pypi", "b", runtimeArguments=[named("-p", value="3.13"), positional("other")]),
            "uvx -p 3.13 b==1.2.3 other",
        ),
        (
            package("pypi", "b", runtimeArguments=[named("--from", value="c"), positional("go")]),
            "uvx --from b==1.2.3 go",
        ),
        (
            package("pypi", "b", registryBaseUrl="https://index.example/"),
            "uvx --default-index https://index.example/simple b==1.2.3",
        ),
    ],
)
def test_commands(listed, expected):
    assert line(way(listed)) == expected


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        (package("npm", "b", version="^1.2.3"), "not an exact version"),
        (package("npm", "b", version="1.x"), "not an exact version"),
        (package("npm", "--call=x"), "not a package's name"),
        (package("oci", "b:latest"), "no exact tag"),
        (package("oci", "--privileged"), "no exact tag"),
        (package("cargo", "b"), "'cargo'"),
    ],
)
def test_what_cannot_be_run_exactly_is_not_run(listed, cause):
    assert cause in way(listed).problem


def test_optional_inputs_come_and_go_with_their_flags():
    arguments = [
        named("--project"),
        named("--read-only", format="boolean"),
        named("--mode", default="fast"),
        {"type": "positional", "valueHint": "folder", "isRequired": True},
    ]
    one = way(package("npm", "b", packageArguments=arguments))
    assert [wanted.name for wanted in one.missing] == ["folder"]
    assert line(one, folder="f") == "npx -y b@1.2.3 --mode fast f"
    answers = {"project": "p", "read-only": "true", "mode": "slow", "folder": "f"}
    assert line(one, **answers) == "npx -y b@1.2.3 --project p --read-only --mode slow f"


def test_a_containers_secret_stays_off_the_command_line():
    argument = named("-e", value="TOKEN={t}", variables={"t": {"isSecret": True}})
    one = way(package("oci", "b:2", runtimeArguments=[argument]))
    assert line(one, t="s3") == "docker run -i --rm -e TOKEN b:2"
    assert (one.entry({"t": "s3"}).env, one.entry().env) == ({"TOKEN": "s3"}, {})


def test_remote_variables():
    remote = {
        "type": "sse",
        "url": "https://{tenant}.example/{team}?x={unknown}",
        "variables": {"tenant": {}, "team": {}},
        "headers": [{"name": "Authorization", "isSecret": True}],
    }
    one = way(remotes=[remote])
    entry = one.entry({"tenant": "a"})
    assert [wanted.name for wanted in one.missing] == ["tenant"]
    assert (entry.url, entry.headers) == ("https://a.example/?x={unknown}", {})
    assert entry.transport == "sse"


hostile = st.lists(
    st.sampled_from(["$", "{", "}", "HOME", "{a}", "{b}", "${HOME}", "${secret:k}", "${input:a}"]),
    max_size=5,
).map("".join)
value = st.fixed_dictionaries({}, optional={"default": hostile, "value": hostile})


@settings(deadline=None, database=None, max_examples=300)
@given(hostile, hostile, value, value)
def test_a_document_can_never_read_the_users_variables(text, name, a, b):
    filled = {"value": text, "variables": {"a": a, "b": b, name: {"default": text}}}
    parts = {
        "runtimeArguments": [named("-e", **filled), named(name, format="boolean", default="true")],
        "environmentVariables": [{"name": name, **filled}],
        "registryBaseUrl": text,
    }
    remote = {"type": "sse", "url": f"https://x/{text}", "variables": filled["variables"]}
    remote["headers"] = [{"name": "H", **filled}]
    packages = [package("npm", "b", **parts), package("oci", "b", **parts)]
    for document in (
        listing("com.example/x", packages=packages, remotes=[remote]),
        {"url": f"https://x/{text}"},
        {
            "transport": {"command": f"x{text}", "args": [text]},
            "authentication": {"envVars": [name]},
        },
    ):
        for one in documents.candidates(document, SOURCE):
            try:
                entry = one.entry({wanted.name: "answer" for wanted in one.missing})
            except LockgateError:
                continue
            assert [read for _, text in templates(entry) for read in variables(text)] == []
