"""Which tokens each of a trainer's metrics covers."""

import pytest
import torch

from rlvitals.integrations.micro_batch import MicroBatch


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
