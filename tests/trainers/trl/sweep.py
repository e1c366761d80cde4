"""A sweep of three real GRPO runs, for trying the page and the commands by hand.

    python -m tests.trainers.trl.sweep FOLDER    # reports to RLVITALS_URL

`steady` learns slowly. `resumed` learns faster, is killed, and goes on from its checkpoint with
another setting. `collapsed` has its learning rate raised until it is ruined.
All have the tag `lr-sweep`.
"""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

import trl
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback, set_seed

import rlvitals as rv
from tests.support.trl import COMMON, EOS, PAD, PROMPTS, WORDS, tokenizer
from tests.trainers.trl.collapse_job import RaiseLearningRate, repeats

SETTINGS = COMMON | {
    "max_steps": 130,
    "logging_steps": 1,
    "num_iterations": 2,
    "beta": 0.0,
    "lr_scheduler_type": "constant",
    "per_device_train_batch_size": 64,
    "per_device_eval_batch_size": 64,
    "num_generations": 8,
    "max_completion_length": 8,
    "save_strategy": "steps",
    "save_steps": 20,
    "eval_strategy": "steps",
    "eval_steps": 10,
}


class Kill(TrainerCallback):
    """Ends the process without warning, as a scheduler does."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def train(folder, run, *, ruin_from=None, kill_at=None, resume=False, **settings):
    set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    ids = {"vocab_size": len(WORDS), "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None}
    trainer = trl.GRPOTrainer(
        model=LlamaForCausalLM(LlamaConfig(num_attention_heads=2, **sizes, **ids)),
        reward_funcs=repeats,
        args=trl.GRPOConfig(str(folder / run), **SETTINGS | settings),
        train_dataset=Dataset.from_dict({"prompt": PROMPTS * 8}),
        eval_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=tokenizer(),
        callbacks=[RaiseLearningRate(ruin_from), Kill(kill_at)],
    )
    with rv.attach(trainer, run, text=True, tags=["lr-sweep"]):
        trainer.train(resume_from_checkpoint=resume)


def launch(*arguments, **options):
    """Train in a process of its own, and return its exit code."""
    process = multiprocessing.get_context("fork").Process(None, train, None, arguments, options)
    process.start()
    process.join()
    return process.exitcode


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    assert launch(folder, "collapsed", learning_rate=3e-4, max_grad_norm=100.0, ruin_from=81) == 0
    assert launch(folder, "resumed", learning_rate=1e-3, kill_at=73) == -signal.SIGKILL
    assert launch(folder, "resumed", learning_rate=1e-3, epsilon_high=0.28, resume=True) == 0
    assert launch(folder, "steady", learning_rate=3e-4) == 0
