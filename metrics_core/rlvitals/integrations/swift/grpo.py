"""ms-swift's GRPO. It subclasses TRL's trainer, but has its own sampling and loss."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.integrations.patching import HookRun, PatchedCall, Patcher
from rlvitals.integrations.seams import Seams
from rlvitals.integrations.trl.clipping import CLIP_NAMES, add_clipping
from rlvitals.integrations.trl.columns import SliceValues, of_rows, slice_values
from rlvitals.integrations.trl.frames import Locals, method_code, read_locals_after
from rlvitals.integrations.trl.rewards import GatheredRewards, per_rollout, rewards_by_name
from rlvitals.rollouts import Rollouts

if TYPE_CHECKING:
    from rlvitals.integrations.trl.callback import StepCallback

SWIFT = Seams("ms-swift")

_ADVANTAGES, _LOSS = "_compute_advantages", "_compute_loss_and_metrics"
_ADVANTAGE_PARAMETERS = ("samples", "rewards_per_func", "batch_encoded_inputs")
_FORWARD = "_get_per_token_logps_and_entropies"
_LOSS_NAMES = (
    *(_FORWARD, "model_inputs", "grpo_batch", "completion_mask", "truncated_mask", "advantages"),
    *("per_token_logps", "old_per_token_logps", "ref_per_token_logps", "rollout_per_token_logps"),
    *("entropies", "per_token_loss", "per_token_kl", "rollout_is_weights", "off_policy_seq_mask"),
    *("overlong_filter", "disable_rollout_importance_sampling", *CLIP_NAMES),
)
_NO_LABEL = -100


@dataclass
class _SampledRows:
    """What is known of one micro-batch when it is sampled, kept for its loss."""

    grpo_batch: Any
    step: int
    slices: SliceValues
    prompts: list[list[int]]
    groups: Tensor
    rewards: Tensor | None
    is_logged: bool = False


class SwiftHooks:
    """Making one checks the trainer's seams, and `install` then hooks them."""

    _callback: "StepCallback"

    def __init__(self, trainer: Any, base: type) -> None:
        if trainer.args.use_liger_kernel:
            raise SWIFT.unsupported("with use_liger_kernel, its loss keeps no per-token log-probs")
        if getattr(trainer.template, "sequence_parallel_size", 1) > 1:
            raise SWIFT.unsupported("under sequence parallelism, tokens would count more than once")
        SWIFT.require(trainer, _ADVANTAGES, *_ADVANTAGE_PARAMETERS)
        method_code(trainer, base, "compute_loss", uses=[])
        self._loss = method_code(trainer, base, _LOSS, uses=_LOSS_NAMES)
        self._trainer = trainer
        self._generation: list[_SampledRows] = []
        self._groups_sampled = 0
        self._latest_chunk: Any = None

    def install(self, callback: "StepCallback") -> None:
        self._callback = callback
        callback.pools_rewards = callback.pools_tokens = True
        patcher = Patcher(SWIFT, callback.warnings)
        patcher.hook(self._trainer, _ADVANTAGES, self._log_sampling, activity="reading rewards")
        patcher.hook(self._trainer, "compute_loss", self._begin_micro_batch)
        read_locals_after(patcher, self._trainer, _LOSS, self._loss, _FORWARD, self._log_loss)

    def _log_sampling(self, call: PatchedCall) -> HookRun:
        """Count this rank's rollouts when they are sampled, however often they are trained on."""
        trainer, callback = self._trainer, self._callback
        if not trainer.model.training:
            return
        self._generation = []
        yield
        if trainer.dynamic_num_samples or not callback.pools_rewards:
            callback.pools_rewards = False  # For good, so that a step never mixes both kinds.
            reason = "the scheduler splits episodes into rows. Rewards come from the trainer's log."
            callback.absent("pooled rewards, slices or rollouts", reason)
            return
        samples, parts, encoded = (call[name] for name in _ADVANTAGE_PARAMETERS)
        first = trainer.accelerator.process_index * len(samples)
        mine = slice(first, first + len(samples))
        rewards = GatheredRewards(trainer, parts, mine, trainer.num_generations)
        slices = slice_values(callback.columns, [sample.extra for sample in samples])
        has_rewards = parts.shape[1] > 0  # Distillation may have only a teacher.
        batches = [each["grpo_batch"] for each in encoded]
        if has_rewards:
            # A teacher gives each token an advantage, even where the rewards are equal.
            has_teacher = any(each.teacher_per_token_logps is not None for each in batches)
            callback.log(rewards.stats(None if has_teacher else call.result, slices))

        table, groups = rewards.table(), rewards.groups(self._groups_sampled)
        self._groups_sampled += rewards.group_count
        end = 0
        for batch in batches:
            start, end = end, end + len(batch.completion_mask)
            rows = _SampledRows(
                batch,
                trainer.state.global_step,
                of_rows(slices, range(start, end)),
                [_prompt(sample.encoded) for sample in samples[start:end]],
                groups[start:end],
                table[start:end] if has_rewards else None,
            )
            self._generation.append(rows)
            sizes = {
                "response_length": batch.completion_mask.sum(1),
                "truncated_fraction": batch.truncated_mask,
            }
            callback.log(per_rollout(sizes, rows.slices))

    def _begin_micro_batch(self, call: PatchedCall) -> None:
        self._latest_chunk = None

    def _log_loss(self, local: Locals) -> None:
        source = local["grpo_batch"]
        rows = next((each for each in self._generation if each.grpo_batch is source), None)
        if source is self._latest_chunk:  # A rank with fewer chunks runs its last one again.
            return
        self._latest_chunk = source
        batch = self._read_loss(local)
        batch.slices = rows.slices if rows else None
        self._callback.log(batch.stats())
        if rows and not rows.is_logged:
            rows.is_logged = True
            self._callback.log(self._responses(local, batch, rows))

    def _read_loss(self, local: Locals) -> MicroBatch:
        trainer, source, absent = self._trainer, local["grpo_batch"], self._callback.absent
        mask, weights = source.completion_mask, local["rollout_is_weights"]
        if trainer.overlong_filter:
            mask = mask & ~source.truncated_mask[:, None]
        # Such a vLLM gives log-probs from before the temperature, which would look like a fault.
        is_unscaled = trainer.disable_rollout_importance_sampling
        batch = MicroBatch(
            mask=mask,
            logp=local["per_token_logps"],
            old_logp=local["old_per_token_logps"],
            ref_logp=source.ref_per_token_logps,
            rollout_logp=None if is_unscaled else source.rollout_per_token_logps,
            entropy=local["entropies"],
            clip=(trainer.epsilon_low, trainer.epsilon_high),
            weights=weights,
            loss=self._policy_loss(local),
        )
        if "off_policy_seq_mask" in local:
            batch.kept = local["off_policy_seq_mask"][:, None]
        if weights is not None and trainer.rollout_importance_sampling_mode.endswith("mask"):
            batch.keep_only(weights)
        add_clipping(batch, trainer, local, self._callback)
        if batch.rollout_logp is None:
            absent("k3", "ms-swift has sampler log-probs only from vLLM 0.10.2 or later.")
        if batch.entropy is None:
            absent("entropy", "ms-swift computes it only with --log_entropy true.")
        if batch.kept is None:
            absent(
                "rejection_fraction",
                "neither a mask of rollout_importance_sampling_mode nor "
                "off_policy_sequence_mask_delta is in use.",
            )
        return batch

    def _policy_loss(self, local: Locals) -> Tensor | None:
        if self._trainer.loss_type == "real":
            self._callback.absent("policy_loss", "the real loss has no value for each token.")
            return None
        loss: Tensor = local["per_token_loss"]
        if local["per_token_kl"] is None:
            return loss
        # Unlike TRL, it applies the importance weights to the KL term too.
        weights = 1 if local["rollout_is_weights"] is None else local["rollout_is_weights"]
        penalty: Tensor = self._trainer.beta * local["per_token_kl"] * weights
        return loss - penalty

    def _responses(self, local: Locals, batch: MicroBatch, rows: _SampledRows) -> Rollouts:
        trainer, mask, kept = self._trainer, rows.grpo_batch.completion_mask, batch.kept
        if trainer.overlong_filter:  # Its responses are sent too, because loops are among them.
            kept = batch.mask if kept is None else batch.mask & (kept != 0)
        tokens = None
        if trainer.template.padding_free:
            self._callback.absent("repetition_fraction or text", "padding_free packs the tokens.")
        else:
            tokens = local["model_inputs"]["input_ids"][:, -mask.shape[1] :]
        return Rollouts(
            batch.old_logp,
            batch.rollout_logp,
            mask,
            # The old log-probs are kept across an update, but not their entropy.
            entropy=batch.entropy if trainer.state.global_step == rows.step else None,
            tokens=tokens,
            kept=kept,
            rewards=None if rows.rewards is None else rewards_by_name(trainer, rows.rewards),
            groups=rows.groups,
            labels=rows.slices,
            prompts=rows.prompts,
        )


def _prompt(encoded: dict[str, Any]) -> list[int]:
    """The token ids before the first that is trained on."""
    labels = encoded["labels"]
    end = next((place for place, label in enumerate(labels) if label != _NO_LABEL), len(labels))
    return list(encoded["input_ids"][:end])
