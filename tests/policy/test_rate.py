import pytest

from lockgate.policy.rate import Limiter

NOW = 1_800_000_000.1


def test_a_burst_then_the_steady_rate():
    limiter, limits = Limiter(), [("an", "7/minute")]
    assert [limiter.take(limits, NOW) for _ in range(7)] == [0] * 7
    wait = limiter.take(limits, NOW)
    assert wait == pytest.approx(60 / 7)
    assert limiter.take([("bo", "7/minute")], NOW) == 0
    assert limiter.take(limits, NOW + wait) == 0
    assert limiter.take(limits, NOW + wait) > 0


def test_a_refusal_takes_from_no_bucket():
    limiter, wide, narrow = Limiter(), ("caller", "2/hour"), ("tool", "1/hour")
    assert limiter.take([wide, narrow], NOW) == 0
    assert limiter.take([wide, narrow], NOW) == pytest.approx(3600)
    assert limiter.take([wide], NOW) == 0


def test_full_buckets_are_forgotten_and_spent_ones_are_not():
    limiter = Limiter()
    limiter.take([("spent", "1/day")], NOW)
    for second in range(5000):
        limiter.take([(str(second), "1/second")], NOW + second)
    assert len(limiter._buckets) < 1100
    assert limiter.take([("spent", "1/day")], NOW + 5000) > 0
