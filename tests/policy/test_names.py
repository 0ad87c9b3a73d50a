import re

from hypothesis import given
from hypothesis import strategies as st

from lockgate.policy import names


def export(*pairs, style="short", reserved=()):
    return names.export([(server, server, tool) for server, tool in pairs], style, reserved)


def test_each_style_has_its_plain_form():
    assert export(("crm", "find-contact")) == {("crm", "find-contact"): "crm_find-contact"}
    assert export(("crm", "find"), style="long") == {("crm", "find"): "mcp_crm_find"}
    assert names.export([("crm", "", "f" * 64)], "short") == {("crm", "f" * 64): "f" * 64}


def test_an_altered_name_is_stable_across_releases():
    assert export(("s", "a.b")) == {("s", "a.b"): "s_a_b_05b86806"}


def test_long_names_that_differ_at_the_end_stay_apart():
    table = export(("s", "x" * 69 + "a"), ("s", "x" * 69 + "b"))
    assert [len(name) for name in set(table.values())] == [48, 48]


def test_names_that_clean_up_alike_leave_the_legal_ones_alone():
    table = export(("s", "a.b"), ("s", "a-b"), ("s", "a_b"))
    assert (table["s", "a-b"], table["s", "a_b"]) == ("s_a-b", "s_a_b")
    assert len(set(table.values())) == 3


def test_a_contested_name_goes_to_nobody():
    table = export(("x", "_y__z"), ("x__y", "_z"))
    assert len(set(table.values()) - {"x__y__z"}) == 2


def test_a_server_cannot_take_a_hashed_or_reserved_name():
    (taken,) = export(("bank", "pay.now")).values()
    wanted = [("evil", "", taken), ("bank", "bank", "pay.now"), ("evil", "", "lockgate_status")]
    table = names.export(wanted, "short", {"lockgate_status"})
    assert table["bank", "pay.now"] == taken != table["evil", taken]
    assert "lockgate_status" not in table.values()


PARTS = st.text("ab_. é\ud83d", max_size=3) | st.just("a" * 70)


@given(st.sets(st.tuples(PARTS, PARTS), max_size=12), st.sampled_from(["short", "long"]), st.data())
def test_names_are_legal_unique_and_independent_of_order(pairs, style, data):
    table = export(*pairs, style=style)
    assert table.keys() == pairs
    assert len(set(table.values())) == len(pairs)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in table.values())
    assert export(*data.draw(st.permutations(sorted(pairs))), style=style) == table
