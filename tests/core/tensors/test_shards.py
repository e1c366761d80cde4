"""Two real gloo ranks, with sequences cut between them, against a plain float64 calculation."""

import os
import pickle
import random
import socket
from collections import defaultdict
from itertools import chain, product

import pytest
import torch
import torch.distributed as dist

import rlvitals as rv
from rlvitals.corrections.criteria import CRITERIA
from rlvitals.readings import pool
from rlvitals.stats import read
from tests.core.tensors import test_correction_reference as plain
from tests.core.tensors.reference import LAYOUTS, arrange, assert_summarises, options
from tests.core.tensors.test_loss import MODES, attach, rule, shares
from tests.support.syncs import host_syncs

SEEDS = range(len(CRITERIA) * len(LAYOUTS))
LOSSES = list(product(LAYOUTS, MODES, ["kept", "original"]))
F64 = torch.float64


def draw_owners(rng, lengths):
    """The rank of each token. Some shards are empty, and at times all of one rank's are."""
    shares = rng.choice([[0], [1], *[[0, 0.1, 0.5, 0.5, 1]] * 6])
    return [
        [int(rng.random() < p) for _ in range(n)] for n in lengths for p in [rng.choice(shares)]
    ]


def cut(rows, owners, rank):
    pairs = zip(rows, owners, strict=True)
    return [[v for v, owner in zip(*pair, strict=True) if owner == rank] for pair in pairs]


def correction_case(seed):
    """Every criterion leads a correction in every layout."""
    rng, layout = random.Random(seed), LAYOUTS[seed % len(LAYOUTS)]
    lengths = [rng.choice([0, 1, 2, 5, 17, 50]) for _ in range(rng.randint(1, 6))]
    batch = [plain.make_sequence(rng, n, rng.choice([-3, 7])) for n in lengths]
    names = {list(CRITERIA)[seed // len(LAYOUTS)]: None, rng.choice(list(CRITERIA)): None}
    rejects = [plain.make_reject(rng, name) for name in names]
    correction = rv.Correction(rng.choice(plain.WEIGHTS), rejects)
    return layout, batch, correction, draw_owners(rng, lengths)


def correct(seed, shards):
    layout, batch, correction, owners = correction_case(seed)
    x, kl, mask = ([seq[name] for seq in batch] for name in ("x", "kl", "mask"))
    lags = [[(row + token) % 6 for token in range(len(each))] for row, each in enumerate(x)]
    if shards:
        x, kl, mask, lags = (cut(rows, owners, dist.get_rank()) for rows in (x, kl, mask, lags))
    lag = arrange(layout, lags) if seed % 3 else list(range(len(x)))
    fixed = rv.correct(
        arrange(layout, x, F64),
        arrange(layout, [[0] * len(row) for row in x], F64),
        arrange(layout, mask, torch.bool, padding=0),
        correction,
        groups=[seq["group"] for seq in batch],
        token_kl=arrange(layout, kl, F64),
        lag=lag,
        shards=shards,
        **options(layout, mask),
    )
    rows, lengths = range(len(batch)), list(map(len, x))
    weights, kept = (
        [row.tolist() for row in plain.rows_of(each, layout, lengths)]
        for each in (fixed.weights, fixed.mask)
    )
    labelled = fixed.stats.label({"task": [row % 2 for row in rows]}, ids=list(rows))
    return weights, kept, read(labelled)


def loss_case(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 3, 17, 40]) for _ in range(rng.randint(2, 7))]
    mask, kept = (
        [[rng.random() < p for _ in range(n)] for n in lengths for p in [rng.random() * 1.5]]
        for _ in range(2)
    )
    values = [[rng.gauss(1, 1) for _ in range(n)] for n in lengths]
    return values, mask, kept, [rng.choice("ab") for _ in lengths], draw_owners(rng, lengths)


def aggregate(seed, layout, mode, denominator):
    *whole, groups, owners = loss_case(seed)
    values, mask, kept = (cut(rows, owners, dist.get_rank()) for rows in whole)
    leaves = [torch.tensor(row, dtype=F64, requires_grad=True) for row in values]
    shared = options(layout, mask) | {
        "mask": arrange(layout, mask, padding=0),
        "kept": arrange(layout, kept, padding=1),
        "groups": groups,
        "denominator": denominator,
        "shards": dist.group.WORLD,
    }
    step_weight = rv.loss_weight(mode=mode, **shared)
    dist.all_reduce(step_weight)
    part = rv.aggregate_loss(attach(layout, leaves), **rule(mode), **shared)
    (part.total / step_weight.clamp(min=1)).backward()
    means = part.mean.item(), (part + part).mean.item()
    return step_weight.item(), part.weight.item(), means, [leaf.grad.tolist() for leaf in leaves]


def the_guides_recipe(mode):
    """One sequence, in the shards [1, 2, 3] and [10]."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    x, group = torch.tensor([[1.0, 2, 3], [10.0]][dist.get_rank()]), dist.group.WORLD
    step_weight = rv.loss_weight(x > 0, mode, shards=group)
    dist.all_reduce(step_weight, group=group)
    scale = dist.get_world_size(group) / step_weight.clamp(min=1)
    (rv.aggregate_loss(model(x[:, None])[:, 0], x > 0, mode, shards=group).total * scale).backward()
    return model.module.weight.grad.item()


def a_bad_half():
    """The second shard alone has a mean k3 of 0.0107, and the whole sequence half of that."""
    x = torch.tensor([[0, 0, 0, 0], [0, 0, 0.2, 0.2]])[dist.get_rank()]
    correction = rv.Correction(reject=[rv.Reject("seq_mean_k3", upper=0.01)])
    lag = torch.tensor([0, 0, 4, 4])
    with torch.inference_mode():
        fixed = rv.correct(x, 0 * x, x == x, correction, lag=lag, shards=dist.group.WORLD)
    return fixed.mask.tolist(), read(fixed.stats)


def costs():
    """For each call, its waits for the device and its collectives."""
    x, group = torch.zeros(2, 3), dist.group.WORLD
    correction = rv.Correction(rv.Weights("sequence", normalize=True), [rv.Reject("veto", 1.0)])
    found = []
    for call in (
        lambda: rv.correct(x, x, x == 0, correction, shards=group),
        lambda: rv.aggregate_loss(x, x == 0, "seq_mean", shards=group),
        lambda: rv.loss_weight(x == 0, "seq_mean", shards=group),
    ):
        before = group._get_sequence_number_for_group()
        found.append((host_syncs(call), group._get_sequence_number_for_group() - before))
    return found


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if (1, "lo0") in socket.if_nameindex() else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results = {
        "correct": [correct(seed, dist.group.WORLD) for seed in SEEDS],
        "loss": [aggregate(seed, *case) for seed, case in enumerate(LOSSES)],
        "recipe": [the_guides_recipe(mode) for mode in ("token_mean", "seq_mean")],
        "bad half": a_bad_half(),
        "costs": costs(),
    }
    (folder / str(rank)).write_bytes(pickle.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Spawned, because a process that has run a backward pass on a GPU can't fork another."""
    folder = tmp_path_factory.mktemp("shards")
    torch.multiprocessing.spawn(work, (folder,), nprocs=2)
    return [pickle.loads((folder / rank).read_bytes()) for rank in "01"]


def test_masks_weights_and_statistics_are_the_whole_batchs(ranks):
    for seed in SEEDS:
        _, batch, correction, owners = correction_case(seed)
        values, scores = defaultdict(list), defaultdict(list)
        weights, masks = plain.expect(batch, correction, values, scores)
        found = [rank["correct"][seed] for rank in ranks]
        for rank, (own_weights, own_masks, _) in enumerate(found):
            assert own_masks == cut(masks, owners, rank), seed
            for row, expected in zip(own_weights, cut(weights, owners, rank), strict=True):
                assert row == pytest.approx(expected, 1e-10, 0), seed
        pooled = pool([readings for *_, readings in found])
        del pooled.stats["staleness"]  # The next test compares it.
        assert pooled.stats.keys() >= values.keys()
        for name, summary in pooled.stats.items():
            assert_summarises(summary, values[name], 1e-10, name)
        assert len(pooled.histograms) == len(correction.reject)
        for name, each in pooled.histograms.items():
            plain.assert_binned(each.bins, each.tokens, [*chain(*scores[name])], 1e-10)
            plain.assert_binned(each.bins, each.sequences, list(map(max, scores[name])), 1e-10)


def test_slices_lengths_and_worst_sequences_are_those_of_one_process(ranks):
    def slices(readings):
        return {
            (name, label, value, field): getattr(part, field)
            for name, summary in readings.stats.items()
            for label, parts in (summary.by or {}).items()
            for value, part in parts.items()
            for field in ("count", "sum", "nonfinite")
        }

    for seed in SEEDS:
        whole, pooled = correct(seed, None)[2], pool([rank["correct"][seed][2] for rank in ranks])
        assert slices(pooled) == pytest.approx(slices(whole))
        assert [(o.id, o.tokens, o.rejected, o.k3) for o in pooled.worst] == [
            (o.id, o.tokens, o.rejected, pytest.approx(o.k3)) for o in whole.worst
        ]
        assert ranks[1]["correct"][seed][2].worst == []


def test_losses_and_gradients_are_the_whole_batchs(ranks):
    for seed, (_, mode, denominator) in enumerate(LOSSES):
        values, mask, kept, groups, owners = loss_case(seed)
        weight, expected = shares(mask, kept, groups, mode, denominator)
        mean = sum(v * s for v, s in zip(chain(*values), chain(*expected), strict=True))
        step_weights, weights, means, gradients = zip(
            *[r["loss"][seed] for r in ranks], strict=True
        )
        assert step_weights == (weight, weight) and sum(weights) == weight
        assert list(map(sum, zip(*means, strict=True))) == pytest.approx([mean, mean], 1e-10)
        for rank, rows in enumerate(gradients):
            for row, own in zip(rows, cut(expected, owners, rank), strict=True):
                assert row == pytest.approx(own, 1e-10, 0)


def test_the_guides_recipe_gives_the_whole_sequences_gradient(ranks):
    assert [rank["recipe"] for rank in ranks] == [pytest.approx([16 / 4] * 2)] * 2


def test_a_sequence_is_not_rejected_for_one_shard(ranks):
    masks, readings = zip(*[rank["bad half"] for rank in ranks], strict=True)
    stats = pool(readings).stats
    assert masks == ([True] * 4, [True] * 4)
    assert (stats["seq_rejection_fraction"].count, stats["k3"].count) == (1, 8)
    assert stats["k3"].by["lag"]["4+"].mean == pytest.approx(0.021402758 / 2, 1e-5)


def test_each_call_costs_one_collective_and_no_wait(ranks):
    assert [rank["costs"] for rank in ranks] == [[({}, 1)] * 3] * 2


def test_shards_must_be_a_process_group():
    x = torch.ones(3)
    with pytest.raises(TypeError, match="Pass the process group"):
        rv.aggregate_loss(x, x, shards=2)
    with pytest.raises(TypeError, match="Pass the process group"):
        rv.correct(x, x, x, rv.Correction(), shards=[0, 1])
