"""A tiny real job for `swift rlhf`, and its metrics worked out one token at a time."""

import json
import math
from collections import defaultdict

import torch
from swift.rewards import ORM, orms
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM, set_seed

WORDS = ["<|endoftext|>", "<|im_end|>", "<|im_start|>", *"abcdefgh"]
LOW, HIGH, DELTA, CAP, LONGEST = 0.03, 0.06, 1.08, 1.15, 8


class Letters(ORM):
    def __call__(self, completions, **_):
        return [float(text.count("a")) for text in completions]


class NoB(ORM):
    def __call__(self, completions, task, **_):
        return [
            float("b" not in text) if name == "code" else None
            for text, name in zip(completions, task, strict=True)
        ]


orms.update(letters=Letters, no_b=NoB)


def arguments(folder, **options):
    """Write the model and the data, and return the flags of `swift rlhf`."""
    set_seed(0)
    letters = Tokenizer(models.BPE({word: i for i, word in enumerate(WORDS)}, []))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    PreTrainedTokenizerFast(
        tokenizer_object=letters,
        pad_token=WORDS[0],
        eos_token=WORDS[1],
        additional_special_tokens=[WORDS[2]],
    ).save_pretrained(folder / "model")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    ids = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1}
    Qwen2ForCausalLM(Qwen2Config(**sizes, **heads, **ids)).save_pretrained(folder / "model")
    rows = [
        {"messages": [{"role": "user", "content": first + rest}], "task": task}
        for first, task in zip("abcd", ["math", "code"] * 2, strict=True)
        for rest in ("e", "ff", "ggg", "h")
    ]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = {"rlhf_type": "grpo", "model": folder / "model", "model_type": "qwen2"}
    flags |= {"template": "chatml", "dataset": folder / "data.jsonl", "output_dir": folder / "out"}
    flags |= {"tuner_type": "full", "torch_dtype": "float32", "use_cpu": True, "use_hf": True}
    flags |= {"bf16": False, "fp16": False, "gradient_checkpointing": False, "check_model": False}
    flags |= {"report_to": "none", "save_strategy": "no", "add_version": False}
    flags |= {"max_steps": 4, "logging_steps": 1, "num_iterations": 2, "learning_rate": 3e-3}
    flags |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
    flags |= {"num_generations": 4, "max_completion_length": LONGEST, "dataloader_num_workers": 0}
    flags |= {"epsilon": LOW, "epsilon_high": HIGH, "beta": 0.1, "log_entropy": True}
    flags |= {"reward_funcs": "letters no_b", "reward_weights": "1 0.5"}
    return [
        word
        for name, value in (flags | options).items()
        for word in (f"--{name}", *str(value).split())
    ]


def spy(owner, name, look):
    method = getattr(owner, name)

    def spied(*args, **kwargs):
        result = method(*args, **kwargs)
        look(result, *args)
        return result

    setattr(owner, name, spied)


def stand_in_sampler(trainer):
    """Without vLLM there are no sampler's log-probs, so put the policy's there, with noise."""
    noise = torch.Generator().manual_seed(0)
    trainer.disable_rollout_importance_sampling = False  # As a recent vLLM leaves it.

    def add(batches, samples):
        for each in batches:
            old = each["grpo_batch"].old_per_token_logps
            gap = 0.1 * torch.randn(old.shape, generator=noise)
            each["grpo_batch"].rollout_per_token_logps = old + gap

    spy(trainer, "_prepare_batch_inputs", add)


def k3(x):
    return math.exp(x) - 1 - x


class Expected:
    """Observations by task, metric and step, from the model's inputs and outputs."""

    def __init__(self, trainer):
        self.trainer, self.tasks = trainer, {}
        self.values = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
        spy(trainer, "_get_per_token_logps_and_entropies", self._forward)
        spy(trainer, "_prepare_batch_inputs", self._sampled)
        spy(trainer, "_compute_loss_and_metrics", self._trained)

    def add(self, task, **values):
        for name, value in values.items():
            for key in task, "all":
                self.values[key][name][self.trainer.state.global_step + 1].append(float(value))

    def _forward(self, result, *_):
        self.latest = result

    def _sampled(self, batches, samples):
        if not self.trainer.model.training:
            return
        tasks, rewards = [sample.extra["task"] for sample in samples], []
        for place, each in enumerate(batches):
            self.tasks[id(each["grpo_batch"])] = tasks[4 * place :][:4]
        for sample, task in zip(samples, tasks, strict=True):
            ids = [each for each in sample.encoded["labels"] if each != -100]
            text = self.trainer.processing_class.decode(ids).removesuffix(WORDS[1])
            lacks_b = "b" not in text
            rewards.append(text.count("a") + 0.5 * (task == "code" and lacks_b))
            self.add(task, reward=rewards[-1], response_length=len(ids))
            self.add(task, truncated_fraction=sample.finish_reason == "length")
            self.add(task, **{"reward/Letters": text.count("a")})
            if task == "code":
                self.add(task, **{"reward/NoB": lacks_b})
        for row, task in enumerate(tasks):
            self.add(task, zero_advantage_fraction=len(set(rewards[row - row % 4 :][:4])) == 1)

    def _trained(self, result, model, inputs, batch):
        if not self.trainer.model.training:
            return
        logps, entropies = self.latest
        sampler = batch.rollout_per_token_logps
        columns = [logps, batch.old_per_token_logps, batch.ref_per_token_logps, entropies]
        columns += [batch.advantages, batch.old_per_token_logps if sampler is None else sampler]
        for row, task in enumerate(self.tasks[id(batch)]):
            if self.trainer.args.overlong_filter and batch.truncated_mask[row]:
                continue
            counted = [t for t, flag in enumerate(batch.completion_mask[row].tolist()) if flag]
            tokens = [[column[row, t].item() for column in columns] for t in counted]
            self._sequence(task, tokens, has_sampler=sampler is not None)

    def _sequence(self, task, tokens, has_sampler):
        args = self.trainer.args
        mean_drift = sum(new - old for new, old, *_ in tokens) / len(tokens)
        for new, old, reference, entropy, advantage, sampler in tokens:
            weight = 1.0
            if has_sampler:
                weight = math.exp(old - sampler) * (math.exp(old - sampler) <= CAP)
                self.add(
                    task, k3=k3(old - sampler), is_weight=weight, rejection_fraction=not weight
                )
            if not weight:
                continue
            self.add(task, approxkl=(new - old) ** 2 / 2, ref_k3=k3(reference - new))
            ratio = math.exp(new - old if args.importance_sampling_level == "token" else mean_drift)
            above, below = advantage > 0 and ratio > 1 + HIGH, advantage < 0 and ratio < 1 - LOW
            used = 1 + HIGH if above else 1 - LOW if below else min(ratio, args.delta or math.inf)
            self.add(task, entropy=entropy, clipfrac=above or below, clipfrac_low=below)
            self.add(task, policy_loss=-advantage * used * weight)
            if args.delta:
                self.add(task, clipfrac_dual=advantage < 0 and ratio > args.delta)
