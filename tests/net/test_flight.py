"""The bound on bytes in flight."""

import asyncio
import contextlib
import gc
import threading

import pytest

from lockgate.config.limits import MIB, SMALL_MESSAGE_BYTES, Limits
from lockgate.net.flight import BODY, Flight, NoRoom, Share, current


@pytest.fixture
def flight():
    return Flight(Limits(bytes_in_flight=8 * MIB, bytes_wait_seconds=0.05))


async def fill(stack, flight, user, message="result"):
    """How many messages of 1 MiB this user gets room for."""
    for count in range(100):
        try:
            await stack.enter_context(Share(flight, user)).hold(message, MIB)
        except NoRoom:
            return count
    raise AssertionError("there is no bound")


async def test_one_user_leaves_room_for_others_and_small_messages_never_wait(flight):
    with contextlib.ExitStack() as stack:
        assert [await fill(stack, flight, user) for user in "abc"] == [5, 5, 0]
        await stack.enter_context(Share(flight, "a")).hold("result", SMALL_MESSAGE_BYTES)
    assert flight.total == 0


@pytest.mark.parametrize("message", [BODY, "result"])
async def test_a_user_who_holds_more_than_the_whole_bound_leaves_half_of_it(flight, message):
    with contextlib.ExitStack() as stack:
        greedy = stack.enter_context(Share(flight, "a"))
        await greedy.hold(BODY, 20 * MIB)
        await greedy.hold("result", 20 * MIB)
        assert [await fill(stack, flight, user, message) for user in "abc"] == [0, 5, 0]
    assert flight.total == 0


async def test_a_user_who_does_not_read_is_in_the_way_only_once(monkeypatch):
    monkeypatch.setattr("lockgate.net.flight._IN_THE_WAY_SECONDS", 0.05)
    flight = Flight(Limits(bytes_in_flight=MIB))

    async def arrive(*, in_the_way):
        with Share(flight, "a") as share:
            await share.hold("result", MIB, lambda: in_the_way)

    with Share(flight, "a") as unread:
        await unread.hold("result", MIB)
        alone = asyncio.create_task(arrive(in_the_way=False))
        with pytest.raises(NoRoom):
            await arrive(in_the_way=True)
        later = asyncio.create_task(arrive(in_the_way=True))
        await asyncio.sleep(0)
        assert type(later.exception()) is NoRoom
    await alone


async def test_requests_that_fill_the_room_cannot_keep_their_own_results_out(flight):
    with contextlib.ExitStack() as stack:
        await fill(stack, flight, "a", BODY)
        await fill(stack, flight, "b", BODY)
        await stack.enter_context(Share(flight, "a")).hold("result", 20 * MIB)


async def test_messages_that_arrive_in_pieces_all_finish_within_the_bound():
    flight, totals = Flight(Limits(bytes_in_flight=8 * MIB)), []

    async def arrive(user):
        with Share(flight, user) as share:
            for size in range(1, 11):
                await share.hold("result", size * MIB)
                totals.append(flight.total)
                await asyncio.sleep(0)

    await asyncio.gather(*(arrive(str(number % 3)) for number in range(30)))
    assert max(totals) <= (8 + 2 * 10) * MIB and flight.total == 0


async def test_a_batch_cannot_pass_the_bound_without_end(flight):
    with Share(flight, "a") as share, pytest.raises(NoRoom):
        for call in range(10):
            await share.hold(call, MIB)


async def test_a_cancelled_wait_and_a_task_that_outlives_its_request_hold_nothing():
    flight = Flight(Limits(bytes_in_flight=MIB))
    with Share(flight, "a") as first:
        await first.hold("result", 2 * MIB)
        with Share(flight, "a") as second:
            waits = [asyncio.create_task(second.hold(it, MIB)) for it in (1, 2)]
            await asyncio.sleep(0)
            waits[0].cancel()
    await asyncio.gather(*waits, return_exceptions=True)
    await second.hold(3, MIB)
    assert flight.total == 0


async def test_large_work_leaves_the_event_loop_and_users_take_turns(flight):
    done = []
    with Share(flight, "a") as heavy, Share(flight, "b") as other:
        assert await heavy.work(threading.current_thread) is threading.current_thread()
        for share in (heavy, other):
            await share.hold("result", MIB)
        assert await heavy.work(threading.current_thread) is not threading.current_thread()
        assert await other.work(current) is other
        await asyncio.gather(*(it.work(done.append, it.user) for it in (heavy,) * 3 + (other,)))
    assert done == ["a", "b", "a", "a"]


async def test_the_cycle_collector_waits_for_large_work_even_if_that_fails():
    room = Flight(Limits())
    assert await room.work("an", gc.isenabled) is False
    with pytest.raises(ValueError, match="invalid literal"):
        await room.work("an", int, "x")
    assert gc.isenabled()
