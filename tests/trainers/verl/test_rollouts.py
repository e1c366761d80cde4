"""The rollouts that the sidecar holds after verl has trained, against the recorded batch."""

import numpy as np
import pytest

from tests.support.needs import eventually
from tests.support.numbered_tokens import numbered_text, numbered_tokenizer

both_trainers = pytest.mark.parametrize("kind", ["legacy", "v1"])


@pytest.fixture
def train(loop, sidecar, run, kind):
    def train(settings=None, tokenizer=None, **options):
        """Returns each step's stored responses, by their rows in the recorded batch."""
        orders = []

        def prepare(trainer):
            update = trainer._update_actor

            def note_order(batch, *args, **kwargs):  # V1 reorders its batch, to balance it.
                if kind == "v1":
                    orders.append([int(key.split("_")[-2]) for key in batch.keys])
                else:
                    orders.append(batch.batch["row"].tolist())
                return update(batch, *args, **kwargs)

            trainer._update_actor, trainer.tokenizer = note_order, tokenizer or trainer.tokenizer

        loop.train(kind, run, settings, prepare=prepare, **options)
        return {step: stored(step, order) for step, order in enumerate(orders, 1)}

    def stored(step, order):
        query = {"run": f"tests/{run}", "from": step, "to": step, "limit": 500}
        found = eventually(lambda: sidecar.get("/v1/rollouts", **query)["rollouts"])
        by_row = {order[each["index"]]: each for each in found}
        assert len(by_row) == len(found) >= 16
        return by_row

    return train


def close(values):
    return pytest.approx(list(values), rel=2e-3, abs=1e-4)


@both_trainers
def test_each_response_is_sent_once_as_it_was_before_training(
    train, loop, sidecar, run, kind, caplog
):
    steps = train({"actor_rollout_ref.actor.ppo_epochs": 2}, invalid={1, 2})
    assert "rlvitals (run" not in caplog.text
    batch = loop.BATCH
    for step in (1, 2):
        by_row = steps[step]
        assert kind == "v1" or sorted(by_row) == sorted(loop.rows_of(kind))
        for row, each in by_row.items():
            old, sampler = (np.array(batch[f"{n}_logprobs"][row]) for n in ("old", "rollout"))
            assert each["logp"] == close(old)
            assert each["rollout_logp"] == close(sampler)
            assert each["entropy"] == close(batch["entropy"][row])
            assert each["mask"] == [True] * len(old)
            assert each["kept"] == list(abs(old - sampler) <= np.log(1.25))
            rewards = {"reward": batch["reward"][row], "acc": row % 2}
            assert each["rewards"] == ({} if row in (1, 2) else pytest.approx(rewards))
            labels = {"data_source": loop.source(row), "sampler": loop.sampler(row)}
            assert each["labels"] == labels | ({"version": "0"} if kind == "v1" else {})
            assert each["id"] == str(1000 + row)
            # V1's stand-in sampler keeps the first weights, and the legacy one names none.
            assert each.get("lag") == ([step - 1] * len(old) if kind == "v1" else None)
            assert not any(each.get(name) for name in ("token_ids", "pieces", "prompt"))
        pairs = {(batch["group_id"][row], each["group"]) for row, each in by_row.items()}
        assert len(pairs) == len(dict(pairs)) == len({group for _, group in pairs})
    points = sidecar.points(f"tests/{run}", "repetition_fraction", role="driver")
    assert [point["count"] for point in points] == [len(loop.rows_of(kind))] * 2


@both_trainers
def test_bypass_mode_offers_no_comparison_and_text_is_the_tokenizer_s(train, loop, monkeypatch):
    monkeypatch.setenv("RLVITALS_TEXT", "1")
    tokenizer = numbered_tokenizer([1, *np.concatenate(loop.BATCH["token_ids"]).tolist()])
    for row, each in train(loop.BYPASS, tokenizer)[1].items():
        assert each["logp"] == close(loop.BATCH["rollout_logprobs"][row])
        assert not any(each.get(name) for name in ("rollout_logp", "entropy", "kept"))
        assert "".join(each["pieces"]) == numbered_text(loop.BATCH["token_ids"][row])
        assert each["prompt"] == "<1>" * loop.PROMPT


@both_trainers
def test_a_tool_s_tokens_are_the_environment_s_turns(train, loop, monkeypatch):
    rollout = loop._rollout

    def with_a_tool(*args):
        fields = rollout(*args)
        fields["response_mask"][:-1][1:3] = 0
        return fields

    monkeypatch.setattr(loop, "_rollout", with_a_tool)
    for row, each in train()[1].items():
        last = loop.BATCH["length"][row] - 1
        assert each["mask"] == [place not in (1, 2) or place == last for place in range(last + 1)]


@pytest.mark.parametrize("kind", ["v1"])
def test_shifted_log_probs_raise_an_alert_that_names_the_shift(
    train, loop, sidecar, run, monkeypatch
):
    rollout = loop._rollout

    def shifted(*args):
        fields = rollout(*args)
        return fields | {"rollout_log_probs": fields["rollout_log_probs"].roll(1)}

    monkeypatch.setattr(loop, "_rollout", shifted)
    train({"trainer.total_training_steps": 3})
    alerts = eventually(
        lambda: [each for each in sidecar.alerts(run=f"tests/{run}") if each["rule"] == "mismatch"]
    )
    assert [each["cause"] for each in alerts] == ["shift"]
