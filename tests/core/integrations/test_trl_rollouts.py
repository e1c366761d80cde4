"""Real TRL sends its responses to a real sidecar."""

import base64
import copy
import re
import zlib
from collections import defaultdict
from contextlib import suppress

import numpy as np
import pytest
import torch
from datasets import Dataset

import rlvitals as rv
from tests.core.integrations.test_trl import correcting_trainer
from tests.core.reporting.stub import Stub
from tests.support.patience import ROLLOUTS, stretch
from tests.support.trl import EOS, PAD, WORDS, brevity, group_trainer, letters, spy

pytestmark = pytest.mark.filterwarnings("ignore:.*rollout_func")


@pytest.fixture(autouse=True)
def _patient_with_rollouts(monkeypatch):
    stretch(monkeypatch, ROLLOUTS)


@pytest.fixture
def shown(sidecar, run):
    """Train under watch, and return the responses that the sidecar then has."""

    def shown(trainer, **options):
        with rv.attach(trainer, run, sidecar.url, **options) as reporter:
            trainer.train()
            assert reporter.flush(60)
        return sidecar.get("/v1/rollouts", run=run, limit=500)["rollouts"]

    return shown


def record_sampling(trainer):
    """Each response by its prompt and tokens, with the step and the policy that sampled it."""
    sampled = defaultdict(list)

    def record(result, prompts):
        policy = copy.deepcopy(trainer.model.state_dict())
        for prompt, ids in zip(prompts, result[1], strict=True):
            sampled[prompt, tuple(ids)].append((trainer.state.global_step + 1, policy))

    spy(trainer, "_generate", record)
    return sampled


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("GRPO", {"steps_per_generation": 6}),
        ("GRPO", {"steps_per_generation": 1, "num_iterations": 1, "max_steps": 1}),
        ("RLOO", {"mask_truncated_completions": True, "max_steps": 2}),
    ],
    ids=["over-two-steps", "several-in-a-step", "rloo"],
)
def test_each_response_comes_once_as_it_was_before_training(kind, options, tmp_path, shown):
    trainer = group_trainer(tmp_path, kind, **options)
    model = type(trainer.model)(trainer.model.config)
    sampled = record_sampling(trainer)
    responses = shown(trainer, text=True)

    keys = [(each["prompt"].strip(), tuple(each["token_ids"])) for each in responses]
    assert sorted(keys) == sorted(key for key, times in sampled.items() for _ in times)
    groups = defaultdict(set)
    for each, (prompt, ids) in zip(responses, keys, strict=True):
        groups[each["step"], each["group"]].add(prompt)
        assert "".join(each["pieces"]).split() == [WORDS[token] for token in ids]
        (first,), (second,) = letters([ids]), brevity([ids])
        total = None if second is None else (first or 0) + 0.5 * second
        rewards = {"reward": total, "reward/letters": first, "reward/brevity": second}
        assert each["rewards"] == {name: x for name, x in rewards.items() if x is not None}
        assert each["rollout_logp"] is None
        if options.get("mask_truncated_completions") and ids[-1] not in (EOS, PAD):
            assert (set(each["logp"]), set(each["kept"])) == ({None}, {False})
            continue
        step, policy = sampled[prompt, ids][0]
        model.load_state_dict(policy)
        logits = model(torch.tensor([[*map(WORDS.index, prompt.split()), *ids]])).logits[0, 1:-1]
        before = torch.distributions.Categorical(logits=logits.detach().double())
        assert each["logp"] == pytest.approx(before.log_prob(torch.tensor(ids)).tolist(), abs=1e-4)
        entropy = pytest.approx(before.entropy().tolist(), abs=2e-3)
        assert each["entropy"] == (entropy if each["step"] == step else None)
    assert all(len(prompts) == 1 for prompts in groups.values())
    assert len(groups) == len({(each["step"], each["prompt"]) for each in responses})


def test_the_samplers_log_probs_tool_turns_and_rejection_come_too(tmp_path, shown):
    trainer = correcting_trainer(tmp_path)
    trainer.off_policy_mask_threshold = None
    sampled = {}
    spy(
        trainer,
        "rollout_func",
        lambda out, *_: sampled.update(
            zip(map(tuple, out["completion_ids"]), out["logprobs"], strict=True)
        ),
    )
    responses = shown(trainer, text=True)
    assert len(responses) == 12
    for each in responses:
        sampler = sampled[tuple(each["token_ids"])]
        assert each["rollout_logp"] == pytest.approx(sampler, abs=1e-5)
        assert each["mask"] == [place != 2 for place in range(len(sampler))]
        for place in 1, 3:
            assert each["kept"][place] == (np.exp(each["logp"][place] - sampler[place]) <= 1.3)
    assert not all(each["kept"][1] and each["kept"][3] for each in responses)


def test_loops_count_even_if_trl_masks_them_as_truncated(tmp_path, shown, sidecar, run):
    def looping(prompts, trainer):
        rows = [[2, 3] * 30 if row % 4 == 0 else [5, 6, EOS] for row in range(len(prompts))]
        return {"prompt_ids": [[2, 6]] * len(rows), "completion_ids": rows, "logprobs": None}

    options = {"mask_truncated_completions": True, "max_steps": 1}
    assert len(shown(group_trainer(tmp_path, rollout_func=looping, **options))) == 12
    (point,) = sidecar.points(run, "repetition_fraction")
    assert (point["count"], point["mean"]) == (12, 0.25)


SECRET_WORDS = "plantedprompt", "plantedanswer"
SECRET_IDS = [9, 7, 9, 3, 9, 4, 9, 6]


def planted(data):
    """Which secrets are in `data`, also inside base64."""
    for text in re.findall(rb'"([A-Za-z0-9+/]{8,}={0,2})"', data):
        data += base64.b64decode(text + b"==") if len(text) % 4 == 0 else b""
    found = {word for word in SECRET_WORDS if word.encode() in data}
    as_json = ",".join(map(str, SECRET_IDS)).encode()
    if np.array(SECRET_IDS, "<i4").tobytes() in data or as_json in data.replace(b" ", b""):
        found.add("ids")
    return found


def files_of(folder):
    data = b""
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):  # Delivered files go meanwhile.
            data += path.read_bytes()
    return data


def inflated(data):
    """`data` with every zlib stream in it, since the database compresses what it stores."""
    parts = [data]
    for start in re.finditer(rb"\x78[\x01\x5e\x9c\xda]", data):
        with suppress(zlib.error):
            parts.append(zlib.decompressobj().decompress(memoryview(data)[start.start() :][:4096]))
    return b"".join(parts)


def test_text_leaves_only_with_the_opt_in(tmp_path, new_sidecar, monkeypatch, request):
    sidecar, spool, spooled = new_sidecar(folder=tmp_path / "sidecar").start(), tmp_path / "out", []
    monkeypatch.setenv("RLVITALS_SPOOL_DIR", str(spool))
    monkeypatch.setattr("tests.support.trl.WORDS", [*WORDS[:-2], *SECRET_WORDS])

    def forward(body):
        spooled.append(files_of(spool))
        reply = sidecar.request(
            "POST", "/v1/rollouts" if "responses" in body else "/v1/push", json=body
        )
        return reply.status, reply.json()

    def secret(prompts, trainer):
        return {
            "prompt_ids": trainer.processing_class(prompts)["input_ids"],
            "completion_ids": [SECRET_IDS] * len(prompts),
            "logprobs": [[-2.0] * len(SECRET_IDS)] * len(prompts),
        }

    def found_after_training(run, **options):
        trainer = group_trainer(tmp_path, rollout_func=secret, max_steps=1)
        trainer.train_dataset = Dataset.from_dict({"prompt": [SECRET_WORDS[0]] * 4})
        with rv.attach(trainer, run, proxy.url, **options) as reporter:
            trainer.train()
            assert reporter.flush(60)
        assert sidecar.get("/v1/rollouts", run=run)["total"] == 12
        traffic = b"".join(each.body for each in proxy.requests)
        database = inflated(files_of(sidecar.data_dir))
        return [planted(each) for each in (b"".join(spooled), traffic, database)]

    proxy = Stub(forward)
    request.addfinalizer(proxy.stop)
    assert found_after_training("default") == [set()] * 3
    monkeypatch.setenv("RLVITALS_TEXT", "1")
    assert found_after_training("refused", text=False) == [set()] * 3
    assert found_after_training("opted-in") == [{*SECRET_WORDS, "ids"}] * 3
