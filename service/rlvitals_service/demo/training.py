"""One rank's training: GRPO advantages, PPO clipping, importance weights and rejection."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import rlvitals as rv
from rlvitals_service.demo.model import LanguageModel, Sampler
from rlvitals_service.demo.scenario import Conditions
from rlvitals_service.demo.task import EOS, Task, prompt_texts, task_names, with_judge_timeouts

SEED = 0
PROMPTS = 24
GROUP_SIZE = 8
UPDATES = 3
MICRO_BATCH_SIZES = [8, 16, 40]
LEARNING_RATE = 9e-3
WARM_UP_STEPS = 4
# Together these keep the logits from growing, and with them the sampler's rounding error.
WEIGHT_DECAY = 0.05
ENTROPY_BONUS = 0.125
CLIP = 0.2
CORRECTION = rv.Correction(rv.Weights("token", upper=2.0), [rv.Reject("seq_mean_k3", upper=0.0035)])


class RolloutBatch(NamedTuple):
    """Rollouts, one to a row. Per-token tensors are [sequences, tokens].

    `valid` is False for a rollout that got no reward, which is left out of the loss.
    """

    ids: Tensor
    prompts: Tensor
    responses: Tensor
    mask: Tensor
    rollout_logp: Tensor
    old_logp: Tensor
    advantages: Tensor
    valid: Tensor

    def select(self, rows: Tensor) -> "RolloutBatch":
        return RolloutBatch(*(column[rows] for column in self))

    def label(self, stats: rv.Stats) -> rv.Stats:
        return stats.label({"task": task_names(self.prompts)}, ids=self.ids)


class DemoTrainer:
    def __init__(self, reporter: rv.Reporter) -> None:
        self.reporter = reporter
        torch.manual_seed(SEED)  # Every rank starts with the same task and weights...
        self.task = Task()
        self.model = LanguageModel()
        torch.manual_seed(SEED + 1 + dist.get_rank())  # ...and then draws its own rollouts.
        self.sampler = Sampler(self.model)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY
        )

    def train(self, step: int, conditions: Conditions) -> None:
        rate = LEARNING_RATE * min(1, (step + 1) / WARM_UP_STEPS)
        rate *= conditions.learning_rate_factor
        self.optimizer.param_groups[0]["lr"] = rate
        self.reporter.log(step, {"lr": rate})
        if conditions.sampler_gets_weights:
            with self.reporter.timer(step, "sync_weights"):
                self.sampler.load_weights(self.model)
        batch = self._roll_out(step, conditions)
        for update, rows in enumerate(torch.randperm(len(batch.mask)).chunk(UPDATES)):
            with self.reporter.timer(step, "update"):
                self._update(step, update, batch.select(rows))
        self.reporter.end_step(step)

    @torch.no_grad()
    def _roll_out(self, step: int, conditions: Conditions) -> RolloutBatch:
        prompts = self.task.prompts(PROMPTS).repeat_interleave(GROUP_SIZE, dim=0)
        with self.reporter.timer(step, "generate"):
            responses, rollout_logp, mask = self.sampler.generate(prompts, conditions)
        with self.reporter.timer(step, "reward"):
            rewards = self.task.rewards(prompts, responses, mask)
            rewards = with_judge_timeouts(prompts, rewards, conditions.judge_timeouts)
        with self.reporter.timer(step, "logprobs"):
            old_logp, entropy = self.model.score(prompts, responses)
        rows = torch.arange(len(prompts))
        grouped = rv.group_advantages(rewards, rows // GROUP_SIZE)
        ids = rows + len(rows) * (step * dist.get_world_size() + dist.get_rank())
        batch = RolloutBatch(
            ids, prompts, responses, mask, rollout_logp, old_logp, grouped.advantages, grouped.valid
        )
        self.reporter.log(step, batch.label(grouped.stats + _length_stats(batch)))
        rollouts = rv.Rollouts(
            old_logp,
            rollout_logp,
            mask,
            entropy=entropy,
            tokens=responses,
            kept=rv.correct(old_logp, rollout_logp, mask, CORRECTION).mask,
            rewards=rewards,
            groups=rows // GROUP_SIZE,
            ids=ids,
            labels={"task": task_names(prompts)},
            prompts=prompt_texts(prompts),
        )
        self.reporter.log(step, rollouts)
        return batch

    def _update(self, step: int, update: int, batch: RolloutBatch) -> None:
        self.optimizer.zero_grad()
        # Rollouts of similar length share a micro-batch, as in many trainers. That makes the
        # micro-batches' means differ, and so makes their plain average wrong.
        by_length = batch.mask.sum(dim=1).argsort(stable=True)
        micro_batches = [batch.select(rows) for rows in torch.split(by_length, MICRO_BATCH_SIZES)]
        corrections = [
            rv.correct(m.old_logp, m.rollout_logp, m.mask, CORRECTION) for m in micro_batches
        ]
        kept = [
            corrected.mask * m.valid[:, None]
            for m, corrected in zip(micro_batches, corrections, strict=True)
        ]
        # Count over every micro-batch and rank first, so that every kept token weighs the same.
        step_weight = torch.stack([rv.loss_weight(mask) for mask in kept]).sum()
        dist.all_reduce(step_weight)
        for micro, corrected, mask in zip(micro_batches, corrections, kept, strict=True):
            drift = self._backward(micro, corrected.weights, mask, step_weight)
            self.reporter.log(step, micro.label(corrected.stats))
            self.reporter.log(step, micro.label(drift), slice={"update": update})
        self._sum_gradients()
        grad_norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.reporter.log(step, rv.measure({"grad_norm": grad_norm}), slice={"update": update})

    def _backward(
        self, micro: RolloutBatch, weights: Tensor, kept: Tensor, step_weight: Tensor
    ) -> rv.Stats:
        """Add this micro-batch's share of the gradient."""
        logp, entropy = self.model.score(micro.prompts, micro.responses)
        ratio = torch.where(kept, logp - micro.old_logp, 0.0).exp()
        advantages = micro.advantages[:, None]
        clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
        loss = -weights * torch.minimum(advantages * ratio, advantages * clipped)
        part = rv.aggregate_loss(loss - ENTROPY_BONUS * entropy, micro.mask, kept=kept)
        torch.autograd.backward(part.total / step_weight.clamp(min=1))
        return rv.measure({"policy_loss": loss}, kept) + rv.policy_stats(
            logp,
            micro.old_logp,
            micro.mask,
            advantages=micro.advantages,
            clip=CLIP,
            entropy=entropy,
        )

    def _sum_gradients(self) -> None:
        grads = [each.grad for each in self.model.parameters() if each.grad is not None]
        flat = torch.cat([grad.flatten() for grad in grads])
        dist.all_reduce(flat)
        totals = torch.split(flat, [grad.numel() for grad in grads])
        for grad, total in zip(grads, totals, strict=True):
            grad.copy_(total.view_as(grad))


def _length_stats(batch: RolloutBatch) -> rv.Stats:
    truncated = (batch.responses != EOS).all(dim=1)
    return rv.measure(
        {"response_length": batch.mask.sum(dim=1), "truncated_fraction": truncated}, batch.mask
    )
