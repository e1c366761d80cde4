"""A data-parallel PPO-style loop that reports to rlvitals. It needs no GPU and no download.

    rlvitals serve &
    torchrun --nproc-per-node 2 examples/torchrun_loop.py

A bigram policy learns to count upwards. Its sampler rounds the weights, like a quantised engine.
"""

import argparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rlvitals as rv

VOCABULARY, WIDTH, PROMPTS, GROUP = 8, 12, 8, 4
UPDATES, MICRO_BATCHES = 2, 2
CORRECTION = rv.Correction(rv.Weights("token", upper=2.0), [rv.Reject("seq_mean_k3", upper=0.005)])


def score(logits, tokens):
    """The log-probs of the responses, and the entropy at each of their tokens."""
    policy = torch.distributions.Categorical(logits=logits)
    return policy.log_prob(tokens[:, 1:]), policy.entropy()


@torch.no_grad()
def collect(table):
    """Sample this rank's own responses, and measure what stays fixed for the whole step."""
    sampler = (table * 4).round() / 4
    columns = [torch.randint(VOCABULARY, (PROMPTS,)).repeat_interleave(GROUP)]
    for _ in range(WIDTH):
        columns.append(torch.distributions.Categorical(logits=sampler[columns[-1]]).sample())
    tokens = torch.stack(columns, dim=1)
    lengths = torch.randint(1, WIDTH + 1, (len(tokens),))
    mask = torch.arange(WIDTH) < lengths[:, None]
    rewards = ((tokens.diff() % VOCABULARY == 1) & mask).sum(1) / lengths

    old_logp, _ = score(table[tokens[:, :-1]], tokens)
    rollout_logp, _ = score(sampler[tokens[:, :-1]], tokens)
    corrected = rv.correct(old_logp, rollout_logp, mask, CORRECTION)
    scored = rv.group_advantages(rewards, torch.arange(len(tokens)) // GROUP)
    stats = corrected.stats + scored.stats + rv.measure({"response_length": lengths})
    batch = tokens, old_logp, corrected.mask, corrected.weights, scored.advantages[:, None]
    return batch, stats


def update(model, optimizer, batch):
    """One optimizer step on the mean over all ranks' kept tokens, however they are split."""
    _, _, all_kept, _, _ = batch
    step_weight = rv.loss_weight(all_kept)
    dist.all_reduce(step_weight)  # For the gradient. Reporting needs no collective.
    scale = dist.get_world_size() / step_weight.clamp(min=1)

    stats = rv.Stats()
    optimizer.zero_grad()
    for micro_batch in zip(*(each.chunk(MICRO_BATCHES) for each in batch), strict=True):
        tokens, old_logp, kept, weights, advantages = micro_batch
        logp, entropy = score(model(tokens[:, :-1]), tokens)
        ratio = torch.where(kept, logp - old_logp, 0.0).exp()
        loss = -weights * torch.minimum(advantages * ratio, advantages * ratio.clamp(0.8, 1.2))
        (rv.aggregate_loss(loss, kept).total * scale).backward()
        stats += rv.policy_stats(logp, old_logp, kept, advantages=advantages, entropy=entropy)
        stats += rv.measure({"policy_loss": loss}, kept)
    optimizer.step()
    return stats


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", nargs="?", default="torchrun-loop")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(torch.nn.Embedding(VOCABULARY, VOCABULARY))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.15)

    # On every rank, and after init_process_group, so that the ranks agree on their attempt.
    with rv.Reporter(options.run) as reporter:
        for step in range(options.steps):
            batch, stats = collect(model.module.weight)
            reporter.log(step, stats)
            for number in range(UPDATES):
                reporter.log(step, update(model, optimizer, batch), slice={"update": number})
            if dist.get_rank() == 0:  # Every rank has the same value, so one reports it.
                reporter.log(step, {"lr": optimizer.param_groups[0]["lr"]})
            reporter.end_step(step)
    if dist.get_rank() == 0:
        print(f"Trained {options.steps} steps. See them with: rlvitals show {options.run}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
