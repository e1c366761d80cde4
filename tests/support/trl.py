"""Tiny real TRL trainers, and a calculation of their metrics that shares no code with ours.

As a script, `python -m tests.support.trl KIND FOLDER RUN URL`, it trains once unwatched and once
watched, and saves what this rank expects.
"""

import json
import math
import os
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    PreTrainedTokenizerFast,
    set_seed,
)

import rlvitals as rv
from tests.support.patience import ROLLOUTS, stretch
from tests.support.syncs import host_syncs

PAD, EOS, LONGEST = 0, 1, 8
WORDS = ["<pad>", "<eos>", *"abcdefgh"]
PROMPTS = [f"{first} {second}" for first in "abcd" for second in "efgh"]
LOW, HIGH = 0.03, 0.06
COMMON = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
COMMON |= {"gradient_checkpointing": False, "learning_rate": 3e-3, "save_strategy": "no"}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<eos>",
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],  # Transformers 4 would add a third.
    )


def llama(kind=LlamaForCausalLM):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    ids = {"vocab_size": len(WORDS), "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None}
    return kind(LlamaConfig(num_attention_heads=2, num_labels=1, **sizes, **ids))


def letters(completion_ids, **_):
    return [None if ids[0] in (2, 3, 4) else float(ids.count(5)) for ids in completion_ids]


def brevity(completion_ids, **_):
    return [None if ids[0] in (2, 3) else float(len(ids) < 4) for ids in completion_ids]


def group_trainer(folder, kind="GRPO", subclass=None, rollout_func=None, **options):
    """A GRPO or RLOO trainer that uses each batch twice, so that the policy drifts."""
    set_seed(0)
    start = folder / f"model-{os.getpid()}"  # TRL loads the reference model by name.
    llama().save_pretrained(start)
    settings = COMMON | {"max_steps": 4, "logging_steps": 1, "num_iterations": 2, "beta": 0.1}
    settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
    settings |= {"num_generations": 4, "max_completion_length": LONGEST}
    settings |= {"epsilon": LOW, "epsilon_high": HIGH, "reward_weights": [1.0, 0.5]}
    return (subclass or getattr(trl, f"{kind}Trainer"))(
        model=LlamaForCausalLM.from_pretrained(start),
        reward_funcs=[letters, brevity],
        args=getattr(trl, f"{kind}Config")(str(folder), **settings | options),
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        eval_dataset=Dataset.from_dict({"prompt": PROMPTS[:2]}),
        processing_class=tokenizer(),
        **({"rollout_func": rollout_func} if rollout_func else {}),
    )


def sampling_at(temperature):
    """A `rollout_func` that samples the trainer's own model, and gives the log-probs it used."""

    def rollout_func(prompts, trainer):
        tokenizer, model = trainer.processing_class, trainer.model
        batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
        out = model.generate(
            input_ids=batch["input_ids"],
            attention_mask=batch["attention_mask"],
            do_sample=True,
            temperature=temperature,
            top_k=0,
            top_p=1.0,
            max_new_tokens=trainer.args.max_completion_length,
            pad_token_id=tokenizer.pad_token_id,
            output_scores=True,
            return_dict_in_generate=True,
        )
        logps = model.compute_transition_scores(out.sequences, out.scores, normalize_logits=True)
        rows, end = out.sequences[:, -logps.shape[1] :].tolist(), tokenizer.eos_token_id
        rows = [ids[: ids.index(end) + 1] if end in ids else ids for ids in rows]
        return {
            "prompt_ids": tokenizer(prompts)["input_ids"],
            "completion_ids": rows,
            "logprobs": [row[: len(ids)] for row, ids in zip(logps.tolist(), rows, strict=True)],
        }

    return rollout_func


def k3(x):
    return math.exp(x) - 1 - x


def spy(owner, name, look):
    """Call `look(result, *args)` after each call of a method."""
    method = getattr(owner, name)

    def spied(*args, **kwargs):
        result = method(*args, **kwargs)
        look(result, *args)
        return result

    setattr(owner, name, spied)


class Expected:
    """Every observation of a run, by step and metric, worked out one token at a time."""

    def __init__(self, trainer):
        self.trainer = trainer
        self.values = defaultdict(lambda: defaultdict(list))

    def add(self, **values):
        for name, value in values.items():
            self.values[name][self.trainer.state.global_step + 1].append(float(value))

    def add_clipped(self, ratio, advantage, low, high):
        above, below = advantage > 0 and ratio > 1 + high, advantage < 0 and ratio < 1 - low
        self.add(clipfrac=above or below, clipfrac_high=above, clipfrac_low=below)
        if delta := getattr(self.trainer.args, "delta", None):
            self.add(clipfrac_dual=advantage < 0 and ratio > delta)
            ratio = min(ratio, delta)
        return -advantage * (1 + high if above else 1 - low if below else ratio)


class ExpectedOfGroups(Expected):
    """From the model's inputs and outputs. It reads none of the loss's variables."""

    def __init__(self, trainer):
        super().__init__(trainer)
        self.rloo = isinstance(trainer, trl.RLOOTrainer)
        self.passes, self.scored = [], {}
        spy(trainer, "_get_per_token_logps_and_entropies", lambda out, *_: self.passes.append(out))
        spy(trainer, "_generate", self._sampled)
        spy(trainer, "_generate_and_score_completions", self._scored)
        spy(trainer, "compute_loss", self._trained)

    def _sampled(self, result, prompts):
        self.passes.clear()
        if not self.trainer.model.training:
            return
        completions, written = result[1], None if self.rloo else result[2]
        rewards = [
            None if first is None and second is None else (first or 0) + 0.5 * (second or 0)
            for first, second in zip(letters(completions), brevity(completions), strict=True)
        ]
        self.rewards = rewards
        for row, (ids, reward) in enumerate(zip(completions, rewards, strict=True)):
            self.add(response_length=sum(written[row]) if written else len(ids))
            self.add(truncated_fraction=ids[-1] not in (EOS, PAD), invalid_fraction=reward is None)
            if reward is not None:
                self.add(reward=reward)
        for function in letters, brevity:
            for score in function(completions):
                if score is not None:
                    self.add(**{f"reward/{function.__name__}": score})

    def _scored(self, batch, _):
        if not self.trainer.model.training:
            return
        rewards = self.rewards
        if self.rloo:
            old, reference = (each[0].tolist() for each in self.passes)
            for row, mask in enumerate(batch["completion_mask"].tolist()):
                self.scored[self._text(batch, row)] = old[row], reference[row]
                kl = sum(old[row][t] - reference[row][t] for t in range(len(mask)) if mask[t])
                if rewards[row] is not None:
                    rewards[row] -= self.trainer.beta * kl
        for row, reward in enumerate(rewards):
            group = set(rewards[row - row % 4 :][:4]) - {None}
            self.add(zero_advantage_fraction=reward is None or len(group) < 2)

    def _text(self, batch, row):
        completion = batch["completion_ids"][row][batch["completion_mask"][row].bool()]
        return *batch["prompt_ids"][row].tolist(), *completion.tolist()

    def _trained(self, loss, model, inputs):
        if not self.trainer.model.training:
            return
        logps, entropies = self.passes[-1][:2]
        for row, mask in enumerate(inputs["completion_mask"] * inputs.get("tool_mask", 1)):
            if self.rloo:
                old, reference = self.scored[self._text(inputs, row)]
            else:
                old = inputs.get("old_per_token_logps", logps)[row].tolist()
                reference = inputs["ref_per_token_logps"][row].tolist()
            sampler = inputs.get("sampling_per_token_logps")
            sampler = [None] * len(mask) if sampler is None else sampler[row].tolist()
            columns = logps[row].tolist(), old, reference, entropies[row].tolist(), sampler
            if tokens := [[each[t] for each in columns] for t in range(len(mask)) if mask[t]]:
                self._sequence(tokens, inputs["advantages"][row].item())

    def _sequence(self, tokens, advantage):
        args = self.trainer.args
        whole = sum(new - old for new, old, *_ in tokens)
        for (new, old, reference, entropy, _), weight in zip(
            tokens, self._weights(tokens, advantage), strict=True
        ):
            if not weight:  # A rejected token is not trained on.
                continue
            self.add(approxkl=(new - old) ** 2 / 2, entropy=entropy, ref_k3=k3(reference - new))
            ratio = math.exp(new - old)
            if self.rloo:
                loss = self.add_clipped(math.exp(whole), advantage, LOW, HIGH)
            elif args.importance_sampling_level == "sequence":
                loss = self.add_clipped(math.exp(whole / len(tokens)), advantage, LOW, HIGH)
            elif args.loss_type == "cispo":
                self.add(clipfrac=advantage > 0 and ratio > args.epsilon_high)
                loss = -min(ratio, args.epsilon_high) * advantage * new
            elif args.loss_type == "sapo":
                heat = args.sapo_temperature_pos if advantage > 0 else args.sapo_temperature_neg
                loss = -advantage * 4 / heat / (1 + math.exp(-heat * (ratio - 1)))
            else:
                loss = self.add_clipped(ratio, advantage, LOW, HIGH)
            self.add(policy_loss=loss * weight)

    def _weights(self, tokens, advantage):
        """What vLLM's correction and the off-policy mask multiply each token's loss by."""
        args = self.trainer.args
        if tokens[0][-1] is None:
            return [1.0] * len(tokens)
        scored = [(new, old, sampler) for new, old, *_, sampler in tokens if sampler == sampler]
        for _, old, sampler in scored:
            self.add(k3=k3(old - sampler))
        gaps = [0 if math.isnan(sampler) else old - sampler for _, old, *_, sampler in tokens]
        level, mode = args.vllm_importance_sampling_mode.split("_")
        cap = args.vllm_importance_sampling_clip_max
        drift = sum(sampler - new for new, _, sampler in scored) / len(tokens)
        stale = advantage < 0 and drift > args.off_policy_mask_threshold
        weights = []
        for gap in gaps:
            ratio = math.exp(gap if level == "token" else sum(gaps))
            weight = ratio if ratio <= cap else 0 if mode == "mask" else cap
            self.add(is_weight=weight, zero_weight_fraction=not weight)
            self.add(rejection_fraction=stale or not weight)
            weights.append(0 if stale else weight)
        return weights


def ppo_trainer(folder):
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    set_seed(0)
    settings = COMMON | {"total_episodes": 8, "num_ppo_epochs": 2, "num_mini_batches": 2}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"response_length": LONGEST, "stop_token": "eos", "num_sample_generations": 1}
    settings |= {"cliprange": LOW, "cliprange_value": 0.01}
    prompts = Dataset.from_dict({"input_ids": tokenizer()(PROMPTS)["input_ids"]})
    policy, reference = llama(), llama()
    judge, critic = llama(LlamaForSequenceClassification), llama(LlamaForSequenceClassification)
    return PPOTrainer(
        PPOConfig(str(folder), **settings),
        *(tokenizer(), policy, reference, judge, prompts, critic),
        eval_dataset=prompts.select(range(8)),
    )


class ExpectedOfPpo(Expected):
    """From the inputs of the loss, at each backward pass."""

    def __init__(self, trainer):
        super().__init__(trainer)
        spy(trainer.accelerator, "backward", self._trained)

    def _trained(self, *_):
        seen = sys._getframe(2).f_locals
        for row, rollout in enumerate(seen["micro_batch_inds"]):
            response = [*seen["postprocessed_responses"][rollout].tolist(), PAD]
            length = response.index(PAD)
            if seen["ppo_epoch_idx"] == 0:
                self.add(reward=seen["scores"][rollout], response_length=length)
                self.add(truncated_fraction=response[-2] not in (EOS, PAD))
            for t in range(length):
                new = seen["new_logprobs"][row, t].item()
                drift = new - seen["mb_logprobs"][row, t].item()
                advantage = seen["mb_advantage"][row, t].item()
                self.add(policy_loss=self.add_clipped(math.exp(drift), advantage, LOW, LOW))
                self.add(approxkl=drift**2 / 2, ref_k3=k3(seen["ref_logprobs"][rollout, t] - new))
                logits = seen["logits"][row, t].detach()
                self.add(entropy=torch.distributions.Categorical(logits=logits).entropy())
            for t in range(min(length + 1, LONGEST)):
                value, old, target = (
                    seen[name][row, t].item() for name in ("vpred", "mb_values", "mb_return")
                )
                clipped = min(max(value, old - 0.01), old + 0.01)
                errors = (value - target) ** 2, (clipped - target) ** 2
                self.add(value_loss=max(errors) / 2, value_clipfrac=errors[1] > errors[0])


def assert_reported(sidecar, run, *ranks):
    """The sidecar has exactly these observations, pooled over the ranks, and no other steps."""
    assert ranks[0]
    for metric in ranks[0]:
        pooled = defaultdict(list)
        for rank in ranks:
            for step, values in rank[metric].items():
                pooled[int(step)] += values
        points = [point for point in sidecar.points(run, metric) if point["count"]]
        assert [point["step"] for point in points] == sorted(pooled), metric
        for point in points:
            values = pooled[point["step"]]
            mean = pytest.approx(sum(values) / len(values), rel=1e-4, abs=2e-7)
            found = point["state"], point["count"], point["mean"]
            assert found == ("complete", len(values), mean), (metric, point)


def same_weights(first, second):
    pairs = zip(first.model.parameters(), second.model.parameters(), strict=True)
    return all(torch.equal(one, other) for one, other in pairs)


def main(kind, folder, run, url):
    stretch(pytest.MonkeyPatch(), ROLLOUTS)
    make, expect = (
        (ppo_trainer, ExpectedOfPpo) if kind == "PPO" else (group_trainer, ExpectedOfGroups)
    )
    unwatched = make(Path(folder))
    expect(unwatched)  # It reads tensors too.
    syncs = host_syncs(unwatched.train)
    watched = make(Path(folder))
    expected = expect(watched)
    with rv.attach(watched, run, url) as reporter:
        assert host_syncs(watched.train) == syncs
        assert reporter.flush(60)
    assert same_weights(watched, unwatched)
    Path(folder, f"{watched.args.process_index}.json").write_text(json.dumps(expected.values))


if __name__ == "__main__":
    main(*sys.argv[1:])
