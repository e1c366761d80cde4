"""Samplers, versions and columns as slices, and the detail of verl's own rejection."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.needs import eventually
from tests.trainers.verl.test_training import (
    assert_holds,
    assert_reported,
    both_trainers,
    grpo,
    observations,
    warnings,
)


def sliced(sidecar, run, metric, role, label):
    """Each value's points."""
    series = sidecar.get("/v1/series", run=f"tests/{run}", metric=metric, role=role, by=label)
    return {each["labels"][label]: each["points"] for each in series["series"]}


@both_trainers
@pytest.mark.parametrize("bypass", [False, True])
def test_mismatch_is_sliced_by_sampler_and_by_columns(
    loop, sidecar, run, kind, bypass, monkeypatch, caplog
):
    monkeypatch.setenv("RLVITALS_SLICES", "level, topic,colour")
    loop.train(kind, run, loop.BYPASS if bypass else {})
    role, rows = "trainer" if bypass else "driver", loop.rows_of(kind)
    labels = {
        "sampler": loop.sampler,
        "level": lambda r: str(r % 2),
        "topic": lambda r: f"t{r % 5}",
    }
    for label, value_of in labels.items():
        for metric in ("k3", "rejection_fraction"):
            found = sliced(sidecar, run, metric, role, label)
            assert found.keys() == set(map(value_of, rows))
            for value, points in found.items():
                part = [row for row in rows if value_of(row) == value]
                assert_holds(
                    points[0], observations(loop.BATCH, part, bypass)[0][role][metric], label
                )
    assert sliced(sidecar, run, "reward", "driver", "level").keys() == {"0", "1"}
    assert sliced(sidecar, run, "approxkl", "trainer", "level").keys() == {"0", "1"}


def test_a_missing_column_is_explained_and_a_taken_name_refused(loop, run, monkeypatch, caplog):
    monkeypatch.setenv("RLVITALS_SLICES", "flavour")
    loop.train("v1", run)
    assert len(warnings(caplog, "not reporting the slice 'flavour'")) == 1
    monkeypatch.setenv("RLVITALS_SLICES", "rank")
    with pytest.raises(ValueError, match="RLVITALS_SLICES names 'rank'"):
        loop.train("v1", run)


def test_concurrent_rollouts_keep_their_own_servers(loop):
    class Turns(loop.AgentLoopBase):
        async def run(self, sampling_params, servers):
            for server in servers:
                await asyncio.sleep(0)
                self.server_manager._release_server(server)
            return [SimpleNamespace(extra_fields={}) for _ in range(2)]

    async def run_all():
        config = loop.mock.Mock()
        client = loop.LLMServerClient(config, loop.mock.Mock())
        client._lb_require_release_fields = []
        runs = [loop.agent_loop(config, client, Turns).run({}, servers=each) for each in asked]
        return await asyncio.gather(*runs)

    asked = ["aa", "b", "ab", ""]
    found = [
        [output.extra_fields["rlvitals_origin"]["sampler"] for output in outputs]
        for outputs in asyncio.run(run_all())
    ]
    assert found == [[name] * 2 for name in ("a", "b", "several", None)]


@pytest.mark.parametrize("bypass", [False, True])
def test_an_alert_names_the_bad_sampler(loop, sidecar, run, bypass, monkeypatch):
    rollout, trainers = loop._rollout, []

    def faulty(row, *args):
        fields = rollout(row, *args)
        if loop.sampler(row) == "server-1" and trainers[0].global_steps > 12:
            fields["rollout_log_probs"] *= 0.3
        return fields

    monkeypatch.setattr(loop, "_rollout", faulty)
    settings = {"trainer.total_training_steps": 18} | (loop.BYPASS if bypass else {})
    loop.train("v1", run, settings, prepare=trainers.append)
    assert eventually(
        lambda: [
            each
            for each in sidecar.alerts(run=f"tests/{run}")
            if {"sampler": "server-1"} in each["suspects"]
        ]
    )


@pytest.mark.parametrize(("kind", "bypass"), [("v1", False), ("legacy", False), ("v1", True)])
def test_what_if_and_worst_sequences_follow_verl_s_own_rejection(loop, sidecar, run, kind, bypass):
    rows, role = loop.rows_of(kind), "trainer" if bypass else "driver"
    logp = loop.BATCH["new_logprobs" if bypass else "old_logprobs"]
    gaps = [np.array(logp[row]) - loop.BATCH["rollout_logprobs"][row] for row in rows]
    k3, lengths = np.array([np.mean(np.expm1(x) - x) for x in gaps]), [len(x) for x in gaps]
    limit, other = (float(np.sort(k3)[at : at + 2].mean()) for at in (15, 7))
    settings = {
        "algorithm.rollout_correction.rollout_rs": "seq_mean_k3",
        "algorithm.rollout_correction.rollout_rs_threshold": limit,
        "trainer.total_training_steps": 1,
    }
    loop.train(kind, run, settings | (loop.BYPASS if bypass else {}))
    rejected = np.repeat(k3 > limit, lengths)
    expected = {
        "rejection_fraction": rejected,
        "rejection_fraction/seq_mean_k3": rejected,
        "weight_truncated_fraction": np.exp(np.concatenate(gaps)) > 1.1,
    }
    assert_reported(sidecar, run, {role: expected}, steps=[1])
    query = {"run": f"tests/{run}", "role": role}
    answer = sidecar.get("/v1/whatif", criterion="seq_mean_k3", threshold=other, **query)
    assert answer["current"] == pytest.approx(limit)
    tokens = answer["tokens"]
    assert tokens["low"] <= np.repeat(k3 > other, lengths).mean() <= tokens["high"]
    assert tokens["low"] > rejected.mean()
    [step] = sidecar.get("/v1/detail", **query)["worst"]
    assert step["sequences"][0]["id"] == str(1000 + rows[k3.argmax()])


@pytest.mark.parametrize(
    ("kind", "engine", "longest"), [("v1", "vllm", 60), ("legacy", "sglang", 59)]
)
def test_a_response_that_fills_the_context_is_truncated(loop, sidecar, run, kind, engine, longest):
    settings = {
        "actor_rollout_ref.rollout.max_model_len": loop.PROMPT + 60,
        "actor_rollout_ref.rollout.name": engine,
    }
    loop.train(kind, run, settings)
    lengths = np.array([loop.BATCH["length"][row] for row in loop.rows_of(kind)])
    assert (lengths >= longest).sum() > (lengths >= loop.WIDTH).sum()
    assert_reported(sidecar, run, {"driver": {"truncated_fraction": lengths >= longest}})


@pytest.mark.parametrize("mode", ["gspo", "vanilla"])
def test_the_clip_is_the_loss_s_own(loop, sidecar, run, mode):
    band = 0.05
    settings = {
        "algorithm.rollout_correction.rollout_rs": "null",
        "actor_rollout_ref.actor.policy_loss.loss_mode": mode,
        "actor_rollout_ref.actor.clip_ratio_low": band,
        "actor_rollout_ref.actor.clip_ratio_high": band,
        "actor_rollout_ref.actor.clip_ratio_c": 1.1,
    }
    loop.train("legacy", run, settings)
    batch, rows = loop.BATCH, loop.rows_of("legacy")
    drifts = [np.array(batch["new_logprobs"][row]) - batch["old_logprobs"][row] for row in rows]
    if mode == "gspo":
        drifts = [np.full_like(each, each.mean()) for each in drifts]
    ratio = np.exp(np.concatenate(drifts))
    advantage = np.repeat(list(grpo(batch, rows).values()), [len(each) for each in drifts])
    expected = {
        "clipfrac": (advantage > 0) & (ratio > 1 + band) | (advantage < 0) & (ratio < 1 - band)
    }
    if mode == "vanilla":
        expected["clipfrac_dual"] = (advantage < 0) & (ratio > 1.1)
    assert all(0 < flags.mean() < 1 for flags in expected.values())
    assert_reported(sidecar, run, {"trainer": expected})
