"""All of verl on a real Ray cluster: two FSDP2 workers on the CPU, and two samplers.

One sampler applies a temperature that verl knows nothing of. Each launch takes minutes.
"""

import json
import re
from collections import defaultdict
from contextlib import contextmanager
from statistics import mean

import pytest

from tests.support.sidecar import Sidecar
from tests.trainers.verl.cluster import job, namespace, task

STEPS = list(range(1, job.STEPS + 1))
SAME_AS_VERL_S = [
    ("k3", "rollout_corr/k3_kl"),
    ("rejection_fraction", "rollout_corr/rollout_rs_masked_fraction"),
    ("seq_rejection_fraction", "rollout_corr/rollout_rs_seq_masked_fraction"),
    ("grad_norm", "actor/grad_norm"),
]


class FinishedRun:
    """What the sidecar stored, beside what verl and the samplers wrote down themselves."""

    def __init__(self, folder, sidecar):
        self.folder, self.sidecar = folder, sidecar

    def points(self, metric, role="driver", **query):
        return self.sidecar.points(job.RUN, metric, role=role, **query)

    def means(self, metric, role="driver", **query):
        return {point["step"]: point["mean"] for point in self.points(metric, role, **query)}

    def counts_by(self, label, metric, role="driver"):
        """`{label's value: {step: count}}`"""
        reply = self.sidecar.get("/v1/series", run=job.RUN, metric=metric, role=role, by=label)
        return {
            series["labels"].get(label): {each["step"]: each["count"] for each in series["points"]}
            for series in reply["series"]
        }

    def logged(self, launch, name):
        rows = self._rows(launch, "metrics")
        return {row["step"]: row["data"][name] for row in rows if name in row["data"]}

    def sampled(self, launch, sampler, version):
        return [row["tokens"] for row in self._rows(launch, sampler) if row["version"] == version]

    def _rows(self, launch, name):
        lines = (self.folder / launch / f"{name}.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]


@contextmanager
def finished(scenario, folder):
    job.run(scenario, folder)
    sidecar = Sidecar(folder).start()  # On the database that the one beside Ray has left.
    try:
        yield FinishedRun(folder, sidecar)
    finally:
        sidecar.stop()


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    with finished("killed_and_resumed", tmp_path_factory.mktemp("resumed")) as run:
        yield run


@pytest.fixture(scope="module")
def one_step_off(tmp_path_factory):
    with finished("one_step_off", tmp_path_factory.mktemp("one_step_off")) as run:
        yield run


@pytest.fixture(scope="module")
def fully_async(tmp_path_factory):
    with finished("fully_async", tmp_path_factory.mktemp("fully_async")) as run:
        yield run


@pytest.fixture(params=["resumed", "one_step_off", "fully_async"])
def any_run(request):
    return request.getfixturevalue(request.param)


def launch_of(step):
    return "first" if step <= job.SAVED_STEP else "second"


def sampled_for(run, step, samplers=(job.HEALTHY, job.FAULTY)):
    return [each for name in samplers for each in run.sampled(launch_of(step), name, step - 1)]


def test_the_network_that_the_tests_are_in_is_refused_for_ray():
    with pytest.raises(SystemExit, match="its own network namespace"):
        namespace.require_loopback_only(namespace.current_network())


@pytest.mark.parametrize(("metric", "name"), SAME_AS_VERL_S)
def test_each_step_has_the_value_of_the_launch_that_counts(resumed, metric, name):
    expected = {step: resumed.logged(launch_of(step), name)[step] for step in STEPS}
    assert resumed.means(metric) == pytest.approx(expected, rel=1e-4)


def test_the_step_that_was_redone_differs_between_the_launches(resumed):
    """Otherwise the other tests could not tell which launch counts."""
    first, second = (
        resumed.sampled(each, job.FAULTY, job.SAVED_STEP) for each in ("first", "second")
    )
    assert 0 < sum(map(len, first)) != sum(map(len, second))


def test_every_step_is_complete_and_counts_each_sampled_token_once(resumed):
    tokens = {step: sum(map(len, sampled_for(resumed, step))) for step in STEPS}
    driver, workers = resumed.points("k3"), resumed.points("approxkl", "trainer")
    assert {point["state"] for point in driver + workers} == {"complete"}
    assert {point["step"]: point["count"] for point in driver} == tokens

    rejected = resumed.means("rejection_fraction")
    kept = {step: round(tokens[step] * (1 - rejected[step])) for step in STEPS}
    assert {point["step"]: point["count"] for point in workers} == kept
    assert len(resumed.counts_by("rank", "approxkl", "trainer")) == 2


def test_the_reward_is_that_of_the_sampled_responses(resumed):
    def score(tokens):
        return task.compute_score(" ".join(task.WORDS[token] for token in tokens if token > 1))

    expected = {s: sum(map(score, sampled_for(resumed, s))) / job.RESPONSES for s in STEPS}
    assert resumed.means("reward") == pytest.approx(expected, rel=1e-5)


def test_each_sampler_is_credited_with_its_own_tokens(resumed):
    assert resumed.counts_by("sampler", "k3") == {
        name: {step: sum(map(len, sampled_for(resumed, step, [name]))) for step in STEPS}
        for name in (job.HEALTHY, job.FAULTY)
    }


def test_one_step_off_has_verl_s_own_values_a_step_behind(one_step_off):
    for metric, name in SAME_AS_VERL_S:
        expected = one_step_off.logged("first", name)
        assert one_step_off.means(metric) == pytest.approx(expected, rel=1e-4)
    lags = one_step_off.counts_by("lag", "k3")
    assert {lag: list(counts) for lag, counts in lags.items()} == {"0": [1], "1": STEPS[1:]}


def test_the_alert_names_the_faulty_sampler_and_its_temperature(any_run):
    alerts = any_run.sidecar.alerts(run=job.RUN)
    mismatches = [each for each in alerts if each["rule"] == "mismatch"]
    assert len(mismatches) == len(list(any_run.folder.glob("*/console.log")))  # One a launch.
    for each in mismatches:
        assert each["cause"] == "temperature"
        assert f"confined to the responses with sampler {job.FAULTY} " in each["message"]
        assert f"a temperature of {job.WRONG_TEMPERATURE:.2f}" in each["message"]
    assert not any(job.HEALTHY in alert["message"] for alert in alerts)


def test_the_run_finishes_with_every_step_complete_and_no_warning(any_run):
    for points in (any_run.points("k3"), any_run.points("approxkl", "trainer")):
        assert [(each["step"], each["state"]) for each in points] == [
            (s, "complete") for s in STEPS
        ]
    assert {each["state"] for each in any_run.sidecar.get("/v1/runs")["runs"]} == {"finished"}
    for log in any_run.folder.glob("*/console.log"):
        assert not re.findall(r"rlvitals(?: \(run|:).*", log.read_text())


@pytest.mark.parametrize("trainer", ["one_step_off", "fully_async"])
def test_the_healthy_sampler_is_closest_to_the_trainer_where_the_lag_is_0(request, trainer):
    """Only bf16 parts them there. So the weights show whether verl's versions were read rightly."""
    run, gaps = request.getfixturevalue(trainer), defaultdict(list)
    query = {"run": job.RUN, "slice": f"sampler={job.HEALTHY}", "limit": 500}
    for each in run.sidecar.get("/v1/rollouts", **query)["rollouts"]:
        pairs = zip(each["logp"], each["rollout_logp"], strict=True)
        gaps[each["step"], each["lag"][0]] += [abs(a - b) for a, b in pairs]
    fresh = [mean(each) for (_, lag), each in gaps.items() if lag == 0]
    stale = [mean(each) for (_, lag), each in gaps.items() if lag > 0]
    assert 1.5 * max(fresh) < min(stale)


def test_what_if_and_the_worst_sequences_come_from_verl_s_rejection(any_run):
    query = {"run": job.RUN, "role": "driver"}
    worst = any_run.sidecar.get("/v1/detail", **query)["worst"]
    assert sorted(step["step"] for step in worst) == STEPS
    assert all(int(each["id"]) < task.PROMPTS for step in worst for each in step["sequences"])

    points = any_run.points("rejection_fraction")
    rejected = sum(p["mean"] * p["count"] for p in points) / sum(p["count"] for p in points)
    answer = any_run.sidecar.get("/v1/whatif", criterion="token_ratio", threshold=2.0, **query)
    assert 0 < answer["tokens"]["low"] <= rejected <= answer["tokens"]["high"]
