"""PPO, whose whole loop is one method. We look in as each micro-batch's `accumulate` block ends."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from rlvitals.devices.placement import to_device
from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.integrations.patching import HookRun, PatchedCall, Patcher
from rlvitals.integrations.trl.frames import TRL, Locals, calling_frame, locals_of, method_code
from rlvitals.integrations.trl.rollouts import without_padding
from rlvitals.rollouts import Rollouts
from rlvitals.stats import Stats
from rlvitals.tensors.critic import value_stats
from rlvitals.tensors.measure import measure

if TYPE_CHECKING:
    from rlvitals.integrations.trl.callback import StepCallback

_LOOP_COUNTERS = ("ppo_epoch_idx", "minibatch_idx", "gradient_accumulation_idx")
_NAMES = (
    *("accumulate", *_LOOP_COUNTERS, "micro_batch_inds", "padding_mask", "padding_mask_p1"),
    *("new_logprobs", "mb_logprobs", "ref_logprobs", "mb_advantage", "entropy", "pg_loss_max"),
    *("vpred", "mb_values", "mb_return", "cliprange", "cliprange_value"),
    *("scores", "postprocessed_responses", "stop_token_id", "logprobs", "queries"),
)


class PpoHooks:
    """Making one checks the trainer's seams, and `install` then hooks them."""

    def __init__(self, trainer: Any, base: type) -> None:
        self.trainer = trainer
        self._train = method_code(trainer, base, "train", uses=_NAMES)

    def install(self, callback: "StepCallback") -> None:
        callback.pools_rewards = callback.pools_tokens = True

        @contextmanager
        def then_read(block: AbstractContextManager[None]) -> Iterator[None]:
            with block:
                yield
            with callback.warnings.catching("reading TRL's PPO loop"):
                self._read(callback, locals_of(calling_frame(self._train)))

        def extend_block(call: PatchedCall) -> HookRun:
            yield
            call.result = then_read(call.result)

        Patcher(TRL, callback.warnings).hook(self.trainer.accelerator, "accumulate", extend_block)

    def _read(self, callback: "StepCallback", local: Locals) -> None:
        callback.absent("k3 or rejection_fraction", "TRL's PPO has no separate sampler to judge.")
        if callback.columns:
            callback.absent("slices", "TRL's PPO keeps no column but input_ids.")
        callback.log(self._micro_batch(local), {"update": local["ppo_epoch_idx"]})
        is_first_of_step = not any(local[name] for name in _LOOP_COUNTERS)
        if is_first_of_step:
            callback.log(self._rollout_stats(local))
            callback.log(self._rollouts(local))

    def _micro_batch(self, local: Locals) -> Stats:
        args = self.trainer.args
        # Indexing a device's tensor by a NumPy array would wait for the copy.
        rows = to_device(torch.as_tensor(local["micro_batch_inds"]), local["padding_mask"].device)
        batch = MicroBatch(
            mask=~local["padding_mask"][rows],
            logp=local["new_logprobs"],
            old_logp=local["mb_logprobs"],
            ref_logp=local["ref_logprobs"][rows],
            entropy=local["entropy"],
            clip=(args.cliprange, args.cliprange),
            loss=local["pg_loss_max"],
            advantages=local["mb_advantage"],
        )
        valued = ~local["padding_mask_p1"][rows]  # The critic also scores the state after the end.
        critic = value_stats(
            local["vpred"],
            local["mb_values"],
            local["mb_return"],
            valued,
            clip=args.cliprange_value,
        )
        return batch.stats() + critic

    def _rollouts(self, local: Locals) -> Rollouts:
        """The old log-probs are the sampler's by design, and TRL keeps no entropy beside them."""
        prompts = local["queries"]
        return Rollouts(
            local["logprobs"],
            None,
            ~local["padding_mask"],
            tokens=local["postprocessed_responses"],
            rewards=local["scores"],
            prompts=without_padding(prompts, prompts == self.trainer.processing_class.pad_token_id),
        )

    def _rollout_stats(self, local: Locals) -> Stats:
        scores, last = local["scores"][:, None], local["postprocessed_responses"][:, -1]
        truncated = last != self.trainer.processing_class.pad_token_id
        for end in self.trainer.processing_class.eos_token_id, self.trainer.stop_token_id:
            if end is not None:
                truncated &= last != end
        valid = scores.isfinite()
        rollouts = {
            "invalid_fraction": ~valid,
            "response_length": (~local["padding_mask"]).sum(1),
            "truncated_fraction": truncated,
        }
        return measure({"reward": scores}, valid) + measure(rollouts)
