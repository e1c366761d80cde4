"""DTensors on two real ranks. Only one rank calls rlvitals, so a collective could not finish."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import rlvitals as rv
from tests.support.ranks import on_ranks

LOGP = -torch.arange(8.0).view(2, 4) / 8
RULE = rv.Correction(rv.Weights("token", 2), [rv.Reject("group_mean_k3", 0.2)])


def calls(logp, ids):
    """Each takes one of its arguments as a DTensor, and gives a tensor or `Stats`."""
    zeros, ones = torch.zeros(2, 4), torch.ones(2, 4)
    return [
        lambda: rv.mismatch_stats(logp, zeros, ones),
        lambda: rv.mismatch_stats(LOGP, zeros, ones, lag=ids),
        lambda: rv.mismatch_stats(LOGP, zeros, ones).label({"task": ids}),
        lambda: rv.policy_stats(LOGP, zeros, ones, advantages=logp),
        lambda: rv.measure({"logp": logp}),
        lambda: rv.measure({"ids": [ids, ids]}),
        lambda: rv.correct(logp, zeros, ones, RULE, groups=[0, 1]).weights,
        lambda: rv.correct(LOGP, zeros, ones, RULE, groups=ids).mask,
        lambda: rv.group_advantages(ids, [0, 0]).advantages,
        lambda: rv.aggregate_loss(logp, ones).total,
        lambda: rv.exact_kl(zeros, logp),
    ]


def plain(result):
    return result.summaries() if isinstance(result, rv.Stats) else result.tolist()


def test_a_whole_value_is_read_and_a_part_is_refused(tmp_path):
    def work():
        mesh, pair = init_device_mesh("cpu", (2,)), (LOGP, torch.arange(2))
        # A dimension of one rank cuts nothing.
        wide = init_device_mesh("cpu", (2, 1))
        whole = [distribute_tensor(each, wide, [Replicate(), Shard(0)]) for each in pair]
        cut = [distribute_tensor(each, mesh, [Shard(0)]) for each in pair]
        gathered = [each.full_tensor() for each in cut]
        if dist.get_rank():
            return None
        for call in calls(*cut):
            with pytest.raises(TypeError, match=r"only a part.*\.full_tensor\(\)"):
                call()
        loss = whole[0].requires_grad_()
        rv.aggregate_loss(loss, torch.ones(2, 4)).mean.backward()
        assert loss.grad.to_local().tolist() == [[1 / 8] * 4] * 2
        return [[plain(call()) for call in calls(*each)] for each in (whole, gathered, pair)]

    whole, gathered, expected = on_ranks(tmp_path, 2, work)[0]
    assert whole == gathered == expected


def test_fsdp2s_gradient_norm_is_logged_and_a_partial_value_costs_no_other(
    tmp_path, sidecar, caplog
):
    def work():
        mesh = init_device_mesh("cpu", (2,))
        model = fully_shard(torch.nn.Linear(3, 4, bias=False), mesh=mesh)
        model(torch.ones(1, 3)).sum().backward()  # Each of the 12 gradients is 1.
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 100.0)
        term = DTensor.from_local(torch.ones(()), mesh, [Partial()])
        assert isinstance(norm, DTensor)
        if dist.get_rank():
            return None
        with pytest.raises(TypeError, match=r"term is a DTensor.*\.full_tensor\(\)"):
            rv.measure({"term": term})
        with rv.Reporter("fsdp2", url=sidecar.url, rank=0, world_size=1) as reporter:
            reporter.log(0, rv.measure({"measured": norm, "lr": 0.5}))
            reporter.log(0, {"grad_norm": norm, "term": term, "reward": 2.0})
        return caplog.messages

    said = on_ranks(tmp_path, 2, work)[0]
    assert any("'term'" in each and ".full_tensor()" in each for each in said)
    expected = {"measured": math.sqrt(12), "grad_norm": math.sqrt(12), "lr": 0.5, "reward": 2}
    found = {name: sidecar.points("fsdp2", name)[0]["mean"] for name in expected}
    assert found == pytest.approx(expected)
