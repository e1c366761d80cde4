"""The demo, run for real: a sidecar, two gloo ranks and a fault."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from statistics import mean
from types import SimpleNamespace

import pytest

from rlvitals.catalog import HEADLINE
from rlvitals_service.demo.plan import FAULT_STEPS, STEPS
from tests.support.needs import eventually, free_port
from tests.support.sidecar import Sidecar

BEFORE = slice(0, FAULT_STEPS.start)
DURING = slice(FAULT_STEPS.start, FAULT_STEPS.stop)
AFTER = slice(FAULT_STEPS.stop, STEPS)


@contextmanager
def demo(folder, *flags, port=None):
    """Start the demo in a process group of its own, which its children share."""
    command = [sys.executable, "-m", "rlvitals_service", "demo", "--port", str(port or free_port())]
    log = folder / "demo.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--data-dir", str(folder / "data"), *flags],
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process, log.read_text
        with pytest.raises(ProcessLookupError):  # The demo left no process behind.
            os.killpg(process.pid, 0)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """One whole run, in a folder that already has a run named `demo`, and a sidecar to read it."""
    folder = tmp_path_factory.mktemp("demo")
    reader = Sidecar(folder)
    try:
        reader.start().step("demo", 0, {"reward": -1})
        reader.stop()
        with demo(folder, "--exit") as (process, output):
            assert process.wait(300) == 0, output()
        yield SimpleNamespace(output=output(), sidecar=reader.start(), run="demo-2")
    finally:
        reader.stop()


def means(finished, metric, by=None):
    """Each step's mean, or with `by` those under each of the label's values."""
    if by is None:
        return [point["mean"] for point in finished.sidecar.points(finished.run, metric)]
    series = finished.sidecar.get("/v1/series", run=finished.run, metric=metric, by=by)["series"]
    return {each["labels"][by]: [point["mean"] for point in each["points"]] for each in series}


def test_a_whole_run_shows_learning_the_fault_and_its_alert(finished):
    """One test, so that parallel workers don't each train a model."""
    check_every_step_is_complete_and_the_earlier_run_is_untouched(finished)
    check_the_model_learns_with_ppo(finished)
    check_only_the_stale_rank_climbs_and_then_recovers(finished)
    check_the_tasks_divide_the_rollouts(finished)
    check_the_alert_fires_and_resolves(finished)
    check_the_table_holds_the_pooled_values(finished)


def check_every_step_is_complete_and_the_earlier_run_is_untouched(finished):
    others = ["reward", "entropy", "response_length", "truncated_fraction", "policy_loss"]
    for metric in [*HEADLINE, *others, "grad_norm"]:
        points = finished.sidecar.points(finished.run, metric)
        assert [(each["step"], each["state"]) for each in points] == [
            (step, "complete") for step in range(STEPS)
        ], metric
    assert [point["mean"] for point in finished.sidecar.points("demo", "reward")] == [-1]


def check_the_model_learns_with_ppo(finished):
    reward = means(finished, "reward")
    assert mean(reward[-10:]) > mean(reward[:10]) + 0.3
    clipfrac = means(finished, "clipfrac", by="update")
    assert max(clipfrac["0"]) == 0  # The first update's policy is still the old one.
    assert mean(clipfrac["2"]) > 0.005


def check_only_the_stale_rank_climbs_and_then_recovers(finished):
    for metric in ("k3", "rejection_fraction"):
        ranks = means(finished, metric, by="rank")
        usual = mean(ranks["1"][BEFORE])
        assert 0 < usual < 0.05, metric
        assert mean(ranks["1"][DURING]) > 10 * usual, metric
        assert mean(ranks["1"][AFTER]) < 4 * usual, metric
        assert mean(ranks["0"][DURING]) < 4 * usual, metric


def check_the_tasks_divide_the_rollouts(finished):
    for metric in ("reward", "k3", "clipfrac"):
        assert set(means(finished, metric, by="task")) == {"short", "long"}, metric
    lengths = means(finished, "response_length", by="task")
    assert mean(lengths["long"][AFTER]) > mean(lengths["short"][AFTER]) + 2


def check_the_alert_fires_and_resolves(finished):
    alerts = finished.sidecar.get("/v1/alerts", run=finished.run)["alerts"]
    (alert,) = [each for each in alerts if each["metric"] == "rejection_fraction"]
    assert FAULT_STEPS.start <= alert["step"] < FAULT_STEPS.start + 3
    assert alert["state"] == "resolved"
    told = ["The fault begins", "Alert (", "The fault ends", "Resolved: "]
    assert all(words in finished.output for words in told), finished.output


def check_the_table_holds_the_pooled_values(finished):
    for metric in HEADLINE:
        steps = finished.sidecar.points(finished.run, metric)[BEFORE]
        row = re.search(rf"\b{metric} +\S+ \(healthy\) +(\S+) +(\S+)", finished.output)
        pooled, naive = map(float, row.groups())
        exact = sum(step["sum"] for step in steps) / sum(step["count"] for step in steps)
        assert pooled == pytest.approx(exact, rel=1e-3)
        # Every step has the same number of micro-batches.
        assert naive == pytest.approx(mean(step["mean_of_means"] for step in steps), rel=1e-3)
        if metric == "rejection_fraction":
            assert naive > 1.1 * pooled


@pytest.mark.parametrize(
    ("send", "number", "after"),
    [(os.killpg, signal.SIGINT, "step   0"), (os.kill, signal.SIGTERM, "Training")],
    ids=["ctrl-c-while-training", "sigterm-while-starting"],
)
def test_a_signal_ends_every_process_quietly(tmp_path, send, number, after):
    with demo(tmp_path) as (process, output):
        eventually(lambda: after in output() or process.poll() is not None, timeout=120)
        send(process.pid, number)
        assert process.wait(60) == 128 + number, output()
    assert "Traceback" not in output()


def test_another_sidecar_on_the_port_is_not_taken_for_its_own(tmp_path, sidecar):
    with demo(tmp_path, "--exit", port=sidecar.port) as (process, output):
        assert process.wait(120) == 2
    assert str(sidecar.port) in output()
    assert "Training" not in output()
    assert "demo" not in [each["run"] for each in sidecar.get("/v1/runs")["runs"]]


def test_without_torch_it_names_the_extra():
    script = (
        "import sys; sys.modules['torch'] = None; from rlvitals_service.cli import main; main()"
    )
    result = subprocess.run([sys.executable, "-c", script, "demo"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "pip install '.[torch]'" in result.stderr
