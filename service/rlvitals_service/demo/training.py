"""One rank's training: GRPO advantages, PPO clipping and rejection, measured by rlvitals."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import rlvitals as rv
from rlvitals_service.demo.model import LanguageModel, Sampler
from rlvitals_service.demo.plan import Conditions
from rlvitals_service.demo.task import EOS, Task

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
MAX_SEQ_MEAN_K3 = 0.0035


class Batch(NamedTuple):
    """Rollouts, a row each. Token tensors are [sequences, tokens]."""

    prompts: Tensor
    responses: Tensor
    mask: Tensor
    rollout_logp: Tensor
    old_logp: Tensor
    rewards: Tensor
    advantages: Tensor

    def select(self, rows: Tensor) -> "Batch":
        return Batch(*(column[rows] for column in self))


class Trainer:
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
        self.optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, (step + 1) / WARM_UP_STEPS)
        if conditions.sampler_gets_weights:
            self.sampler.load_weights(self.model)
        batch = self._roll_out()
        self.reporter.log(step, _rollout_stats(batch))
        for update, rows in enumerate(torch.randperm(len(batch.mask)).chunk(UPDATES)):
            self._update(step, update, batch.select(rows))
        self.reporter.end_step(step)

    @torch.no_grad()
    def _roll_out(self) -> Batch:
        prompts = self.task.prompts(PROMPTS).repeat_interleave(GROUP_SIZE, dim=0)
        responses, rollout_logp, mask = self.sampler.generate(prompts)
        old_logp, _ = self.model.score(prompts, responses)
        rewards = self.task.rewards(prompts, responses, mask)
        return Batch(prompts, responses, mask, rollout_logp, old_logp, rewards, _grpo(rewards))

    def _update(self, step: int, update: int, batch: Batch) -> None:
        self.optimizer.zero_grad()
        kept_tokens = torch.zeros(1)
        # Like rollouts go together, as when a trainer batches by length: that is what makes
        # the micro-batches' means differ, and their plain average wrong.
        by_length = batch.mask.sum(dim=1).argsort(stable=True)
        for rows in torch.split(by_length, MICRO_BATCH_SIZES):
            micro = batch.select(rows)
            kept, mismatch = _reject(micro)
            drift = self._backward(micro, kept)
            kept_tokens += kept.sum()
            self.reporter.log(step, mismatch)
            self.reporter.log(step, drift, slice={"update": update})
        self._average_gradients(kept_tokens)
        grad_norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.reporter.log(step, rv.measure({"grad_norm": grad_norm}), slice={"update": update})

    def _backward(self, micro: Batch, kept: Tensor) -> rv.Stats:
        """Add the gradient of the loss, summed over the kept tokens."""
        logp, entropy = self.model.score(micro.prompts, micro.responses)
        ratio = torch.where(kept, logp - micro.old_logp, 0.0).exp()
        advantages = micro.advantages[:, None]
        loss = -torch.minimum(advantages * ratio, advantages * ratio.clamp(1 - CLIP, 1 + CLIP))
        torch.autograd.backward(torch.where(kept, loss - ENTROPY_BONUS * entropy, 0.0).sum())
        return rv.measure({"policy_loss": loss}, kept) + rv.policy_stats(
            logp,
            micro.old_logp,
            micro.mask,
            advantages=micro.advantages,
            clip=CLIP,
            entropy=entropy,
        )

    def _average_gradients(self, kept_tokens: Tensor) -> None:
        """Sum over the ranks and divide last, so that every kept token weighs the same."""
        grads = [each.grad for each in self.model.parameters() if each.grad is not None]
        flat = torch.cat([*(grad.flatten() for grad in grads), kept_tokens])
        dist.all_reduce(flat)
        means = torch.split(flat[:-1] / flat[-1].clamp(min=1), [grad.numel() for grad in grads])
        for grad, mean in zip(grads, means, strict=True):
            grad.copy_(mean.view_as(grad))


def _grpo(rewards: Tensor) -> Tensor:
    groups = rewards.view(-1, GROUP_SIZE)
    spread, mean = torch.std_mean(groups, dim=1, keepdim=True)
    return ((groups - mean) / (spread + 1e-6)).flatten()


def _reject(micro: Batch) -> tuple[Tensor, rv.Stats]:
    """Keep the tokens of the sequences that pass `seq_mean_k3`."""
    log_ratio = torch.where(micro.mask, micro.old_logp - micro.rollout_logp, 0.0)
    seq_mean_k3 = (log_ratio.expm1() - log_ratio).sum(dim=1) / micro.mask.sum(dim=1)
    kept = micro.mask & (seq_mean_k3 <= MAX_SEQ_MEAN_K3)[:, None]
    mismatch = rv.mismatch_stats(micro.old_logp, micro.rollout_logp, micro.mask)
    return kept, mismatch + rv.rejection_stats(micro.mask, kept)


def _rollout_stats(batch: Batch) -> rv.Stats:
    return rv.measure(
        {
            "reward": batch.rewards,
            "response_length": batch.mask.sum(dim=1),
            "truncated_fraction": (batch.responses != EOS).all(dim=1),
        }
    )
