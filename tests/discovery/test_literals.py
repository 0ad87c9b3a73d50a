import pytest

from lockgate.discovery import literals
from lockgate.model.entry import Entry, OAuth


@pytest.mark.parametrize(
    "line",
    [
        "--token|S3cret!",
        "--api-key=S3cret",
        "-e|GITHUB_TOKEN=S3cret",
        "--header|Authorization: Bearer S3cret",
        "--header|X-API-Key:S3cret",
        "postgresql://me:S3cret@db/x",
        "--db=postgresql://me:S3cret@db/x",
        "DATABASE=postgresql://me:S3cret@db/x",
        "https://a.example/mcp?team=1&apiKey=S3cret",
        "ghp_S3cret0123456789abcdef",
        '--config|{"team": "blue", "apiKey": "S3cret"}',
        "Host=db;User Id=me;Password=S3cret;Port=1",
    ],
)
def test_a_secret_argument_moves_and_comes_back(line):
    entry, kept = Entry(command="x", args=tuple(line.split("|"))), {}

    def keep(hint, value):
        kept[hint] = value
        return f"${{secret:{hint}}}"

    moved = literals.extract(entry, keep)
    assert "S3cret" not in repr(moved)
    assert literals.restore(moved, kept) == entry


@pytest.mark.parametrize(
    "line",
    [
        "--token|${TOKEN}",
        "--token-file|key.txt",
        "--max-tokens=5",
        "--no-auth|--port|80",
        "-c|TOKEN=x; run something",
        "-c|TOKEN=x;run",
        "-c|A=1;TOKEN=x run",
        '-c|{"token": "x; run"}',
        "-c|run://a:x;run;@b",
        "-c|run?key=;run",
        "@acme/secret-server@1.0.0",
    ],
)
def test_nothing_else_is_hidden_from_approval(line):
    entry = Entry(command="x", args=tuple(line.split("|")))
    assert literals.masked(entry) == entry


def test_a_secret_in_a_variable_that_holds_json():
    entry = Entry(command="x", env={"HEADERS": '{"Authorization": "Bearer S3cret", "V": "1"}'})
    assert literals.masked(entry).env == {"HEADERS": '{"Authorization": "Bearer ***", "V": "1"}'}


def test_the_other_places():
    headers = {"Authorization": "Bearer S3cret", "Team": "blue", "X-Key": ""}
    entry = Entry(url="https://a/?token=S3cret", headers=headers, oauth=OAuth(client_secret="S3"))
    assert literals.masked(entry) == Entry(
        url="https://a/?token=***",
        headers=headers | {"Authorization": "Bearer ***"},
        oauth=OAuth(client_secret="***"),
    )
