"""The turns of one episode are one rollout."""

import random
import statistics

import pytest
import torch

import rlvitals as rv
from tests.core.tensors.reference import assert_summarises
from tests.support.syncs import host_syncs

ESTIMATES = {
    "grpo": lambda r, group: (r - statistics.fmean(group)) / (statistics.stdev(group) + 1e-6),
    "dr_grpo": lambda r, group: r - statistics.fmean(group),
    "rloo": lambda r, group: r - (sum(group) - r) / (len(group) - 1),
}


def test_three_turns_count_once():
    scored = rv.group_advantages([1, 0, 0, 0], [0] * 4, episodes=list("abbb"), estimator="dr_grpo")
    assert scored.advantages.tolist() == [0.5, -0.5, -0.5, -0.5]
    reward = scored.stats.label({"turn": [0, 0, 1, 2]}).summaries()["reward"]
    assert (reward.count, reward.mean, reward.by["turn"].keys()) == (2, 0.5, {"0", "2"})


@pytest.mark.parametrize("estimator", ESTIMATES)
def test_shuffled_turns_get_their_episodes_advantage(device, estimator):
    rng = random.Random(0)
    # Episodes are numbered within their group. Group 0 has a single one, of several turns.
    rewards = {(g, e): rng.gauss(0, 1) for g in range(5) for e in range(g + 1)}
    failed = {(1, 0), (4, 2)}
    rows = [(key, turn) for key in rewards for turn in range(rng.randint(2, 4))]
    rng.shuffle(rows)
    scored = rv.group_advantages(
        torch.tensor([rewards[key] for key, _ in rows], dtype=torch.float64, device=device),
        [group for (group, _), _ in rows],
        episodes=torch.tensor([episode for (_, episode), _ in rows], device=device),
        valid=[key not in failed or turn > 0 for key, turn in rows],
        estimator=estimator,
    )

    good = {key: reward for key, reward in rewards.items() if key not in failed}
    expected = {}
    for key, reward in good.items():
        if len(group := [r for other, r in good.items() if other[0] == key[0]]) > 1:
            expected[key] = ESTIMATES[estimator](reward, group)
    assert scored.advantages.tolist() == pytest.approx([expected.get(k, 0) for k, _ in rows], 1e-9)
    assert scored.valid.tolist() == [key in expected for key, _ in rows]
    found = scored.stats.summaries()
    assert_summarises(found["reward"], list(good.values()), 1e-9)
    assert_summarises(found["invalid_fraction"], [float(key in failed) for key in rewards], 1e-9)
    assert_summarises(
        found["zero_advantage_fraction"], [float(k not in expected) for k in rewards], 1e-9
    )


def test_an_own_estimator_sees_each_episodes_last_row():
    scored = rv.group_advantages(
        [1, 0, 0],
        [0] * 3,
        episodes=[7, 8, 8],
        metadata={"length": [10, 20, 30]},
        estimator=lambda rewards, groups, metadata: metadata["length"],
    )
    assert scored.advantages.tolist() == [10, 30, 30]


def test_episodes_read_no_value():
    def score(device):
        rewards, ids = torch.ones(4, device=device), torch.arange(4, device=device) // 2
        return rv.group_advantages(rewards, 0 * ids, episodes=ids)

    assert score("meta").advantages.is_meta
    assert host_syncs(lambda: score("cpu")) == {}


def test_an_empty_batch_has_no_episodes():
    assert rv.group_advantages([], [], episodes=[]).stats.summaries()["reward"].mean is None


def test_bad_episodes_are_refused():
    with pytest.raises(ValueError, match=r"Rows 1 and 2 .* 0\.0 and 0\.5\. Give every row"):
        rv.group_advantages([1, 0, 0.5], [0] * 3, episodes=[0, 1, 1])
    with pytest.raises(ValueError, match=r"episodes has 2 ids .* its episode's id"):
        rv.group_advantages([1, 0, 0], [0] * 3, episodes=[0, 1])
