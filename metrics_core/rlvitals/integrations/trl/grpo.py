"""GRPO and RLOO, which sample groups of rollouts in the same way and differ in their loss."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from torch import Tensor

from rlvitals.dialects import component_name
from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.integrations.patching import Patcher
from rlvitals.integrations.trl.frames import TRL, Locals, method_code, read_locals_after
from rlvitals.integrations.trl.rollouts import GroupRollouts
from rlvitals.stats import Stats
from rlvitals.tensors.measure import measure

if TYPE_CHECKING:
    from rlvitals.integrations.trl.callback import StepCallback

_SCORE, _REWARDS = "_generate_and_score_completions", "_calculate_rewards"
_FORWARD = "_get_per_token_logps_and_entropies"
_REWARD_NAMES = (
    *(_REWARDS, "rewards_per_func", "reward_weights", "all_process_advantages"),
    *("num_generations", "process_slice"),
)
_RESPONSE_NAMES = (
    *("output", "prompt_ids", "prompt_mask", "completion_ids", "completion_ids_list"),
    "mask_truncated_completions",
)
_LOSS_NAMES = (_FORWARD, "inputs", "per_token_logps", "entropies", "epsilon_low", "epsilon_high")
_CLIP_NAMES = ("is_low_clipped", "is_high_clipped")


class _GroupHooks(ABC):
    """Making one checks the trainer's seams, and `install` then hooks them.

    Attributes:
        rollout_names: What a subclass reads in the method that samples, beyond the shared names.
        loss_names: Likewise, in the loss.
    """

    rollout_names: tuple[str, ...]
    loss_names: tuple[str, ...]
    callback: "StepCallback"

    def __init__(self, trainer: Any, base: type) -> None:
        self.trainer = trainer
        if hasattr(base, "compute_liger_loss") and trainer.args.use_liger_kernel:
            raise TRL.unsupported("with use_liger_kernel, its loss keeps no per-token log-probs")
        method_code(trainer, base, "compute_loss", uses=[])
        names = (*_LOSS_NAMES, *_CLIP_NAMES, *self.loss_names)
        self._loss = method_code(trainer, base, "_compute_loss", uses=names)
        names = (*_REWARD_NAMES, *_RESPONSE_NAMES, *self.rollout_names)
        self._score = method_code(trainer, base, _SCORE, uses=names)
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        ends = getattr(trainer, "eos_token_ids", [tokenizer.eos_token_id])
        self._end_tokens = {*ends, tokenizer.pad_token_id}
        self._rollouts = GroupRollouts(trainer)

    def install(self, callback: "StepCallback") -> None:
        self.callback = callback
        patcher, trainer = Patcher(TRL, callback.warnings), self.trainer
        read_locals_after(patcher, trainer, _SCORE, self._score, _REWARDS, self.read_rollouts)
        read_locals_after(patcher, trainer, "compute_loss", self._loss, _FORWARD, self._log_loss)

    def _log_loss(self, local: Locals) -> None:
        batch = self.read_loss(local)
        self.callback.log(batch.stats())
        if responses := self._rollouts.trained(local["inputs"], batch):
            self.callback.log(responses)

    def read_rollouts(self, local: Locals) -> None:
        """Count this rank's rollouts when they are sampled, however often they are trained on."""
        completions = local["completion_ids_list"]
        model_tokens = local.get("tool_mask_list")
        truncated = [ids[-1] not in self._end_tokens for ids in completions]
        sizes: dict[str, list[float]] = {
            "response_length": list(
                map(sum, model_tokens) if model_tokens else map(len, completions)
            ),
            "truncated_fraction": list(map(float, truncated)),
        }
        totals = self._total_rewards(local["rewards_per_func"])
        self.callback.log(measure(sizes) + self._reward_stats(local, totals))
        if masked := self._rollouts.sampled(local, totals[local["process_slice"]], truncated):
            self.callback.log(masked)

    def _total_rewards(self, parts: Tensor) -> Tensor:
        """Each rollout's weighted sum, or NaN if no function judged it."""
        weights: Tensor = self.trainer.reward_weights
        weights = weights.to(parts.device, non_blocking=not parts.is_cpu)
        return (parts * weights).nansum(1).masked_fill(parts.isnan().all(1), math.nan)

    def _reward_stats(self, local: Locals, totals: Tensor) -> Stats:
        # TRL has gathered every rank's rewards, so a group that spans ranks is whole here.
        parts, mine = local["rewards_per_func"], local["process_slice"]
        rewards = totals.view(-1, local["num_generations"])
        valid = rewards.isfinite()
        # Clipping, a KL penalty or normalising each function can part or join equal sums.
        advantages = local["all_process_advantages"].view_as(rewards)
        best = advantages.masked_fill(~valid, -math.inf).amax(1, keepdim=True)
        worst = advantages.masked_fill(~valid, math.inf).amin(1, keepdim=True)
        teaches = valid & (best > worst)
        rewards, valid, teaches = (each.flatten()[mine] for each in (rewards, valid, teaches))
        shares = {"invalid_fraction": ~valid, "zero_advantage_fraction": ~teaches}
        stats = measure({"reward": rewards[:, None]}, valid[:, None]) + measure(shares)
        for name, scores in zip(self.trainer.reward_func_names, parts[mine].T, strict=True):
            # A function returns None, which TRL makes NaN, for a task that it doesn't judge.
            scores = scores[:, None]
            stats += measure({component_name(name): scores}, scores.isfinite())
        return stats

    @abstractmethod
    def read_loss(self, local: Locals) -> MicroBatch:
        """Fill a micro-batch from the local variables of the loss."""


class GrpoHooks(_GroupHooks):
    rollout_names = ("tool_mask_list",)
    loss_names = (
        *("mask", "advantages", "old_per_token_logps", "per_token_loss", "per_token_kl", "beta"),
        *("loss_type", "importance_sampling_level", "is_cispo_clipped", "off_policy_mask"),
        *("use_vllm", "vllm_importance_sampling_correction"),
    )

    def read_loss(self, local: Locals) -> MicroBatch:
        trainer, loss = self.trainer, local["per_token_loss"]
        batch = MicroBatch(
            mask=local["mask"],
            logp=local["per_token_logps"],
            old_logp=local["old_per_token_logps"],
            ref_logp=local["inputs"].get("ref_per_token_logps"),
            rollout_logp=local["inputs"].get("sampling_per_token_logps"),
            entropy=local["entropies"],
            clip=(trainer.epsilon_low, trainer.epsilon_high),
            loss=loss - trainer.beta * local["per_token_kl"] if trainer.beta else loss,
        )
        self._add_clipping(batch, local)
        if batch.rollout_logp is None:
            reason = "TRL has sampler log-probs only from vLLM or a rollout_func."
            self.callback.absent("k3", reason)
        self._add_correction(batch, local)
        return batch

    def _add_clipping(self, batch: MicroBatch, local: Locals) -> None:
        trainer = self.trainer
        if "is_cispo_clipped" in local:  # It has no floor, and `epsilon_high` is the cap itself.
            batch.clip = 1.0, max(trainer.epsilon_high - 1, 0.0)
            batch.clipped = batch.clipped_high = local["is_cispo_clipped"]
        elif "is_low_clipped" not in local:
            self.callback.absent("clipfrac", f"the {trainer.loss_type} loss has no clip.")
        elif trainer.importance_sampling_level == "token":
            batch.advantages = local["advantages"]
        else:
            low, high = local["is_low_clipped"], local["is_high_clipped"]
            batch.clipped, batch.clipped_low, batch.clipped_high = low | high, low, high

    def _add_correction(self, batch: MicroBatch, local: Locals) -> None:
        trainer = self.trainer
        batch.kept = local.get("off_policy_mask")
        if trainer.use_vllm and trainer.vllm_importance_sampling_correction:
            weights = local.get("vllm_importance_sampling_ratio")
            if weights is None:  # TRL 1.12 works them out when it samples.
                weights = local["inputs"]["importance_sampling_ratio"]
            batch.weights = weights
            if trainer.vllm_importance_sampling_mode.endswith("mask"):
                batch.keep_only(weights)
        if batch.kept is None:
            self.callback.absent(
                "rejection_fraction",
                "neither vLLM importance-sampling masks nor off_policy_mask_threshold is in use.",
            )


class RlooHooks(_GroupHooks):
    rollout_names = ("old_per_token_logps", "ref_per_token_logps")
    loss_names = ("completion_mask", "per_sequence_loss")

    def read_rollouts(self, local: Locals) -> None:
        # RLOO keeps only each sequence's sum. In the batch, ours follow its shuffles and splits.
        for name in "old_per_token_logps", "ref_per_token_logps":
            if local[name] is not None:
                local["output"][f"rlvitals_{name}"] = local[name]
        super().read_rollouts(local)

    def read_loss(self, local: Locals) -> MicroBatch:
        reason = "RLOO keeps no sampler log-probs to judge."
        self.callback.absent("k3 or rejection_fraction", reason)
        mask, inputs = local["completion_mask"], local["inputs"]
        width = mask.shape[1]  # TRL cuts the padding only from tensors that it knows.
        reference = inputs.get("rlvitals_ref_per_token_logps")
        low, high = local["is_low_clipped"][:, None], local["is_high_clipped"][:, None]
        return MicroBatch(
            mask=mask,
            logp=local["per_token_logps"],
            old_logp=inputs["rlvitals_old_per_token_logps"][:, :width],
            ref_logp=None if reference is None else reference[:, :width],
            entropy=local["entropies"],
            clip=(self.trainer.epsilon_low, self.trainer.epsilon_high),
            loss=local["per_sequence_loss"][:, None],
            clipped=low | high,
            clipped_low=low,
            clipped_high=high,
        )
