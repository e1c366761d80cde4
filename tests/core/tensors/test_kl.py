import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rlvitals as rv
from tests.core.tensors.reference import LAYOUTS

INF = math.inf


def plain(rollout_logits, logits):
    p, q = (np.exp(each.detach().cpu().double().numpy()) for each in (rollout_logits, logits))
    p, q = p / p.sum(-1, keepdims=True), q / q.sum(-1, keepdims=True)
    return (p * np.log(p / q)).sum(-1)


def pair(*shape, noise=1.0):
    first, second = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    return 3 * first, 3 * first + noise * second


def laid_out(layout, flat):
    if layout == "jagged":
        offsets = torch.tensor([0, 2, 2, 6], device=flat.device)
        return torch.nested.nested_tensor_from_jagged(flat, offsets)
    return {"padded": flat.view(2, 3, -1), "packed": flat, "list": flat.split([2, 0, 4])}[layout]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_result_is_detached_and_in_the_callers_layout(device, layout):
    flats = [each.to(device).requires_grad_() for each in pair(6, 11)]
    kl = rv.exact_kl(*[laid_out(layout, each) for each in flats])
    rows = [kl] if layout == "packed" else kl if layout == "list" else kl.unbind()
    assert list(map(len, rows)) == {"padded": [3, 3], "packed": [6]}.get(layout, [2, 0, 4])
    assert not any(row.requires_grad for row in rows)
    assert torch.cat(rows).tolist() == pytest.approx(plain(*flats), 1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_value_is_read(layout):
    logits = laid_out(layout, torch.empty(6, 11, device="meta"))
    kl = rv.exact_kl(logits, logits)
    assert (kl[0] if layout == "list" else kl).is_meta


def test_jagged_views_of_a_padded_batch():
    padded, lengths = pair(2, 4, 5), torch.tensor([3, 1])
    kl = rv.exact_kl(*[torch.nested.narrow(x, 1, 0, lengths, torch.jagged) for x in padded])
    assert kl.values().tolist() == pytest.approx(plain(*padded).ravel()[[0, 1, 2, 4]], 1e-6)


class Largest(TorchDispatchMode):
    """Notes the size of the largest tensor that is not a view."""

    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_small_kl_over_a_large_sliced_vocabulary_is_accurate_in_little_memory(dtype):
    sliced = [each.to(dtype)[:, :-1] for each in pair(3, 9, 150_000, noise=1e-4)]
    with Largest() as largest:
        kl = rv.exact_kl(*sliced)
    assert kl.numpy() == pytest.approx(plain(*sliced), rel=1e-4, abs=1e-14)
    assert 0 < largest.nbytes <= 2**22


def test_words_that_are_ruled_out():
    rollout = torch.tensor([[0, -INF, -INF], [0, 0, -INF], [0, 0, 0], [-INF] * 3, [0, 0, 0]])
    logits = torch.tensor([[0, 0, -INF], [5, 5, -INF], [0, 0, -INF], [0, 0, 0], [0, math.nan, 0]])
    expected = [math.log(2), 0, INF, math.nan, math.nan]
    assert rv.exact_kl(rollout, logits).tolist() == pytest.approx(expected, nan_ok=True)


def test_it_is_never_negative_and_may_be_empty():
    logits = pair(200, 50)[0].double()
    assert rv.exact_kl(logits, logits + 0.1).min() == 0
    assert rv.exact_kl(logits[:0], logits[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("rollout_logits", "logits"),
    [
        (torch.ones(2, 5), torch.ones(2, 6)),
        ([torch.ones(2, 5)], torch.ones(1, 2, 5)),
        ([torch.ones(2, 5)], [torch.ones(3, 5)]),
        [
            torch.nested.nested_tensor_from_jagged(torch.ones(3, 5), torch.tensor([0, n, 3]))
            for n in (1, 2)
        ],
    ],
)
def test_a_misfit_names_the_cure(rollout_logits, logits):
    with pytest.raises(ValueError, match="same layout, positions and vocabulary"):
        rv.exact_kl(rollout_logits, logits)
