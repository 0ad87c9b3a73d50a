import json
from urllib.parse import quote

from lockgate.policy.masking import MASK, Masker

SECRET = 'p@ss "wörd"/1'


def test_a_secret_is_masked_as_text_json_and_urls_spell_it():
    for spelling in (SECRET, json.dumps(SECRET)[1:-1], quote(SECRET, safe="")):
        assert Masker([SECRET]).text(f"<{spelling}>") == f"<{MASK}>"


def test_a_secret_that_contains_another_goes_whole():
    assert Masker(["abcdef", "abcdef-and-more"]).text("abcdef-and-more") == MASK


def test_values_and_keys_are_masked_in_a_copy():
    value = {"a": [1, None, {SECRET: f"x{SECRET}"}]}
    assert Masker([SECRET]).value(value) == {"a": [1, None, {MASK: f"x{MASK}"}]}
    assert SECRET in value["a"][2]


def test_a_clean_value_is_not_copied_and_weak_secrets_do_not_wreck_it():
    result = {"resultType": "complete", "content": [{"type": "text", "text": "1 true"}]}
    assert Masker([SECRET, "", "1", "true", "content", "complete"]).value(result) is result


def test_arguments_are_masked_by_name_and_by_value():
    arguments = {
        "password": 1234,
        "rows": [{"privateKey": {"n": 1}, "Home_SSN": "x", "diagnosis": "y", "note": SECRET}],
        "maxTokens": 5,
        "author": "an",
        "keyboard": "us",
    }
    assert Masker([SECRET], ["*_ssn"]).arguments(arguments, ("diagnosis",)) == arguments | {
        "password": MASK,
        "rows": [dict.fromkeys(arguments["rows"][0], MASK)],
    }
