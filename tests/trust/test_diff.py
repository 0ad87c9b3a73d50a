import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockgate.trust import diff


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ({"d": "Adds two numbers"}, {"d": "Adds all numbers"}, ["d: Adds [-two-]{+all+} numbers"]),
        ({"a": {"x": 1}}, {"a": {"x": True}}, ["a.x: [-1-]{+true+}"]),
        ({"a": 1}, {"a": "1"}, ['a: {+"+}1{+"+}']),
        ({}, {"a.b": {}, "e": ""}, ['"a.b": {+{}+}', 'e: {+""+}']),
        ({"a": "x"}, None, ["a: [-x-]"]),
        ({"a": "x"}, {"a": "x\u200b\n"}, ["a: x{+<U+200B><U+000A>+}"]),
        ({"a": [{"x": 1, "y": 2}]}, {"a": [{"y": 2, "x": 1}]}, []),
    ],
)
def test_changes(old, new, lines):
    assert list(map(str, diff.words(old, new))) == lines


def side(change, without):
    return "".join(text for mark, text in change.pieces if mark != without)


@given(st.text("ab .\n", min_size=1), st.text("ab .\n", min_size=1))
def test_the_pieces_spell_both_texts(old, new):
    changes = diff.words({"d": old}, {"d": new})
    expected = [(old, new)] if old != new else []
    assert [(side(c, "added"), side(c, "removed")) for c in changes] == expected


def test_huge_texts_are_replaced_whole():
    (change,) = diff.words({"d": "a b " * 50_000 + "x"}, {"d": "b a " * 50_000 + "y"})
    assert [mark for mark, _ in change.pieces] == ["removed", "added"]
