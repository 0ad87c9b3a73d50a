import socket

import pytest

from lockgate.policy import schemas


def obj(**properties):
    return {"type": "object", "properties": properties}


def tool(schema, **fields):
    return {"name": "t", "inputSchema": schema, **fields}


@pytest.mark.parametrize(
    "definition",
    [
        tool(obj(a=True)),
        tool({"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}),
        tool(obj(child={"$ref": "#"})),
        tool(obj(a={"type": "integer", "maximum": 2**63 - 1})),
        tool(obj(a={"description": "half \ud83d"})),
        tool(obj(a={"pattern": r"^[\w-.]+$"}, b={"pattern": r"^(?!-)\p{L}+\_$"})),
        tool(obj(a={"items": [True]}) | {"$schema": "http://json-schema.org/draft-07/schema#"}),
        tool(obj(), outputSchema={"type": "array"}, description=None, annotations=None),
    ],
)
def test_legal_tools_are_kept(definition):
    assert schemas.broken(definition) is None


@pytest.mark.parametrize(
    ("definition", "reason"),
    [
        ({"inputSchema": obj()}, "no name"),
        ({"name": "t"}, "no inputSchema"),
        (tool({"anyOf": [obj()]}), '"type": "object"'),
        (tool(obj(a={"type": "strnig"})), "properties.a.type"),
        (tool(obj(a={"$ref": "#/$defs/gone"})), "/$defs/gone"),
        (tool(obj(), outputSchema={"required": True}), "outputSchema"),
        (tool(obj(), description=["x"]), "description is not a string"),
        (tool(obj(), annotations={"readOnlyHint": "false"}), "readOnlyHint"),
        (tool(obj(), icons=["x"]), "icons"),
        (tool(obj(a={"type": "number", "x-mcp-header": "A"})), "x-mcp-header"),
    ],
)
def test_a_broken_tool_is_explained(definition, reason):
    assert reason in schemas.broken(definition)


def test_no_reference_is_fetched(tmp_path):
    (tmp_path / "s.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/s.json"
        for reference in (url, (tmp_path / "s.json").as_uri()):
            assert reference in schemas.broken(tool(obj(a={"$ref": reference})))
            assert "invalid" in schemas.checker(obj(a={"$ref": reference}))({})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_fault_names_its_place_and_not_its_value():
    check = schemas.checker(obj(card=obj(pin={"type": "integer"})))
    assert check({"card": {"pin": 1}}) is None
    assert check({"card": {"pin": "hunter2"}}) == 'card.pin: the value is not of type "integer"'


def test_a_fault_in_an_optional_value_says_what_would_fit():
    optional = {"anyOf": [{"enum": ["paid", "shipped"]}, {"type": "null"}]}
    either = {"anyOf": [{"type": "string"}, {"type": "array"}]}
    check = schemas.checker(obj(status=optional, tags=either))
    assert check({"status": "Paid"}) == 'status: the value is not one of "paid" or "shipped"'
    assert "anyOf" in check({"tags": 1})


def test_null_counts_as_absent_on_optional_properties_at_any_depth():
    text = {"type": "string"}
    inner = obj(note=text, keep={"type": ["string", "null"]}) | {"required": ["keep"]}
    rows = {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/row"}}, text]}
    check = schemas.checker(
        obj(id=text, page=text, rows=rows, tags={"items": text}, **{"0": text})
        | {"required": ["id"], "additionalProperties": False, "$defs": {"row": inner}}
    )
    arguments = {"id": "1", "page": None, "0": None, "rows": [{"note": None, "keep": None}]}
    assert check(arguments) is None
    assert arguments["rows"] == [{"note": None, "keep": None}]
    assert "required" in check({"id": None})
    assert "unknown" in check({"id": "1", "unknown": None})
    assert "tags.0" in check({"id": "1", "tags": [None]})


def test_half_an_emoji_is_one_character():
    check = schemas.checker(obj(a={"type": "string", "maxLength": 2}, b={"type": "integer"}))
    assert check({"a": "x\ud83d"}) is None
    assert "longer" in check({"a": "xy\ud83d"})
    assert "integer" in check({"b": "\ud83d", "\ud83d": None})


def test_only_a_pattern_in_a_foreign_dialect_is_left_to_the_server():
    check = schemas.checker(obj(a={"pattern": r"^[\w-.]+$"}, b={"pattern": "^x$"}))
    assert check({"a": "a-b.c", "b": "x"}) is None
    assert "does not match" in check({"b": "y"})
