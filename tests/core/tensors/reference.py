"""The metrics in plain Python floats, one token at a time, and the layouts to compare them in."""

import math
import statistics
from decimal import Decimal, localcontext
from itertools import accumulate

import pytest
import torch

LAYOUTS = ("padded", "packed", "list", "jagged")
NAN = math.nan


def arrange(layout, rows, dtype=torch.float32, device="cpu", padding=NAN):
    """Put lists of numbers, one per sequence, into a layout."""
    tensors = [torch.tensor(row, dtype=torch.float64).to(device, dtype) for row in rows]
    if layout == "padded":
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=padding)
    if layout == "jagged":
        return torch.nested.nested_tensor_from_jagged(torch.cat(tensors), offsets(rows, device))
    return torch.cat(tensors) if layout == "packed" else tensors


def offsets(rows, device="cpu"):
    return torch.tensor([0, *accumulate(map(len, rows))], dtype=torch.int32, device=device)


def options(layout, rows, device="cpu"):
    return {"cu_seqlens": offsets(rows, device)} if layout == "packed" else {}


def k3(x):
    with localcontext() as context:
        context.prec = 120
        return float(Decimal(x).exp() - 1 - Decimal(x))


def clamped(x):
    return max(-20.0, min(20.0, x)) if math.isfinite(x) else NAN


def flag(condition, *inputs):
    return float(condition) if all(map(math.isfinite, inputs)) else NAN


def policy(logp, old_logp, advantage, entropy, ref_logp, low, high):
    d = clamped(logp - old_logp)
    above, below = math.exp(d) > 1 + high, math.exp(d) < 1 - low
    binds_high, binds_low = above and advantage > 0, below and advantage < 0
    return {
        "approxkl": d * d / 2,
        "policy_k1": -d,
        "policy_k3": k3(d),
        "ratio": math.exp(d),
        "ratio_outside_fraction": flag(above or below, d),
        "clipfrac": flag(binds_high or binds_low, d, advantage),
        "clipfrac_high": flag(binds_high, d, advantage),
        "clipfrac_low": flag(binds_low, d, advantage),
        "entropy": entropy,
        "ref_k3": k3(clamped(ref_logp - logp)),
    }


def mismatch(logp, rollout_logp):
    x = clamped(logp - rollout_logp)
    return {
        "k3": k3(x),
        "k1": -x,
        "k2": x * x / 2,
        "abs_log_ratio": abs(x),
        "saturated_fraction": flag(abs(logp - rollout_logp) > 20, x),
    }


def assert_summarises(summary, values, rel, name=""):
    good = [value for value in values if math.isfinite(value)]
    assert (summary.count, summary.nonfinite) == (len(good), len(values) - len(good)), name
    if not good:
        assert (summary.mean, summary.variance, summary.min, summary.max) == (None,) * 4, name
        return
    size = statistics.fmean(map(abs, good))
    assert summary.mean == pytest.approx(statistics.fmean(good), rel=0, abs=rel * size), name
    assert (summary.min, summary.max) == pytest.approx((min(good), max(good)), rel, 0), name
    assert summary.variance**0.5 == pytest.approx(statistics.pstdev(good), rel, rel * size), name
