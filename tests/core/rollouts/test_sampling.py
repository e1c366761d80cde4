import random
from collections import Counter

import numpy as np
import pytest

from rlvitals import Rollouts
from rlvitals.rollouts.batch import HostBatch
from rlvitals.rollouts.sampling import StepSample, Turn, Turns


def micro_batches(count, size):
    """Response `i` has the `i`th lowest k3, and the groups of 8 span the micro-batches."""
    total = count * size
    for rows in np.arange(total).reshape(count, size):
        logp = np.full((size, 2), -9.0)
        sampler, groups = logp + rows[:, None] / total, rows % max(total // 8, 1)
        rewards = (rows + total // 2) % total
        yield HostBatch(Rollouts(logp, sampler, logp, rewards=rewards, groups=groups + 1000))


def chosen(batches, turn, seed=0):
    sample = StepSample(turn, random.Random(seed))
    for batch in batches:
        sample.add(batch)
    return [each.response for each in sample.take()]


@pytest.mark.parametrize("count", [1, 16])
def test_each_reason_finds_its_responses_across_micro_batches(count):
    responses = chosen(micro_batches(count, 128 // count), Turn(0, 1))

    def because(reason):
        return [each.index for each in responses if reason in each.reasons]

    assert because("worst_k3") == [124, 125, 126, 127]
    assert (because("best_reward"), because("worst_reward")) == ([62, 63], [64, 65])
    assert len(because("random")) == 16
    assert np.diff(because("group")).tolist() == [16] * 7
    numbering = {(each.index % 16, each.group) for each in responses}
    assert sorted(number for _, number in numbering) == list(range(len(numbering)))


def test_the_random_ones_are_uniform_over_the_step():
    batches = list(micro_batches(4, 16))
    samples = [chosen(batches, Turn(0, 1), seed) for seed in range(200)]
    counts = Counter(each.index for sample in samples for each in sample if each.is_random)
    # Each is chosen with probability 1/4: 50 times, with a standard deviation of 6.1.
    assert all(25 < counts[index] < 75 for index in range(64))


def test_a_small_batch_is_kept_whole_and_all_of_it_estimates():
    assert [each.is_random for each in chosen(micro_batches(3, 8), Turn(0, 1))] == [True] * 24


@pytest.mark.parametrize(("world_size", "size"), [(2, 64), (3, 64), (8, 64), (13, 64), (64, 2)])
@pytest.mark.parametrize("stride", [1, 10])
def test_ranks_take_turns_within_the_run_s_budget(world_size, size, stride):
    turns = [Turns(rank, world_size) for rank in range(world_size)]
    batches, heard = list(micro_batches(1, size)), set()
    for step in range(5, 5 + stride * (world_size // 4 + 2), stride):
        counts = [len(chosen(batches, each.at(step), step)) for each in turns]
        assert 24 <= sum(counts) <= 44
        heard.update(rank for rank, count in enumerate(counts) if count)
    assert len(heard) == world_size
