from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)

# JSON reads a high surrogate before a low one as one character, so only high ones stand alone.
texts = st.lists(
    st.text(max_size=5) | st.sampled_from(["\ud83d", "\n", "\r", '"', "\\", "{["]), max_size=4
).map("".join)
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)
cuts = st.lists(st.integers(0, 200), max_size=12)


def pieces(data, positions):
    edges = sorted({0, len(data), *(position % (len(data) + 1) for position in positions)})
    return [data[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


def soup(*words):
    """Bytes made of pieces that mean something to a parser, and some that do not."""
    return st.lists(st.sampled_from(words) | st.binary(max_size=3), max_size=30).map(b"".join)
