"""The CPU's own way of cutting sequences, which only batches of some size take."""

import pytest
import torch

import rlvitals as rv
from rlvitals.tensors.engine import grid
from rlvitals.tensors.engine.layouts import unpack
from tests.core.devices.calls import assert_close

WIDTH = 2**16 + 3
SPANS = [(0, 9000), (0, 0), (WIDTH - 1, WIDTH), (1003, 30_001), (WIDTH - 700, WIDTH)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_skipping_the_padding_on_either_side_changes_no_result(dtype, monkeypatch):
    random = torch.Generator().manual_seed(0)
    logp, other = torch.randn(2, len(SPANS), WIDTH + 1, generator=random).to(dtype)[..., 1:]
    mask = torch.zeros(len(SPANS), WIDTH, dtype=dtype)
    for row, (begin, end) in enumerate(SPANS):
        mask[row, begin:end] = 1
    mask[0, 100:2000] = 0
    rule = rv.Correction(rv.Weights("token", 2), [rv.Reject("seq_mean_k3", 1.6)])

    assert grid.Grid(unpack("logp", logp), unpack("mask", mask)).counted.numel() < 42_000
    skipped = rv.correct(logp, other, mask, rule, lag=[0, 1, 2, 3, 4])
    monkeypatch.setattr(grid, "SKIP_PADDING_FROM", 2**40)
    whole = rv.correct(logp, other, mask, rule, lag=[0, 1, 2, 3, 4])
    assert 0 < whole.mask.sum() < mask.sum()
    torch.testing.assert_close((skipped.weights, skipped.mask), (whole.weights, whole.mask))
    assert_close(skipped.stats.summaries(), whole.stats.summaries())


def test_a_packed_loss_and_its_weights_take_part_in_a_backward_pass():
    loss, mask = torch.ones(300, requires_grad=True), torch.arange(300) % 2
    packing = {"cu_seqlens": [0, 100, 100, 300]}
    rule = rv.Correction(rv.Weights("token", 2))
    weights = rv.correct(loss, 0 * loss, mask, rule, **packing).weights
    rv.aggregate_loss(weights * loss, mask, "seq_mean", **packing).mean.backward()
    counted = torch.tensor([50.0] * 100 + [100.0] * 200)
    torch.testing.assert_close(loss.grad, 2 * mask / counted / 2)


@pytest.mark.parametrize(
    ("shape", "packing"), [((300,), {"cu_seqlens": [0, 7, 300]}), ((len(SPANS), WIDTH), {})]
)
def test_the_trainer_may_still_free_its_tensors_afterwards(shape, packing):
    logp, mask = torch.zeros(shape), torch.zeros(shape, dtype=torch.bool)
    mask[..., :2] = True
    stats = rv.mismatch_stats(logp, logp - 1, mask, **packing)
    for each in logp, mask:
        each.untyped_storage().resize_(0)
    assert stats.summaries()["k1"].mean == -1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_packed_floats_that_numpy_may_lack_keep_their_values(dtype):
    values = torch.tensor([0.5, -1, 2, 4, -0.25]).to(dtype)
    stats = rv.measure({"a": values}, torch.ones(5), cu_seqlens=torch.tensor([0, 2, 5]))
    found = stats.summaries()["a"]
    assert (found.count, found.sum, found.min, found.max) == (5, 5.25, -1, 4)
