"""A real batch, split at random over ranks and micro-batches, from tensors to the HTTP API."""

import random

import pytest
import torch

import rlvitals as rv
from tests.support.needs import shared_json


@pytest.mark.parametrize("seed", range(6))
def test_any_split_gives_verl_s_whole_batch_figures(sidecar, run, seed):
    batch, verl = shared_json("data/real_batch.json"), shared_json("data/real_batch_verl.json")
    rng = random.Random(seed)
    ranks, dtype = rng.randint(1, 5), rng.choice([torch.float32, torch.float64])
    micro_batches = {}
    for index in range(len(batch["length"])):
        micro_batches.setdefault((rng.randrange(ranks), rng.randrange(4)), []).append(index)

    for rank in range(ranks):
        with rv.Reporter(run, sidecar.url, rank=rank, world_size=ranks) as reporter:
            for rows in [rows for (owner, _), rows in micro_batches.items() if owner == rank]:
                new, old, rollout = (
                    [torch.tensor(batch[f"{name}_logprobs"][row], dtype=dtype) for row in rows]
                    for name in ("new", "old", "rollout")
                )
                mask = [torch.ones_like(each, dtype=torch.bool) for each in old]
                kept = [
                    (o - r).exp().sub(1.025).abs() <= 0.225
                    for o, r in zip(old, rollout, strict=True)
                ]
                advantages = torch.tensor([batch["advantage"][row] for row in rows])
                reporter.log(1, rv.policy_stats(new, old, mask, advantages=advantages))
                reporter.log(
                    1, rv.mismatch_stats(old, rollout, mask) + rv.rejection_stats(mask, kept)
                )
            reporter.end_step(1)
            assert reporter.flush(30)

    band = verl["corrections"][0]  # Keeps ratios from 0.8 to 1.25, as `kept` does.
    expected = verl["policy"] | {"k1": verl["mismatch"]["kl"], "k3": verl["mismatch"]["k3_kl"]}
    expected |= {name: band[name] for name in ("rejection_fraction", "seq_rejection_fraction")}
    for metric, value in expected.items():
        [point] = sidecar.points(run, metric)
        assert point["state"] == "complete"
        assert point["mean"] == pytest.approx(value, rel=1e-5), metric
