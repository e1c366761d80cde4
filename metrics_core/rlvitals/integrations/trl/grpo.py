"""GRPO and RLOO, which sample groups of rollouts in the same way and differ in their loss."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from torch import Tensor

from rlvitals.integrations.trl.frames import Locals, after_training_call, method_code, unsupported
from rlvitals.stats import Stats
from rlvitals.tensors.measure import measure
from rlvitals.tensors.mismatch import mismatch_stats, rejection_stats
from rlvitals.tensors.policy import policy_stats

if TYPE_CHECKING:
    from rlvitals.integrations.trl.steps import Steps

_SCORE, _REWARDS = "_generate_and_score_completions", "_calculate_rewards"
_FORWARD = "_get_per_token_logps_and_entropies"
_REWARD_NAMES = (
    *(_REWARDS, "rewards_per_func", "reward_weights", "all_process_advantages"),
    *("num_generations", "process_slice"),
)
_LOSS_NAMES = (_FORWARD, "inputs", "per_token_logps", "entropies", "epsilon_low", "epsilon_high")
_CLIP_NAMES = ("is_low_clipped", "is_high_clipped")


class _Groups(ABC):
    """Making one checks the trainer's seams, and `install` then hooks them."""

    rollout_names: tuple[str, ...]
    loss_names: tuple[str, ...]
    steps: "Steps"

    def __init__(self, trainer: Any, base: type) -> None:
        self.trainer = trainer
        if hasattr(base, "compute_liger_loss") and trainer.args.use_liger_kernel:
            raise unsupported("with use_liger_kernel, its loss keeps no per-token log-probs")
        method_code(trainer, base, "compute_loss", uses=[])
        names = (*_LOSS_NAMES, *_CLIP_NAMES, *self.loss_names)
        self._loss = method_code(trainer, base, "_compute_loss", uses=names)
        names = (*_REWARD_NAMES, "completion_ids_list", *self.rollout_names)
        self._score = method_code(trainer, base, _SCORE, uses=names)
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        ends = getattr(trainer, "eos_token_ids", [tokenizer.eos_token_id])
        self._ends = {*ends, tokenizer.pad_token_id}

    def install(self, steps: "Steps") -> None:
        self.steps = steps
        after_training_call(steps, _SCORE, self._score, _REWARDS, self.read_rollouts)
        after_training_call(steps, "compute_loss", self._loss, _FORWARD, self.read_loss)

    def read_rollouts(self, seen: Locals) -> None:
        """Count this rank's rollouts when they are sampled, however often they are trained on."""
        completions = seen["completion_ids_list"]
        written = seen.get("tool_mask_list")
        sizes: dict[str, list[float]] = {
            "response_length": list(map(sum, written) if written else map(len, completions)),
            "truncated_fraction": [float(ids[-1] not in self._ends) for ids in completions],
        }
        self.steps.log(measure(sizes) + self._reward_stats(seen))

    def _reward_stats(self, seen: Locals) -> Stats:
        # TRL has gathered every rank's rewards, so a group that spans ranks is whole here.
        parts, mine = seen["rewards_per_func"], seen["process_slice"]
        weights = self.trainer.reward_weights.to(parts.device, non_blocking=not parts.is_cpu)
        rewards = (parts * weights).nansum(1).view(-1, seen["num_generations"])
        valid = rewards.isfinite() & ~parts.isnan().all(1).view_as(rewards)
        # Clipping, a KL penalty or normalising each function can part or join equal sums.
        advantages = seen["all_process_advantages"].view_as(rewards)
        best = advantages.masked_fill(~valid, -math.inf).amax(1, keepdim=True)
        worst = advantages.masked_fill(~valid, math.inf).amin(1, keepdim=True)
        teaches = valid & (best > worst)
        rewards, valid, teaches = (each.flatten()[mine] for each in (rewards, valid, teaches))
        shares = {"invalid_fraction": ~valid, "zero_advantage_fraction": ~teaches}
        return measure({"reward": rewards[:, None]}, valid[:, None]) + measure(shares)

    @abstractmethod
    def read_loss(self, seen: Locals) -> None:
        """Report one micro-batch."""


class Grpo(_Groups):
    rollout_names = ("tool_mask_list",)
    loss_names = (
        *("mask", "advantages", "old_per_token_logps", "per_token_loss", "per_token_kl", "beta"),
        *("loss_type", "importance_sampling_level", "is_cispo_clipped", "off_policy_mask"),
        *("use_vllm", "vllm_importance_sampling_correction"),
    )

    def read_loss(self, seen: Locals) -> None:
        mask, loss = seen["mask"], seen["per_token_loss"]
        if self.trainer.beta:
            loss = loss - self.trainer.beta * seen["per_token_kl"]
        stats = self._drift(seen) + _over_tokens(mask, policy_loss=loss)
        self.steps.log(stats + self._mismatch(seen) + self._rejection(seen))

    def _drift(self, seen: Locals) -> Stats:
        trainer, mask = self.trainer, seen["mask"]
        band = trainer.epsilon_low, trainer.epsilon_high
        advantages, clipping = None, Stats()
        if "is_cispo_clipped" in seen:  # It has no floor, and `epsilon_high` is the cap itself.
            band = 1.0, max(trainer.epsilon_high - 1, 0.0)
            capped = seen["is_cispo_clipped"]
            clipping = _over_tokens(mask, clipfrac=capped, clipfrac_high=capped)
        elif "is_low_clipped" not in seen:
            self.steps.absent("clipfrac", f"the {trainer.loss_type} loss has no clip.")
        elif trainer.importance_sampling_level == "token":
            advantages = seen["advantages"].expand_as(mask)
        else:
            clipping = _sequence_clipping(mask, seen["is_low_clipped"], seen["is_high_clipped"])
        return clipping + policy_stats(
            seen["per_token_logps"],
            seen["old_per_token_logps"],
            mask,
            advantages=advantages,
            clip=band,
            entropy=seen["entropies"],
            ref_logp=seen["inputs"].get("ref_per_token_logps"),
        )

    def _mismatch(self, seen: Locals) -> Stats:
        sampled = seen["inputs"].get("sampling_per_token_logps")
        if sampled is None:
            self.steps.absent("k3", "TRL has sampler log-probs only from vLLM or a rollout_func.")
            return Stats()
        return mismatch_stats(seen["old_per_token_logps"], sampled, seen["mask"])

    def _rejection(self, seen: Locals) -> Stats:
        trainer, mask = self.trainer, seen["mask"]
        stats, kept = Stats(), seen.get("off_policy_mask")
        if trainer.use_vllm and trainer.vllm_importance_sampling_correction:
            weights = seen.get("vllm_importance_sampling_ratio")
            if weights is None:  # TRL 1.12 works them out when it samples.
                weights = seen["inputs"]["importance_sampling_ratio"]
            stats = _over_tokens(mask, is_weight=weights)
            if trainer.vllm_importance_sampling_mode.endswith("mask"):
                kept = (weights != 0) if kept is None else kept * (weights != 0)
        if kept is None:
            why = "neither vLLM importance-sampling masks nor off_policy_mask_threshold is in use."
            self.steps.absent("rejection_fraction", why)
            return stats
        return stats + rejection_stats(mask, kept.expand_as(mask))


class Rloo(_Groups):
    rollout_names = ("output", "old_per_token_logps", "ref_per_token_logps")
    loss_names = ("completion_mask", "per_sequence_loss")

    def read_rollouts(self, seen: Locals) -> None:
        # RLOO keeps only each sequence's sum. In the batch, ours follow its shuffles and splits.
        for name in "old_per_token_logps", "ref_per_token_logps":
            if seen[name] is not None:
                seen["output"][f"rlvitals_{name}"] = seen[name]
        super().read_rollouts(seen)

    def read_loss(self, seen: Locals) -> None:
        self.steps.absent("k3 or rejection_fraction", "RLOO keeps no sampler log-probs to judge.")
        mask, inputs = seen["completion_mask"], seen["inputs"]
        width = mask.shape[1]  # TRL cuts the padding only from tensors that it knows.
        reference = inputs.get("rlvitals_ref_per_token_logps")
        stats = policy_stats(
            seen["per_token_logps"],
            inputs["rlvitals_old_per_token_logps"][:, :width],
            mask,
            clip=(self.trainer.epsilon_low, self.trainer.epsilon_high),
            entropy=seen["entropies"],
            ref_logp=None if reference is None else reference[:, :width],
        )
        low, high = seen["is_low_clipped"][:, None], seen["is_high_clipped"][:, None]
        stats += _sequence_clipping(mask, low, high)
        self.steps.log(stats + _over_tokens(mask, policy_loss=seen["per_sequence_loss"][:, None]))


def _sequence_clipping(mask: Tensor, low: Tensor, high: Tensor) -> Stats:
    """A clip on a sequence's ratio binds on all of its tokens."""
    return _over_tokens(mask, clipfrac=low | high, clipfrac_low=low, clipfrac_high=high)


def _over_tokens(mask: Tensor, **values: Tensor) -> Stats:
    """Pool over tokens, each of which takes its sequence's value from a `[sequences, 1]` tensor."""
    return measure({name: value.expand_as(mask) for name, value in values.items()}, mask)
