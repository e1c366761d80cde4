"""Real TRL trains distilgpt2 on samples at a right and a wrong temperature. -s shows figures."""

import re

import pytest
import trl
from datasets import Dataset
from transformers import AutoTokenizer, set_seed

import rlvitals as rv
from tests.support.patience import ROLLOUTS, stretch
from tests.support.trl import COMMON, sampling_at

pytestmark = pytest.mark.filterwarnings("ignore:.*rollout_func")

MODEL = "distilbert/distilgpt2"
PROMPTS = [
    f"{who} {did}"
    for who in ("The sailor", "My neighbor", "A doctor", "The committee")
    for did in ("said that", "walked into", "never expected", "wrote about")
]


@pytest.fixture(autouse=True)
def _patient_with_rollouts(monkeypatch):
    stretch(monkeypatch, ROLLOUTS)


def variety(completion_ids, **_):
    return [len(set(ids)) / len(ids) for ids in completion_ids]


def mismatch_alerts(folder, sidecar, run, *, sampler, steps):
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    # TRL passes no position ids, so padded prompts would be a second mismatch for GPT-2.
    assert len({len(ids) for ids in tokenizer(PROMPTS)["input_ids"]}) == 1
    settings = COMMON | {"max_steps": steps, "learning_rate": 1e-5, "disable_dropout": True}
    settings |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    settings |= {"num_generations": 4, "max_completion_length": 32, "temperature": 1.0}
    trainer = trl.GRPOTrainer(
        model=MODEL,
        reward_funcs=variety,
        args=trl.GRPOConfig(str(folder), **settings),
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=tokenizer,
        rollout_func=sampling_at(sampler),
    )
    with rv.attach(trainer, run, sidecar.url) as reporter:
        trainer.train()
        assert reporter.flush(60)
    assert sidecar.get("/v1/rollouts", run=run, limit=0)["total"] == 16 * steps
    return [each for each in sidecar.alerts(run=run) if each["rule"] == "mismatch"]


def test_the_alert_gives_the_cause_and_the_temperature(tmp_path, sidecar, run):
    temperature = 0.7
    (alert,) = mismatch_alerts(tmp_path, sidecar, run, sampler=temperature, steps=2)
    print(f"\nSampler at {temperature}, step {alert['step']}: {alert['message']}")
    assert alert["cause"] == "temperature"
    estimate = re.search(r"temperature of (\d+\.\d+)", alert["message"])[1]
    assert float(estimate) == pytest.approx(temperature, rel=0.05)


def test_a_healthy_run_raises_no_mismatch(tmp_path, sidecar, run):
    assert mismatch_alerts(tmp_path, sidecar, run, sampler=1.0, steps=2) == []
    assert sidecar.get("/v1/diagnosis", run=run)["cause"] == "none"
