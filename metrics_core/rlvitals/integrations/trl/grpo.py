"""GRPO and RLOO, which sample groups of rollouts in the same way and differ in their loss."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.integrations.patching import Patcher
from rlvitals.integrations.trl.clipping import CLIP_NAMES, add_clipping
from rlvitals.integrations.trl.columns import SliceValues
from rlvitals.integrations.trl.frames import TRL, Locals, method_code, read_locals_after
from rlvitals.integrations.trl.rewards import GatheredRewards
from rlvitals.integrations.trl.rollouts import GroupRollouts
from rlvitals.integrations.trl.sampling import SamplingHooks

if TYPE_CHECKING:
    from rlvitals.integrations.trl.callback import StepCallback

_FORWARD = "_get_per_token_logps_and_entropies"
_RESPONSE_NAMES = (
    *("output", "prompt_ids", "prompt_mask", "completion_ids", "mask_truncated_completions"),
)
_LOSS_NAMES = (_FORWARD, "inputs", "per_token_logps", "entropies", "epsilon_low", "epsilon_high")


class _GroupHooks(SamplingHooks, ABC):
    """Also reads the loss.

    Attributes:
        loss_names: What a subclass reads in the loss, beyond the shared names.
    """

    loss_names: tuple[str, ...]

    def __init__(self, trainer: Any, base: type) -> None:
        if hasattr(base, "compute_liger_loss") and trainer.args.use_liger_kernel:
            raise TRL.unsupported("with use_liger_kernel, its loss keeps no per-token log-probs")
        method_code(trainer, base, "compute_loss", uses=[])
        names = (*_LOSS_NAMES, *self.loss_names)
        self._loss = method_code(trainer, base, "_compute_loss", uses=names)
        super().__init__(trainer, base)
        self._rollouts = GroupRollouts(trainer)

    def install(self, callback: "StepCallback") -> None:
        super().install(callback)
        callback.pools_tokens = True
        patcher, trainer = Patcher(TRL, callback.warnings), self.trainer
        read_locals_after(patcher, trainer, "compute_loss", self._loss, _FORWARD, self._log_loss)

    def sampled(
        self, local: Locals, rewards: GatheredRewards, truncated: list[bool], slices: SliceValues
    ) -> None:
        if masked := self._rollouts.sampled(local, rewards, truncated, slices):
            self.callback.log(masked)

    def _log_loss(self, local: Locals) -> None:
        batch = self.read_loss(local)
        batch.slices = self._rollouts.slices_of(local["inputs"])
        self.callback.log(batch.stats())
        if responses := self._rollouts.trained(local["inputs"], batch):
            self.callback.log(responses)

    @abstractmethod
    def read_loss(self, local: Locals) -> MicroBatch:
        """Fill a micro-batch from the local variables of the loss."""


class GrpoHooks(_GroupHooks):
    rollout_names = (*_RESPONSE_NAMES, "tool_mask_list")
    loss_names: tuple[str, ...] = (
        *("mask", "advantages", "old_per_token_logps", "per_token_loss", "per_token_kl", "beta"),
        *(*CLIP_NAMES, "loss_type", "use_vllm", "vllm_importance_sampling_correction"),
    )

    def __init__(self, trainer: Any, base: type) -> None:
        if getattr(trainer.args, "off_policy_mask_threshold", None) is not None:  # New in 0.27.
            self.loss_names += ("off_policy_mask",)
        super().__init__(trainer, base)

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
        if batch.rollout_logp is None:
            reason = "TRL has sampler log-probs only from vLLM or a rollout_func."
            self.callback.absent("k3", reason)
        self._add_correction(batch, local)
        add_clipping(batch, trainer, local, self.callback)
        return batch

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
    rollout_names = (*_RESPONSE_NAMES, "old_per_token_logps", "ref_per_token_logps")
    loss_names = ("completion_mask", "per_sequence_loss", "is_low_clipped", "is_high_clipped")

    def sampled(
        self, local: Locals, rewards: GatheredRewards, truncated: list[bool], slices: SliceValues
    ) -> None:
        # RLOO keeps only each sequence's sum. In the batch, ours follow its shuffles and splits.
        for name in "old_per_token_logps", "ref_per_token_logps":
            if local[name] is not None:
                local["output"][f"rlvitals_{name}"] = local[name]
        super().sampled(local, rewards, truncated, slices)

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
