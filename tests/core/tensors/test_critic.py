import math
import random

import pytest
import torch

import rlvitals as rv
from tests.core.tensors.reference import LAYOUTS, NAN, arrange, assert_summarises, options


def plain(value, old, target, clip):
    if not all(map(math.isfinite, (value, old, target))):
        return NAN, NAN
    error, clipped = (value - target) ** 2, (min(max(value, old - clip), old + clip) - target) ** 2
    return max(error, clipped) / 2, float(clipped > error)


@pytest.mark.parametrize("clip", [0, 0.25, math.inf])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_against_plain_floats(device, layout, clip):
    numbers = [n / 8 for n in range(-12, 12)] + [NAN, math.inf, -math.inf]
    for seed in range(8):
        draw = random.Random(seed)
        lengths = draw.choices([0, 1, 5, 200], k=draw.randint(1, 5))
        columns = [[draw.choices(pool, k=n) for n in lengths] for pool in [numbers] * 3 + [[0, 1]]]
        tensors = [arrange(layout, rows, device=device, padding=0) for rows in columns]
        got = rv.value_stats(*tensors, clip=clip, **options(layout, columns[0], device)).summaries()
        tokens = zip(*[[x for row in rows for x in row] for rows in columns], strict=True)
        expected = [plain(*token, clip) for *token, counts in tokens if counts]
        assert_summarises(got["value_loss"], [loss for loss, _ in expected], 1e-5)
        assert_summarises(got["value_clipfrac"], [binds for _, binds in expected], 1e-5)


def test_rounding_inside_the_band_is_not_clipping():
    values, old, returns = torch.rand(3, 1000, generator=torch.Generator().manual_seed(0))
    stats = rv.value_stats(values, old, returns, torch.ones(1000), clip=1)
    assert stats.summaries()["value_clipfrac"].mean == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_value_is_read(layout):
    rows = [[1, 2], [3]]
    x = arrange(layout, rows, device="meta")
    stats = rv.value_stats(x, x, x, x, **options(layout, rows, "meta"))
    with pytest.raises(NotImplementedError, match="meta"):
        stats.summaries()


@pytest.mark.parametrize("clip", [-1, NAN, None, (0.2, 0.3)])
def test_an_impossible_clip_names_the_cure(clip):
    with pytest.raises(ValueError, match="not negative"):
        rv.value_stats([1], [1], [1], [1], clip=clip)
