"""slime's real loop and loss, against a real sidecar and a calculation in float64."""

import logging
import logging.handlers
import math
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from rlvitals.integrations import micro_batch
from tests.support.configs import recorded
from tests.support.needs import eventually
from tests.support.numbered_tokens import numbered_text, numbered_tokenizer
from tests.support.ranks import assert_pooled, on_ranks
from tests.support.syncs import host_syncs

if not find_spec("slime"):
    pytest.skip("needs slime on PYTHONPATH; see docs/slime.md", allow_module_level=True)

job = import_module("tests.trainers.slime.slime_job")
REJECT = {"use_tis": True, "custom_tis_function_path": f"{job.__name__}.reject"}
HAS_CISPO = hasattr(job.loss, "compute_cispo_loss")


def init(args):
    job.loss.load_function("rlvitals.integrations.slime.init")(args)


@pytest.fixture
def launch(sidecar, run, tmp_path):
    def launch(
        layout=(), *, inits=1, rollouts=(0, 1), without=(), env=(), sabotage=None, via=None, **flags
    ):
        def work():
            heard = logging.handlers.BufferingHandler(100)
            logging.getLogger("rlvitals").addHandler(heard)
            args = job.Args(**job.DEFAULTS | {"wandb_group": run} | flags)
            job.lay_out(**dict(layout))
            for _ in range(inits):
                init(args)
            if sabotage:
                sabotage()
            train = partial(job.train, args, rollouts, without)
            return via(train) if via else train(), [r.getMessage() for r in heard.buffer]

        size = math.prod(dict(layout).values())
        ranks = on_ranks(tmp_path, size, work, {"RLVITALS_URL": sidecar.url, **dict(env)})
        return [trained for trained, _ in ranks], ranks[-1][1]

    return launch


class Tokens:
    """A rollout's tokens, all in one row."""

    def __init__(self, rollout_id):
        self.samples = job.samples(rollout_id)
        for name in ("logp", "old", "sampled", "ref", "entropy", "advantages"):
            setattr(self, name, torch.cat([getattr(s, name) for s in self.samples]).double())
        self.mask = torch.cat([s.mask for s in self.samples]) == 1
        self.rho = (self.old - self.sampled).exp()

    def each(self, value):
        return torch.cat([value(s).expand(len(s.mask)) for s in self.samples])

    def surrogate(self, ratio):
        plain, clipped = -self.advantages * ratio, -self.advantages * ratio.clamp(0.9, 1.28)
        return torch.maximum(plain, clipped), clipped > plain

    def expected(self, kept=None, weights=1.0):
        on = self.mask if kept is None else self.mask & kept
        drift, gap = self.logp - self.old, self.ref - self.logp
        loss, clipped = self.surrogate(drift.exp())
        assert 0 < clipped[on].sum() < on.sum()
        return {
            "approxkl": (drift**2 / 2)[on],
            "clipfrac": clipped[on],
            "policy_loss": (loss * weights)[on],
            "entropy": self.entropy[on],
            "ref_k3": (gap.exp() - 1 - gap)[on],
            "k3": (self.rho - 1 - self.rho.log())[self.mask],
            "rejection_fraction": None if kept is None else ~kept[self.mask],
            "reward": [s.reward for s in self.samples],
            "response_length": [len(s.mask) for s in self.samples],
            "truncated_fraction": [s.truncated for s in self.samples],
        }


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({}, {"inits": 2}),
        ({"dp": 2, "tp": 2}, {"recompute_loss_function": True}),
        ({"cp": 2, "pp": 2}, {"recompute_loss_function": True}),
        ({"dp": 2, "cp": 2}, {"calculate_per_token_loss": True}),
    ],
    ids=str,
)
def test_each_token_counts_once_and_training_is_unchanged(launch, sidecar, run, layout, options):
    watched, warnings = launch(layout, **REJECT | options)
    assert watched == launch(layout, **REJECT | options | {"inits": 0})[0]
    assert not [warning for warning in warnings if "failed" in warning]
    for step in (0, 1):
        tokens = Tokens(step)
        expected = tokens.expected(tokens.each(lambda s: torch.arange(len(s.mask)) % 3 != 1), 0.5)
        touched = [len(s.mask) > 1 for s in tokens.samples]
        expected["seq_rejection_fraction"] = None if "cp" in layout else touched
        expected |= {"slime/train/grad_norm": [1.5, 1.5], "slime/perf/train_time": [2.0]}
        expected["grad_norm"] = [1.5, 1.5]
        assert_pooled(sidecar, run, step, expected | {"slime/train/step": None})
    updates = sidecar.get("/v1/series", run=run, metric="approxkl", by="update")["series"]
    assert [series["labels"] for series in updates] == [{"update": "0"}, {"update": "1"}]
    lengths = sidecar.get("/v1/series", run=run, metric="rejection_fraction", by="response_length")
    assert any(series["labels"] for series in lengths["series"]) == ("cp" not in layout)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({}, {"use_tis": True}),
        ({}, {"use_tis": True, "custom_tis_function_path": f"{job.loss.__name__}.icepop_function"}),
        ({"cp": 2}, REJECT | {"use_opsm": True, "opsm_delta": 0.0, "advantage_estimator": "gspo"}),
    ],
    ids=["tis", "icepop", "sharded-gspo"],
)
def test_it_adds_no_host_sync(launch, sidecar, run, layout, options):
    watched, _ = launch(layout, via=host_syncs, **options)
    assert watched == launch(layout, via=host_syncs, inits=0, **options)[0]
    assert len(sidecar.points(run, "rejection_fraction")) == 2


@pytest.mark.parametrize("icepop", [False, True])
def test_built_in_corrections_give_weights_and_reject_nothing(launch, sidecar, run, icepop):
    path = f"{job.loss.__name__}.icepop_function" if icepop else None
    launch(use_tis=True, custom_tis_function_path=path)
    tokens = Tokens(0)
    weights = tokens.rho.clamp(0.8, 1.3)
    if icepop:
        weights = weights * (weights == tokens.rho)
    expected = tokens.expected(tokens.mask, weights)
    on = weights[tokens.mask]
    expected["weight_truncated_fraction"] = ((tokens.rho < 0.8) | (tokens.rho > 1.3))[tokens.mask]
    assert_pooled(sidecar, run, 0, expected | {"is_weight": on, "zero_weight_fraction": on == 0})


def sequence_drift(sample):
    return (sample.logp - sample.old)[sample.mask == 1].mean()


def test_opsm_is_rejection(launch, sidecar, run):
    launch({"cp": 2}, use_opsm=True, opsm_delta=0.0)
    tokens = Tokens(0)
    dropped = (tokens.advantages < 0) & (tokens.each(sequence_drift) < 0)
    assert dropped.any()
    assert_pooled(sidecar, run, 0, tokens.expected(~dropped))


def test_weights_are_measured_before_rejection(launch, sidecar, run):
    launch(use_tis=True, use_opsm=True, opsm_delta=0.0)
    tokens = Tokens(0)
    assert sidecar.points(run, "rejection_fraction")[0]["mean"] > 0
    assert_pooled(sidecar, run, 0, {"is_weight": tokens.rho.clamp(0.8, 1.3)[tokens.mask]})


@pytest.mark.parametrize(("estimator", "cp"), [("gspo", 1), ("gspo", 2), ("grpo", 2)])
def test_sequence_and_dual_clips(launch, sidecar, run, estimator, cp):
    clips = {"eps_clip": 0.001, "eps_clip_high": 0.001, "eps_clip_c": 1.01}
    launch({"cp": cp}, advantage_estimator=estimator, **clips)
    tokens = Tokens(0)
    drift = tokens.each(sequence_drift) if estimator == "gspo" else tokens.logp - tokens.old
    ratio, sign = drift.exp()[tokens.mask], tokens.advantages[tokens.mask]
    high, low = (sign > 0) & (ratio > 1.001), (sign < 0) & (ratio < 0.999)
    dual, outside = (sign < 0) & (ratio > 1.01), (ratio - 1).abs() > 0.001
    assert high.any() and low.any() and dual.any()
    expected = {
        "clipfrac": high | low,
        "clipfrac_high": high,
        "clipfrac_low": low,
        "clipfrac_dual": None if job.IS_RELEASE else dual,  # A release never applies it.
        "ratio_outside_fraction": None if (estimator, cp) == ("gspo", 2) else outside,
    }
    assert_pooled(sidecar, run, 0, expected)


@pytest.mark.skipif(not HAS_CISPO, reason="this slime has no CISPO")
def test_cispo_counts_every_truncated_ratio(launch, sidecar, run):
    launch(advantage_estimator="cispo")
    tokens = Tokens(0)
    ratio = (tokens.logp - tokens.old).exp()[tokens.mask]
    assert_pooled(sidecar, run, 0, {"clipfrac": (ratio < 0.9) | (ratio > 1.28)})


def test_actors_that_are_killed_after_each_rollout_raise_no_alert(launch, sidecar, run):
    """As `--release-train` does. A forked rank ends without exit hooks, like a killed actor."""
    for step in range(3):
        launch({"dp": 2}, rollouts=(step,), num_rollout=9, release_train=True, **REJECT)
        (described,) = [each for each in sidecar.get("/v1/runs")["runs"] if each["run"] == run]
        assert described["state"] == "finished"  # An open sender would turn `silent`.
    points = sidecar.points(run, "k3")
    assert [(p["step"], p["state"]) for p in points] == [(n, "complete") for n in range(3)]
    assert sidecar.get("/v1/alerts", run=run)["alerts"] == []


def test_the_samplers_log_probs_may_be_the_old_policys(launch, sidecar, run):
    launch(use_rollout_logprobs=True, without=["log_probs"])
    tokens = Tokens(0)
    gap = (tokens.logp - tokens.sampled)[tokens.mask]
    assert_pooled(sidecar, run, 0, {"approxkl": gap**2 / 2, "k3": gap.exp() - 1 - gap})


def test_what_is_missing_is_absent_and_explained_once(launch, sidecar, run):
    _, warnings = launch(without=["rollout_log_probs"])
    assert_pooled(sidecar, run, 1, Tokens(1).expected() | {"k3": None})
    assert [text.split("not reporting ")[1].split(":")[0] for text in warnings] == [
        "k3",
        "rejection_fraction",
    ]


def test_a_resumed_run_replaces_the_steps_that_it_redoes(launch, sidecar, run):
    launch({"dp": 2}, rollouts=(0, 1, 2), num_rollout=9)
    launch(rollouts=(1,), num_rollout=9)
    assert [point["step"] for point in sidecar.points(run, "k3")] == [0, 1]
    assert_pooled(sidecar, run, 1, Tokens(1).expected())


def test_a_failure_to_build_the_model_is_reported(launch, sidecar, run):
    def build(train):
        with pytest.raises(AssertionError):  # Ray would catch it, and keep the process.
            job.model.setup_model_and_optimizer(job.Args(moe_use_upcycling=True))

    launch(via=build)
    (described,) = [each for each in sidecar.get("/v1/runs")["runs"] if each["run"] == run]
    assert described["error"] == "AssertionError"


def test_a_fault_of_ours_only_warns(launch):
    def sabotage():
        micro_batch.measure_log_ratios = None

    trained, warnings = launch(sabotage=sabotage, **REJECT)
    assert trained == launch(inits=0, **REJECT)[0]
    assert sum("failed while measuring a micro-batch" in text for text in warnings) == 1


def test_a_renamed_flag_gives_one_warning(launch):
    def rename():
        """slime itself can still read the flag, as it could under a new name."""
        job.Args.custom_tis_function_path = property(renamed)

    def renamed(args):
        if sys._getframe(1).f_globals["__name__"].startswith("rlvitals"):
            raise LookupError("custom_tis_function_path")
        return REJECT["custom_tis_function_path"]

    trained, warnings = launch(sabotage=rename, **REJECT)
    assert trained == launch(inits=0, **REJECT)[0]
    assert sum("custom_tis_function_path" in text for text in warnings) == 1


@pytest.mark.parametrize("name", ["compute_policy_loss", "policy_loss_function"])
def test_a_moved_seam_fails_at_set_up(monkeypatch, name):
    monkeypatch.setattr(job.loss, name, lambda: None)
    with pytest.raises(RuntimeError, match=f"can't watch .*{name}.*0.3.1"):
        init(job.Args(wandb_group="a"))


def test_a_run_needs_a_name():
    with pytest.raises(ValueError, match="RLVITALS_RUN"):
        init(job.Args())


def stored_rollouts(sidecar, run, step):
    """Each of a step's stored responses with its sample, in slime's order."""

    def all_of_them():
        found = sidecar.get("/v1/rollouts", run=run, **{"from": step, "to": step})["rollouts"]
        return len(found) >= len(job.LENGTHS) and sorted(found, key=lambda each: int(each["id"]))

    return list(zip(eventually(all_of_them), job.samples(step), strict=True))


def response(sample, values):
    """A response ends with its last counted token."""
    end = int(sample.mask.nonzero().max()) + 1
    return pytest.approx(values[:end].tolist(), rel=2e-3, abs=1e-4)


@pytest.mark.parametrize("dp", [1, 2])
def test_each_response_is_sent_once_as_it_was_before_training(launch, sidecar, run, dp):
    launch({"dp": dp, "tp": dp}, recompute_loss_function=True, **REJECT)
    for step in (0, 1):
        found = stored_rollouts(sidecar, run, step)
        for each, s in found:
            assert each["logp"] == response(s, s.old)
            assert each["rollout_logp"] == response(s, s.sampled)
            assert each["mask"] == response(s, s.mask == 1)
            kept = (s.mask == 1) & (torch.arange(len(s.mask)) % 3 != 1)
            assert each["kept"] == response(s, kept)
            in_first_update = s.index < 2 * dp
            assert each["entropy"] == (response(s, s.entropy) if in_first_update else None)
            assert each["reward"] == (None if job.IS_RELEASE else s.reward)
            if HAS_CISPO:  # The same release began to name sources.
                assert each["labels"] == {"source": ("math", "code")[s.index // 4]}
            assert each["token_ids"] is each["pieces"] is each["prompt"] is None
        groups = [each["group"] for each, _ in found if each["rank"] == 0]
        assert groups == [0] * (4 // dp) + [1] * (4 // dp)


def test_without_old_log_probs_only_the_first_update_is_compared(launch, sidecar, run, tmp_path):
    numbered_tokenizer(range(job.VOCABULARY)).save_pretrained(tmp_path / "model")
    launch(
        without=["log_probs"],
        env={"RLVITALS_TEXT": "1"},
        use_rollout_logprobs=True,
        hf_checkpoint=str(tmp_path / "model"),
    )
    for each, s in stored_rollouts(sidecar, run, 1):
        assert each["logp"] == response(s, s.logp if s.index < 2 else s.sampled)
        assert each["rollout_logp"] == (response(s, s.sampled) if s.index < 2 else None)
        prompt, ids = job.LENGTHS[s.index][0], s.tokens.tolist()
        assert each["prompt"] == numbered_text(ids[:prompt])
        assert "".join(each["pieces"]) == numbered_text(ids[prompt : prompt + each["length"]])


def test_shards_are_not_sent_as_responses(launch, sidecar, run):
    _, warnings = launch({"cp": 2})
    assert len([each for each in warnings if "not reporting rollouts" in each]) == 1
    assert sidecar.get("/v1/rollouts", run=run)["total"] == 0


def test_the_arguments_are_recorded(launch, sidecar, run):
    launch(wandb_key="not-to-be-sent", env={"RLVITALS_TAGS": "sweep"})
    [(_, _, config, tags)] = recorded(sidecar, run)
    assert (config["wandb_group"], config["wandb_key"], tags) == (run, "[redacted]", ["sweep"])
