import re

from hypothesis import example, given
from hypothesis import strategies as st

from lockgate.protocol import wire
from lockgate.protocol.framing import Event, Events, Lines, Oversize, event
from tests.protocol.strategies import cuts, pieces, seeded, soup, values

streams = soup(
    *(b"data:", b"data: x\n", b"data", b"event: e\n", b"id: 7\n", b"id:", b"retry: 5\n", b":"),
    *(b"\n", b"\n\n", b"\r", b"\r\n", b" ", b"\0", b"\xef\xbb\xbf"),
)


def fed(parser, chunks):
    return [item for chunk in chunks for item in parser.feed(chunk)]


def interpreted(stream):
    """The HTML standard's steps, on a whole stream at once."""
    events, data, kind, id, last_id, retry = [], [], b"", "", "", None
    for line in re.split(rb"\r\n|\r|\n", stream.removeprefix(b"\xef\xbb\xbf"))[:-1]:
        name, value = re.fullmatch(rb"([^:]*):? ?(.*)", line, re.DOTALL).groups()
        if not line:
            events += [Event(kind or b"message", b"\n".join(data))] if data else []
            data, kind, last_id = [], b"", id
        elif name == b"data":
            data.append(value)
        elif name == b"event":
            kind = value
        elif name == b"id" and b"\0" not in value:
            id = value.decode(errors="replace")
        elif name == b"retry" and re.fullmatch(rb"[0-9]+", value):
            retry = int(value)
    return events, last_id, retry


@seeded
@given(soup(b"\n", b"\r\n", b"abc", b"0123456789"), cuts, st.integers(1, 20))
def test_lines_do_not_depend_on_the_cuts_and_only_long_ones_are_dropped(data, positions, cap):
    lines = Lines(cap)
    found = [None if isinstance(x, Oversize) else x for x in fed(lines, pieces(data, positions))]
    *whole, rest = data.split(b"\n")
    expected = [line if len(line) <= cap else None for line in whole]
    assert found == expected + [None] * (len(rest) > cap)
    assert lines.end() == (rest if len(rest) <= cap else b"")


@seeded
@given(st.integers(11, 900), cuts)
def test_both_ends_and_the_size_of_a_dropped_line_are_told_once(size, positions):
    line, ended = bytes(range(11, 256)) * 4, []
    line = line[:size]
    first, after = fed(Lines(10, ended.append), pieces(line + b"\nnext\n", positions))
    [whole] = ended or [first]
    assert (whole.size, whole.tail, after) == (size, line[-256:], b"next")
    assert line.startswith(whole.head) and len(whole.head) > 10


@seeded
@given(streams, cuts)
@example(b"\xef\xbb\xbfdata: a\r\n\r\n", [1, 2, 11, 13])
@example(b"data:  a\rdata\r\rid: 1\n", [])
def test_events_follow_the_html_standard_however_they_are_cut(stream, positions):
    events = Events(10_000)
    found = fed(events, pieces(stream, positions))
    assert (found, events.last_id, events.retry_ms) == interpreted(stream)


@seeded
@given(st.lists(st.lists(st.integers(0, 400), min_size=1, max_size=3), max_size=4), cuts)
def test_an_event_past_the_cap_is_reported_once_and_spares_the_next(sizes, positions):
    sent = [[b"x" * size for size in each] for each in sizes]
    stream = b"".join(b"".join(b"data: %s\n" % line for line in each) + b"\n" for each in sent)
    found = fed(Events(100), pieces(stream, [position * 7 for position in positions]))
    expected = [data if len(data) <= 100 else None for data in map(b"\n".join, sent)]
    assert [item.data if isinstance(item, Event) else None for item in found] == expected


@seeded
@given(st.lists(values, max_size=3), cuts)
def test_any_message_survives_both_framings(messages, positions):
    bodies = list(map(wire.dumps, messages))
    as_lines = b"".join(body + b"\n" for body in bodies)
    assert fed(Lines(10**6), pieces(as_lines, positions)) == bodies
    found = fed(Events(10**6), pieces(b"".join(map(event, bodies)), positions))
    assert [item.data for item in found] == bodies
