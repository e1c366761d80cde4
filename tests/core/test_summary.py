import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlvitals.summary import UNLABELLED, Summary, labelled, merge, split

numbers = st.integers(-(10**6), 10**6).map(lambda n: n / 8) | st.sampled_from([math.nan, math.inf])
labels = st.dictionaries(st.sampled_from(["env", "update"]), st.sampled_from(["a", "b"]))
batches = st.tuples(st.lists(numbers, max_size=5), labels)


def of(values, labels=None):
    good = [value for value in values if math.isfinite(value)]
    summary = Summary(nonfinite=len(values) - len(good))
    if good:
        m2 = statistics.pvariance(good) * len(good)
        summary = Summary(len(good), sum(good), m2, min(good), max(good), summary.nonfinite)
    return labelled(summary, labels) if labels else summary


def fields(summary):
    names = ("count", "sum", "variance", "min", "max", "nonfinite", "mean_of_means")
    values = [getattr(summary, name) for name in names]
    return [math.inf if value is None else value for value in values]  # `approx` needs numbers.


def everything(summary):
    """The fields of the whole and of every part that holds an observation."""
    parts = {"whole": summary}
    for label in ("env", "update"):
        parts |= {(label, value): part for value, part in split(summary, label).items()}
    return {
        (key, index): field
        for key, part in parts.items()
        if part.count or part.nonfinite
        for index, field in enumerate(fields(part))
    }


def test_means_are_weighted_by_their_counts():
    pooled = of([1] * 4) + of([3] * 2)
    assert pooled.mean == pytest.approx(5 / 3)
    assert pooled.mean_of_means == 2


@given(batches, batches, batches)
def test_merging_is_associative_and_commutative(a, b, c):
    a, b, c = of(*a), of(*b), of(*c)
    expected = pytest.approx(everything((a + b) + c), rel=1e-9, abs=1e-9)
    for other in (a + (b + c), (b + a) + c, (c + a) + b, merge([c, b, a])):
        assert everything(other) == expected


@given(st.lists(batches, min_size=1, max_size=6))
def test_the_whole_and_each_breakdown_equal_one_pass_over_their_values(parts):
    pooled = merge([of(*part) for part in parts])
    whole = of([value for values, _ in parts for value in values])
    assert fields(pooled)[:-1] == pytest.approx(fields(whole)[:-1], rel=1e-9, abs=1e-9)
    means = [mean for values, _ in parts if (mean := of(values).mean) is not None]
    assert pooled.mean_of_means == (pytest.approx(statistics.mean(means)) if means else None)
    for env in ("a", "b", UNLABELLED):
        mine = [v for values, by in parts if by.get("env", UNLABELLED) == env for v in values]
        part = split(pooled, "env").get(env, Summary())
        assert fields(part)[:-1] == pytest.approx(fields(of(mine))[:-1], rel=1e-9, abs=1e-9)


def test_an_empty_part_adds_only_its_nonfinite():
    assert Summary().mean is None
    assert fields(of([1, 3]) + Summary(nonfinite=2)) == [2, 4, 1, 1, 3, 2, 2]


def test_what_one_part_left_out_is_unknown_in_the_merge():
    pooled = of([1, 3]) + Summary(count=2, sum=8, max=5)
    assert (pooled.mean, pooled.variance, pooled.min, pooled.max) == (3, None, None, 5)
