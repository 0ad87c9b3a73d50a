import json

from hypothesis import given, settings
from hypothesis import strategies as st

from lockgate.discovery import jsonc

words = st.text('ab/*,"\\}\n', max_size=4)
values = st.recursive(
    words | st.integers(), lambda v: st.lists(v) | st.dictionaries(words, v), max_leaves=4
)
tables = st.dictionaries(words, values, max_size=4)


@settings(deadline=None, database=None)
@given(tables, st.sampled_from([None, 2, "\t"]), st.data())
def test_edits_keep_plain_json_plain(table, indent, data):
    text = json.dumps({"before": 1, "servers": table, "after": [2]}, indent=indent)
    keys = data.draw(st.lists(st.sampled_from([*table, "absent"])))
    text, taken = jsonc.cut(text, ["servers"], keys)
    assert json.loads(text)["servers"] == {k: v for k, v in table.items() if k not in keys}
    for key, spelled in taken.items():
        text = jsonc.put(text, ["servers"], key, spelled, raw=True)
    assert json.loads(text) == {"before": 1, "servers": table, "after": [2]}


@settings(deadline=None, database=None)
@given(
    st.lists(st.sampled_from(["", " ", "\n", "/*c,}*/", '//c,"\n']), min_size=16, max_size=16),
    st.data(),
)
def test_edits_keep_every_comment(gaps, data):
    tokens = ["{", '"s"', ":", "{", '"a":1', ",", '"b":2', ",", '"c":3', ",", "}", ",", "}"]
    if data.draw(st.booleans()):
        del tokens[9]
    text = "".join(gap + token for gap, token in zip(gaps, tokens, strict=False))
    keys = data.draw(st.lists(st.sampled_from("abc")))
    edited = jsonc.put(jsonc.cut(text, ["s"], keys)[0], ["s"], "new", [1])
    kept = {key: n for n, key in enumerate("abc", 1) if key not in keys}
    assert jsonc.loads(edited) == {"s": kept | {"new": [1]}}
    assert edited.count("c,") == text.count("c,")


def test_a_new_member_is_laid_out_like_the_file():
    text = '{\r\n\t"a": {\r\n\t\t"old": 1 // why\r\n\t}\r\n}\r\n'
    assert jsonc.put(text, ["a"], "new", {"b": 2}) == (
        '{\r\n\t"a": {\r\n\t\t"old": 1, // why\r\n'
        '\t\t"new": {\r\n\t\t\t"b": 2\r\n\t\t}\r\n\t}\r\n}\r\n'
    )


def test_missing_objects_are_made():
    for text in ("", "// nothing yet", "{}", '{"a": null}'):
        assert jsonc.loads(jsonc.put(text, ["a", "b"], "c", 1)) == {"a": {"b": {"c": 1}}}


def test_a_repeated_key_is_cut_everywhere_and_the_last_counts():
    assert jsonc.cut('{"a": 1, "a": 2}', [], ["a"]) == ("{ }", {"a": "2"})
