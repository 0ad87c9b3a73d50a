import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockgate.protocol import messages
from lockgate.protocol.errors import INVALID_PARAMS, INVALID_REQUEST, RpcError
from tests.protocol.strategies import seeded, texts, values

ids = st.integers() | texts
objects = st.dictionaries(texts, values, max_size=2)
envelopes = st.fixed_dictionaries(
    {"jsonrpc": st.sampled_from(["2.0", "2.0", "2.0", 2.0, None])},
    optional={
        "id": ids | values,
        "method": texts | values,
        "params": objects | values,
        "result": objects | values,
        "error": st.fixed_dictionaries({"code": values}, optional={"message": values}) | values,
    },
)


@seeded
@given(ids, texts, objects, st.integers())
def test_what_is_built_is_recognised(id, text, body, code):
    request = messages.request(id, text, body)
    assert (messages.kind(request), messages.id_of(request)) == ("request", id)
    assert messages.kind(messages.notification(text, body)) == "notification"
    assert messages.unwrap(messages.result(id, body)) == body
    failure = messages.error(id, RpcError(code, text, body))
    assert messages.kind(failure) == "response"
    with pytest.raises(RpcError) as raised:
        messages.unwrap(failure)
    assert raised.value.to_json() == {"code": code, "message": text, "data": body}


@seeded
@given(envelopes | values)
def test_anything_is_refused_or_has_the_shape_of_its_kind(message):
    try:
        kind = messages.kind(message)
    except RpcError as error:
        assert error.code in (INVALID_REQUEST, INVALID_PARAMS)
        return
    assert message["jsonrpc"] == "2.0"
    if kind == "response":
        assert len(message.keys() & {"method", "result", "error"}) == 1
    else:
        assert type(message["method"]) is str
        assert type(message.get("params")) in (dict, type(None))
        assert type(message["id"]) in (int, str) if kind == "request" else "id" not in message


@seeded
@given(envelopes)
def test_any_response_gives_an_object_a_typed_error_or_a_value_error(response):
    try:
        assert type(messages.unwrap(response)) is dict
    except RpcError as error:
        assert (type(error.code), type(error.message)) == (int, str)
    except ValueError:
        assert type(response.get("result")) is not dict
