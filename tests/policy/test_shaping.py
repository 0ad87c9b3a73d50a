import pytest

from lockgate.policy import shaping
from lockgate.protocol import wire

IMAGE = {"type": "image", "data": "AAAA", "mimeType": "image/png"}


def text(value):
    return {"type": "text", "text": value}


def test_a_result_becomes_one_text_block():
    content = [
        text("one"),
        IMAGE,
        {"type": "resource_link", "uri": "file:///a", "name": "a"},
        {"type": "resource", "resource": {"uri": "x:b", "text": "two"}},
        {"type": "resource", "resource": {"uri": "x:c", "blob": "AAAA"}},
    ]
    result = {"content": content, "structuredContent": {"a": 1}, "isError": True, "_meta": {}}
    assert shaping.as_text(result, 100) == {
        "resultType": "complete",
        "content": [text("one\nfile:///a\ntwo")],
        "isError": True,
    }


def test_structured_content_stands_in_for_missing_text():
    assert shaping.text_of({"content": [], "structuredContent": {"é": 0}}) == '{"é":0}'
    assert shaping.text_of({"content": [text("")], "structuredContent": 0}) == "0"


def test_a_result_that_was_all_binary_says_so():
    assert "binary" in shaping.text_of(shaping.as_text({"content": [IMAGE]}, 100))


@pytest.mark.parametrize("limit", [200, 201, 202, 203])
def test_a_cut_falls_between_characters_and_is_owned_up_to(limit):
    cut = shaping.text_of(shaping.as_text({"content": [text("😀" * 500)]}, limit))
    assert limit - 4 < len(cut.encode()) <= limit
    assert "😀\n[Cut: the whole result has 2000 bytes" in cut


def test_an_unfinished_result_passes():
    result = {"resultType": "input_required", "requestState": "x"}
    assert shaping.as_text(result, 1) is result


@pytest.mark.parametrize("content", [None, "x", [1, {"type": []}, text(1), {"type": "resource"}]])
def test_malformed_content_is_no_text(content):
    assert shaping.text_of({"content": content}) == shaping.excerpt({"content": content}, 9) == ""


def test_an_excerpt_is_the_start_of_the_text():
    data = {"rows": [{"n": n, "s": 'é"' * n, "e": [], "z": None} for n in range(9)]}
    for limit in range(0, 600, 7):
        whole = wire.dumps(data)[:limit].decode(errors="ignore")
        assert shaping.excerpt({"structuredContent": data}, limit) == whole
        assert shaping.excerpt(data, limit) == whole
    assert shaping.excerpt({"content": [text("a\ud83d"), text("b" * 99)]}, 5) == "a?\nbb"


def test_an_excerpt_reads_no_further_than_it_must():
    assert shaping.excerpt({"structuredContent": ["x" * 50, object()]}, 4) == '["xx'
