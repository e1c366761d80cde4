"""What `diagnose` makes of scarce, broken and differently packed input."""

import json
import subprocess
import sys

import msgspec
import numpy as np
import pytest

import rlvitals as rv
from tests.core.diagnosis.small_model import sample

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(("responses", "length"), [(1, 1), (1, 40), (4, 5), (16, 0)])
def test_too_few_tokens_give_unknown(responses, length):
    batch = sample(responses=responses, staleness=0.5)
    batch["mask"][:, length:] = False
    assert rv.diagnose(rv.Rollouts(**batch)).cause == "unknown"


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("side", ["logp", "rollout_logp"])
def test_nonfinite_tokens_are_counted_and_hide_no_cause(side, value):
    batch = sample(temperature=0.7)
    batch[side][:, 7] = value
    diagnosis = rv.diagnose(rv.Rollouts(**batch))
    assert diagnosis.cause == "temperature"
    assert diagnosis.notes[0].endswith("log-prob: 16.")
    json.dumps(msgspec.to_builtins(diagnosis), allow_nan=False)


@pytest.mark.parametrize("rollout_logp", [None, np.full((16, 64), np.nan)])
def test_no_sampler_values_give_unknown(rollout_logp):
    diagnosis = rv.diagnose(rv.Rollouts(**{**sample(), "rollout_logp": rollout_logp}))
    assert (diagnosis.cause, diagnosis.k3) == ("unknown", None)


def test_lists_give_the_same_report_as_arrays():
    batch = sample(top_p=0.9)
    lengths = batch["mask"].sum(1)
    ragged = {
        name: [row[:length].tolist() for row, length in zip(rows, lengths, strict=True)]
        for name, rows in batch.items()
    }
    rows = [rv.Rollouts(**{name: each[[i]] for name, each in batch.items()}) for i in range(16)]
    whole = rv.diagnose(rv.Rollouts(**batch))
    assert str(rv.diagnose(rv.Rollouts(**ragged))) == str(rv.diagnose(rows)) == str(whole)
    x = (batch["logp"] - batch["rollout_logp"])[batch["mask"]]
    assert (whole.tokens, whole.k3) == (len(x), pytest.approx(np.mean(np.expm1(x) - x), rel=1e-3))


def test_bare_arrays_get_an_error_that_names_the_cure():
    with pytest.raises(TypeError, match=r"diagnose\(Rollouts\("):
        rv.diagnose(sample()["logp"])


def test_torch_is_not_imported():
    code = (
        "import sys, numpy as np, rlvitals as rv\n"
        "p = -np.random.default_rng(0).exponential(size=(16, 64))\n"
        "print(rv.diagnose(rv.Rollouts(p, np.roll(p, 1, 1), p < 0)).cause, 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout == "shift False\n"
