"""Any correction of any batch gives what a plain float64 calculation gives."""

import math
import random
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rlvitals as rv
from rlvitals.corrections.criteria import CRITERIA
from rlvitals.histogram import HIGHEST_BIN, LOWEST_BIN, bin_start
from rlvitals.stats import read
from tests.core.tensors import reference
from tests.core.tensors.limits import use_small_limits
from tests.core.tensors.reference import LAYOUTS, NAN, arrange, assert_summarises, clamped, options

INF = math.inf
K = {"k2": lambda x: x * x / 2, "k3": reference.k3}
OVER = {"sum": math.fsum, "mean": fmean, "max": max}


def make_sequence(rng, length, group):
    spread, bad = rng.choice([0, 1e-3, 0.2, 0.2, 15]), rng.choice([0, 0, 0.1])
    density = rng.choice([0, 0.7, 1, 1, 1])

    def draw(value):
        odd = [NAN, INF, -INF]
        values = [rng.choice(odd) if rng.random() < bad else value() for _ in range(length)]
        return torch.tensor(values).tolist()

    x, mask = draw(lambda: rng.gauss(0, spread)), [rng.random() < density for _ in range(length)]
    finite = [i for i in range(length) if mask[i] and math.isfinite(x[i])]
    return {"x": x, "kl": draw(rng.random), "mask": mask, "group": group, "finite": finite}


def make_reject(rng, name):
    if name == "veto_low":
        return rv.Reject(name, lower=math.exp(-rng.choice([0.3, 25])))
    if name.endswith("ratio"):
        upper, lower = rng.choice([(1.03, None), (1.3, 0.9), (None, 0.8), (3, 1.1)])
        return rv.Reject(name, upper, lower)
    return rv.Reject(name, upper=rng.choice([0.003, 0.03, 0.53, 25]))


def finite_x(seq):
    return [clamped(seq["x"][i]) for i in seq["finite"]]


def value_of(name, seq, batch, x):
    """What a criterion compares with its bounds, for the finite token `x` of `seq`."""
    unit, *how = name.split("_")
    if unit == "veto":
        raw = [v for v, counts in zip(seq["x"], seq["mask"], strict=True) if counts and v == v]
        return min(raw) if how else max(map(abs, raw))
    if how[-1] == "kl":
        kl = [seq["kl"][i] for i in seq["finite"]]
        return OVER[how[0]](kl) if all(map(math.isfinite, kl)) else INF
    if unit == "token":
        return x if how == ["ratio"] else K[how[0]](x)
    members = [s for s in batch if s["group"] == seq["group"]] if unit == "group" else [seq]
    xs = [v for member in members for v in finite_x(member)]
    if how == ["ratio"]:
        return math.fsum(xs) if unit == "seq" else fmean(xs)
    return abs(fmean(xs)) if how[0] == "abs" else OVER[how[0]]([K[how[1]](v) for v in xs])


def judge(reject, seq, batch):
    """Each token's `(kept, score)`."""
    name, result, value = reject.criterion, [(False, INF)] * len(seq["x"]), None
    for i in seq["finite"]:
        if value is None or name.startswith("token"):
            value = value_of(name, seq, batch, clamped(seq["x"][i]))
        if name == "veto_low":
            result[i] = value >= math.log(reject.lower), max(0, -value)
        elif name.endswith("ratio"):
            result[i] = math.log(reject.lower) <= value <= math.log(reject.upper or INF), abs(value)
        else:
            result[i] = value <= reject.upper, value
    return result


def weigh(rule, batch):
    def weight(exponent):
        ratio, lower, upper = math.exp(clamped(exponent)), rule.lower or 0, rule.upper or INF
        if rule.mode == "zero":
            return ratio if lower <= ratio <= upper else 0
        return max(lower, min(ratio, upper))

    rows, units = [[0.0] * len(seq["x"]) for seq in batch], []
    for seq, row in zip(batch, rows, strict=True):
        xs = finite_x(seq)
        if rule is None or rule.level == "token":
            units += (own := [weight(x) if rule else 1.0 for x in xs])
        else:
            own = [weight(math.fsum(xs) if rule.level == "sequence" else fmean(xs)) for _ in xs]
            units += own[:1]
        for i, each in zip(seq["finite"], own, strict=True):
            row[i] = each
    normalize = rule and rule.normalize
    divisor = (units and fmean(units)) if normalize is True else normalize
    return [[each / (divisor or 1) for each in row] for row in rows]


def expect(batch, rule, values, scores):
    """Return the weights and the mask, and add to each metric's values and criterion's scores."""
    weights, masks = weigh(rule.weights, batch), []
    level = rule.weights.level if rule.weights else "token"
    unbounded = weigh(rule.weights and rv.Weights(level), batch)
    unnormalised = weigh(rule.weights and replace(rule.weights, normalize=False), batch)
    for seq, row, raw, bounded in zip(batch, weights, unbounded, unnormalised, strict=True):
        verdicts = {each.criterion: judge(each, seq, batch) for each in rule.reject}
        kept = [
            i in seq["finite"] and all(v[i][0] for v in verdicts.values()) for i in range(len(row))
        ]
        masks.append(kept)
        counted = [i for i, counts in enumerate(seq["mask"]) if counts]
        for i in counted:
            token = reference.mismatch(seq["x"][i], 0) | {
                "rejection_fraction": float(not kept[i]),
                "is_weight": row[i],
                "zero_weight_fraction": float(row[i] == 0),
                "weight_truncated_fraction": float(bounded[i] != raw[i]),
            }
            token |= {f"rejection_fraction/{n}": float(not v[i][0]) for n, v in verdicts.items()}
            for name, value in token.items():
                values[name].append(value)
        if counted:
            values["seq_rejection_fraction"].append(float(not all(kept[i] for i in counted)))
            for name, verdict in verdicts.items():
                scores[name].append([verdict[i][1] for i in counted])
    return weights, masks


def rows_of(result, layout, lengths):
    if layout == "padded":
        assert not any(row[n:].any() for row, n in zip(result, lengths, strict=True))
        return [row[:n] for row, n in zip(result, lengths, strict=True)]
    if layout == "packed":
        return result.split(lengths)
    return result.unbind() if layout == "jagged" else result


def assert_binned(bins, counts, scores, rel):
    """Below each edge lie as many as should, but for scores that rounding may have moved."""
    found = Counter(dict(zip(bins, counts, strict=True)))
    assert (found.total(), found[HIGHEST_BIN]) == (len(scores), scores.count(INF))
    for edge in {*bins, *[each + 1 for each in bins]} - {LOWEST_BIN, HIGHEST_BIN, HIGHEST_BIN + 1}:
        below, start = sum(n for each, n in found.items() if each < edge), bin_start(edge)
        assert sum(s < start * (1 - rel) for s in scores) <= below
        assert below <= sum(s < start * (1 + rel) for s in scores)


def check(device, layout, seed, lengths, names, weights, dtype, mask_dtype, cuts=()):
    rng = random.Random(seed)
    sequences = [make_sequence(rng, n, rng.choice([-3, 7, 10**12])) for n in lengths]
    rule = rv.Correction(weights, [make_reject(rng, name) for name in names])
    rel = 1e-10 if dtype == torch.float64 else 5e-5
    stats, values, scores = rv.Stats(), defaultdict(list), defaultdict(list)
    for start, end in pairwise([0, *sorted(c for c in cuts if c < len(lengths)), len(lengths)]):
        batch, sizes = sequences[start:end], lengths[start:end]
        x, kl, mask, ids = ([seq[name] for seq in batch] for name in ("x", "kl", "mask", "group"))
        fixed = rv.correct(
            arrange(layout, x, dtype, device),
            arrange(layout, [[0] * n for n in sizes], dtype, device),
            arrange(layout, mask, mask_dtype, device, padding=0),
            rule,
            groups=torch.tensor(ids, device=device) if seed % 2 else list(map(str, ids)),
            token_kl=arrange(layout, kl, dtype, device),
            **options(layout, mask, device),
        )
        stats += fixed.stats
        found = rows_of(fixed.weights, layout, sizes), rows_of(fixed.mask, layout, sizes)
        for row, kept, *expected in zip(*found, *expect(batch, rule, values, scores), strict=True):
            assert (row.dtype, kept.dtype) == (dtype, mask_dtype)
            assert row.tolist() == pytest.approx(expected[0], rel, 0)
            assert kept.tolist() == expected[1]
    readings = read(stats)
    added = {"rejection_fraction", "seq_rejection_fraction", "is_weight", "zero_weight_fraction"}
    added.add("weight_truncated_fraction")
    rates = {f"rejection_fraction/{name}" for name in names}
    assert readings.stats.keys() == reference.mismatch(0, 0).keys() | added | rates
    assert set(readings.histograms) == set(names)
    for name, summary in readings.stats.items():
        assert_summarises(summary, values[name], rel, name)
    for name, found in readings.histograms.items():
        assert_binned(found.bins, found.tokens, [s for seq in scores[name] for s in seq], rel)
        assert_binned(found.bins, found.sequences, [max(seq) for seq in scores[name]], rel)


BANDS = [(None, None, "truncate"), (1.2, None, "truncate"), (1.2, 0.9, "clip"), (1.2, 0.9, "zero")]
WEIGHTS = [None] + [
    rv.Weights(level, *band, normalize)
    for level in ("token", "sequence", "geometric")
    for band in BANDS
    for normalize in (False, True, 0.8)
]


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=50)
@given(
    seed=st.integers(0, 2**32),
    lengths=st.lists(st.sampled_from([0, 1, 2, 5, 16, 17, 32, 50]), min_size=1, max_size=6),
    names=st.lists(st.sampled_from(list(CRITERIA)), unique=True, max_size=4),
    weights=st.sampled_from(WEIGHTS),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    mask_dtype=st.sampled_from([torch.bool, torch.int64, torch.float32, torch.bfloat16]),
    cuts=st.sets(st.integers(1, 5), max_size=2),
    small_limits=st.booleans(),
)
def test_any_correction(
    device, layout, seed, lengths, names, weights, dtype, mask_dtype, cuts, small_limits
):
    with pytest.MonkeyPatch.context() as patch:
        if small_limits:
            use_small_limits(patch, seed)
        check(device, layout, seed, lengths, names, weights, dtype, mask_dtype, cuts)


@pytest.mark.parametrize("names", [*[[name] for name in CRITERIA], list(CRITERIA)], ids="+".join)
def test_every_criterion(device, names):
    for seed, layout in enumerate(LAYOUTS):
        check(device, layout, seed, [9, 0, 20, 3, 1] * 3, names, None, torch.float32, torch.bool)


@pytest.mark.parametrize("weights", WEIGHTS, ids=repr)
def test_every_weighing(device, weights):
    for seed, layout in enumerate(LAYOUTS[:2]):
        check(device, layout, seed, [9, 0, 20, 3] * 3, [], weights, torch.float32, torch.int64)
