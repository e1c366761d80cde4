"""PPO, whose whole loop is one method. We look in as each micro-batch's `accumulate` block ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from rlvitals.integrations.trl.frames import Locals, locals_of, method_code, running
from rlvitals.stats import Stats
from rlvitals.tensors.critic import value_stats
from rlvitals.tensors.measure import measure
from rlvitals.tensors.policy import policy_stats

if TYPE_CHECKING:
    from rlvitals.integrations.trl.steps import Steps

_POSITION = ("ppo_epoch_idx", "minibatch_idx", "gradient_accumulation_idx")
_NAMES = (
    *("accumulate", *_POSITION, "micro_batch_inds", "padding_mask", "padding_mask_p1"),
    *("new_logprobs", "mb_logprobs", "ref_logprobs", "mb_advantage", "entropy", "pg_loss_max"),
    *("vpred", "mb_values", "mb_return", "cliprange", "cliprange_value"),
    *("scores", "postprocessed_responses", "stop_token_id"),
)


class Ppo:
    """Making one checks the trainer's seams, and `install` then hooks them."""

    def __init__(self, trainer: Any, base: type) -> None:
        self.trainer = trainer
        self._train = method_code(trainer, base, "train", uses=_NAMES)

    def install(self, steps: "Steps") -> None:
        accumulate = self.trainer.accelerator.accumulate

        @contextmanager
        def watched(*models: Any) -> Iterator[None]:
            with accumulate(*models):
                yield
            with steps.reading("PPO loop"):
                self._read(steps, locals_of(running(self._train)))

        self.trainer.accelerator.accumulate = watched

    def _read(self, steps: "Steps", seen: Locals) -> None:
        steps.absent("k3 or rejection_fraction", "TRL's PPO has no separate sampler to judge.")
        steps.log(self._micro_batch(seen), {"update": seen["ppo_epoch_idx"]})
        if not any(seen[name] for name in _POSITION):
            steps.log(self._rollouts(seen))

    def _micro_batch(self, seen: Locals) -> Stats:
        args = self.trainer.args
        # Indexing a device's tensor by a NumPy array would wait for the copy.
        rows = torch.as_tensor(seen["micro_batch_inds"])
        rows = rows.to(seen["padding_mask"].device, non_blocking=True)
        mask = ~seen["padding_mask"][rows]
        drift = policy_stats(
            seen["new_logprobs"],
            seen["mb_logprobs"],
            mask,
            advantages=seen["mb_advantage"],
            clip=args.cliprange,
            entropy=seen["entropy"],
            ref_logp=seen["ref_logprobs"][rows],
        )
        valued = ~seen["padding_mask_p1"][rows]  # The critic also scores the state after the end.
        critic = value_stats(
            seen["vpred"], seen["mb_values"], seen["mb_return"], valued, clip=args.cliprange_value
        )
        return drift + critic + measure({"policy_loss": seen["pg_loss_max"]}, mask)

    def _rollouts(self, seen: Locals) -> Stats:
        scores, last = seen["scores"][:, None], seen["postprocessed_responses"][:, -1]
        truncated = last != self.trainer.processing_class.pad_token_id
        for end in self.trainer.processing_class.eos_token_id, self.trainer.stop_token_id:
            if end is not None:
                truncated &= last != end
        valid = scores.isfinite()
        rollouts = {
            "invalid_fraction": ~valid,
            "response_length": (~seen["padding_mask"]).sum(1),
            "truncated_fraction": truncated,
        }
        return measure({"reward": scores}, valid) + measure(rollouts)
