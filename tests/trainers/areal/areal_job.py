"""AReaL's own PPO actor, loss and process groups on the CPU, around a bigram model.

The engine is AReaL's FSDP actor, with a stand-in for the model and its forward and backward pass.
"""

import os
from types import SimpleNamespace
from unittest.mock import MagicMock

import areal.engine
import torch
from areal.api.alloc_mode import ModelAllocation
from areal.api.cli_args import MicroBatchSpec, PPOActorConfig
from areal.engine import fsdp_engine
from areal.trainer import rl_trainer
from areal.utils import stats_logger, stats_tracker
from areal.utils.data import (
    concat_padded_tensors,
    pack_tensor_dict,
    split_padded_tensor_dict_into_mb_list,
)
from transformers import Qwen2Config

from tests.support.numbered_tokens import numbered_tokenizer

VOCABULARY, MAX_NEW_TOKENS, MAX_TOKENS = 11, 12, 20
# A prompt, then turns of the model and of a tool by turns.
TURNS = [(3, 9), (2, 1), (18, 2), (4, 12), (2, 6, 2, 7), (5, 11), (3, 4), (2, 3, 1, 12)]
TABLE = torch.randn(VOCABULARY, VOCABULARY, generator=torch.Generator().manual_seed(0))


def samples(step):
    """Each value stands at its own token, as the sampler gives it."""
    rng = torch.Generator().manual_seed(step)
    made = []
    for index, turns in enumerate(TURNS):
        mask = torch.cat([torch.full((n,), turn % 2) for turn, n in enumerate(turns)])
        tokens = torch.randint(VOCABULARY, mask.shape, generator=rng)
        table = TABLE.double().log_softmax(-1)[tokens.roll(1)]
        logp = table[torch.arange(len(tokens)), tokens]
        old, gap = 0.2 * torch.randn(2, len(tokens), generator=rng)
        made.append(
            SimpleNamespace(
                tokens=tokens,
                mask=mask,
                logp=logp,
                entropy=-(table.exp() * table).sum(-1),
                old=logp.float() + old,
                sampled=logp.float() + old + gap,
                reward=index % 3 - 0.75 + step / 2,
                truncated=max(turns[1::2]) >= MAX_NEW_TOKENS or sum(turns) >= MAX_TOKENS,
            )
        )
    return made


class CpuActor(areal.engine.FSDPPPOActor):
    def __init__(self, config):
        fsdp_engine.AutoConfig = SimpleNamespace(from_pretrained=lambda **_: Qwen2Config())
        super().__init__(config)

    def initialize(self, **_):
        self.table, self.gradients = TABLE.clone().requires_grad_(), []
        self.tokenizer = numbered_tokenizer(range(VOCABULARY))

    def train(self, mode=True):
        pass

    def destroy(self):
        pass

    def train_batch(self, input_, loss_fn, loss_weight_fn):
        for padded in split_padded_tensor_dict_into_mb_list(input_, MicroBatchSpec(n_mbs=2)).mbs:
            packed = pack_tensor_dict(padded)
            scores = self.table[packed["input_ids"]].log_softmax(-1)
            logp = scores.gather(1, packed["input_ids"].roll(-1)[:, None])[:, 0]
            entropy = -(scores.exp() * scores).sum(-1)
            (loss_fn(logp, entropy, packed) * loss_weight_fn(packed)).backward()
        self.gradients.append(self.table.grad.numpy().tobytes())
        return {"grad_norm": 1.5}


def actor_config(backend, **options):
    defaults = {"use_decoupled_loss": True, "recompute_logprob": True, "reward_scaling": 2.0}
    clip = {"eps_clip": 0.1, "eps_clip_higher": 0.28}
    return PPOActorConfig(
        backend=backend, ppo_n_minibatches=2, kl_ctl=0.0, **defaults | clip | options
    )


def create(config, controller=False, reference=False):
    """Make an engine, or its controller, as `PPOTrainer` does."""
    os.environ["AREAL_SPMD_MODE"] = str(int(not controller))
    areal.engine.FSDPPPOActor = CpuActor
    trainer = object.__new__(rl_trainer.PPOTrainer)
    trainer.scheduler = None
    trainer.config = SimpleNamespace(
        actor=None if reference else config,
        experiment_name="experiment",
        trial_name="trial",
        gconfig=SimpleNamespace(max_new_tokens=MAX_NEW_TOKENS, max_tokens=MAX_TOKENS),
    )
    return trainer._create_train_engine(config, ModelAllocation.from_str(config.backend))


def commit(step, scalars):
    stats_logger.wandb = stats_logger.swanlab = MagicMock()
    logger = MagicMock(_last_commit_step=-1, _trackio_enabled=False)
    stats_logger.StatsLogger.commit(logger, 0, step, step, scalars)


def train(engine, steps=(0, 1), rl_loss_weight=None, group_size=1):
    """Follow `PPOTrainer.train`, with a teacher if there is a weight. Returns the gradients."""
    engine.initialize(role="actor")
    for step in steps:
        engine.set_version(step)
        batch = []
        for sample in samples(step)[engine.data_parallel_rank :: engine.data_parallel_world_size]:
            row = {
                "input_ids": sample.tokens,
                "attention_mask": torch.ones_like(sample.mask, dtype=torch.bool),
                "loss_mask": sample.mask,
                "logprobs": sample.sampled,
                "versions": torch.where(sample.mask == 1, 0, -1),
                "rewards": torch.tensor(sample.reward),
            }
            if engine.config.should_compute_prox_logp():
                row["prox_logp"] = sample.old.roll(-1)
            batch.append({name: value[None] for name, value in row.items()})
            if rl_loss_weight is not None:
                batch[-1]["teacher_logp"] = 0.5 * sample.old.roll(-1)[None]
                batch[-1] |= {"rl_loss_weight": rl_loss_weight, "distill_loss_weight": 0.5}
        if group_size > 1:
            starts = range(0, len(batch), group_size)
            batch = [concat_padded_tensors(batch[start : start + group_size]) for start in starts]
        engine.ppo_update(engine.compute_advantages(batch))
        scalars = stats_tracker.export_all(reduce_group=engine.data_parallel_group)
        commit(step, scalars | {"eval-rollout/reward": 9.0})
    engine.destroy()
    return engine.gradients
