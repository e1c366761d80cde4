"""Stands in for vLLM: a rollout server that samples with transformers, and gets real weights.

verl loads it through `VERL_USE_EXTERNAL_MODULES`, as the rollout named `cpu`.
"""

import asyncio
import json
import os
from pathlib import Path

import ray
import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry
from verl.workers.rollout.base import _ROLLOUT_REGISTRY, BaseRollout
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput
from verl.workers.rollout.utils import ensure_async_iterator

LAUNCH = Path(os.environ["LAUNCH_FOLDER"])


def _name(replica_rank):
    return f"sampler-{replica_rank}"


class CpuSampler:
    """Follows the launch's `samplers.json`, and writes each response that it gives to a file."""

    def __init__(self, name, model_path, response_length):
        from transformers import LlamaForCausalLM

        plan = json.loads((LAUNCH / "samplers.json").read_text())
        torch.manual_seed(plan[name]["seed"])
        self.temperature = plan[name]["temperature"]
        self.hangs_at_version = plan[name]["hangs_at_version"]
        self.model = LlamaForCausalLM.from_pretrained(model_path).eval()
        self.response_length = response_length
        self.version = None
        self.log = LAUNCH / f"{name}.jsonl"

    async def load(self, weights, version):
        self.model.load_state_dict(weights)
        self.version = version

    async def generate(self, prompt_ids, **_):
        if self.hangs_at_version is not None and self.version == self.hangs_at_version:
            await asyncio.Event().wait()
        tokens, logp = self._sample(prompt_ids)
        with self.log.open("a") as log:
            print(json.dumps({"version": self.version, "tokens": tokens}), file=log)
        return TokenOutput(
            token_ids=tokens,
            log_probs=logp,
            stop_reason="completed",
            num_preempted=0,
            extra_fields={"global_steps": self.version},
        )

    @torch.no_grad()
    def _sample(self, prompt_ids):
        tokens, logp = [], []
        while len(tokens) < self.response_length and self.model.config.eos_token_id not in tokens:
            logits = self.model(torch.tensor([prompt_ids + tokens]), use_cache=False).logits[0, -1]
            distribution = torch.distributions.Categorical(logits=logits / self.temperature)
            token = distribution.sample()
            tokens.append(token.item())
            logp.append(distribution.log_prob(token).item())
        return tokens, logp


async def _nothing(*args, **kwargs):
    return None


class CpuReplica(RolloutReplica):
    wake_up = sleep = abort_all_requests = resume_generation = _nothing
    clear_kv_cache = release_kv_cache = resume_kv_cache = _nothing

    async def launch_servers(self):
        name = _name(self.replica_rank)
        actor = ray.remote(CpuSampler).options(name=name, num_cpus=0)
        server = actor.remote(name, self.model_config.path, self.config.response_length)
        self.servers, self._server_handle, self._server_address = [server], server, name


class CpuServerAdapter(BaseRollout):
    """Runs in the worker beside each sampler, and hands it the weights."""

    resume = release = _nothing

    def __init__(self, config, model_config, device_mesh, replica_rank=None):
        super().__init__(config, model_config, device_mesh)
        self.replica_rank = device_mesh["dp"].get_local_rank() if device_mesh else replica_rank

    async def update_weights(self, weights, global_steps=None, **_):
        whole = {name: tensor.clone() async for name, tensor in ensure_async_iterator(weights)}
        await ray.get_actor(_name(self.replica_rank)).load.remote(whole, global_steps)


@CheckpointEngineRegistry.register("file")
class FileCheckpointEngine(CheckpointEngine):
    """Stands in for NCCL, where the samplers have workers of their own."""

    def __init__(self, bucket_size, is_master=False):
        self.is_master = is_master
        self.transfers = 0

    def prepare(self):
        self.transfers += 1
        self.path = LAUNCH / f"weights-{self.transfers}.pt"
        return {}

    @classmethod
    def build_topology(cls, actor_wg_world_size, rollout_world_size, metadata):
        return {}, {}

    def init_process_group(self):
        pass

    def finalize(self):
        pass

    async def send_weights(self, weights, global_steps=None):
        whole = dict(weights)  # Every rank takes part in gathering them.
        if self.is_master:
            torch.save(whole, LAUNCH / "weights.partial")
            (LAUNCH / "weights.partial").rename(self.path)

    async def receive_weights(self, global_steps=None):
        while not self.path.exists():
            await asyncio.sleep(0.05)
        for named_tensor in torch.load(self.path).items():
            yield named_tensor


_ROLLOUT_REGISTRY["cpu", "async"] = f"{__name__}.CpuServerAdapter"
RolloutReplicaRegistry.register("cpu", lambda: CpuReplica)
