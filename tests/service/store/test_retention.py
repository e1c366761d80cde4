from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlvitals_service.store.attachments.retention import steps_to_keep, superseded_steps_to_keep

SIZES = st.dictionaries(st.integers(0, 300), st.integers(1, 50), max_size=60)


@given(SIZES, st.lists(st.integers(0, 300), max_size=5), st.integers(0, 2000))
def test_what_is_kept_fits_and_nothing_that_would_fit_is_dropped(sizes, alerts, budget):
    kept = steps_to_keep(sizes, alerts, budget)
    left = budget - sum(sizes[step] for step in kept)
    assert left >= 0
    assert all(size > left for step, size in sizes.items() if step not in kept)


@pytest.mark.parametrize("stride", [1, 10, 64])
def test_a_long_run_keeps_its_start_its_end_its_alerts_and_an_even_history(stride):
    steps = range(1, 10_000 * stride, stride)
    alert = steps[3333]
    kept = set()
    for step in steps:
        if len(kept) == 200:
            kept = steps_to_keep(dict.fromkeys(kept, 1), [alert] * (step > alert + 3), 180)
        kept.add(step)
    assert kept >= {*steps[:10], *steps[-50:]}
    assert kept >= {step for step in steps if abs(step - alert) <= 5}
    # Some 75 steps of history would be 133 apart if they were spread exactly.
    assert max(b - a for a, b in pairwise(sorted(kept))) <= 300 * stride


def test_many_alerts_each_keep_their_own_step_and_leave_room_for_the_rest():
    alerts = range(100, 1000, 50)
    kept = steps_to_keep(dict.fromkeys(range(2000), 1), alerts, 70)
    assert kept >= {*alerts, *range(5), *range(1985, 2000)}


def test_a_superseded_launch_keeps_only_what_is_around_its_alerts():
    sizes = dict.fromkeys(range(100), 1)
    assert superseded_steps_to_keep(sizes, [50], 1000) == set(range(45, 56))
    assert superseded_steps_to_keep(sizes, [50], 15) == {49, 50, 51}
