"""A training step's calls, for any device. `put` takes a tensor from the host to that device."""

from types import SimpleNamespace

import pytest
import torch

import rlvitals as rv
from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.integrations.trl.rewards import GatheredRewards

LENGTHS = [5, 1, 7, 3]
LAYOUTS = ("padded", "packed", "list", "padded, host mask", "packed, host mask")
"""With a host mask, the offsets, the group ids and the lags are on the host too."""
CRITERIA = ("token_k3", "seq_max_k3", "group_mean_k2", "veto")
CORRECTION = rv.Correction(
    rv.Weights("sequence", 2, normalize=True), [rv.Reject(each, 1.5) for each in CRITERIA]
)


def arguments(layout, put=lambda tensor: tensor, lengths=LENGTHS):
    random, count = torch.Generator().manual_seed(0), len(lengths)
    beside = (lambda tensor: tensor) if "host" in layout else put

    def arrange(flat, place):
        rows = flat.split(lengths)
        if layout == "list":
            return [place(row) for row in rows]
        return place(flat if "packed" in layout else torch.nn.utils.rnn.pad_sequence(rows, True))

    logp, other, mask = torch.rand(3, sum(lengths), generator=random)
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    return SimpleNamespace(
        logp=arrange(-logp, put),
        other=arrange(-other.bfloat16(), put),
        mask=arrange(mask < 0.9, beside),
        tokens=arrange((logp * 50).long(), put),
        scores=put(torch.randn(count, generator=random)),
        groups=beside(torch.arange(count) // 2),
        lag=beside(torch.arange(count) % 3),
        packing={"cu_seqlens": beside(offsets)} if "packed" in layout else {},
    )


def statistics(given):
    """Every call that gives statistics, with labels from the device, and every tensor returned."""
    logp, other, mask, scores = given.logp, given.other, given.mask, given.scores
    packing, groups = given.packing, given.groups
    corrected = rv.correct(logp, other, mask, CORRECTION, groups=groups, lag=given.lag, **packing)
    advantages = rv.group_advantages(scores, groups, valid=[True] * len(scores))
    labelled = (
        corrected.stats
        + advantages.stats
        + rv.policy_stats(logp, other, mask, advantages=scores, entropy=logp, **packing)
        + rv.value_stats(logp, other, 0.5, mask, **packing)
        + rv.measure({"token": logp, "sequence": scores, "one": scores[0], "n": 3}, mask, **packing)
    ).label({"group": groups, "won": scores > 0}, ids=groups + 10)
    stats = labelled + rv.mismatch_stats(logp, other, mask, lag=given.tokens, **packing)
    loss = rv.aggregate_loss(logp, mask, "prompt_mean", groups=groups, **packing)
    weights = corrected.weights
    tensors = torch.cat(weights) if isinstance(weights, list) else weights
    return stats, [tensors, advantages.advantages, loss.mean]


def integration_statistics(given):
    """What the hooks compute themselves. TRL keeps its rewards' weights on the host."""
    trainer = SimpleNamespace(reward_func_names=["a"], reward_weights=torch.tensor([2.0]))
    rewards = GatheredRewards(trainer, given.scores[:, None], slice(0, 4), 2)
    batch = MicroBatch(
        mask=given.mask,
        logp=given.logp,
        old_logp=given.other,
        rollout_logp=given.logp,
        lag=[0.0, 1.0, None, 2.0],
        kept=given.logp > -0.5,
        weights=given.logp.exp(),
        loss=given.logp,
        whole_sequences=False,
        **given.packing,
    )
    return batch.stats() + rewards.stats(given.scores, {"task": list("abab")})


def rollouts(given):
    return rv.Rollouts(
        given.logp,
        given.other,
        given.mask,
        tokens=given.tokens,
        lag=given.lag,
        rewards={"reward": given.scores, "mixed": [given.scores[0], 0.5, 2, None]},
        groups=given.groups,
        labels={"won": given.scores > 0},
        prompts=list(given.scores.abs().long()[:, None].expand(-1, 3)),
        **given.packing,
    )


def assert_close(summaries, expected):
    assert summaries.keys() == expected.keys()
    for name, wanted in expected.items():
        found = summaries[name]
        for field in ("count", "sum", "m2", "min", "max", "nonfinite"):
            value = getattr(wanted, field)
            near = None if value is None else pytest.approx(value, rel=1e-4, abs=1e-6)
            assert getattr(found, field) == near, (name, field)
        assert (found.by or {}).keys() == (wanted.by or {}).keys()
        for label, parts in (wanted.by or {}).items():
            assert_close(found.by[label], parts)


def contents(rollouts):
    """Everything in a `Rollouts`, in a form that can be compared."""
    return list(map(repr, rollouts.responses()))
