from types import SimpleNamespace

import msgspec
import pytest
from prometheus_client import CollectorRegistry, exposition
from prometheus_client.openmetrics import exposition as openmetrics
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from rlvitals import catalog
from rlvitals.summary import Summary
from rlvitals_service.exporters.prometheus.runs import live_runs_text
from rlvitals_service.store.totals import Totals
from tests.support.needs import eventually
from tests.support.prometheus import Prometheus, lint, samples

ODD_NAMES = {"val-x/acc@4": 1, "a/b": 2, "a_b": 3, "a_count": 4, 'q"\\\n奖': 5, "k3_sum": 6}


def scrape(store, encode=exposition.generate_latest):
    ending = encode(CollectorRegistry())
    return b"".join([*live_runs_text(store.database, 900, encode), ending]).decode()


def trainer(store, run="r"):
    return samples(scrape(store), run=run, role="trainer")


def test_the_text_is_what_prometheus_client_writes_for_the_same_samples(store):
    for run in ("r", 'q"\\\n奖'):
        stats = ODD_NAMES | {"k3": 1e-9, "k1": -1e22, "rejection_fraction/x": "NaN"}
        store.step(123_456_789, stats, run=run)
    text = scrape(store, openmetrics.generate_latest)
    parsed = SimpleNamespace(collect=lambda: text_string_to_metric_families(text))
    assert text == openmetrics.generate_latest(parsed).decode()
    assert scrape(store) == exposition.generate_latest(parsed).decode()


def test_gauge_is_the_latest_pooled_mean_and_counters_hold_every_step(store):
    store.step(1, {"k3": {"sum": 4, "count": 4}}, rank=0, world_size=2)
    store.step(1, {"k3": {"sum": 6, "count": 2}}, rank=1, world_size=2)
    assert trainer(store)["rlvitals_k3"] == 10 / 6
    store.step(2, {"k3": {"sum": 1, "count": 4}}, rank=0, world_size=2)
    assert trainer(store)["rlvitals_step"] == 1
    store.step(2, {"k3": {"sum": "NaN", "count": 3}}, rank=1, world_size=2)
    assert trainer(store) == {
        "rlvitals_step": 2,
        "rlvitals_k3": 0.25,
        "rlvitals_k3_sum_total": 11,
        "rlvitals_k3_count_total": 10,
        "rlvitals_k3_nonfinite_total": 3,
        "rlvitals_nonfinite_total": 3,
    }


def test_headline_counters_start_at_zero(store):
    store.push()
    assert trainer(store) == {"rlvitals_nonfinite_total": 0} | {
        f"rlvitals_{name}_{part}_total": 0
        for name in ("rejection_fraction", "k3", "approxkl", "clipfrac")
        for part in ("sum", "count")
    }


def test_undefined_mean_is_left_out(store):
    store.step(1, {"k3": 0.5})
    store.step(2, {"k3": "NaN"})
    found = trainer(store)
    assert "rlvitals_k3" not in found
    assert found["rlvitals_k3_nonfinite_total"] == 1


def test_negative_sum_of_an_unsigned_metric_has_its_own_counter(store):
    store.step(1, {"k3": 5})
    store.step(2, {"k3": -2})
    found = trainer(store)
    assert found["rlvitals_k3"] == -2
    assert (found["rlvitals_k3_sum_total"], found["rlvitals_k3_negative_sum_total"]) == (5, 2)


def counters(store):
    found = samples(scrape(store), run="r", role="trainer", metric="x")
    parts = ("positive_sum", "negative_sum", "count", "outsized")
    return [found.get(f"rlvitals_custom_{part}_total") for part in parts]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([3e19, 1.5, 1.5], [3, 0, 2, 1]),
        ([1.5, -3e19, -1.5, 1.5], [3, 1.5, 3, 1]),
        ([1.5, 3e19, "NaN", 1.5], [3, 0, 2, 1]),
        ([3e19, 3e19, 3e19], [9e19, 0, 3, None]),  # Such as a count of FLOPs.
        ([1.5, 3e19, 3e19, 1.5, 1.5], [3, 0, 2, None]),  # The counters restart.
        ([1e-20, 1e9, 1e-20, 0], [1e9, 0, 4, None]),
    ],
)
def test_a_huge_value_does_not_freeze_the_counters(store, values, expected):
    for step, value in enumerate(values):
        store.step(step, {"x": value})
    assert counters(store) == expected


def test_a_counter_that_was_stored_frozen_moves_again():
    stored = {"tallies": {"x": [101.0, 2.0, 3e19, 0.0]}, "latest": {"x": [100, 1.5]}, "step": 100}
    totals = msgspec.msgpack.decode(msgspec.msgpack.encode(stored), type=Totals)
    totals.add({"x": Summary(1, 1.5)})
    tally = totals.tallies["x"]
    assert (tally.positive, tally.count, tally.nonfinite) == (1.5, 1, 2)


@pytest.mark.parametrize("before", [0, 1, 3])
def test_the_gauges_follow_the_run_after_a_stray_step(store, before):
    for step in range(before):
        store.step(step, {"k3": 0.02})
    store.step(1_000_000, {"k3": 0.5})
    for step in range(before, before + 3):
        store.step(step, {"k3": 0.77})
    found = trainer(store)
    assert (found["rlvitals_step"], found["rlvitals_k3"]) == (before + 2, 0.77)


@pytest.mark.parametrize("steps", [(0, 5000, 0), (5000, 5001, 0, 1, 2), (1, 3, 2)])
def test_late_records_of_earlier_steps_leave_the_gauges_alone(store, steps):
    for step in steps:
        store.step(step, {"k3": step})
    found = trainer(store)
    assert found["rlvitals_step"] == found["rlvitals_k3"] == max(steps)


def test_derived_metric_has_only_a_gauge(store):
    # The weights 1 and 3 give (1 + 3)² / (2 × (1 + 9)).
    store.step(1, {"is_weight": {"sum": 4, "count": 2, "m2": 2}, "is_weight_chi2": 7})
    found = {k: v for k, v in trainer(store).items() if "sample_size" in k or "is_weight_chi2" in k}
    assert found == {"rlvitals_effective_sample_size": 0.8, "rlvitals_is_weight_chi2": 0.25}


def test_criteria_stay_out_of_the_overall_rejection_families(store):
    stats = {"rejection_fraction": 0.5, "rejection_fraction/veto": 0.25}
    store.step(1, stats | {"criterion_rejection_fraction": 9})
    assert {k: v for k, v in trainer(store).items() if "rejection" in k and "_total" not in k} == {
        "rlvitals_rejection_fraction": 0.5,
        "rlvitals_criterion_rejection_fraction{criterion=veto}": 0.25,
        "rlvitals_custom{metric=criterion_rejection_fraction}": 9,
    }


def test_a_metric_that_joined_the_catalog_keeps_its_custom_series(store):
    store.step(1, {"grad_norm": 2, "lr": 0.5, "reward/format": 0.25})
    expected = {
        "rlvitals_grad_norm": 2,
        "rlvitals_grad_norm_sum_total": 2,
        "rlvitals_custom{metric=grad_norm}": 2,
        "rlvitals_custom_positive_sum_total{metric=grad_norm}": 2,
        "rlvitals_lr": 0.5,
        "rlvitals_custom{metric=lr}": 0.5,
        "rlvitals_custom{metric=reward/format}": 0.25,
    }
    assert expected.items() <= trainer(store).items()


def test_every_family_is_valid_in_both_formats(store):
    names = [*catalog.METRICS, "rejection_fraction/veto", "rejection_fraction/", *ODD_NAMES]
    for step, value in enumerate(("NaN", -1, 1)):
        store.step(step, dict.fromkeys(names, value), run='a "run"\n')
    text = scrape(store)
    assert lint(text) == ""
    found = samples(text, run='a "run"\n', role="trainer")
    assert {f"rlvitals_{name}" for name in catalog.METRICS} <= found.keys()
    families = text_string_to_metric_families(scrape(store, openmetrics.generate_latest))
    assert sum(len(family.samples) for family in families) == len(found)


def test_any_role_keeps_the_whole_run_alive(store):
    store.now -= 5000
    store.step(1, {"k3": 1}, run="alive", role="eval")
    store.now += 5000 - 901
    store.step(1, {"k3": 1}, run="silent")
    store.now += 901
    store.push(run="alive")
    assert samples(scrape(store), run="alive", role="eval")["rlvitals_k3"] == 1
    assert samples(scrape(store), run="silent") == {}


def test_odd_names_keep_their_own_values(sidecar, run):
    sidecar.step(run, 1, ODD_NAMES)
    text = sidecar.get("/metrics")
    assert lint(text) == ""
    for name, value in ODD_NAMES.items():
        assert samples(text, run=run, role="trainer", metric=name)["rlvitals_custom"] == value
        assert [point["mean"] for point in sidecar.points(run, name)] == [value]


def test_prometheus_3_gets_the_format_that_it_prefers(sidecar, run):
    sidecar.step(run, 1, ODD_NAMES)
    accept = (
        "application/openmetrics-text;version=1.0.0;escaping=allow-utf-8;q=0.6,"
        "application/openmetrics-text;version=0.0.1;q=0.5,"
        "text/plain;version=1.0.0;escaping=allow-utf-8;q=0.4,"
        "text/plain;version=0.0.4;q=0.3,*/*;q=0.2"
    )
    reply = sidecar.request("GET", "/metrics", headers={"Accept": accept})
    assert reply.headers["Content-Type"].startswith("application/openmetrics-text; version=1.0.0")
    families = {each.name: each for each in text_string_to_metric_families(reply.data.decode())}
    own = [sample for sample in families["rlvitals_custom"].samples if sample.labels["run"] == run]
    assert {sample.labels["metric"]: sample.value for sample in own} == ODD_NAMES


def test_silent_run_leaves_the_scrape_and_stays_in_the_store(new_sidecar):
    sidecar = new_sidecar("--stale-after", 2).start()
    sidecar.step("silent", 1, {"k3": 1})
    sidecar.step("alive", 1, {"k3": 2})

    def scraped_runs():
        sidecar.push("alive")
        return {key for key in samples(sidecar.get("/metrics")) if key.startswith("rlvitals_k3{")}

    eventually(lambda: scraped_runs() == {"rlvitals_k3{role=trainer,run=alive}"})
    assert [sidecar.points(run, "k3")[0]["mean"] for run in ("silent", "alive")] == [1, 2]


def test_counters_never_go_back_over_a_rollback_and_a_crash(new_sidecar):
    sidecar = new_sidecar().start()

    def state():
        found = samples(sidecar.get("/metrics"), run="r", role="trainer")
        return [found[f"rlvitals_{name}"] for name in ("k3_sum_total", "k3_count_total", "step")]

    for step in (1, 2, 3):
        sidecar.step("r", step, {"k3": 10}, attempt=1)
    assert state() == [30, 3, 3]
    sidecar.step("r", 2, {"k3": 1}, attempt=2)
    assert state() == [31, 4, 2]
    sidecar.kill()
    sidecar.start()
    assert state() == [31, 4, 2]


def test_a_rollback_takes_the_gauges_back_to_the_last_step_that_still_counts(new_sidecar):
    sidecar = new_sidecar().start()

    def gauges():
        found = samples(sidecar.get("/metrics"), run="r", role="trainer")
        return [found.get(f"rlvitals_{name}") for name in ("step", "k3", "entropy")]

    sidecar.step("r", 0, {"reward": 1}, attempt=1)
    for step in (1, 2, 3):
        sidecar.step("r", step, {"k3": step, "entropy": 10 * step}, attempt=1)
    sidecar.step("r", 3, {"k3": 7}, attempt=2, rank=0, world_size=2)
    assert gauges() == [2, 2, 20]
    sidecar.step("r", 3, {"k3": 9}, attempt=2, rank=1, world_size=2)
    assert gauges() == [3, 8, 20]


def test_increase_recovers_from_a_huge_value(new_sidecar, tmp_path):
    sidecar = new_sidecar().start()
    with Prometheus(tmp_path, sidecar.port) as prometheus:
        sidecar.step("r", 0, {"x": 3e19})
        prometheus.scrape()
        assert prometheus.value("rlvitals_custom") == 3e19
        sidecar.push("r", *({"step": n, "last": True, "stats": {"x": 1.5}} for n in range(1, 101)))
        prometheus.scrape()
        mean = "increase({0}_positive_sum_total[5m]) / increase({0}_count_total[5m])"
        assert prometheus.value(mean.format("rlvitals_custom")) == pytest.approx(1.5)


def test_promql_over_the_counters_gives_the_pooled_value(new_sidecar, tmp_path):
    sidecar = new_sidecar().start()
    sidecar.push("a")
    with Prometheus(tmp_path, sidecar.port) as prometheus:
        prometheus.scrape()
        assert prometheus.value("rlvitals_k3_count_total") == 0
        parts = [("a", 1, 4, 4, 10), ("a", 2, 6, 2, -7), ("b", 1, 5, 14, -1)]
        for run, step, k3, count, reward in parts:
            stats = {"k3": {"sum": k3, "count": count}, "reward": {"sum": reward, "count": count}}
            sidecar.step(run, step, stats | ODD_NAMES)
        prometheus.scrape()
        assert prometheus.value("sum(rlvitals_k3_count_total)") == 20

        window = "increase(rlvitals_k3_sum_total{0}[5m]) / increase(rlvitals_k3_count_total{0}[5m])"
        assert prometheus.value(window.format('{run="a"}')) == pytest.approx(10 / 6)
        assert prometheus.value(
            "sum(rlvitals_k3_sum_total) / sum(rlvitals_k3_count_total)"
        ) == pytest.approx(15 / 20)
        assert prometheus.value(
            "sum(rlvitals_reward_positive_sum_total - rlvitals_reward_negative_sum_total)"
            " / sum(rlvitals_reward_count_total)"
        ) == pytest.approx(2 / 20)
        custom = prometheus.query('rlvitals_custom{run="b"}')
        assert {labels["metric"]: value for labels, value in custom} == ODD_NAMES
