"""A label lands on the sequences that it was given for, or the call says why it can't."""

import tracemalloc

import pytest
import torch

import rlvitals as rv
from rlvitals.stats import nbytes

TASKS = {"task": ["math", "code"]}
ONES = torch.ones(2, 3)
CALLS = {
    "mismatch_stats": lambda: rv.mismatch_stats(ONES, ONES, ONES),
    "rejection_stats": lambda: rv.rejection_stats(ONES, ONES),
    "policy_stats": lambda: rv.policy_stats(ONES, ONES, ONES, entropy=ONES, ref_logp=ONES),
    "value_stats": lambda: rv.value_stats(ONES, ONES, ONES, ONES),
    "correct": lambda: rv.correct(ONES, ONES, ONES, rv.Correction()).stats,
    "group_advantages": lambda: rv.group_advantages([0, 1], [0, 0]).stats,
    "loss": lambda: rv.measure({"loss": ONES}, ONES),
    "length": lambda: rv.measure({"length": [3, 3]}),
}


def sums(stats, metric, label="task"):
    return {value: part.sum for value, part in stats.summaries()[metric].by[label].items()}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("labels", [{"slices": TASKS}, {"ids": torch.tensor([7, 8])}])
def test_a_sum_of_micro_batches_takes_no_label_per_sequence(name, labels):
    with pytest.raises(ValueError, match=f"{name}.*Label first"):
        (CALLS[name]() + CALLS[name]()).label(**labels)


def test_different_calls_on_one_micro_batch_are_labelled_together():
    stats = sum(call() for call in CALLS.values()).label(TASKS)
    assert all(set(s.by["task"]) == {"math", "code"} for s in stats.summaries().values() if s.by)
    assert sums(stats, "loss") == sums(stats, "length") == {"math": 3, "code": 3}


@pytest.mark.parametrize("version", [4, "4", torch.tensor(4)])
def test_one_label_for_all_fits_any_sum(version):
    stats = CALLS["loss"]() + CALLS["loss"]() + rv.measure({"loss": 0.5})
    assert sums(stats.label({"version": version}), "loss", "version") == {"4": 12.5}


@pytest.mark.parametrize(
    "value",
    [
        [3, 7],
        torch.tensor([[3.0], [7]]),
        torch.tensor([[1.0, 2], [3, 4]]),
        torch.tensor([[[1.0], [2]], [[3], [4]]]),
        [torch.ones(3), torch.ones(7)],
        [[1] * 3 + [0] * 5000, [7]],
    ],
)
def test_without_a_mask_the_first_dimension_is_sliced(value):
    assert sums(rv.measure({"v": value}).label(TASKS), "v") == {"math": 3, "code": 7}


@pytest.mark.parametrize("value", [torch.ones(5), torch.ones(3, 2), torch.ones(100_000)])
def test_without_a_mask_labels_that_do_not_fit_are_refused(value):
    with pytest.raises(ValueError, match="first dimension"):
        rv.measure({"v": value}).label(TASKS)


def test_a_single_number_belongs_to_no_sequence():
    number = rv.measure({"lr": 0.5})
    with pytest.raises(ValueError, match="single number"):
        number.label(TASKS)
    assert (number + CALLS["loss"]()).label(TASKS).summaries()["lr"] == number.summaries()["lr"]


@pytest.mark.parametrize(
    "call", [rv.mismatch_stats, lambda *a: rv.correct(*a, rv.Correction()).stats]
)
def test_k3_is_split_by_response_length(call):
    mask = torch.arange(64) < torch.tensor([[20], [31], [64]])
    logp = (torch.arange(64) >= 40).float().expand(3, 64).clone()
    logp[2, 0] = torch.nan  # It still counts towards the length.
    parts = call(logp, torch.zeros(3, 64), mask).summaries()["k3"].by["response_length"]
    assert {name: part.count for name, part in parts.items()} == {"16-31": 51, "64-127": 63}
    assert parts["16-31"].sum == 0
    assert parts["64-127"].sum == pytest.approx(24 * (torch.e - 2))


def test_a_k3_of_the_users_own_is_not_split_by_length():
    assert rv.measure({"k3": [0.1, 0.2]}).summaries()["k3"].by is None


@pytest.mark.parametrize(("labels", "length"), [(1, 8), (5, 8), (1, 5000)])
def test_labels_count_towards_the_queue_s_limit_at_their_size(labels, length):
    ones = torch.ones(64, 3)
    stats = rv.mismatch_stats(ones, ones, ones) + rv.policy_stats(ones, ones, ones)

    def labelled():
        texts = {f"label{i}": [str(n).zfill(length) for n in range(64)] for i in range(labels)}
        return stats.label(texts, ids=list(range(1000, 1064)))

    labelled()  # Whatever a first call caches is not kept by the statistics.
    tracemalloc.start()
    kept = [labelled() for _ in range(20)]
    allocated = tracemalloc.get_traced_memory()[0] / len(kept)
    tracemalloc.stop()
    assert nbytes(kept[0]) - nbytes(stats) == pytest.approx(allocated, rel=0.15)
