"""What-if answers, against really running `correct` with the other threshold."""

import json

import pytest
import torch

import rlvitals as rv

CASES = [
    ("seq_mean_k3", "upper", 0.02, [0.005, 0.03]),
    ("token_ratio", "upper", 2.0, [1.1, 1.4]),
    ("token_k3", "upper", 0.5, [0.001, 0.05]),
    ("veto_low", "lower", 0.1, [0.5, 0.7]),
]


def correct(**bounds):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(200, 30, generator=generator) * torch.rand(200, 1, generator=generator) * 0.4
    x[0, 0] = torch.nan
    mask = torch.arange(30) < torch.randint(1, 31, (200, 1), generator=generator)
    return rv.correct(x, torch.zeros_like(x), mask, rv.Correction(reject=[rv.Reject(**bounds)]))


def shares(**bounds):
    summaries = correct(**bounds).stats.summaries()
    names = {"tokens": "rejection_fraction", "sequences": "seq_rejection_fraction"}
    return {unit: summaries[name].mean for unit, name in names.items()}


@pytest.mark.parametrize(("criterion", "side", "current", "others"), CASES)
def test_the_bounds_hold_and_are_tight(sidecar, run, criterion, side, current, others):
    with rv.Reporter(run, sidecar.url) as reporter:
        reporter.log(1, correct(criterion=criterion, **{side: current}).stats)
        assert reporter.flush(30)
    for threshold in others:
        answer = sidecar.get("/v1/whatif", run=run, threshold=threshold)
        assert answer["current"] == current
        for unit, true in shares(criterion=criterion, **{side: threshold}).items():
            assert answer[unit]["low"] <= true <= answer[unit]["high"] < true + 0.1
            assert answer[unit]["estimate"] == pytest.approx(true, abs=0.025)

    found = json.loads(sidecar.command("whatif", run, "--rate", 0.1, "--json").stdout)["threshold"]
    rates = [shares(criterion=criterion, **{side: found[end]})["tokens"] for end in ("low", "high")]
    assert min(rates) <= 0.1 <= max(rates)
    assert sidecar.get("/v1/whatif", run=run, rate=0)["threshold"] is None


def test_a_run_without_histograms_is_told_how_to_get_them(sidecar, run):
    sidecar.step(run, 1, {"a": 1})
    done = sidecar.command("whatif", run, "--threshold", 1)
    assert (done.returncode, "rlvitals.correct" in done.stderr) == (2, True)


def test_a_lopsided_band_is_quoted_as_it_was_in_force(sidecar, run):
    histogram = {"bins": [-8], "tokens": [10], "sequences": [1], "lower": 0.8, "upper": 2}
    sidecar.push(run, {"step": 0, "last": True, "histograms": {"token_ratio": histogram}})
    assert (
        "token_ratio at 3 (now 0.8 to 2)" in sidecar.command("whatif", run, "--threshold", 3).stdout
    )
