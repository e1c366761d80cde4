"""The counters by slice, and their limits."""

from prometheus_client import generate_latest

from rlvitals.summary import Summary
from rlvitals_service.exporters.prometheus.runs import live_runs_text
from rlvitals_service.store.tallies import SliceTotals
from tests.support.prometheus import lint, samples


def scrape(store):
    return b"".join(live_runs_text(store.database, 900, generate_latest)).decode()


def step(store, number, *parts, **sender):
    """End a step that has a record for each pair of slice labels and stats."""
    records = [{"step": number, "slice": labels, "stats": stats} for labels, stats in parts]
    store.push(*records, {"step": number, "last": True, "stats": {}}, **sender)


def sliced(**values_by_label):
    by = {
        label: dict.fromkeys(map(str, values), Summary(1, 1.0))
        for label, values in values_by_label.items()
    }
    return {"k3": Summary(1, 1.0, by=by)}


def test_slices_pool_over_ranks_and_steps_beside_unchanged_totals(store):
    odd = 'c"\\\n奖'
    for number in (1, 2):
        math = {"k3": {"sum": 1, "count": 10}, "reward": -1, "entropy": 2}
        step(store, number, ({"env": "math"}, math), ({}, {"k3": 7}), rank=0, world_size=2)
        parts = ({"env": "math"}, {"k3": 2}), ({"env": odd}, {"k3": 5})
        step(store, number, *parts, rank=1, world_size=2)
    text = scrape(store)
    assert lint(text) == ""
    assert samples(text, run="r", role="trainer", label="env") == {
        "rlvitals_slice_k3_sum_total{slice=math}": 6,
        "rlvitals_slice_k3_count_total{slice=math}": 22,
        f"rlvitals_slice_k3_sum_total{{slice={odd}}}": 10,
        f"rlvitals_slice_k3_count_total{{slice={odd}}}": 2,
        "rlvitals_slice_k3_sum_total{slice=}": 14,
        "rlvitals_slice_k3_count_total{slice=}": 2,
        "rlvitals_slice_reward_positive_sum_total{slice=math}": 0,
        "rlvitals_slice_reward_negative_sum_total{slice=math}": 2,
        "rlvitals_slice_reward_count_total{slice=math}": 2,
    }
    whole = samples(text, run="r", role="trainer")
    assert {k: v for k, v in whole.items() if k.startswith("rlvitals_k3_")} == {
        "rlvitals_k3_sum_total": 30,
        "rlvitals_k3_count_total": 26,
    }


def test_a_late_record_is_added_to_its_slice_once(store):
    step(store, 1, ({"env": "math"}, {"reward": 1}))
    step(store, 1, ({"env": "math"}, {"reward": 3}))
    found = samples(scrape(store), run="r", role="trainer", label="env", slice="math")
    assert found["rlvitals_slice_reward_positive_sum_total"] == 4
    assert found["rlvitals_slice_reward_count_total"] == 2


def test_values_past_the_limit_are_pooled(store):
    for number in (1, 2):
        values = ["(other)", *map(str, range(99))]
        step(store, number, *(({"env": value}, {"k3": 1}) for value in values))
    found = samples(scrape(store), run="r", role="trainer", label="env")
    counts = {name: value for name, value in found.items() if "count" in name}
    assert (len(counts), sum(counts.values())) == (65, 200)
    assert counts["rlvitals_slice_k3_count_total{slice=(other)}"] == 2 * 36


def test_a_growing_label_shows_its_latest_values_and_takes_nothing_from_a_steady_one():
    totals = SliceTotals()
    for number in range(500):
        envs = ["math"] + ["rare"] * (number % 200 == 0) + ["late"] * (number >= 400)
        totals.add(sliced(version=[number], env=envs))
    version, env = totals.labels["version"], totals.labels["env"]
    assert (set(version.slices), version.other) == (set(map(str, range(436, 500))), {})
    counts = {value: each.metrics["k3"].count for value, each in env.slices.items()}
    assert counts == {"math": 500, "rare": 3, "late": 100}


def test_new_labels_take_only_the_places_of_idle_ones():
    totals = SliceTotals()
    for number in range(200):
        totals.add(sliced(**{f"label{number}": "a", "env": "a"}))
        assert len(totals.labels) <= 8
    assert totals.labels["env"].slices["a"].metrics["k3"].count == 200
    assert "label0" not in totals.labels
