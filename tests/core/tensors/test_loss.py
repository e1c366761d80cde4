"""Loss aggregation: by hand, and against plain floats over every layout and split."""

import math
import random
import socket

import numpy as np
import pytest
import torch

import rlvitals as rv
from tests.core.tensors.reference import LAYOUTS, NAN, arrange, options

MODES = ("token_mean", "seq_mean", "prompt_mean", "constant")
DIVISOR = 7.0


def rule(mode):
    return {"mode": mode} | ({"divisor": DIVISOR} if mode == "constant" else {})


def attach(layout, rows):
    """Put 1-D tensors into a layout without leaving their graph."""
    if layout == "padded":
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=NAN)
    if layout == "jagged":
        return torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    return torch.cat(rows) if layout == "packed" else rows


def shares(mask, kept, groups, mode, denominator):
    """Each token's share of the mean, which is also its gradient, and the weight."""
    left = [[m and k for m, k in zip(*pair, strict=True)] for pair in zip(mask, kept, strict=True)]
    units = groups if mode == "prompt_mean" else range(len(mask))
    tokens = dict.fromkeys(units, 0)
    for unit, row in zip(units, left if denominator == "kept" else mask, strict=True):
        tokens[unit] += sum(row)
    weight = sum(n if mode == "token_mean" else n > 0 for n in tokens.values())
    fixed = {"token_mean": 1, "constant": DIVISOR}.get(mode)
    return weight, [
        [1 / (fixed or tokens[unit]) / weight if token else 0.0 for token in row]
        for unit, row in zip(units, left, strict=True)
    ]


@pytest.mark.parametrize("denominator", ["kept", "original"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_split_gives_the_whole_batchs_loss_and_gradient(device, layout, mode, denominator):
    for seed in range(8):
        draw = random.Random(seed)
        lengths = [draw.choice([0, 1, 3, 17, 90]) for _ in range(draw.randint(1, 9))]
        mask, kept = (
            [[draw.random() < p for _ in range(n)] for n in lengths for p in [draw.random() * 1.3]]
            for _ in range(2)
        )
        groups = [draw.choice([-3, 7, "7", 10**30]) for _ in lengths]
        weight, expected = shares(mask, kept, groups, mode, denominator)
        rows = [[draw.gauss(1, 1) if share else NAN for share in row] for row in expected]
        leaves = [torch.tensor(row, device=device, requires_grad=True) for row in rows]

        units = groups if mode == "prompt_mean" else range(len(rows))
        homes, batches = {unit: draw.randrange(3) for unit in units}, {}
        for row, unit in enumerate(units):
            batches.setdefault(homes[unit], []).append(row)
        parts, step_weight = [], 0
        for own in batches.values():
            m, k = ([each[i] for i in own] for each in (mask, kept))
            shared = options(layout, m, device) | {
                "mask": arrange(layout, m, device=device, padding=0),
                "kept": arrange(layout, k, device=device, padding=1),
                "groups": [groups[i] for i in own],
                "denominator": denominator,
            }
            step_weight += rv.loss_weight(mode=mode, **shared)
            loss = attach(layout, [leaves[i] for i in own])
            parts.append(rv.aggregate_loss(loss, **rule(mode), **shared))
        for part in parts:
            (part.total / step_weight.clamp(min=1)).backward()

        assert step_weight == sum(parts).weight == weight
        mean = np.nansum(np.concatenate(rows) * np.concatenate(expected))
        assert sum(parts).mean.item() == pytest.approx(mean, abs=1e-5)
        for leaf, row in zip(leaves, expected, strict=True):
            assert leaf.grad.tolist() == pytest.approx(row, rel=1e-5, abs=0)


def _rank(rank, folder):
    """The recipe in docs/loss.md. The tokens are 1, 2, 3, 4 on one rank and 10 on the other."""
    dist = torch.distributed
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    micro_batches = torch.tensor([[[1.0, 2, 3], [4, 0, 0]], [[10, 0, 0], [0, 0, 0]]])[rank]
    step_weight = sum(rv.loss_weight(x > 0) for x in micro_batches)
    dist.all_reduce(step_weight)
    scale = dist.get_world_size() / step_weight.clamp(min=1)
    for x in micro_batches:
        (rv.aggregate_loss(model(x[:, None])[:, 0], x > 0).total * scale).backward()
    (folder / f"{rank}").write_text(str(model.module.weight.grad.item()))
    dist.destroy_process_group()


def test_two_real_ddp_ranks_give_the_whole_batchs_gradient(tmp_path, monkeypatch):
    names = {name for _, name in socket.if_nameindex()}
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if "lo0" in names else "lo")
    torch.multiprocessing.spawn(_rank, (tmp_path,), nprocs=2)
    assert [float((tmp_path / rank).read_text()) for rank in "01"] == pytest.approx([20 / 5] * 2)


def test_nan_under_the_mask_reaches_neither_value_nor_gradient():
    loss = torch.tensor([[2, 4, NAN], [6, -math.inf, NAN]], requires_grad=True)
    mask = torch.tensor([[1, 1, 0], [1, 0, 0]]).bool()
    mean = rv.aggregate_loss(loss, mask, "seq_mean").mean
    mask.fill_(True)  # The caller may reuse it before the backward pass.
    mean.backward()
    assert (mean.item(), loss.grad.tolist()) == (4.5, [[0.25, 0.25, 0], [0.5, 0, 0]])


@pytest.mark.parametrize(("denominator", "mean", "weight"), [("kept", 2, 3), ("original", 1.5, 4)])
def test_denominators(denominator, mean, weight):
    loss = torch.tensor([1.0, 2, 3, 10], requires_grad=True)
    part = rv.aggregate_loss(loss, [1] * 4, kept=[1, 1, 1, 0], denominator=denominator)
    assert (part.mean, part.weight) == (mean, weight)
    nothing = rv.aggregate_loss(loss, [1] * 4, kept=[0] * 4, denominator=denominator).mean
    nothing.backward()
    assert (nothing, loss.grad.tolist()) == (0, [0] * 4)


@pytest.mark.parametrize(("denominator", "mean"), [("kept", 1.23), ("original", 0.49)])
def test_a_weighted_unit_loss_after_rejection(denominator, mean):
    ratio = torch.tensor([0.1, -1.5, 0.8, -10, 0.3]).exp()
    kept = (ratio >= 0.5) & (ratio <= 2)
    part = rv.aggregate_loss(ratio, torch.ones(5), kept=kept, denominator=denominator)
    assert part.mean.item() == pytest.approx(mean, abs=0.005)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kept_per_sequence(layout):
    rows = [[1, 3], [NAN], [5, 6, 7, 6]]
    loss, mask = arrange(layout, rows), arrange(layout, rows, torch.bool, padding=0)
    part = rv.aggregate_loss(loss, mask, "seq_mean", kept=[1, 0, 1], **options(layout, rows))
    assert (part.mean, part.weight) == (4, 2)


def test_low_precision_adds_up_in_float32_and_counts_are_exact():
    assert rv.aggregate_loss(torch.ones(1001, dtype=torch.bfloat16), [1] * 1001).total == 1001
    assert rv.aggregate_loss(torch.full((4,), 6e4, dtype=torch.float16), [1] * 4).mean == 6e4
    assert rv.loss_weight(torch.ones(2**24 + 1, dtype=torch.bool)).item() == 2**24 + 1


def test_rows_too_long_for_one_block():
    loss = torch.ones(2, 2**17 + 5, requires_grad=True)
    mask = torch.arange(loss.shape[1]) < torch.tensor([[2], [2**17]])
    rv.aggregate_loss(loss, mask, "seq_mean").total.backward()
    assert torch.equal(loss.grad, mask / mask.sum(1, keepdim=True))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(0,), (0, 4), (3, 0)])
def test_an_empty_batch_still_has_a_backward_pass(shape, mode):
    loss = torch.zeros(shape, requires_grad=True)
    groups = [0] * (shape[0] if len(shape) == 2 else 1)
    part = rv.aggregate_loss(loss, torch.ones(shape), groups=groups, **rule(mode))
    part.mean.backward()
    assert (part.mean, part.weight, loss.grad.shape) == (0, 0, shape)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_call_reads_a_value(layout, mode):
    rows = [[1, 2], [3], [4, 5, 6, 7]]
    x, ids = arrange(layout, rows, device="meta"), torch.tensor([5, 9, 5], device="meta")
    shared = {"kept": ids > 5, "groups": ids, **options(layout, rows, "meta")}
    assert rv.aggregate_loss(x, x, **rule(mode), **shared).mean.is_meta
    assert rv.loss_weight(x, mode, **shared).is_meta


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ({"mode": "token-mean"}, "one of token_mean"),
        ({"denominator": "all"}, "kept or original"),
        ({"mode": "prompt_mean"}, "needs groups"),
        ({"mode": "prompt_mean", "groups": [1]}, "2 sequences"),
        ({"divisor": 3}, "Leave it out"),
        ({"kept": [1, 1, 1]}, "each of 2 sequences"),
        *[({"mode": "constant", "divisor": d}, "positive") for d in (None, 0, -1, NAN, math.inf)],
    ],
)
def test_errors_name_the_cure(arguments, cure):
    with pytest.raises(ValueError, match=cure):
        rv.aggregate_loss(torch.ones(2, 3), torch.ones(2, 3), **arguments)


def test_an_empty_list_has_no_groups():
    assert rv.aggregate_loss([], [], "prompt_mean", groups=[]).weight == 0


def test_parts_of_different_modes_do_not_add():
    with pytest.raises(ValueError, match="Aggregate both alike"):
        rv.aggregate_loss([1], [1]) + rv.aggregate_loss([1], [1], "seq_mean")


def test_kept_is_per_sequence_even_when_a_ragged_batch_has_as_many_tokens():
    loss = [torch.tensor([1.0, 3.0]), torch.tensor([])]
    mask = [torch.ones_like(each) for each in loss]
    assert rv.aggregate_loss(loss, mask, kept=torch.tensor([True, False])).mean == 2


class OnDevice(torch.Tensor):
    """Computes on the CPU, but is taken for a tensor whose values are out of reach."""

    is_cpu = False


@pytest.mark.parametrize("offsets", [[0, 10, 30], [0, 10, 50], [5, 10, 40], [0, 41, 40]])
def test_offsets_on_a_device_must_cover_the_tokens(offsets):
    x, bad = torch.ones(40), torch.tensor(offsets).as_subclass(OnDevice)
    with pytest.raises(RuntimeError, match="cu_seqlens must rise from 0"):
        rv.aggregate_loss(x, x, cu_seqlens=bad)
    with pytest.raises(RuntimeError, match="cu_seqlens must rise from 0"):
        rv.loss_weight(x, cu_seqlens=bad)
    good = torch.tensor([0, 10, 40]).as_subclass(OnDevice)
    assert rv.aggregate_loss(x, x, cu_seqlens=good).weight == 40
