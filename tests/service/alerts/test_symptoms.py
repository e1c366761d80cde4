"""A symptom's alert points at what came before it, and blames nothing else."""

import pytest

POLICY = {"reward": 0.5, "entropy": 1.2, "truncated_fraction": 0.1, "zero_advantage_fraction": 0.1}
COLLAPSED = {"reward": 0, "entropy": 6e-5, "truncated_fraction": 1, "zero_advantage_fraction": 1}


def by_rule(watched):
    return {alert.rule: alert for alert in watched.alerts()}


def test_what_is_left_of_a_collapse_blames_neither_the_reward_function_nor_the_tasks(watched):
    watched.around(30, approxkl=2e-4, **POLICY)
    watched.around(2, approxkl=0.8, **POLICY)
    watched.steps(60, lambda _: COLLAPSED | {"approxkl": 1e-7})
    alerts = by_rule(watched)
    assert "began with a large update" in alerts["collapse"].message
    for rule in ("reward", "entropy", "truncation", "zero_advantage"):
        assert alerts[rule].message.endswith("has collapsed since step 32: start there.")


def test_a_collapse_after_a_mismatch_did_not_begin_with_the_update(watched):
    watched.around(40, k3=0.001, approxkl=0.001, **POLICY)
    watched.around(3, k3=0.5, approxkl=0.001, **POLICY)
    watched.around(3, k3=0.5, approxkl=0.2, **POLICY)
    watched.steps(30, lambda _: COLLAPSED | {"k3": 0.001, "approxkl": 0.001})
    message = by_rule(watched)["collapse"].message
    assert "followed a rise in k3 from step 40" in message
    assert "large update" not in message


@pytest.mark.parametrize(
    ("gap", "advice"), [(8, "rise in approxkl from step 40"), (60, "Check the reward function")]
)
def test_a_fall_in_reward_points_only_at_a_recent_cause(watched, gap, advice):
    watched.around(40, approxkl=0.001, reward=0.5)
    watched.around(3, approxkl=0.2, reward=0.5)
    watched.around(gap, approxkl=0.001, reward=0.5)
    watched.around(60, approxkl=0.001, reward=0.1)
    assert advice in by_rule(watched)["reward"].message


def test_a_fall_in_reward_names_the_component_that_fell(watched):
    for steps, correct in ((50, 0.6), (10, 0)):
        stats = {"reward": 1 + correct, "reward/correct": correct, "reward/format": 1}
        watched.steps(steps, lambda _, stats=stats: stats)
    watched.alerts()
    assert "reward/correct fell from 0.6 to 0" in watched.notifications[0].alerts[0].message


def test_a_good_first_step_is_the_last_good_one(watched):
    for approxkl in (3e-4, 1.5, 0.4):
        watched.around(1, approxkl=approxkl)
    [alert] = watched.alerts()
    assert (alert.first_step, alert.last_good_step) == (1, 0)


def test_a_slice_that_moves_the_total_gets_one_alert(watched):
    for step in range(90):
        scores = {"a": 38, "b": 39, "c": 0 if step >= 50 else 37}
        records = [
            {"step": step, "slice": {"env": env}, "stats": {"reward": {"sum": won, "count": 64}}}
            for env, won in scores.items()
        ]
        watched.store.push(*records[:-1], records[-1] | {"last": True})
    assert [(each.rule, each.suspects) for each in watched.alerts()] == [("reward", [{"env": "c"}])]


def push_k3(watched, steps, k3, **fields):
    watched.steps(steps, lambda _: {"k3": k3}, **fields)


def test_history_notifies_nobody_when_a_live_job_overtakes_the_rules(watched):
    for steps, k3 in ((30, 0.001), (4, 0.05), (30, 0.001), (10, 0.05)):
        push_k3(watched, steps, k3, imported=True)
    push_k3(watched, 10, 0.05, attempt=1)
    assert len(watched.alerts()) == 3
    assert [(each.state, each.alerts[0].attempt) for each in watched.notifications] == [
        ("firing", 1)
    ]


def test_live_steps_notify_when_an_import_overtakes_the_rules(watched):
    push_k3(watched, 30, 0.001)
    push_k3(watched, 5, 0.05)
    push_k3(watched, 1, 0.05, imported=True)
    watched.alerts()
    assert [each.state for each in watched.notifications] == ["firing"]


@pytest.mark.parametrize(("good_steps", "last_good_step"), [(0, 29), (5, 44)])
def test_a_relaunch_that_mends_nothing_keeps_the_last_good_step(
    watched, good_steps, last_good_step
):
    push_k3(watched, 30, 0.001)
    push_k3(watched, 10, 0.05)
    watched.store.now += 1
    if good_steps:
        push_k3(watched, good_steps, 0.001, attempt=1)
    push_k3(watched, 5, 0.05, attempt=1)
    assert [each.last_good_step for each in watched.alerts()] == [29, last_good_step]


@pytest.mark.parametrize(("metric", "words"), [("grad_norm", "rise"), ("entropy", "change")])
def test_a_fall_in_reward_points_at_the_gradient_or_the_policy(watched, metric, words):
    watched.around(40, reward=0.5, **{metric: 0.5})
    watched.around(6, reward=0.5, **{metric: 50})
    watched.around(6, reward=0.3, **{metric: 50})
    alerts = by_rule(watched)
    assert f"followed a {words} in {metric} from step 40" in alerts["reward"].message
    assert "followed" not in alerts[metric].message


def test_a_collapse_on_the_driver_began_with_an_update_on_the_trainer(watched, store):
    for step in range(45):
        policy = {"reward": 0.5, "truncated_fraction": 0.05} if step < 40 else COLLAPSED
        approxkl = 0.9 if step in (38, 39) else 3e-4
        store.push({"step": step, "last": True, "stats": {"approxkl": approxkl}})
        store.push({"step": step, "last": True, "stats": policy}, role="driver")
    assert "began with a large update" in by_rule(watched)["collapse"].message


def test_a_gap_that_outlasts_large_updates_still_points_at_them(watched):
    watched.around(30, approxkl=0.001, k3=0.001)
    watched.around(4, approxkl=0.2, k3=0.001)
    watched.around(4, approxkl=0.2, k3=0.05)
    watched.around(30, approxkl=0.001, k3=0.05)
    assert "followed a rise in approxkl from step 30" in by_rule(watched)["k3"].message
