import pytest
from mcp import Client
from mcp.types import ElicitResult
from orders import cancel

YES = ElicitResult(action="accept", content={"confirm": True})


async def cancelling(database, number, answer, *, mode="auto", reason="Ordered twice"):
    """The result, and the questions that the user saw."""
    asked = []

    async def reply(_, params):
        asked.append(params.message)
        return answer() if callable(answer) else answer

    server = cancel.build(database.canceller)
    async with Client(server, mode=mode, elicitation_callback=reply) as client:
        return await client.call_tool("cancel_order", {"number": number, "reason": reason}), asked


def state(database, number):
    return database.run("SELECT status, cancel_reason FROM orders WHERE number = %s", number)[0]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_it_asks_once_and_a_repeat_changes_nothing(database, order, mode):
    result, asked = await cancelling(database, order, YES, mode=mode)
    assert result.structured_content["changed"] and len(asked) == 1 and order in asked[0]
    result, asked = await cancelling(database, order, YES, mode=mode, reason="Another reason")
    assert result.structured_content == {"number": order, "status": "cancelled", "changed": False}
    assert not asked and state(database, order) == ("cancelled", "Ordered twice")


@pytest.mark.parametrize(
    "answer",
    [ElicitResult(action="decline"), ElicitResult(action="accept", content={"confirm": False})],
)
async def test_without_a_yes_the_order_stands(database, order, answer):
    result, _ = await cancelling(database, order, answer)
    assert result.is_error and state(database, order) == ("paid", None)


async def test_a_shipped_order_is_refused_even_if_it_ships_during_the_question(database, order):
    def ship():
        database.run("UPDATE orders SET status = 'shipped' WHERE number = %s", order)
        return YES

    for questions in (1, 0):
        result, asked = await cancelling(database, order, ship, mode="legacy")
        assert result.is_error and "return" in result.content[0].text and len(asked) == questions
    assert state(database, order) == ("shipped", None)


@pytest.mark.parametrize("reason", ["no", "   ", "x" * 201, "a\0bc"])
async def test_the_reason_is_checked(on_sqlite, reason):
    result, asked = await cancelling(on_sqlite, "SO-000001", YES, reason=reason)
    assert result.is_error and not asked
