"""TRL 0.26 has no `off_policy_mask`. Its tensors are read all the same."""

import pytest
import trl

import rlvitals as rv
from tests.support.trl import ExpectedOfGroups, assert_reported, group_trainer

if not trl.__version__.startswith("0.26."):
    pytest.skip("needs TRL 0.26; see docs/trl.md", allow_module_level=True)


@pytest.mark.parametrize("options", [{"delta": 1.07}, {"importance_sampling_level": "sequence"}])
def test_figures_are_pooled(options, tmp_path, sidecar, run):
    trainer = group_trainer(tmp_path, max_steps=2, **options)
    expected = ExpectedOfGroups(trainer).values
    with rv.attach(trainer, run, sidecar.url) as reporter:
        trainer.train()
        assert reporter.flush(60)

    # This release trains on a rollout that no function judged, with a reward of 0.
    del expected["zero_advantage_fraction"]
    assert_reported(sidecar, run, expected)
    (point,) = sidecar.points(run, "zero_advantage_fraction")
    assert point["mean"] == pytest.approx(trainer.state.log_history[0]["frac_reward_zero_std"])
