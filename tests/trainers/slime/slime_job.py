"""slime's own training loop, loss and logging on the CPU, around a bigram model.

Megatron is a stand-in: its rank layout, and a schedule that runs micro-batches one by one.
Data- and context-parallel ranks use real gloo groups. Tensor-parallel ones hold all the logits.
"""

import sys
from argparse import Namespace
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed as dist

GPU_ONLY = "megatron", "torch_memory_saver", "sglang", "slime.backends.megatron_utils.kernels"
VOCABULARY = 11
LENGTHS = [(3, 9), (2, 1), (14, 2), (4, 17), (2, 6), (5, 12), (3, 4), (6, 23)]
TABLE = torch.randn(VOCABULARY, VOCABULARY, generator=torch.Generator().manual_seed(0))
DEFAULTS = {
    "loss_type": "policy_loss",
    "advantage_estimator": "grpo",
    "eps_clip": 0.1,
    "eps_clip_high": 0.28,
    "entropy_coef": 0.01,
    "tis_clip": 1.3,
    "tis_clip_low": 0.8,
    "rollout_top_p": 1.0,
    "qkv_format": "thd",
    "rollout_temperature": 1.0,
    "log_probs_chunk_size": -1,
    "data_pad_size_multiplier": 4,
    "check_for_nan_in_loss_and_grad": True,
    "num_rollout": 2,
    "n_samples_per_prompt": 4,
}


class Args(Namespace):
    def __getattr__(self, name):
        """Every other flag is off."""
        if name.startswith("_"):
            raise AttributeError(name)


class _StandIns:
    def find_spec(self, name, path=None, target=None):
        is_stood_in = name.startswith(GPU_ONLY)
        return ModuleSpec(name, self, is_package=True) if is_stood_in else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, _StandIns())
mpu = import_module("megatron.core").mpu
loss, model, data, shards = (
    import_module(f"slime.backends.megatron_utils.{name}")
    for name in ("loss", "model", "data", "cp_utils")
)
IS_RELEASE = not find_spec("slime.observability")
"""Whether this is v0.3.0 or v0.3.1, whose actor has its own references to the log functions."""
metrics = import_module(
    "slime.backends.megatron_utils.actor"
    if IS_RELEASE
    else "slime.observability.train_metric_utils"
)
torch.compiler.set_stance("force_eager")  # Compiling for each forked rank would take minutes.


def _cross_entropy(logits, tokens, group):
    """Stands in for Megatron's, from which v0.3.0 takes its log-probs."""
    return -logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


_fusions = import_module("megatron.core.fusions.fused_cross_entropy")
_fusions.fused_vocab_parallel_cross_entropy = _cross_entropy


def samples(rollout_id):
    rng = torch.Generator().manual_seed(rollout_id)
    made = []
    for index, (prompt, length) in enumerate(LENGTHS):
        tokens = torch.randint(VOCABULARY, (prompt + length,), generator=rng)
        table = TABLE.double().log_softmax(-1)[tokens[prompt - 1 : -1]]
        logp = table[torch.arange(length), tokens[prompt:]]
        old, gap, ref = 0.2 * torch.randn(3, length, generator=rng)
        made.append(
            SimpleNamespace(
                index=index,
                tokens=tokens,
                logp=logp,
                entropy=-(table.exp() * table).sum(-1),
                old=logp.float() + old,
                sampled=logp.float() + old + gap,
                ref=logp.float() + ref,
                advantages=torch.randn(1, generator=rng).expand(length),
                mask=(torch.arange(length) % 5 != 3).int(),
                reward=float(index % 3 + rollout_id),
                truncated=int(length > 15),
            )
        )
    return made


def reject(args, *, pg_loss, loss_masks, total_lengths, **_):
    """A custom TIS function that drops every third token."""
    return 0.5 * pg_loss, [mask * (torch.arange(len(mask)) % 3 != 1) for mask in loss_masks], {}


def lay_out(tp=1, cp=1, dp=1, pp=1):
    grid = torch.arange(dist.get_world_size()).view(pp, dp, cp, tp)
    stage, replica, shard, part = (grid == dist.get_rank()).nonzero()[0].tolist()

    def group(rows):
        return dist.new_subgroups_by_enumeration(rows.tolist())[0]

    alone, context = group(grid.view(-1, 1)), group(grid.transpose(2, 3).reshape(-1, cp))
    both = group(grid.permute(0, 3, 1, 2).reshape(-1, dp * cp))
    for name, value in {
        "get_tensor_model_parallel_rank": part,
        "get_tensor_model_parallel_world_size": tp,
        "get_tensor_model_parallel_group": alone,
        "get_context_parallel_rank": shard,
        "get_context_parallel_world_size": cp,
        "get_context_parallel_group": context,
        "get_pipeline_model_parallel_rank": stage,
        "get_pipeline_model_parallel_world_size": pp,
        "get_virtual_pipeline_model_parallel_world_size": None,
        "is_pipeline_last_stage": stage == pp - 1,
        "get_data_parallel_group": both,
        "get_data_parallel_group_gloo": both,
        "get_data_parallel_src_rank": int(grid[stage, 0, 0, part]),
    }.items():
        getattr(mpu, name).return_value = value
    mpu.get_data_parallel_rank = lambda with_context_parallel=False: (
        replica * cp + shard if with_context_parallel else replica
    )
    mpu.get_data_parallel_world_size = lambda with_context_parallel=False: (
        dp * cp if with_context_parallel else dp
    )


def _rollout_data(rollout_id, without):
    own = samples(rollout_id)[mpu.get_data_parallel_rank() :: mpu.get_data_parallel_world_size()]

    def local(name):
        return [
            shards.slice_log_prob_with_cp(getattr(s, name), len(s.tokens), len(s.mask)) for s in own
        ]

    fields = {
        "tokens": [s.tokens for s in own],
        "total_lengths": [len(s.tokens) for s in own],
        "response_lengths": [len(s.mask) for s in own],
        "loss_masks": [s.mask for s in own],
        "rollout_mask_sums": torch.tensor([float(s.mask.sum()) for s in own]),
        "local_raw_reward": [s.reward for s in own],
        "sample_indices": [s.index for s in own],
        "source_names": [("math", "code")[s.index // 4] for s in own],
        "truncated": [s.truncated for s in own],
        "log_probs": local("old"),
        "rollout_log_probs": local("sampled"),
        "ref_log_probs": local("ref"),
        "advantages": local("advantages"),
        "micro_batch_indices": [[0], [1], list(range(2, len(own)))],
        "num_microbatches": [2, 1],
        "global_batch_sizes": [4, 4],
    }
    if IS_RELEASE:
        fields["raw_reward"] = [s.reward for s in samples(rollout_id)]
        del fields["local_raw_reward"]
    if not hasattr(loss, "compute_cispo_loss"):  # v0.3.0
        fields["group_mask_sums"] = fields.pop("rollout_mask_sums")
        del fields["source_names"]
    return {name: value for name, value in fields.items() if name not in without}


def train(args, rollouts=(0, 1), without=()):
    """Follow the actor's `train_actor`. Returns each update's gradient and the forward passes."""
    table, gradients = TABLE.clone().requires_grad_(), []
    network = MagicMock(spec=["train", "zero_grad_buffer", "role"], role="actor")
    network.side_effect = lambda input_ids, **_: table[input_ids]

    def schedule(forward_step_func, data_iterator, num_microbatches, **_):
        logs = []
        for _ in range(num_microbatches):
            logits, loss_function = forward_step_func(data_iterator[0], network)
            if mpu.is_pipeline_last_stage():
                value, _, log = loss_function(logits)
                value.backward()
                logs.append(log)
        return logs

    def step():
        gradients.append(None if table.grad is None else table.grad.numpy().tobytes())
        table.grad = None
        return True, torch.tensor(1.5), 0

    model.get_args, model.get_forward_backward_func = lambda: args, lambda: schedule
    model.DDP, data.PackedSeqParams = type("DDP", (), {}), SimpleNamespace
    data.accelerator = SimpleNamespace(device=lambda: "cpu", current_device=lambda: "cpu")
    torch.cuda.current_device, torch.Tensor.cuda = lambda: "cpu", lambda self: self
    optimizer = MagicMock(step=step, param_groups=[])
    for rollout_id in rollouts:
        rollout = _rollout_data(rollout_id, without)
        metrics.log_rollout_data(rollout_id, args, rollout)
        iterators = data.get_data_iterator(rollout)
        model.train(rollout_id, [network], optimizer, MagicMock(), iterators, [2, 1], [4, 4])
        metrics.Timer().add("train", 2.0)
        metrics.log_perf_data(rollout_id, args)
    return gradients, network.call_count
