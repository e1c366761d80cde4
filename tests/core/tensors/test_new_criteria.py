"""An entry in the table of criteria either does what it declares, or can't be made."""

import math
from itertools import product
from statistics import fmean

import pytest
import torch

import rlvitals as rv
from rlvitals.corrections.criteria import CRITERIA, SUPPORTED, Criterion
from rlvitals.stats import read
from tests.core.tensors.reference import arrange, options

X = [[0.1, -0.32], [0.9], [-1.5, 0.2, 0.4], [0.05, 0.02], [25.0], [-0.7, -0.6]]
GROUPS = [0, 1, 0, 2, 3, 2]
QUANTITIES = {
    "log_ratio": lambda x: min(x, 20),
    "unclamped_log_ratio": lambda x: x,
    "k2": lambda x: min(x, 20) ** 2 / 2,
    "k3": lambda x: math.expm1(min(x, 20)) - min(x, 20),
    "kl": lambda x: abs(x - 0.3),
}
REDUCTIONS = {"sum": sum, "mean": fmean, "max": max, "min": min, None: sum}
REDUCTIONS["max_abs"] = lambda values: max(map(abs, values))
DECLARABLE = [
    Criterion(unit, quantity, reduce, bound)
    for quantity, reductions in SUPPORTED.items()
    for reduce, bounds in reductions.items()
    for unit, bound in product(["sequence", "group"] if reduce else ["token"], bounds)
]


def score(criterion, row, x):
    group = [v for other, id_ in zip(X, GROUPS, strict=True) if id_ == GROUPS[row] for v in other]
    tokens = {"token": [x], "sequence": X[row], "group": group}[criterion.unit]
    value = REDUCTIONS[criterion.reduce]([QUANTITIES[criterion.quantity](v) for v in tokens])
    return max(0, -value) if criterion.bound == "lower" else abs(value)


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("criterion", DECLARABLE, ids=repr)
def test_every_supported_declaration_rejects_as_declared(monkeypatch, criterion, layout):
    name = repr(criterion)
    monkeypatch.setitem(CRITERIA, name, criterion)
    scores = [score(criterion, row, x) for row, xs in enumerate(X) for x in xs]
    distinct = sorted(set(scores))
    limit = fmean(distinct[len(distinct) // 2 - 1 :][:2])  # It keeps some and rejects some.
    side = "lower" if criterion.bound == "lower" else "upper"
    logp, ones = arrange(layout, X), [[1] * len(xs) for xs in X]
    mask = arrange(layout, ones, torch.bool, padding=0)
    fixed = rv.correct(
        logp,
        torch.zeros_like(logp),
        mask,
        rv.Correction(reject=[rv.Reject(name, **{side: criterion.threshold(limit)})]),
        groups=GROUPS,
        token_kl=(logp - 0.3).abs(),
        **options(layout, X),
    )
    expected = [each <= limit for each in scores]
    assert fixed.mask[mask].tolist() == expected
    readings = read(fixed.stats)
    assert readings.stats[f"rejection_fraction/{name}"].sum == expected.count(False)
    assert sum(readings.histograms[name].tokens) == len(scores)


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        (("batch", "k3", "sum"), "`unit` must"),
        (("sequence", "entropy", "sum"), "`quantity` must"),
        (("sequence", "k3"), "needs `reduce`"),
        (("token", "k3", "sum"), "takes none"),
        (("token", "kl"), "`reduce` must"),
        (("sequence", "log_ratio", "max"), "`reduce` must"),
        (("sequence", "k3", "sum", "band"), "`bound` must"),
    ],
)
def test_an_unsupported_declaration_fails_where_it_is_made(declaration, cause):
    with pytest.raises(ValueError, match=cause):
        Criterion(*declaration)
