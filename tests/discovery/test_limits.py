"""Documents that are made to cost much are refused, at a cost that follows their size."""

import json

import pytest

from lockgate.config.parse import parse
from lockgate.config.variables import variables
from lockgate.protocol.errors import ConfigError, LockgateError
from tests.support.sites import card

LONG = "x" * 100_000


def listed(**remote):
    remote = {"type": "sse", "url": "https://a.example/" + "{a}" * 50_000, **remote}
    return card("com.example/a", "https://a.example") | {"remotes": [remote]}


@pytest.mark.parametrize(
    "document",
    [
        listed(variables={"a": {"value": LONG}}),
        listed(variables={"a": {"default": LONG}}),
        listed(variables={"a": {"choices": list(LONG)}}),
        {"remotes": [{"type": "sse", "url": "https://a.example"}] * 65},
        {"servers": {"a": {"command": f"x {LONG}"}}},
        {"servers": {str(n): {} for n in range(2001)}},
        {
            "servers": {"a": {"command": "x", "args": ["${input:a}"] * 1000}},
            "inputs": [{"id": "a", "default": LONG}],
        },
    ],
    ids=range(7),
)
def test_the_limit_is_named(finder, tmp_path, save, document):
    try:
        (one,) = finder.file(save(tmp_path / "file.json", json.dumps(document))).candidates
        problem = one.problem
    except LockgateError as error:
        problem = error.message
    assert "the limit of" in problem


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a." * 10_000 + "a = 1", "nested too deeply"),
        ("[" + "'a' . \"b\"." * 5000 + "c]", "nested too deeply"),
        ("a = " + "[" * 100 + "]" * 100, "nested too deeply"),
        ("a = " + "9" * 5000, "digits"),
    ],
    ids=range(4),
)
def test_costly_toml(text, cause):
    with pytest.raises(ConfigError, match=cause):
        parse(text, "lockgate.toml")


def test_a_variable_that_never_closes():
    assert variables("${a" + ":-" * 500_000) == []


async def test_a_site_lists_only_so_many_servers(site, finder):
    site.pages["/.well-known/mcp.json"] = {"servers": [{"url": f"/{n}"} for n in range(5001)]}
    found = await finder.domain(site.domain)
    assert (found.candidates, "more than 5000" in found.errors[0].message) == ([], True)
