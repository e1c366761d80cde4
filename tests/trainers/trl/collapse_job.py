"""Real GRPO on a tiny Llama that learns to repeat a word, and can be made to collapse.

Each rank writes what happened to `FOLDER/NAME-RANK.json`.
"""

import argparse
import hashlib
import json
from pathlib import Path

import trl
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback, set_seed

import rlvitals as rv
from tests.support.trl import COMMON, EOS, PAD, PROMPTS, WORDS, tokenizer

HEALTHY_RATE, RUINOUS_RATE, WORDS_WANTED = 3e-4, 5e-2, 4


def repeats(prompts, completion_ids, **_):
    """1 for the first word four times and then the end, and less for each wrong token."""
    rewards = []
    for prompt, ids in zip(prompts, completion_ids, strict=True):
        wanted = [WORDS.index(prompt[0])] * WORDS_WANTED + [EOS]
        rewards.append(sum(a == b for a, b in zip(ids, wanted, strict=False)) / len(wanted))
    return rewards


class RaiseLearningRate(TrainerCallback):
    def __init__(self, first_step):
        self.first_step = first_step

    def on_step_begin(self, args, state, control, optimizer, lr_scheduler, **_):
        if state.global_step + 1 == self.first_step:
            lr_scheduler.base_lrs = [RUINOUS_RATE] * len(optimizer.param_groups)
            for group in optimizer.param_groups:
                group["lr"] = RUINOUS_RATE


def make_trainer(folder, steps):
    set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    ids = {"vocab_size": len(WORDS), "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None}
    settings = COMMON | {"max_steps": steps, "logging_steps": 1, "num_iterations": 2, "beta": 0.0}
    settings |= {"learning_rate": HEALTHY_RATE, "lr_scheduler_type": "constant"}
    settings |= {"per_device_train_batch_size": 32, "num_generations": 8}
    settings |= {"max_completion_length": 8, "save_strategy": "steps", "save_steps": 25}
    return trl.GRPOTrainer(
        model=LlamaForCausalLM(LlamaConfig(num_attention_heads=2, **sizes, **ids)),
        reward_funcs=repeats,
        args=trl.GRPOConfig(str(folder), save_total_limit=1, **settings),
        train_dataset=Dataset.from_dict({"prompt": PROMPTS * 8}),
        processing_class=tokenizer(),
    )


def train(folder, name, run, *, steps, on_alert, ruin_from=None, resume=None):
    trainer = make_trainer(folder / run, steps)
    trainer.add_callback(RaiseLearningRate(ruin_from))
    with rv.attach(trainer, run, on_alert=on_alert) as reporter:
        trainer.train(resume_from_checkpoint=resume)
        alerts = reporter.alerts()
    weights = b"".join(each.detach().numpy().tobytes() for each in trainer.model.parameters())
    outcome = {
        "step": trainer.state.global_step,
        "alerts": alerts,
        "weights": hashlib.sha256(weights).hexdigest(),
    }
    (folder / f"{name}-{trainer.args.process_index}.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", type=json.loads, help="a JSON list of the arguments of `train`")
    arguments = parser.parse_args()
    for job in arguments.jobs:
        train(arguments.folder, **job)
