"""The demo's other whole runs. These need only the usual test environment."""

import pytest

from rlvitals_service.demo.scenario import FAULT_STEPS, FAULTS, STEPS, FaultName
from tests.support.demo import WHOLE_RUN, as_fired, demo, first_and_last, replayed_alerts
from tests.support.needs import PATIENCE, eventually


@pytest.fixture
def sidecar(new_sidecar):
    """Not the shared one, so that each test's run is named `demo`."""
    return new_sidecar().start()


def alerts_of(fault, folder, sidecar, until):
    """Train as far as the step `until`, which saves the time of the rest, and give the alerts."""
    with demo(folder, "--exit", "--url", sidecar.url, "--fault", fault) as (process, output):

        def far_enough():
            assert process.poll() is None, output()
            return f"step {until:3}" in output() and "Alert (" in output()

        eventually(far_enough, timeout=WHOLE_RUN)
        # How much further it has trained meanwhile depends on the machine.
        alerts = [alert for alert in replayed_alerts(sidecar) if alert["step"] <= until]
        alerts.sort(key=lambda alert: alert["id"])
        process.terminate()
        process.wait(PATIENCE)
    start = FAULTS[FaultName(fault)].steps.start
    assert start <= alerts[0]["step"] < start + 3, output()
    # Whether the cause was known at once depends on when the rollouts arrived.
    assert as_fired(alerts[0]).partition(". ")[0] in output()
    return alerts


def test_a_wrong_temperature_is_everywhere_and_blamed_on_the_samplers(tmp_path, sidecar):
    alerts = alerts_of("temperature", tmp_path, sidecar, until=60)
    lead = alerts[0]
    assert (lead["rule"], lead["suspects"]) == ("mask_rate", [])
    assert "The rise is everywhere" in lead["message"]
    assert lead["cause"] == "temperature"
    # With few tokens left the updates are noisy, but not by the learning rate's fault.
    assert not [each for each in alerts if "lower the learning rate" in as_fired(each)]


def test_a_failing_judge_is_named_by_its_task_and_is_no_fall_in_reward(tmp_path, sidecar):
    (alert,) = alerts_of("environment", tmp_path, sidecar, until=FAULT_STEPS.stop)
    assert alert["rule"] == "invalid_rollouts"
    for report in first_and_last([alert]):
        assert report["suspects"] == [{"task": "long"}]
        assert "task=long" in report["message"]


def test_too_high_a_learning_rate_is_told_to_come_down(tmp_path, sidecar):
    alerts = alerts_of("learning-rate", tmp_path, sidecar, until=60)
    assert (alerts[0]["rule"], alerts[0]["leads"]) == ("approxkl", True)
    for report in first_and_last(alerts[:1]):
        assert report["suspects"] == []
        assert report["message"].endswith(
            "lr is 10 times its usual level: lower the learning rate."
        )


def test_a_run_without_a_fault_is_quiet(tmp_path, sidecar):
    with demo(tmp_path, "--exit", "--url", sidecar.url, "--fault", "none") as (run, output):
        assert run.wait(WHOLE_RUN) == 0, output()
    assert [point["state"] for point in sidecar.points("demo", "k3")] == ["complete"] * STEPS
    assert replayed_alerts(sidecar) == []
    assert "No alert fired." in output() or "Steps take" in output()
    assert "fault" not in output()
