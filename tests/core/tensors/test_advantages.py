"""Group advantages, and the ids that form the groups."""

import math
import statistics

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlvitals as rv
from tests.core.tensors.reference import NAN, assert_summarises
from tests.support.needs import shared_json

ESTIMATORS = ("grpo", "dr_grpo", "rloo")
ROLLOUT = st.tuples(
    st.sampled_from([0.1, 0.1, 0.7, 1, -3, 1e6, NAN, math.inf]),
    st.sampled_from([-3, 10**12, 0]),
    st.sampled_from([True, True, True, False]),
)


def plain(reward, peers, estimator):
    if estimator == "rloo":
        return reward - (math.fsum(peers) - reward) / (len(peers) - 1)
    spread = statistics.stdev(peers) + 1e-6 if estimator == "grpo" else 1
    return (reward - statistics.fmean(peers)) / spread


@given(st.lists(ROLLOUT, max_size=14), st.sampled_from(ESTIMATORS), st.integers(1, 3))
def test_against_plain_floats(device, rollouts, estimator, least):
    rewards, groups, valid = (
        torch.tensor([each[i] for each in rollouts], dtype=dtype, device=device)
        for i, dtype in enumerate([torch.float64, torch.int64, torch.bool])
    )
    got = rv.group_advantages(
        rewards, groups, valid=valid, estimator=estimator, min_group_size=least
    )
    sound, idle = [(r, g) for r, g, ok in rollouts if ok and math.isfinite(r)], []
    for row, (reward, group, ok) in enumerate(rollouts):
        peers = [r for r, g in sound if g == group]
        counts = ok and math.isfinite(reward) and len(peers) >= least
        idle.append(not counts or len(set(peers)) == 1)
        expected = 0 if idle[-1] else pytest.approx(plain(reward, peers, estimator), 1e-9, 1e-9)
        assert (got.advantages[row].item(), got.valid[row].item()) == (expected, counts)
    for each in (rewards, valid, got.valid, got.advantages):  # None of them backs the statistics.
        each.zero_()
    summaries, invalid = got.stats.summaries(), len(rollouts) - len(sound)
    assert_summarises(summaries["reward"], [r for r, _ in sound], 1e-9)
    assert_summarises(summaries["invalid_fraction"], [1] * invalid + [0] * len(sound), 1e-9)
    assert_summarises(summaries["zero_advantage_fraction"], list(map(float, idle)), 1e-9)


@pytest.mark.parametrize(
    "groups",
    [
        [10**12, -3, 10**12, -3],
        [10**30, 10**30 + 1] * 2,
        ["7", "07", "7", "07"],
        ["7", 7] * 2,
        np.array(["7", "07"] * 2),
        np.array([2**64 - 1, 2**64 - 2] * 2, dtype=np.uint64),
        torch.tensor([2**64 - 1, 2**64 - 2] * 2, dtype=torch.uint64),
        torch.tensor([[2**62], [2**62 + 1]] * 2),
        list(torch.tensor([4, 2, 4, 2])),
    ],
)
def test_any_ids_form_groups(groups):
    got = rv.group_advantages([1, 5, 0, 2], groups, estimator="dr_grpo")
    assert got.advantages.tolist() == [0.5, 1.5, -0.5, -1.5]


def test_a_lone_rollout_has_no_advantage_and_is_not_invalid():
    got = rv.group_advantages([3, 1, 0], ["a", "b", "b"], estimator="rloo")
    assert (got.advantages.tolist(), got.valid.tolist()) == ([0, 1, -1], [False, True, True])
    assert got.stats.summaries()["invalid_fraction"].mean == 0


def test_a_missing_reward_enters_no_baseline():
    got = rv.group_advantages([1, None, 0.5, NAN], [0] * 4, estimator="dr_grpo")
    summaries = got.stats.summaries()
    assert (got.advantages.tolist(), got.advantages.dtype) == ([0.25, 0, -0.25, 0], torch.float32)
    assert (summaries["reward"].mean, summaries["invalid_fraction"].mean) == (0.75, 0.5)


def test_reward_is_the_mean_of_the_few_valid_rollouts():
    rows = torch.arange(1280)
    rewards = torch.where(rows < 108, rows, 0)
    summaries = rv.group_advantages(rewards, rows // 8, valid=rows < 108).stats.summaries()
    assert (summaries["reward"].mean, summaries["reward"].count) == (107 / 2, 108)
    assert summaries["invalid_fraction"].mean == pytest.approx(0.916, abs=5e-4)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_equal_rewards_give_exactly_zero(estimator):
    got = rv.group_advantages([0.1] * 3, [0] * 3, estimator=estimator, eps=0)
    assert got.advantages.tolist() == [0] * 3


def test_the_real_batch():
    batch = shared_json("data/real_batch.json")
    got = rv.group_advantages(np.array(batch["reward"]), batch["group_id"], eps=1e-4)
    assert got.advantages.tolist() == pytest.approx(batch["advantage"], abs=1e-12)


def test_the_users_estimator_sees_only_what_counts():
    seen = []

    def declared(rewards, groups, metadata):
        seen.append((groups.tolist(), metadata["task"]))
        return rewards / metadata["length"]

    metadata = {"length": torch.tensor([1, 2, 1, 4]), "task": list("wxyz")}
    for estimator in (declared, lambda r, g, **more: declared(r, g, **more), lambda r, g: [3, 2]):
        got = rv.group_advantages(
            [9, 6, None, 8], list("abbb"), metadata=metadata, estimator=estimator
        )
        assert got.advantages.tolist() == [0, 3, 0, 2]
    rv.group_advantages([None, None], [0, 0], estimator=declared)
    assert seen == [([0, 0], ["x", "z"])] * 2


def test_labels_slice_the_rollouts():
    stats = rv.group_advantages([1, 0, None, 4], [0] * 4).stats.label({"task": list("aabb")})
    by_task = stats.summaries()["reward"].by["task"]
    assert {task: each.mean for task, each in by_task.items()} == {"a": 0.5, "b": 4}


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_no_value_is_read_and_no_graph_is_kept(estimator):
    rewards = torch.ones(3, device="meta", requires_grad=True)
    got = rv.group_advantages(rewards, rewards.long(), valid=[1, 1, 0], estimator=estimator)
    assert got.advantages.is_meta
    assert not got.advantages.requires_grad


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ({"rewards": torch.ones(2, 3)}, "one number per rollout"),
        ({"groups": [0]}, "2 sequences"),
        ({"groups": "ab"}, "not a list"),
        ({"groups": [0, None]}, "integer or a string"),
        ({"groups": torch.ones(2)}, "integer or a string"),
        ({"valid": [1]}, "each of 2 rollouts"),
        ({"metadata": {"length": [1]}}, "one value per rollout"),
        ({"estimator": "gae"}, "one of grpo"),
        ({"estimator": lambda r, g: r[:1]}, "each of 2 rollouts"),
        ({"estimator": lambda r, g: r / 0}, "finite number"),
        ({"min_group_size": 0}, "from 1 up"),
        ({"eps": -1}, "from 0 up"),
    ],
)
def test_errors_name_the_cure(arguments, cure):
    with pytest.raises((TypeError, ValueError), match=cure):
        rv.group_advantages(**{"rewards": [1, 0], "groups": [0, 0]} | arguments)
