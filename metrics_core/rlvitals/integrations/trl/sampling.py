"""The rewards and lengths of GRPO and RLOO, which are known when they sample."""

from typing import TYPE_CHECKING, Any

from rlvitals.integrations.patching import Patcher
from rlvitals.integrations.trl.columns import SliceValues, slice_values
from rlvitals.integrations.trl.frames import TRL, Locals, method_code, read_locals_after
from rlvitals.integrations.trl.rewards import GatheredRewards, per_rollout

if TYPE_CHECKING:
    from rlvitals.integrations.trl.callback import StepCallback

_SCORE, _REWARDS = "_generate_and_score_completions", "_calculate_rewards"
_NAMES = (
    *(_REWARDS, "inputs", "rewards_per_func", "reward_weights", "all_process_advantages"),
    *("num_generations", "process_slice", "completion_ids_list"),
)


class SamplingHooks:
    """Making one checks the trainer's seams, and `install` then hooks them.

    On its own, it serves a trainer whose loss can't be read.

    Attributes:
        rollout_names: What a subclass reads in the method that samples, beyond the shared names.
    """

    rollout_names: tuple[str, ...] = ()
    callback: "StepCallback"

    def __init__(self, trainer: Any, base: type) -> None:
        self.trainer = trainer
        self._score = method_code(trainer, base, _SCORE, uses=(*_NAMES, *self.rollout_names))
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        ends = getattr(trainer, "eos_token_ids", [tokenizer.eos_token_id])
        self._end_tokens = {*ends, tokenizer.pad_token_id}

    def install(self, callback: "StepCallback") -> None:
        self.callback = callback
        callback.pools_rewards = True
        patcher = Patcher(TRL, callback.warnings)
        read_locals_after(patcher, self.trainer, _SCORE, self._score, _REWARDS, self._log_sampling)

    def _log_sampling(self, local: Locals) -> None:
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
        slices = slice_values(self.callback.columns, local["inputs"])
        # Older releases keep the group's size on the trainer alone.
        group_size = local.get("num_generations", self.trainer.num_generations)
        parts, mine = local["rewards_per_func"], local["process_slice"]
        rewards = GatheredRewards(self.trainer, parts, mine, group_size)
        advantages = local["all_process_advantages"]
        self.callback.log(per_rollout(sizes, slices) + rewards.stats(advantages, slices))
        self.sampled(local, rewards, truncated, slices)

    def sampled(
        self, local: Locals, rewards: GatheredRewards, truncated: list[bool], slices: SliceValues
    ) -> None:
        """For a subclass, which follows the rollouts into the loss."""
