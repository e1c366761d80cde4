"""The calls run inside a training step, and must leave it as they found it."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import rlvitals as rv
from rlvitals.stats import nbytes
from tests.core.tensors.reference import LAYOUTS, arrange, options

ROWS = {
    "logp": [[-1.0, -0.5, -2.0], [-0.1], [-3.0, -1.0]],
    "other": [[-1.5, -0.4, -2.0], [-0.9], [-2.0, -1.1]],
    "mask": [[1, 1, 0], [1], [1, 1]],
}
CRITERIA = ("token_ratio", "token_k3", "seq_max_k3", "group_mean_k2", "veto", "seq_mean_kl")
RULES = (
    rv.Correction(rv.Weights("token", 2, normalize=True), [rv.Reject(c, 1.5) for c in CRITERIA]),
    rv.Correction(rv.Weights("sequence", 2, 0.5, "zero", normalize=2)),
)


def batch(layout="padded", device="cpu"):
    tensors = {name: arrange(layout, rows, device=device, padding=0) for name, rows in ROWS.items()}
    scores = torch.tensor([1.0, -1, -1], device=device)
    return tensors | {"scores": scores} | options(layout, ROWS["mask"], device)


def everything(**arguments):
    return common_calls(**arguments) + lags_and_clips(**arguments)


def lags_and_clips(logp, other, mask, scores, **packing):
    return (
        rv.mismatch_stats(logp, other, mask, lag=mask, **packing)
        + rv.correct(logp, other, mask, RULES[1], lag=scores, **packing).stats
        + rv.policy_stats(logp, other, mask, advantages=other, dual_clip=2.0, **packing)
        + rv.policy_stats(logp, other, mask, advantages=scores, level="sequence", **packing)
    )


def common_calls(logp, other, mask, scores, **packing):
    extras = {"groups": scores.long(), "token_kl": other}
    return (
        sum(rv.correct(logp, other, mask, rule, **extras, **packing).stats for rule in RULES)
        + rv.policy_stats(logp, other, mask, advantages=scores, entropy=logp, **packing)
        + rv.policy_stats(logp, other, mask, advantages=other, ref_logp=other, **packing)
        + rv.mismatch_stats(logp, other, mask, **packing)
        + rv.rejection_stats(mask, scores > 0, **packing)
        + rv.measure({"token": logp, "sequence": scores, "one": scores[0], "n": 3}, mask, **packing)
        + rv.measure({"unmasked": logp})
    )


def storage(arguments):
    for value in arguments.values():
        if isinstance(value, list):
            yield from value
        else:
            yield from (value.values(), value.offsets()) if value.is_nested else (value,)


def assert_close(stats, expected):
    summaries = stats.summaries()
    for name, summary in expected.summaries().items():
        for field in ("count", "sum", "m2", "min", "max", "nonfinite"):
            found, wanted = getattr(summaries[name], field), getattr(summary, field)
            assert found == (None if wanted is None else pytest.approx(wanted, 1e-5))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_call_reads_a_value(layout):
    stats = everything(**batch(layout, "meta"))
    with pytest.raises(NotImplementedError, match="meta"):
        stats.summaries()


def test_numbers_in_a_list_join_its_tensors_on_their_device():
    one, row = torch.ones((), device="meta"), torch.ones(2, device="meta")
    assert rv.group_advantages([one, None, 2.0], [0, 0, 0]).advantages.is_meta
    assert rv.aggregate_loss([row, []], [row, []]).total.is_meta


def test_labels_may_mix_tensors_with_other_values():
    rewards = rv.group_advantages([1, 2, 4, 8], [0] * 4).stats
    labelled = rewards.label({"v": [torch.tensor(1), None, torch.tensor(2), "2"]})
    parts = labelled.summaries()["reward"].by["v"]
    assert {value: part.sum for value, part in parts.items()} == {"1": 1, "": 2, "2": 12}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_default_device_changes_nothing(layout):
    arguments = batch(layout)
    with torch.device("meta"):
        stats = everything(**arguments)
    assert stats.summaries() == everything(**arguments).summaries()


def test_a_dry_run_on_fake_tensors_leaves_no_trace():
    def dry_then_real():
        with FakeTensorMode():
            rv.mismatch_stats(*torch.zeros(3, 4, 6))
        return rv.mismatch_stats(*torch.ones(3, 4, 6)).summaries()["k3"]

    with ThreadPoolExecutor(1) as thread:  # Its scratch memory is yet to be made.
        assert thread.submit(dry_then_real).result().count == 24


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_are_unchanged_and_free_to_change(layout):
    arguments = batch(layout)
    stats = everything(**arguments)
    for used, fresh in zip(storage(arguments), storage(batch(layout)), strict=True):
        assert torch.equal(used, fresh)
        used.fill_(7)
    assert stats.summaries() == everything(**batch(layout)).summaries()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_graph_is_kept_alive(layout):
    weight = torch.ones((), requires_grad=True)
    saved = torch.ones(())
    arguments = batch(layout)
    logp, scale = arguments["logp"], weight * saved
    arguments["logp"] = [each * scale for each in logp] if layout == "list" else logp * scale
    arguments["scores"] = arguments["scores"] * scale
    stats, alive = everything(**arguments), weakref.ref(saved)
    del saved, scale
    assert alive() is not None
    del arguments
    gc.collect()
    assert alive() is None
    assert stats.summaries()["approxkl"].count == 20


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(layout, mode):
    with mode():
        stats = everything(**batch(layout))
    assert stats.summaries() == everything(**batch(layout)).summaries()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_stats_can_be_read_again_elsewhere(device, layout):
    stats = everything(**batch(layout, device))
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(stats.summaries).result()
    assert first == stats.summaries() == pickle.loads(pickle.dumps(stats)).summaries()


def test_threads_do_not_share_scratch_memory():
    def k1(gap):
        logp = torch.full((4, 4096), gap)
        return rv.mismatch_stats(0 * logp, logp, logp).summaries()["k1"].mean

    gaps = [float(1 + n % 16) for n in range(64)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(k1, gaps)) == gaps


def test_stats_keep_a_row_per_sequence_and_not_the_tokens():
    logp = torch.zeros(4, 50_000)
    assert 0 < nbytes(rv.mismatch_stats(logp, logp, logp == 0)) < 5000


@pytest.mark.parametrize(
    ("layout", "calls", "backend"),
    [
        ("padded", common_calls, "aot_eager"),
        ("packed", common_calls, "aot_eager"),
        ("padded", lags_and_clips, "eager"),
    ],
)
def test_a_compiler_traces_the_calls_whole(layout, calls, backend):
    compiled = torch.compile(calls, backend=backend, fullgraph=True)
    assert_close(compiled(**batch(layout)), calls(**batch(layout)))
