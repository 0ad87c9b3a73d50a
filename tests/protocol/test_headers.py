import re

import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from lockgate.protocol import headers
from lockgate.protocol.errors import HEADER_MISMATCH, RpcError
from lockgate.protocol.versions import MODERN
from tests.protocol.strategies import seeded, texts, values

words = st.lists(st.sampled_from(["=?base64?", "?=", " ", "\t", "YQ=="]) | texts, max_size=3).map(
    "".join
)
REGION = {"type": "string", "x-mcp-header": "Region"}
PARAMS = headers.declared({"properties": {"to": {"properties": {"region": REGION}}}})


def received(sent):
    return {name.lower(): value for name, value in sent.items()}


@pytest.mark.parametrize(
    ("value", "encoded"),
    [
        ("us-west1", "us-west1"),
        ("Hello, 世界", "=?base64?SGVsbG8sIOS4lueVjA==?="),
        (" padded ", "=?base64?IHBhZGRlZCA=?="),
        ("line1\nline2", "=?base64?bGluZTEKbGluZTI=?="),
        ("=?base64?literal?=", "=?base64?PT9iYXNlNjQ/bGl0ZXJhbD89?="),
    ],
)
def test_the_specifications_examples(value, encoded):
    assert headers.encode(value) == encoded


@seeded
@given(words)
@example("=?base64?=")
def test_any_text_becomes_a_safe_header_and_comes_back(value):
    encoded = headers.encode(value)
    assert re.fullmatch(r"[ -~]*", encoded) and encoded == encoded.strip()
    assert headers.decode(encoded) == value


@seeded
@given(words, words)
def test_a_name_header_passes_only_for_its_own_name(name, other):
    assume(name != other)
    sent = received(headers.standard(MODERN, "tools/call", {"name": name}))
    headers.check_standard(sent, MODERN, "tools/call", {"name": name})
    for method, params in (("tools/call", {"name": other}), ("prompts/get", {"name": name})):
        with pytest.raises(RpcError) as mismatch:
            headers.check_standard(sent, MODERN, method, params)
        assert mismatch.value.code == HEADER_MISMATCH


@seeded
@given(words | st.integers() | st.booleans() | st.none())
def test_a_mirrored_argument_passes_only_for_its_own_value(value):
    arguments = {"to": {"region": value}}
    sent = received(headers.mirror(PARAMS, arguments))
    assert list(sent) == ["mcp-param-region"] * (value is not None)
    headers.check_params(sent, PARAMS, arguments)
    with pytest.raises(RpcError):
        headers.check_params(sent, PARAMS, {"to": {"region": f"{value}!"}})


@seeded
@given(words, values)
def test_any_header_against_any_argument_passes_or_is_a_mismatch(header, value):
    try:
        headers.check_params({"mcp-param-region": header}, PARAMS, {"to": {"region": value}})
    except RpcError as error:
        assert error.code == HEADER_MISMATCH
    else:
        assert type(value) is not str or headers.decode(header) == value


schemas = st.recursive(
    st.just(REGION) | st.fixed_dictionaries({"x-mcp-header": values, "type": values}) | values,
    lambda inner: st.dictionaries(st.sampled_from(["properties", "items", "a"]), inner, max_size=2),
    max_leaves=4,
)


@seeded
@given(st.dictionaries(st.sampled_from(["a", "b"]), schemas))
def test_any_schema_is_invalid_or_declares_paths_made_of_properties(properties):
    try:
        declared = headers.declared({"properties": properties})
    except ValueError as error:
        assert "x-mcp-header" in str(error)
        return
    for name, path in declared:
        schema = {"properties": properties}
        for key in path:
            schema = schema["properties"][key]
        assert name == f"Mcp-Param-{schema['x-mcp-header']}"
