"""Which tokens each of a trainer's metrics covers, and that the metrics are the library's."""

import math

import pytest
import torch

import rlvitals as rv
from rlvitals.integrations.micro_batch import MicroBatch
from tests.core.devices.calls import assert_close


def test_weights_cover_all_tokens_and_the_update_only_the_kept_ones():
    old = torch.full((2, 3), -1.0)
    batch = MicroBatch(
        mask=torch.tensor([[1, 1, 0], [1, 1, 0]]),
        logp=old + torch.tensor([[0.2], [4.0]]),
        old_logp=old,
        rollout_logp=old,
        kept=torch.tensor([[1], [0]]),
        weights=torch.tensor([[1.0, 1.0, 9.0], [2.0, 4.0, 9.0]]),
        loss=torch.tensor([[3.0], [7.0]]),
    )
    summaries = batch.stats().summaries()
    expected = {
        "k3": (4, 0),
        "rejection_fraction": (4, 0.5),
        "effective_sample_size": (4, 8**2 / (4 * 22)),
        "approxkl": (2, 0.02),
        "policy_loss": (2, 3),
    }
    for name, (count, mean) in expected.items():
        assert (summaries[name].count, summaries[name].mean) == pytest.approx((count, mean), 1e-5)


@pytest.mark.parametrize("lengths", [None, [0, 11, 1, 228], [3] * 80])
@pytest.mark.parametrize(
    ("clipping", "left_out", "lag"),
    [
        ({"dual_clip": 1.5}, None, None),
        ({"level": "sequence"}, None, "per token"),
        ({}, "advantages", 2),
        ({}, "rollout_logp", None),
        ({}, "ref_logp", None),
    ],
)
def test_measuring_all_at_once_equals_the_calls_one_by_one(lengths, clipping, left_out, lag):
    names = ["logp", "old_logp", "ref_logp", "rollout_logp", "recomputed_logp", "entropy"]
    names += ["advantages", "weights", "loss"]
    random, shape = torch.Generator().manual_seed(0), (4, 60) if lengths is None else (240,)
    given = {name: torch.randn(shape, generator=random) for name in names}
    for each in given.values():
        for odd in torch.nan, 30, 0:
            each[torch.rand(shape, generator=random) < 0.03] = odd
    given["old_logp"], given[left_out] = given["old_logp"].bfloat16(), None
    given.pop(None, None)
    mask, kept, truncated = torch.rand(3, *shape, generator=random) < 0.8
    lag = (5 * torch.rand(shape, generator=random)).floor() if lag == "per token" else lag
    packing = {} if lengths is None else {"cu_seqlens": torch.tensor([0, *lengths]).cumsum(0)}
    slices = {"task": [row % 3 for row in range(len(lengths or mask))]}

    extras = {name: given[name] for name in ("advantages", "entropy", "ref_logp")}
    weights = {"is_weight": given["weights"], "zero_weight_fraction": given["weights"] == 0}
    expected = (
        rv.policy_stats(
            given["logp"], given["old_logp"], mask & kept, **extras, **clipping, **packing
        )
        + rv.rejection_stats(mask, kept, **packing)
        + rv.measure(weights | {"weight_truncated_fraction": truncated}, mask, **packing)
        + rv.measure({"policy_loss": given["loss"]}, mask & kept, **packing)
    )
    if left_out != "rollout_logp":
        pair = given["recomputed_logp"], given["rollout_logp"]
        expected += rv.mismatch_stats(*pair, mask, lag=lag, **packing)
    flags = {"mask": mask, "kept": kept, "weight_truncated": truncated}
    batch = MicroBatch(**given, **flags, **clipping, **packing, lag=lag, slices=slices)
    assert_close(batch.stats().summaries(), expected.label(slices).summaries())


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_its_metrics_pool_with_those_of_the_public_calls(level):
    logp, mask = torch.full((2, 3), -1.0), torch.ones(2, 3)
    logps = {"logp": logp, "old_logp": logp, "ref_logp": logp + 1}
    stats = MicroBatch(mask=mask, level=level, rollout_logp=logp - 1, **logps).stats()
    stats += MicroBatch(mask=mask, level=level, **logps).stats()
    stats += rv.mismatch_stats(logp, logp - 3, mask)
    stats += rv.policy_stats(logp, logp, mask, ref_logp=logp)
    summaries = stats.summaries()
    assert (summaries["k1"].count, summaries["k1"].mean) == (12, -2)
    assert summaries["ref_k3"].count == 18
    assert summaries["ref_k3"].sum == pytest.approx(12 * (math.e - 2))


def test_autocast_may_have_another_dtype_than_the_tensors():
    logp = torch.full((2, 3), -1.0, dtype=torch.float16)
    batch = MicroBatch(mask=torch.ones(2, 3), logp=logp, old_logp=logp, rollout_logp=logp - 1)
    with torch.autocast("cpu", torch.bfloat16):
        assert batch.stats().summaries()["k1"].mean == -1
