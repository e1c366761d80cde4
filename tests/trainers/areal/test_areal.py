"""AReaL's real actor and loss, against a real sidecar and a calculation in float64."""

import logging
import logging.handlers
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from rlvitals import warn_once as trouble
from rlvitals.integrations import micro_batch
from rlvitals.integrations.areal import watch, worker
from rlvitals.reporting.sharing import close_all
from tests.support.configs import recorded
from tests.support.needs import eventually
from tests.support.numbered_tokens import numbered_text
from tests.support.ranks import assert_pooled, on_ranks
from tests.support.syncs import host_syncs

config = pytest.importorskip("areal.api.cli_args", reason="needs AReaL; see docs/areal.md")
job = import_module("tests.trainers.areal.areal_job")
REJECT = {"rejection_sampling": config.RejectionSamplingConfig(upper=1.3, lower=0.8)}


@pytest.fixture
def launch(sidecar, run, tmp_path):
    def launch(
        backend="fsdp:d1",
        *,
        watches=1,
        steps=(0, 1),
        rl_loss_weight=None,
        sabotage=None,
        via=None,
        env=(),
        **options,
    ):
        def work():
            heard = logging.handlers.BufferingHandler(100)
            trouble.logger.addHandler(heard)  # AReaL replaces the registry that `getLogger` reads.
            for _ in range(watches):
                watch(run, sidecar.url)
            if sabotage:
                sabotage()
            engine = job.create(job.actor_config(backend, **options))
            train = partial(job.train, engine, steps, rl_loss_weight)
            gradients = via(train) if via else train()
            close_all()
            return gradients, [record.getMessage() for record in heard.buffer]

        size = job.ModelAllocation.from_str(backend).parallel.world_size
        ranks = on_ranks(tmp_path, size, work, env)
        return [gradients for gradients, _ in ranks], ranks[-1][1]

    return launch


def tokens(step):
    """A step's generated tokens, all in one row."""
    samples = job.samples(step)

    def each(value):
        return torch.cat([value(s).expand(len(s.mask))[s.mask == 1] for s in samples]).double()

    row = {n: each(lambda s, n=n: getattr(s, n)) for n in ("logp", "old", "sampled", "entropy")}
    advantages = each(lambda s: torch.tensor(2 * s.reward))
    return SimpleNamespace(**row, advantages=advantages, each=each, samples=samples)


def expected(step, rejecting=True):
    t = tokens(step)
    ratio, rho = (t.logp - t.old).exp(), (t.old - t.sampled).exp()
    kept = (rho >= 0.8) & (rho <= 1.3) if rejecting else rho > 0
    plain, clipped = -t.advantages * ratio, -t.advantages * ratio.clamp(0.9, 1.28)
    assert (clipped > plain)[kept].any()
    return {
        "approxkl": (ratio.log() ** 2 / 2)[kept],
        "clipfrac": (clipped > plain)[kept],
        "policy_loss": (torch.maximum(plain, clipped) * (rho if rejecting else 1))[kept],
        "entropy": t.entropy[kept],
        "k3": rho - 1 - rho.log(),
        "rejection_fraction": ~kept if rejecting else None,
        "is_weight": rho if rejecting else None,
        "reward": [s.reward for s in t.samples],
        "response_length": [int(s.mask.sum()) for s in t.samples],
        "truncated_fraction": [s.truncated for s in t.samples],
    }


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("fsdp:d1", {"watches": 2}),
        ("fsdp:d2t2", {}),
        ("fsdp:d1c2", {}),
    ],
    ids=str,
)
def test_each_token_counts_once_and_training_is_unchanged(launch, sidecar, run, backend, options):
    watched, warnings = launch(backend, **REJECT | options)
    assert (watched, warnings) == (launch(backend, watches=0, **REJECT)[0], [])
    for step in (0, 1):
        assert_pooled(sidecar, run, step, expected(step))
    updates = sidecar.get("/v1/series", run=run, metric="approxkl", by="update")["series"]
    assert [series["labels"] for series in updates] == [{"update": "0"}, {"update": "1"}]
    own = sidecar.points(run, "areal/ppo_actor/update/grad_norm", role="driver")
    assert [(p["step"], p["count"], p["mean"]) for p in own] == [(0, 1, 1.5), (1, 1, 1.5)]
    assert sidecar.points(run, "areal/eval-rollout/reward", role="driver") == []
    assert [p["mean"] for p in sidecar.points(run, "grad_norm", role="driver")] == [1.5, 1.5]
    assert [p["mean"] for p in sidecar.points(run, "reward", role="eval")] == [9.0, 9.0]


@pytest.mark.parametrize(
    "options",
    [
        REJECT,
        {"m2_threshold": 0.02, "importance_sampling_level": "sequence", "rl_loss_weight": 0.5},
        {"use_decoupled_loss": False, "recompute_logprob": False, "use_sapo_loss": True},
    ],
    ids=["rejection", "m2po-gspo", "sapo"],
)
def test_it_adds_no_host_sync(launch, sidecar, run, options):
    watched, _ = launch(via=host_syncs, **options)
    assert watched == launch(via=host_syncs, watches=0, **options)[0]
    assert len(sidecar.points(run, "approxkl")) == len(sidecar.points(run, "k3")) == 2


def test_a_teacher_beside_the_ppo_loss_changes_no_figure(launch, sidecar, run):
    taught, warnings = launch(rl_loss_weight=0.5, **REJECT)
    assert taught == launch(rl_loss_weight=0.5, watches=0, **REJECT)[0]
    assert taught != launch(watches=0, **REJECT)[0]
    assert_pooled(sidecar, run, 1, expected(1))
    assert warnings == []


def test_pure_distillation_neither_clips_nor_rejects(launch, sidecar, run):
    taught, warnings = launch(rl_loss_weight=0.0, **REJECT)
    # AReaL works out the rejection, and then trains on every token all the same.
    assert taught == launch(rl_loss_weight=0.0, watches=0)[0]
    absent = dict.fromkeys(["clipfrac", "policy_loss"])
    assert_pooled(sidecar, run, 1, expected(1, rejecting=False) | absent)
    assert ["distillation discards" in text for text in warnings] == [True, True]


def test_pure_distillation_keeps_m2po(launch, sidecar, run):
    taught, _ = launch(rl_loss_weight=0.0, m2_threshold=0.02, **REJECT)
    assert taught != launch(rl_loss_weight=0.0, watches=0)[0]
    t = tokens(0)
    rejected, kept = (sidecar.points(run, name)[0] for name in ("rejection_fraction", "approxkl"))
    own = sidecar.points(run, "areal/ppo_actor/update/n_valid_tokens", role="driver")[0]
    assert kept["count"] == own["mean"] == len(t.logp) - rejected["sum"] < len(t.logp)


def test_a_controllers_workers_watch_themselves(sidecar, tmp_path):
    actor = job.actor_config("fsdp:d2", **REJECT)

    def control():
        watch()
        assert job.create(actor, controller=True, reference=True).train_engine is job.CpuActor
        engine = job.create(actor, controller=True).train_engine
        return f"{engine.__module__}.{engine.__name__}"

    def work():
        engine = import_module("areal.utils.dynamic_import").import_from_string(path)(config=actor)
        engine.create_process_group()
        job.train(engine)

    [path] = on_ranks(tmp_path, 1, control, {"RLVITALS_URL": sidecar.url})
    on_ranks(tmp_path, 2, work)
    eventually(lambda: sidecar.points("experiment/trial", "k3"))
    assert_pooled(sidecar, "experiment/trial", 1, expected(1))


def test_mismatch_is_measured_before_areal_overwrites_it(launch, sidecar, run):
    _, warnings = launch(use_decoupled_loss=False)
    assert_pooled(sidecar, run, 1, expected(1, rejecting=False))
    assert ["not reporting rejection_fraction" in text for text in warnings] == [True]


def test_sapo_without_a_recomputed_policy(launch, sidecar, run):
    launch(use_decoupled_loss=False, recompute_logprob=False, use_sapo_loss=True)
    gap = tokens(0).logp - tokens(0).sampled
    values = {"approxkl": gap**2 / 2, "k3": gap.exp() - 1 - gap, "clipfrac": None}
    assert_pooled(sidecar, run, 0, values)


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_sequence_and_dual_clips(launch, sidecar, run, level):
    launch(importance_sampling_level=level, eps_clip=0.001, eps_clip_higher=None, c_clip=1.01)
    t = tokens(0)
    sequence_drift = t.each(lambda s: (s.logp - s.old)[s.mask == 1].mean())
    ratio = (t.logp - t.old if level == "token" else sequence_drift).exp()
    high, low = (t.advantages > 0) & (ratio > 1.001), (t.advantages < 0) & (ratio < 0.999)
    dual = (t.advantages < 0) & (ratio > 1.01)
    assert high.any() and low.any() and dual.any()
    values = {"clipfrac_high": high, "clipfrac_low": low, "clipfrac_dual": dual}
    values |= {"clipfrac": high | low, "ratio_outside_fraction": (ratio - 1).abs() > 0.001}
    assert_pooled(sidecar, run, 0, values)


@pytest.mark.skipif(not hasattr(config.PPOActorConfig, "use_cispo_loss"), reason="needs AReaL 2")
def test_cispo(launch, sidecar, run):
    watched, warnings = launch(use_cispo_loss=True, **REJECT)
    assert watched == launch(use_cispo_loss=True, watches=0, **REJECT)[0]
    assert ["CISPO has its own clip" in text for text in warnings] == [True]
    t = tokens(0)
    ratio, rho = (t.logp - t.old).exp(), (t.old - t.sampled).exp()
    kept, clipped = (rho >= 0.8) & (rho <= 1.3), ratio.clamp(0.9, 1.28)
    loss = -clipped * t.advantages * t.logp * rho
    values = {"clipfrac": (clipped != ratio)[kept], "policy_loss": loss[kept]}
    assert_pooled(sidecar, run, 0, expected(0) | values)


def test_clamped_weights_count_as_truncated(launch, sidecar, run):
    launch(rejection_sampling=config.RejectionSamplingConfig(action="clamp", upper=1.3, lower=0.8))
    rho = (tokens(0).old - tokens(0).sampled).exp()
    truncated = {"weight_truncated_fraction": (rho < 0.8) | (rho > 1.3)}
    assert_pooled(sidecar, run, 0, truncated | {"is_weight": rho.clamp(0.8, 1.3)})


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_the_effective_sample_size_is_from_before_rejection(launch, sidecar, run, level):
    rejection = config.RejectionSamplingConfig(level=level, upper=1.02, lower=0.98)
    launch(rejection_sampling=rejection, steps=[0])
    t = tokens(0)
    sequence_gap = t.each(lambda s: (s.old - s.sampled)[s.mask == 1].mean())
    weights = (t.old - t.sampled if level == "token" else sequence_gap).exp()
    share = (weights.mean() ** 2 / (weights**2).mean()).item()
    assert 0 < sidecar.points(run, "rejection_fraction")[0]["mean"] < 1
    assert_pooled(sidecar, run, 0, {"is_weight": weights})
    assert sidecar.points(run, "effective_sample_size")[0]["mean"] == pytest.approx(share, 1e-5)


def test_m2po_is_rejection(launch, sidecar, run):
    launch(m2_threshold=0.02)
    rejected, kept = (sidecar.points(run, name)[0] for name in ("rejection_fraction", "approxkl"))
    assert rejected["count"] == len(tokens(0).logp) == rejected["sum"] + kept["count"]
    assert rejected["sum"] > 0


def test_a_recovered_run_replaces_the_steps_that_it_redoes(launch, sidecar, run):
    launch(steps=(0, 1, 2))
    launch(steps=(1,), **REJECT)
    assert [point["step"] for point in sidecar.points(run, "k3")] == [0, 1]
    assert_pooled(sidecar, run, 1, expected(1))


def test_a_caught_exception_of_train_is_reported(launch, sidecar, run):
    def fail(train):
        trainer = SimpleNamespace(config=None, recover_info=None)
        with pytest.raises(ValueError, match="epochs"):
            job.rl_trainer.PPOTrainer.train(trainer, total_epochs=0)

    launch(via=fail)
    (described,) = [each for each in sidecar.get("/v1/runs")["runs"] if each["run"] == run]
    assert described["error"] == "ValueError: Total epochs must be positive: 0"


def test_a_fault_of_ours_only_warns(launch):
    def sabotage():
        micro_batch.measure_log_ratios = None

    gradients, warnings = launch(sabotage=sabotage, **REJECT)
    assert gradients == launch(watches=0, **REJECT)[0]
    assert ["failed while measuring a micro-batch" in text for text in warnings] == [True]


@pytest.mark.parametrize(
    ("archon", "reporting"),
    [(None, [3]), ({2, 3}, [2]), ({0, 1}, [0])],
    ids=["megatron", "archon", "archon-v-schedule"],
)
def test_one_rank_of_the_last_pipeline_stage_reports(monkeypatch, archon, reporting):
    def reports(rank):
        engine = SimpleNamespace(context_and_model_parallel_group=[0, 1, 2, 3])
        if archon:
            engine.pp_has_last_stage, engine.parallel_dims = rank in archon, SimpleNamespace(pp=2)
        dist = SimpleNamespace(get_process_group_ranks=list, get_rank=lambda: rank)
        monkeypatch.setattr(worker, "dist", dist)
        return worker._reports(engine)

    assert list(filter(reports, range(4))) == reporting


def test_a_moved_seam_fails_at_set_up(monkeypatch):
    monkeypatch.setattr("areal.trainer.ppo.actor.ppo_actor_loss_fn", lambda logits: None)
    with pytest.raises(RuntimeError, match=r"can't watch .*ppo_actor_loss_fn.*1\.0\.4"):
        watch()


def stored_rollouts(sidecar, run, step):
    """Each of a step's stored responses with its sample, which the ranks took by turns."""

    def all_of_them():
        found = sidecar.get("/v1/rollouts", run=run, **{"from": step, "to": step})["rollouts"]
        return len(found) >= len(job.TURNS) and sorted(found, key=lambda r: (r["index"], r["rank"]))

    return list(zip(eventually(all_of_them), job.samples(step), strict=True))


def response(sample, values):
    start = int(sample.mask.argmax())
    return pytest.approx(values[start:].tolist(), rel=2e-3, abs=1e-4)


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("fsdp:d2t2", {}),
        ("fsdp:d1c2", {}),
        ("fsdp:d1", {"use_decoupled_loss": False}),  # AReaL then overwrites the sampler's.
    ],
    ids=str,
)
def test_each_response_is_sent_once_and_whole(launch, sidecar, run, backend, options):
    launch(backend, via=lambda train: train(group_size=2), **options)
    for step in (0, 1):
        for each, s in stored_rollouts(sidecar, run, step):
            assert each["logp"] == response(s, s.old)
            assert each["rollout_logp"] == response(s, s.sampled)
            assert each["mask"] == response(s, s.mask == 1)
            assert each["lag"] == [step if counts else None for counts in each["mask"]]
            assert (each["reward"], each["group"]) == (s.reward, each["index"] // 2)
            assert each["token_ids"] is each["pieces"] is each["prompt"] is None


def test_without_recomputing_there_is_no_comparison_and_text_is_opt_in(launch, sidecar, run):
    launch(use_decoupled_loss=False, recompute_logprob=False, env={"RLVITALS_TEXT": "1"})
    for each, s in stored_rollouts(sidecar, run, 1):
        assert (each["logp"], each["rollout_logp"]) == (response(s, s.sampled), None)
        start, ids = int(s.mask.argmax()), s.tokens.tolist()
        assert each["prompt"] == numbered_text(ids[:start])
        assert "".join(each["pieces"]) == numbered_text(ids[start:])


def test_the_config_is_recorded(launch, sidecar, run):
    assert launch(**REJECT)[1] == []
    [(role, _, settings, _)] = recorded(sidecar, run)
    assert (role, settings["gconfig.max_new_tokens"]) == ("driver", job.MAX_NEW_TOKENS)
    assert (settings["actor.backend"], settings["actor.admin_api_key"]) == ("fsdp:d1", "[redacted]")
