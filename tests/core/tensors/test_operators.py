"""Which operators the calls start on an accelerator, and how many. The `meta` device shows that."""

import pytest
import torch

import rlvitals as rv
from benchmarks.operators import CASES, count
from rlvitals.integrations.areal.loss import _sequence_means
from tests.core.tensors.test_harmless import batch, everything
from tests.support.operators import device_operators

# From the documentation of `torch.use_deterministic_algorithms`, under their names in ATen.
ADD_IN_ANY_ORDER = {"index_add", "scatter_add", "cumsum", "bincount", "histc"}
WRITE_IN_ANY_ORDER = {"index_put", "_index_put_impl", "index_copy", "put", "scatter", "median"}
# On CUDA, PyTorch compiles these for real numbers when they are first used, which needs NVRTC.
COMPILED_AT_RUN_TIME = {"exp2", "prod", "sinc", "erfc", "erfinv", "lgamma", "digamma", "i0"}


@pytest.mark.parametrize("case", CASES)
def test_a_micro_batch_takes_few_operators(case):
    assert 0 < count(case, "padded", 16, 8192) <= 80
    assert 0 < count(case, "packed", 16, 8192) <= 100


def gives_the_same_bits(operator):
    if operator.name == "scatter_reduce":
        return operator.arguments[4] in ("amax", "amin")
    if operator.name in ADD_IN_ANY_ORDER:
        return not operator.dtype.is_floating_point
    return operator.name not in WRITE_IN_ANY_ORDER


def test_every_operator_gives_the_same_bits_each_time_and_needs_no_compiler():
    def work():
        arguments = batch("packed", "meta")
        everything(**arguments)
        logp, mask, scores, offsets = map(arguments.get, ("logp", "mask", "scores", "cu_seqlens"))
        groups = scores.long()
        rv.group_advantages(scores, groups, episodes=groups)
        rv.value_stats(logp, logp, scores, mask, cu_seqlens=offsets)
        rv.exact_kl(logp, logp)
        _sequence_means(logp, mask != 0, offsets)
        for mode in "token_mean", "seq_mean", "prompt_mean":
            loss = logp.clone().requires_grad_()
            rv.aggregate_loss(loss, mask, mode, groups=groups, cu_seqlens=offsets).mean.backward()

    operators = device_operators(work)
    assert {"exp", "index_add"} <= {each.name for each in operators}
    assert {each.name for each in operators if not gives_the_same_bits(each)} == set()
    assert {each.name for each in operators} & COMPILED_AT_RUN_TIME == set()


def test_one_long_sequence_does_not_pad_the_others():
    lengths = torch.tensor([0, 50_000, *[2] * 500])
    tokens = torch.empty(int(lengths.sum()), device="meta")
    offsets = lengths.cumsum(0).to("meta")
    operators = device_operators(lambda: rv.mismatch_stats(*[tokens] * 3, cu_seqlens=offsets))
    [exponent] = [each.arguments[0] for each in operators if each.name == "exp"]
    assert exponent.numel() <= 1.25 * len(tokens)
