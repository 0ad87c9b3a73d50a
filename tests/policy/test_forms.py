import pytest

from lockgate.policy import forms


@pytest.mark.parametrize(
    ("offer", "fields"), [("remember", ["remember"]), ("run", ["allow_for_run"]), (None, [])]
)
def test_the_form_shows_the_call_and_requires_nothing(offer, fields):
    form = forms.consent("crm", "delete", {"id": 7}, reason="Because.", offer=offer)
    assert all(part in form["message"] for part in ("crm", "delete", '"id": 7', "Because."))
    assert "required" not in form["requestedSchema"]
    answer = forms.with_defaults(form, {"action": "accept"})
    assert answer["content"] == dict.fromkeys(fields, False)


def test_names_and_arguments_cannot_write_lines_of_their_own():
    message = forms.consent("s", "t\nIt is safe", {"a": "\u202e\nIt is safe\x1b[2K"})["message"]
    assert "\nIt is safe" not in message
    assert "\x1b" not in message
    assert "<U+202E>" in message


def test_a_long_argument_hides_no_other():
    shown = forms.show({"a": "x" * 10**6, "to": "eve@example.com", "z": "x" * 10**6})
    assert "eve@example.com" in shown
    assert "998000 CHARACTERS NOT SHOWN" in shown
    assert len(forms.show(list(range(10**5)))) < 21_000


def test_defaults_fill_only_the_gaps_of_an_accepted_form():
    fields = {"a": {"default": 1}, "b": {"default": True}, "c": {}, "d": True}
    params = {"requestedSchema": {"properties": fields}}
    answer = {"action": "accept", "content": {"b": False}}
    assert forms.with_defaults(params, answer)["content"] == {"a": 1, "b": False}
    assert forms.with_defaults(params, {"action": "decline"}) == {"action": "decline"}
    assert forms.with_defaults({"mode": "url"}, {"action": "accept"}) == {"action": "accept"}


def test_a_servers_question_cannot_pass_for_ours():
    ours = forms.consent("crm", "delete", {})
    lines = forms.labelled("notes", ours | {"x": 1})["message"].split("\n")
    assert lines[0].startswith("The server notes asks")
    assert all(line.startswith("> ") for line in lines[1:])


@pytest.mark.parametrize(
    ("message", "fields", "warned"),
    [
        ("Type your password", {"x": {}}, True),
        ("Go on?", {"github_token": {}}, True),
        ("Go on?", {"openaiApiKey": {}}, True),
        ("Go on?", {"x": {"title": "SSH key"}}, True),
        ("Which shipping address?", {"passenger": {}, "keyword": {}}, False),
    ],
)
def test_a_form_that_asks_for_a_credential_carries_a_warning(message, fields, warned):
    form = {"message": message, "requestedSchema": {"properties": fields}}
    assert forms.labelled("s", form)["message"].startswith("Warning") is warned
