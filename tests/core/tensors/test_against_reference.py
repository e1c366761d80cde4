"""Any batch, in any layout, dtype and split, gives what a plain float64 calculation gives."""

import math
import random
from collections import defaultdict
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rlvitals as rv
from tests.core.tensors import reference
from tests.core.tensors.limits import use_small_limits
from tests.core.tensors.reference import LAYOUTS, arrange, assert_summarises, options
from tests.support.needs import shared_json

FLOATS = ("logp", "old", "rollout", "ref", "entropy", "advantage")


def make_sequence(rng, length, dtype):
    spread, bad = rng.choice([0, 1e-4, 0.3, 15]), rng.choice([0, 0, 0.1])
    shift, density = rng.choice([0, 0, 0.5, -0.5]), rng.choice([0, 0.7, 1, 1])

    def spoil(values):
        odd = [math.nan, math.inf, -math.inf]
        values = [rng.choice(odd) if rng.random() < bad else value for value in values]
        return torch.tensor(values, dtype=dtype).tolist()

    logp = [-rng.expovariate(1) for _ in range(length)]
    near = ("old", "rollout", "ref", "entropy")
    return {name: spoil([p + rng.gauss(shift, spread) for p in logp]) for name in near} | {
        "logp": spoil(logp),
        "advantage": spoil([rng.choice([-1.5, 0, 2]) for _ in logp]),
        "score": rng.choice([-1.5, 0, 2, math.nan, math.inf]),
        "mask": [rng.random() < density for _ in logp],
        "kept": [rng.random() < 0.95 for _ in logp],
    }


def expected_values(sequences, per_sequence):
    values = defaultdict(list)
    for seq in sequences:
        counted = [i for i, counts in enumerate(seq["mask"]) if counts]
        for i in counted:
            logp, old, rollout, ref, entropy, advantage = (seq[name][i] for name in FLOATS)
            advantage = seq["score"] if per_sequence else advantage
            token = reference.policy(logp, old, advantage, entropy, ref, 0.2, 0.28)
            token |= reference.mismatch(logp, rollout)
            token |= {"rejection_fraction": float(not seq["kept"][i]), "token": entropy}
            for name, value in token.items():
                values[name].append(value)
        if counted:
            values["seq_rejection_fraction"].append(float(not all(seq["kept"][i] for i in counted)))
            values["sequence"].append(seq["score"])
    return values


def all_stats(sequences, layout, dtype, mask_dtype, per_sequence, device):
    t = {name: arrange(layout, [seq[name] for seq in sequences], dtype, device) for name in FLOATS}
    mask, kept = (
        arrange(layout, [seq[name] for seq in sequences], mask_dtype, device, padding=0)
        for name in ("mask", "kept")
    )
    scores = torch.tensor([[seq["score"]] for seq in sequences], dtype=dtype, device=device)
    packing = options(layout, [seq["mask"] for seq in sequences], device)
    extras = {"clip": (0.2, 0.28), "entropy": t["entropy"], "ref_logp": t["ref"]}
    advantages = scores if per_sequence else t["advantage"]
    return (
        rv.policy_stats(t["logp"], t["old"], mask, advantages=advantages, **extras, **packing)
        + rv.mismatch_stats(t["logp"], t["rollout"], mask, **packing)
        + rv.rejection_stats(mask, kept, **packing)
        + rv.measure({"token": t["entropy"], "sequence": scores}, mask, **packing)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    lengths=st.lists(st.sampled_from([0, 1, 2, 5, 16, 17, 32, 50]), min_size=1, max_size=6),
    cuts=st.sets(st.integers(1, 5)),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]),
    mask_dtype=st.sampled_from([torch.bool, torch.int64, torch.float32, torch.bfloat16]),
    per_sequence=st.booleans(),
    small_limits=st.booleans(),
)
def test_every_field_of_every_metric(
    device, layout, seed, lengths, cuts, dtype, mask_dtype, per_sequence, small_limits
):
    rng = random.Random(seed)
    sequences = [make_sequence(rng, length, dtype) for length in lengths]
    edges = [0, *sorted(cut for cut in cuts if cut < len(lengths)), len(lengths)]
    with pytest.MonkeyPatch.context() as patch:
        if small_limits:
            use_small_limits(patch, seed)
        summaries = sum(
            all_stats(sequences[start:end], layout, dtype, mask_dtype, per_sequence, device)
            for start, end in pairwise(edges)
        ).summaries()
    expected = expected_values(sequences, per_sequence)
    one_token = make_sequence(rng, 1, dtype) | {"mask": [True]}
    assert summaries.keys() == expected_values([one_token], per_sequence).keys()
    for name, summary in summaries.items():
        assert_summarises(summary, expected[name], 1e-11 if dtype == torch.float64 else 1e-5, name)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("edges", [(0, 47), (0, 1, 7, 30, 47)])
def test_the_real_batch_gives_verls_figures(layout, edges):
    batch, verl = shared_json("data/real_batch.json"), shared_json("data/real_batch_verl.json")
    band = verl["corrections"][0]
    assert band["config"] == {"rollout_rs": "token_k1", "rollout_rs_threshold": "0.8_1.25"}
    stats = rv.Stats()
    for start, end in pairwise(edges):
        rows = [batch[f"{name}_logprobs"][start:end] for name in ("new", "old", "rollout")]
        new, old, rollout = (arrange(layout, each) for each in rows)
        mask = arrange(layout, [[1] * len(row) for row in rows[0]], padding=0)
        kept = [
            [0.8 <= math.exp(r - o) <= 1.25 for o, r in zip(*pair, strict=True)]
            for pair in zip(*rows[1:], strict=True)
        ]
        packing = options(layout, rows[0])
        stats += rv.policy_stats(
            new, old, mask, advantages=batch["advantage"][start:end], **packing
        )
        stats += rv.mismatch_stats(old, rollout, mask, **packing)
        stats += rv.rejection_stats(mask, arrange(layout, kept), **packing)
    expected = verl["policy"] | {"k1": verl["mismatch"]["kl"], "k3": verl["mismatch"]["k3_kl"]}
    expected |= {name: band[name] for name in ("rejection_fraction", "seq_rejection_fraction")}
    summaries = stats.summaries()
    assert {name: summaries[name].mean for name in expected} == pytest.approx(expected, rel=2e-6)
    assert summaries["k3"].count == 2621
