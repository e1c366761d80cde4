"""What the sidecar holds after verl's trainers have run, against NumPy on the recorded batch."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.configs import recorded
from tests.support.needs import ROOT
from tests.support.syncs import host_syncs

both_trainers = pytest.mark.parametrize("kind", ["legacy", "v1"])


def grpo(batch, rows, estimator="verl"):
    advantages = {}
    for row in rows:
        group = [batch["reward"][r] for r in rows if batch["group_id"][r] == batch["group_id"][row]]
        gap = batch["reward"][row] - np.mean(group)
        if len(group) == 1:
            advantages[row] = group[0] if estimator == "verl" else 0.0
        elif estimator == "rloo":
            advantages[row] = gap * len(group) / (len(group) - 1)
        else:
            advantages[row] = (
                gap if estimator == "dr_grpo" else gap / (np.std(group, ddof=1) + 1e-6)
            )
    return advantages


def observations(batch, rows, bypass=False):
    """Every metric's values, by role."""
    new, old, sampler, entropy = (
        np.concatenate([batch[name][row] for row in rows])
        for name in ("new_logprobs", "old_logprobs", "rollout_logprobs", "entropy")
    )
    lengths = np.array([batch["length"][row] for row in rows])
    advantage = np.repeat(list(grpo(batch, rows).values()), lengths)
    x, d = (new - sampler, new - sampler) if bypass else (old - sampler, new - old)
    kept, weight, ratio = np.abs(x) <= np.log(1.25), np.minimum(np.exp(x), 1.1), np.exp(d)
    loss = np.maximum(-advantage * ratio, -advantage * ratio.clip(0.9, 1.28))
    loss = np.where(advantage < 0, np.minimum(loss, -3 * advantage), loss)
    clipped = (advantage > 0) & (ratio > 1.28) | (advantage < 0) & (ratio < 0.9)
    to_reference = 1.1 * old - new
    trainer = {
        "approxkl": d[kept] ** 2 / 2,
        "clipfrac": clipped[kept],
        "policy_loss": (loss if bypass else loss * weight)[kept],
    }
    driver = {
        "reward": np.array([batch["reward"][row] for row in rows]),
        "response_length": lengths,
        "truncated_fraction": lengths == 128,
    }
    mismatch = {"k3": np.expm1(x) - x, "rejection_fraction": ~kept, "is_weight": weight}
    (trainer if bypass else driver).update(mismatch)
    driver |= {} if bypass else {"entropy": entropy}
    regularised = {
        "entropy": entropy[kept],
        "ref_k3": (np.expm1(to_reference) - to_reference)[kept],
    }
    return {"trainer": trainer, "driver": driver}, regularised


def assert_holds(point, values, name):
    assert point["count"] == len(values), name
    assert point["mean"] == pytest.approx(values.mean(), rel=1e-4, abs=1e-7), name


def assert_reported(sidecar, run, expected, steps=(1, 2)):
    for role, metrics in expected.items():
        for name, values in metrics.items():
            points = sidecar.points(f"tests/{run}", name, role=role)
            assert [(p["step"], p["state"]) for p in points] == [(s, "complete") for s in steps]
            for point in points:
                assert_holds(point, values, name)


def warnings(caplog, words):
    return [record for record in caplog.records if words in record.getMessage()]


@both_trainers
def test_figures_are_pooled_over_tokens_ranks_and_sources(loop, sidecar, run, kind, caplog):
    loop.train(kind, run)
    assert not warnings(caplog, "rlvitals (run")
    rows = loop.rows_of(kind)
    expected, _ = observations(loop.BATCH, rows)
    assert 0 < expected["driver"]["rejection_fraction"].mean() < 1
    assert_reported(sidecar, run, expected)
    assert_reported(sidecar, run, {"driver": {"verl/actor/grad_norm": np.array([2.5])}})
    assert_reported(sidecar, run, {"driver": {"grad_norm": np.array([2.5])}})
    for source in ("math", "code"):
        part, _ = observations(loop.BATCH, [row for row in rows if loop.source(row) == source])
        for role, metrics in part.items():
            for name, values in metrics.items():
                query = {"run": f"tests/{run}", "metric": name, "role": role, "by": "data_source"}
                series = sidecar.get("/v1/series", **query)["series"]
                [mine] = [each for each in series if each["labels"] == {"data_source": source}]
                assert_holds(mine["points"][0], values, name)


@both_trainers
def test_in_bypass_mode_the_workers_report_mismatch(loop, sidecar, run, kind):
    loop.train(kind, run, loop.BYPASS)
    assert_reported(sidecar, run, observations(loop.BATCH, loop.rows_of(kind), bypass=True)[0])
    assert sidecar.points(f"tests/{run}", "k3", role="driver") == []


@both_trainers
def test_bypass_mode_without_its_loss_is_explained_once(loop, sidecar, run, kind, caplog):
    loop.train(kind, run, {"algorithm.rollout_correction.bypass_mode": True})
    assert len(warnings(caplog, "policy_loss.loss_mode=bypass_mode")) == 1
    for role in ("trainer", "driver"):
        for name in ("k3", "rejection_fraction"):
            assert sidecar.points(f"tests/{run}", name, role=role) == []
    k3 = observations(loop.BATCH, loop.rows_of(kind), bypass=True)[0]["trainer"]["k3"]
    assert_reported(sidecar, run, {"trainer": {"policy_k3": k3}})


@pytest.mark.parametrize(("kind", "as_reward"), [("v1", False), ("legacy", True)])
def test_a_teacher_beside_the_task_s_loss_changes_no_figure(
    loop, sidecar, run, kind, as_reward, caplog
):
    settings = {
        "algorithm.rollout_correction.rollout_is": "token",
        "distillation.distillation_loss.loss_mode": "k3",
        "distillation.distillation_loss.use_task_rewards": True,
        "distillation.distillation_loss.use_policy_gradient": as_reward,
    }
    loop.train(kind, run, loop.DISTILLED | settings)
    assert_reported(sidecar, run, observations(loop.BATCH, loop.rows_of(kind))[0])
    for name in ("ref_k3", "zero_advantage_fraction"):
        assert not any(sidecar.points(f"tests/{run}", name, role=r) for r in ("trainer", "driver"))
    assert len(warnings(caplog, "rlvitals (run")) == 1


@both_trainers
@pytest.mark.parametrize("bypass", [False, True])
def test_distillation_alone_reports_the_clipped_loss_that_trains(loop, sidecar, run, kind, bypass):
    loop.train(kind, run, loop.DISTILLED | (loop.BYPASS if bypass else {}))
    new, old, sampler = (
        np.concatenate([loop.BATCH[name][row] for row in loop.rows_of(kind)])
        for name in ("new_logprobs", "old_logprobs", "rollout_logprobs")
    )
    advantage, ratio = 0.5 * old - 0.5 - new, np.exp(new - (sampler if bypass else old))
    # In bypass mode verl rejects only inside the task's loss, which it then discards.
    kept = bypass | (np.abs(old - sampler) <= np.log(1.25))
    plain, clipped = -advantage * ratio, -advantage * ratio.clip(0.95, 1.15)
    loss = np.maximum(plain, clipped)
    loss = np.where(advantage < 0, np.minimum(loss, -3 * advantage), loss)
    expected = {
        "approxkl": (np.log(ratio) ** 2 / 2)[kept],
        "clipfrac": (clipped > plain)[kept],
        "ratio_outside_fraction": (clipped != plain)[kept],
        "policy_loss": loss[kept],
    }
    assert 0 < expected["clipfrac"].mean() < 1
    mismatch = {"k3": ratio - 1 - np.log(ratio)} if bypass else {}
    assert_reported(sidecar, run, {"trainer": expected | mismatch})
    assert sidecar.points(f"tests/{run}", "rejection_fraction") == []


def test_supervised_distillation_has_no_drift_and_says_so(loop, sidecar, run, caplog):
    settings = {
        "algorithm.rollout_correction.rollout_is": "token",
        "distillation.distillation_loss.loss_mode": "k3",
        "distillation.distillation_loss.use_policy_gradient": False,
    }
    loop.train("v1", run, loop.DISTILLED | settings)
    assert sidecar.points(f"tests/{run}", "approxkl") == []
    assert len(warnings(caplog, "not reporting policy drift")) == loop.RANKS
    expected, _ = observations(loop.BATCH, loop.rows_of("v1"))
    assert_reported(sidecar, run, {"driver": expected["driver"]})


@pytest.mark.parametrize("case", ["REGULARISED", "BYPASS", "DISTILLED"])
def test_the_workers_add_no_host_sync(loop, sidecar, run, case, monkeypatch):
    """The driver's tensors are on the host already."""
    from rlvitals.integrations.verl import worker

    def syncs(name):
        counts = []

        def count(trainer):
            for each in trainer.actor_rollout_wg.workers:
                each.train_mini_batch = lambda data, train=each.train_mini_batch: counts.append(
                    host_syncs(lambda: train(data=data))
                )

        loop.train("v1", name, getattr(loop, case), prepare=count)
        return counts

    watched = syncs(run)
    monkeypatch.setattr(worker, "STEP_INFO", "none")  # Then no batch seems to be the actor's.
    assert watched == syncs(f"{run}-unwatched") != []
    assert len(sidecar.points(f"tests/{run}", "clipfrac")) == 2
    assert sidecar.points(f"tests/{run}-unwatched", "clipfrac") == []


def test_entropy_and_reference_come_from_the_loss_that_uses_them(loop, sidecar, run):
    loop.train("legacy", run, loop.REGULARISED)
    assert_reported(sidecar, run, {"trainer": observations(loop.BATCH, loop.rows_of("legacy"))[1]})
    assert sidecar.points(f"tests/{run}", "entropy", role="driver") == []


def test_what_verl_lacks_is_absent_and_explained_once(loop, sidecar, run, caplog):
    settings = {
        "actor_rollout_ref.rollout.calculate_log_probs": False,
        "actor_rollout_ref.actor.policy_loss.loss_mode": "geo_mean",
        "algorithm.adv_estimator": "reinforce_plus_plus",
    }
    loop.train("legacy", run, settings)
    absent = {"driver": ["k3", "zero_advantage_fraction"], "trainer": ["clipfrac", "policy_loss"]}
    for role, names in absent.items():
        for name in names:
            assert sidecar.points(f"tests/{run}", name, role=role) == []
            reporters = loop.RANKS if role == "trainer" else 1
            assert len(warnings(caplog, f"not reporting {name}")) == reporters
    rewards = observations(loop.BATCH, loop.rows_of("legacy"))[0]["driver"]["reward"]
    assert_reported(sidecar, run, {"driver": {"reward": rewards}})
    assert len(sidecar.points(f"tests/{run}", "approxkl")) == 2


def test_a_step_of_several_batches_ends_with_its_last(loop, sidecar, run):
    loop.train("v1", run, prepare=lambda trainer: setattr(trainer, "parameter_sync_step", 2))
    once, _ = observations(loop.BATCH, loop.rows_of("v1"))
    twice = {role: {n: np.tile(v, 2) for n, v in each.items()} for role, each in once.items()}
    assert_reported(sidecar, run, twice)
    series = sidecar.get("/v1/series", run=f"tests/{run}", metric="approxkl", by="update")["series"]
    assert sorted(int(each["labels"]["update"]) for each in series) == list(range(8))


def test_a_resume_supersedes_only_the_steps_that_it_redoes(loop, sidecar, run, monkeypatch):
    def resume(trainer):
        trainer.global_steps = 1
        trainer._validate = lambda: {"val-core/math/acc/mean@1": 0.5}

    monkeypatch.setenv("RLVITALS_RUN", f"tests/{run}")
    monkeypatch.setenv("RLVITALS_ATTEMPT", "100")
    loop.train("v1", "first", {"trainer.total_training_steps": 3})
    monkeypatch.setenv("RLVITALS_ATTEMPT", "200")
    loop.train("v1", "second", {"trainer.val_before_train": True}, prepare=resume)
    scores = sidecar.points(f"tests/{run}", "reward/math", role="eval")
    assert (scores[0]["step"], scores[0]["mean"]) == (1, 0.5)
    assert_reported(sidecar, run, observations(loop.BATCH, loop.rows_of("v1"))[0])


@both_trainers
@pytest.mark.parametrize("estimator", ["grpo", "dr_grpo", "rloo"])
def test_the_estimator_leaves_out_invalid_rollouts(loop, sidecar, run, kind, estimator):
    settings = {
        "algorithm.adv_estimator": "rlvitals_" + estimator.removeprefix("dr_"),
        "algorithm.norm_adv_by_std_in_grpo": estimator != "dr_grpo",
        "trainer.total_training_steps": 1,
    }
    rows, invalid = loop.rows_of(kind), {0, 6, 7, 8, 11}
    first, second, _ = loop.train(kind, run, settings, invalid=invalid)
    valid = [row for row in rows if row not in invalid]
    given = first.advantages | second.advantages
    assert given == pytest.approx(
        dict.fromkeys(given, 0) | grpo(loop.BATCH, valid, estimator), 1e-4
    )
    expected = {
        "reward": np.array([loop.BATCH["reward"][row] for row in valid]),
        "reward/acc": np.array([row % 2 for row in valid]),
        "invalid_fraction": np.isin(rows, list(invalid)),
    }
    assert_reported(sidecar, run, {"driver": expected}, steps=[1])


def test_without_flags_the_estimator_is_verl_s_grpo_and_says_so(loop, sidecar, run, caplog):
    # Row 3 is an earlier output of row 2's session, so together they are one rollout.
    ours, theirs = (
        loop.train("v1", run + name, {"algorithm.adv_estimator": name}, earlier_outputs={3: 2})
        for name in ("rlvitals_grpo", "grpo")
    )
    ours, theirs = (engines[0].advantages | engines[1].advantages for engines in (ours, theirs))
    assert ours == pytest.approx(theirs | {40: 0}, rel=1e-4)  # Row 40 is alone in its group.
    assert len(warnings(caplog, "no rollout has the key 'invalid'")) == 1
    assert sidecar.points(f"tests/{run}grpo", "reward", role="driver")[0]["count"] == 46


@pytest.mark.parametrize(("estimator", "idle"), [("grpo", 4), ("rlvitals_grpo", 4 + 1 + 1)])
def test_zero_advantage_fraction_follows_the_estimator(
    loop, sidecar, run, monkeypatch, estimator, idle
):
    # Rows 6 to 9 are a group of equal rewards, 40 is alone, and 0 is invalid.
    rewards = [-0.25 if row == 7 else reward for row, reward in enumerate(loop.BATCH["reward"])]
    monkeypatch.setitem(loop.BATCH, "reward", rewards)
    loop.train("v1", run, {"algorithm.adv_estimator": estimator}, invalid={0})
    assert_reported(sidecar, run, {"driver": {"zero_advantage_fraction": np.arange(47) < idle}})


def test_a_misspelt_estimator_is_refused_at_set_up(loop, run):
    with pytest.raises(ValueError, match="Choose one of rlvitals_grpo, rlvitals_rloo"):
        loop.train("v1", run, {"algorithm.adv_estimator": "rlvitals_gae"})


@both_trainers
def test_a_failure_to_load_the_models_is_reported(loop, sidecar, run, kind):
    def fail():
        raise MemoryError("no room for the weights")

    def load(trainer):
        trainer._init_tokenizer = trainer.resource_pool_manager.create_resource_pool = fail
        trainer.init() if kind == "v1" else trainer.init_workers()

    with pytest.raises(MemoryError):
        loop.train(kind, run, prepare=load)
    (described,) = [each for each in sidecar.get("/v1/runs")["runs"] if run in each["run"]]
    assert described["error"] == "MemoryError: no room for the weights"


def test_a_second_fit_is_reported_and_counts_nothing_twice(loop, sidecar, run):
    loop.train("legacy", run, prepare=lambda trainer: trainer.fit())
    assert_reported(sidecar, run, observations(loop.BATCH, loop.rows_of("legacy"))[0])
    described = [each for each in sidecar.get("/v1/runs")["runs"] if run in each["run"]]
    assert {each["state"] for each in described} == {"finished"}


def test_a_fault_in_the_plugin_only_warns(loop, run, monkeypatch, caplog):
    healthy = loop.train("v1", run)
    monkeypatch.setattr("rlvitals.Stats.label", None)
    broken = loop.train("v1", run + "-broken")
    assert broken[0].gradients == healthy[0].gradients
    assert len(warnings(caplog, "failed while measuring")) == loop.RANKS + 1


def test_a_renamed_attribute_gives_one_warning(loop, run, monkeypatch, caplog):
    def renamed(worker):
        """verl itself can still read it, as it could under a new name."""
        if sys._getframe(1).f_globals["__name__"].startswith("rlvitals"):
            raise AttributeError("loss_fn")
        return worker.new_name

    healthy = loop.train("v1", run)
    loss_fn = property(renamed, lambda worker, loss: setattr(worker, "new_name", loss))
    monkeypatch.setattr(loop.TrainingWorker, "loss_fn", loss_fn, raising=False)
    assert loop.train("v1", run + "-renamed")[0].gradients == healthy[0].gradients
    assert ["loss_fn" in each.getMessage() for each in warnings(caplog, "rlvitals (run")] == [True]


def test_loading_twice_counts_once(loop, sidecar, run, monkeypatch):
    from rlvitals.integrations.verl import install

    install.install()
    for name, hook in install._HOOKS.items():
        hook(sys.modules[name])
    loop.train("v1", run)
    assert_reported(sidecar, run, observations(loop.BATCH, loop.rows_of("v1"))[0])


def test_switched_off_it_is_inert_and_the_gradients_are_the_same_bits(loop, run, tmp_path):
    script = """
import json, sys, tests
tests.__path__ = ["tests"]  # verl installs a package of that name.
from tests.trainers.verl import loop
gradients = loop.gradients("off")
json.dump([gradients, sorted(m for m in sys.modules if "rlvitals" in m)], open(sys.argv[1], "w"))
"""
    command = [sys.executable, "-c", script, tmp_path / "off.json"]
    subprocess.run(command, env=os.environ | {"RLVITALS_URL": ""}, cwd=ROOT, check=True)
    unwatched, modules = json.loads((tmp_path / "off.json").read_text())
    assert loop.gradients(run) == unwatched
    assert np.frombuffer(bytes.fromhex(unwatched[0][0][0]), np.float32).all()
    package = "rlvitals.integrations.verl"
    assert modules == ["rlvitals", "rlvitals.integrations", package, f"{package}.plugin"]


def test_the_config_is_recorded(loop, sidecar, run, monkeypatch, caplog):
    monkeypatch.setenv("RLVITALS_TAGS", "sweep")
    loop.train("v1", run, {"actor_rollout_ref.rollout.top_p": 0.9})
    [(config, tags)] = [each[2:] for each in recorded(sidecar, f"tests/{run}") if each[2]]
    assert (config["actor_rollout_ref.rollout.top_p"], tags) == (0.9, ["sweep"])
    assert not [key for key, value in config.items() if value == "[redacted]" or "${" in str(value)]
    assert not warnings(caplog, "rlvitals (run")
