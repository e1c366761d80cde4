"""Train distilgpt2 with TRL's GRPO, and compare what TRL logs with the token-pooled values.

    pip install trl
    rlvitals serve &
    python examples/trl_grpo.py

It runs on a CPU, and also prints what watching adds to a step.
"""

import argparse
import os
import statistics
import tempfile
import threading
import time
from collections import Counter

import psutil
import torch
import urllib3
from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

import rlvitals as rv

TOPICS = ["The weather", "My dog", "This film", "Our city", "The food", "Her book", "The game"]
PROMPTS = [f"{topic} {verb}" for topic in TOPICS for verb in ("is", "was", "will be")]

# Ours, and TRL's name for the same thing. TRL logs no approxkl for GRPO.
PAIRS = {"clipfrac": "clip_ratio/region_mean", "ref_k3": "kl", "entropy": "entropy"}
HOOKED = [
    "compute_loss",
    "_generate_and_score_completions",
    "_get_per_token_logps_and_entropies",
    "_calculate_rewards",
]


def about_forty_characters(completions, **_):
    return [-abs(len(text) - 40) / 40 for text in completions]


def make_trainer(model, steps, folder):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.eos_token = "."  # A response is one sentence, so lengths vary.
    config = GRPOConfig(
        folder,
        max_steps=steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4,
        num_generations=4,
        num_iterations=2,
        max_completion_length=32,
        learning_rate=2e-6,
        beta=0.04,
        use_bias_correction_kl=False,  # So that TRL's kl is plain k3, as ours is.
        disable_dropout=True,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        model,
        reward_funcs=about_forty_characters,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=tokenizer,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def time_calls(owner, names, seconds, key):
    """Add these methods' CPU time, which other programs do not stretch, to `seconds[key]`."""

    def timed(method):
        def call(*args, **kwargs):
            start = time.thread_time()
            result = method(*args, **kwargs)
            seconds[key] += time.thread_time() - start
            return result

        return call

    for name in names:
        setattr(owner, name, timed(getattr(owner, name)))


def reporter_cpu_seconds():
    ours = {each.native_id for each in threading.enumerate() if each.name.startswith("rlvitals")}
    threads = psutil.Process().threads()
    return sum(each.user_time + each.system_time for each in threads if each.id in ours)


def means(url, run, metric):
    reply = urllib3.request("GET", f"{url}/v1/series", fields={"run": run, "metric": metric})
    return {point["step"]: point["mean"] for point in reply.json()["series"][0]["points"]}


def compare(url, run, history):
    for ours, theirs in PAIRS.items():
        pooled, gaps = means(url, run, ours), []
        print(f"\nstep {'TRL ' + theirs:>28} {'pooled ' + ours:>16} {'gap':>7}")
        for log in history:
            if theirs in log and (value := pooled[log["step"]]) > 1e-9:
                gaps.append(abs(gap := log[theirs] / value - 1))
                print(f"{log['step']:4} {log[theirs]:28.5f} {value:16.5f} {gap:+7.1%}")
        if gaps:
            print(f"median gap {statistics.median(gaps):.1%}, worst {max(gaps):.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--run", default="trl-grpo")
    parser.add_argument("--url", default=os.environ.get("RLVITALS_URL", "http://127.0.0.1:9747"))
    options = parser.parse_args()
    try:
        urllib3.request("GET", f"{options.url}/healthz", retries=False, timeout=5)
    except urllib3.exceptions.HTTPError:
        parser.exit(1, f"No sidecar answers at {options.url}. Start `rlvitals serve`.\n")

    # The hooks' time is that of the hooked methods, less that of TRL's own inside them.
    seconds = Counter()
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(options.model, options.steps, folder)
        time_calls(trainer, HOOKED, seconds, "trl")
        reporter = rv.attach(trainer, options.run, options.url)  # All that your own script needs.
        time_calls(trainer, HOOKED, seconds, "watched")
        callback = trainer.callback_handler.callbacks[-1]
        time_calls(callback, ["on_step_begin", "on_step_end", "on_log"], seconds, "watched")
        time_calls(trainer, ["train"], seconds, "train")
        trainer.train()
    if not reporter.flush():
        parser.exit(1, "The sidecar did not take every record. See the warnings above.\n")

    compare(options.url, options.run, trainer.state.log_history)
    print(f"\nA step takes {seconds['train'] / options.steps:.2f} s of CPU. Watching adds:")
    costs = {"on the training thread": seconds["watched"] - seconds["trl"]}
    costs["of CPU in the background"] = reporter_cpu_seconds()
    for where, cost in costs.items():
        print(f"  {1000 * cost / options.steps:.1f} ms ({cost / seconds['train']:.2%}) {where}")


if __name__ == "__main__":
    main()
