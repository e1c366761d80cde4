import math

import pytest
import torch

import rlvitals as rv

PADDED, FLAT = torch.ones(2, 3), torch.ones(6)
RAGGED = [torch.ones(2), torch.ones(4)]


@pytest.mark.parametrize(
    ("logp", "mask", "cu_seqlens", "cure"),
    [
        (PADDED, torch.ones(2, 5), None, r"\(2, 5\).*\(2, 3\).*slice it to the response"),
        (PADDED, torch.ones(3), None, "same layout and shape"),
        (PADDED, RAGGED, None, "same layout and shape"),
        (RAGGED, PADDED, None, "same layout and shape"),
        (RAGGED, RAGGED[::-1], None, "lengths of mask differ"),
        (RAGGED, [FLAT], None, "mask has 1 sequences but logp has 2"),
        ([PADDED], [PADDED], None, r"logp\[0\].*one 1-D tensor per sequence"),
        (torch.ones(2, 3, 4), PADDED, None, "one value per token"),
        (PADDED, PADDED, [0, 3, 6], "Leave cu_seqlens out"),
        (FLAT, FLAT, [2, 6], "leading 0"),
        (FLAT, FLAT, [0, 2, 5], "rise from 0 to the number of tokens, 6"),
        (FLAT, FLAT, [0, 4, 2, 6], "cumulative lengths"),
        (FLAT, FLAT, [0.0, 6.0], "1-D integers"),
        (FLAT, FLAT, [], "1-D integers"),
        (FLAT, FLAT.to("meta"), None, "one device"),
    ],
)
def test_a_misfit_names_the_cure(logp, mask, cu_seqlens, cure):
    with pytest.raises(ValueError, match=cure):
        rv.mismatch_stats(logp, logp, mask, cu_seqlens=cu_seqlens)


@pytest.mark.parametrize("offsets", [[0, 2, 5], [0, 400, 6], [-50, -90, 6], [3, 3, 10**9]])
def test_bad_offsets_on_a_device_index_nothing_out_of_range_and_fail_the_read(monkeypatch, offsets):
    with monkeypatch.context() as patch:  # Offsets on a device can't be checked in the call.
        patch.setattr("rlvitals.tensors.engine.grid._is_readable", lambda _: False)
        stats = rv.policy_stats(FLAT, FLAT, FLAT, advantages=[1, 2], cu_seqlens=offsets)
        rule = rv.Correction(rv.Weights("sequence", 2), [rv.Reject("seq_mean_k3", 1)])
        stats += rv.correct(FLAT, FLAT, FLAT, rule, cu_seqlens=offsets).stats
    with pytest.raises(ValueError, match="cumulative lengths"):
        stats.summaries()


@pytest.mark.parametrize("clip", [-0.1, math.nan, (0.2,), (0.2, -1), "0.2", None])
def test_an_impossible_clip(clip):
    with pytest.raises(ValueError, match=r"such as 0\.2"):
        rv.policy_stats(FLAT, FLAT, FLAT, clip=clip)


def test_advantages_that_fit_neither_tokens_nor_sequences():
    with pytest.raises(ValueError, match=r"advantages has shape \(3,\).*each of 2 sequences"):
        rv.policy_stats(PADDED, PADDED, PADDED, advantages=torch.ones(3))


@pytest.mark.parametrize(
    ("arguments", "error", "cure"),
    [
        ((FLAT,), TypeError, "by name"),
        (({"": 1},), ValueError, "string of 1 to 256"),
        (({3: 1},), ValueError, "string of 1 to 256"),
        (({"a": "3"},), TypeError, "a is a str"),
        (({"a": {"b": 1}},), TypeError, "a is a dict"),
        (({"a": None},), TypeError, "a is None"),
        (({"a": FLAT}, PADDED), ValueError, "call of its own"),
    ],
)
def test_measure_names_the_cure(arguments, error, cure):
    with pytest.raises(error, match=cure):
        rv.measure(*arguments)
