"""verl's own trainers, workers' update loop and losses, in one process, on a recorded batch.

What needs Ray or a GPU is stood in for: the sampler, the model's engine, the worker group and the
TransferQueue. Nothing here knows of the plugin.
"""

import asyncio
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import ray
import torch
import transfer_queue as tq
from hydra import compose, initialize_config_module
from tensordict import TensorDict
from verl import DataProto
from verl.experimental.agent_loop.agent_loop import AgentLoopBase
from verl.experimental.fully_async_policy import fully_async_trainer
from verl.experimental.one_step_off_policy.ray_trainer import OneStepOffRayTrainer
from verl.trainer.distillation import distillation_ppo_loss
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import ActorConfig, DistillationConfig, PolicyLossConfig
from verl.workers.engine_workers import TrainingWorker
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.utils.losses import ppo_loss

from tests.support.needs import shared_json

BATCH = shared_json("data/real_batch.json")
PROMPT, WIDTH, N, RANKS = 3, 128, 4, 2
SETTINGS = {
    "trainer.project_name": "tests",
    "trainer.logger": "[]",
    "trainer.total_training_steps": 2,
    "trainer.val_before_train": False,
    "trainer.resume_mode": "disable",
    "trainer.balance_batch": False,
    "data.train_batch_size": 6,
    "data.max_response_length": WIDTH,
    "data.dataloader_num_workers": 0,
    "data.shuffle": False,
    "critic.enable": False,
    "algorithm.adv_estimator": "grpo",
    "algorithm.rollout_correction.rollout_is": "token",
    "algorithm.rollout_correction.rollout_is_threshold": 1.1,
    "algorithm.rollout_correction.rollout_rs": "token_k1",
    "algorithm.rollout_correction.rollout_rs_threshold": "'0.8_1.25'",
    "actor_rollout_ref.rollout.n": N,
    "actor_rollout_ref.rollout.calculate_log_probs": True,
    "actor_rollout_ref.actor.ppo_mini_batch_size": 3,
    "actor_rollout_ref.actor.clip_ratio_low": 0.1,
    "actor_rollout_ref.actor.clip_ratio_high": 0.28,
}
ASYNC = {
    "one_step_off": {"actor_rollout_ref.hybrid_engine": False},
    "fully_async": {
        "actor_rollout_ref.hybrid_engine": False,
        "trainer.test_freq": 1,
        "+rollout": "{nnodes:1,n_gpus_per_node:1}",
        "+async_training": "{trigger_parameter_sync_step:2,require_batches:2,"
        "use_trainer_do_validate:False,staleness_threshold:1}",
    },
}


def rows_of(kind):
    """The legacy trainer needs whole groups of `N`. V1 takes all 47 rows, and pads them to 48."""
    groups = np.array(BATCH["group_id"])
    if kind == "v1":
        return list(range(len(groups)))
    large = np.flatnonzero(np.bincount(groups) >= N)[:6]
    return [int(row) for group in large for row in np.flatnonzero(groups == group)[:N]]


def source(row):
    return ("math", "code")[BATCH["group_id"][row] % 2]


def sampler(row):
    return f"server-{row % 3}"


def extra_fields(row, version):
    """Run an agent loop that asks verl's own client, with a stand-in balancer and server."""

    async def answer(value):
        return value

    def remote(value):
        return SimpleNamespace(remote=lambda **_: answer(value))

    output = TokenOutput(token_ids=[0], extra_fields={"global_steps": version})
    balancer = SimpleNamespace(
        require_acquire_fields=remote([]),
        require_release_fields=remote([]),
        acquire_server=remote((sampler(row), SimpleNamespace(generate=remote(output)))),
        release_server=mock.Mock(),
    )
    rollout = SimpleNamespace(name="vllm")
    config = SimpleNamespace(actor_rollout_ref=SimpleNamespace(rollout=rollout))
    columns = {"level": row % 2, "extra_info": {"index": 1000 + row, "topic": f"t{row % 5}"}}

    async def run():
        return await agent_loop(config, LLMServerClient(config, balancer)).run({}, **columns)

    with ThreadPoolExecutor(1) as pool:  # An asynchronous trainer has this thread's event loop.
        return pool.submit(asyncio.run, run()).result().extra_fields


class OneTurn(AgentLoopBase):
    async def run(self, sampling_params, **_):
        return await self.server_manager.generate("", prompt_ids=[1], sampling_params={})


def agent_loop(config, client, kind=OneTurn):
    with mock.patch(f"{AgentLoopBase.__module__}.create_continuous_token_builder"):
        return kind(SimpleNamespace(config=config), client, None, None, None, mock.Mock())


def column(name, row):
    if name == "ref_logprobs":
        return torch.tensor(BATCH["old_logprobs"][row]) * 1.1
    if name == "teacher_logprobs":
        return 0.5 * column("old_logprobs", row) - 0.5
    return torch.tensor(BATCH[name][row]) if row >= 0 else torch.zeros(1)


def model_output(name, data):
    """Whole sequences, in which a token's value sits one place before it, as an engine gives."""
    lengths = data["row_length"].tolist()
    rows = [
        torch.nn.functional.pad(column(name, row), (length - len(column(name, row)) - 1, 1))
        for row, length in zip(data["row"].tolist(), lengths, strict=True)
    ]
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


class Engine:
    """Gives the recorded log-probs plus a bias of zero, and keeps that bias's gradients."""

    def __init__(self, rank, has_outputs):
        self.gradients, self.advantages = [], {}
        self.get_data_parallel_rank = lambda: rank
        self.get_data_parallel_size = lambda: RANKS
        self.get_data_parallel_group = self.lr_scheduler_step = lambda: None
        self.is_mp_src_rank_with_outputs = lambda: has_outputs
        self.train_mode = self.eval_mode = lambda **_: nullcontext()

    def train_batch(self, data, loss_function):
        bias = torch.zeros(16, requires_grad=True)
        tu.assign_non_tensor(data, dp_size=RANKS, batch_num_tokens=1000)
        for rows in ([0], list(range(1, len(data)))):
            micro = tu.index_select_tensor_dict(data, rows)
            logp = model_output("new_logprobs", micro).values()
            output = {"log_probs": logp + bias[torch.arange(len(logp)) % 16]}
            if tu.get(data, "calculate_entropy"):
                output["entropy"] = model_output("entropy", micro)
            micro["teacher_logprobs"] = model_output("teacher_logprobs", micro).unsqueeze(-1)
            loss, _ = loss_function(model_output=output, data=micro, dp_group=None)
            loss.backward()
        self.gradients.append(bias.grad.numpy().tobytes().hex())
        for row, advantages in zip(data["row"].tolist(), data["advantages"].unbind(), strict=True):
            self.advantages[row] = advantages[advantages.abs().argmax()].item()
        return {"loss": [loss.item()], "metrics": {"grad_norm": 2.5}, "model_output": {}}

    infer_batch = train_batch


class Workers:
    """Two data-parallel ranks, and a tensor-parallel twin of the first."""

    def __init__(self, config, queue=None):
        self.queue, self.distillation = queue, None
        self._dispatch_info = {"actor": list(range(RANKS))}
        actor = config.actor_rollout_ref.actor
        actor_config = ActorConfig(
            strategy="fsdp",
            rollout_n=N,
            use_dynamic_bsz=True,
            clip_ratio_low=actor.clip_ratio_low,
            clip_ratio_high=actor.clip_ratio_high,
            clip_ratio_c=actor.clip_ratio_c,
            use_kl_loss=actor.use_kl_loss,
            policy_loss=PolicyLossConfig(
                loss_mode=actor.policy_loss.loss_mode,
                rollout_correction=config.algorithm.rollout_correction,
            ),
        )
        loss = partial(ppo_loss, config=actor_config)
        if config.distillation.enabled:
            settings = omega_conf_to_dataclass(config.distillation.distillation_loss)
            self.distillation = DistillationConfig(distillation_loss=settings)
            loss = partial(
                distillation_ppo_loss, config=actor_config, distillation_config=self.distillation
            )
        self.workers = [self._worker(Engine(*place), loss) for place in [(0, 1), (1, 1), (0, 0)]]

    def _worker(self, engine, loss):
        worker = TrainingWorker.__new__(TrainingWorker)
        worker.engine, worker.model_config, worker.profiler = engine, {}, mock.Mock()
        worker.profiler.check_enable.return_value = False
        worker.engine_config = mock.Mock(forward_only=False, dynamic_context_parallel=False)
        worker.device_name, worker.flops_counter = "cpu", None
        worker.set_loss_fn(loss)
        return worker

    def _data(self, batch):
        if isinstance(batch, TensorDict):
            return batch.exclude("input_ids", "position_ids")
        data = self.queue.get(batch.keys, "train").exclude("input_ids", "position_ids")
        return tu.assign_non_tensor(data, **batch.extra_info)

    def _infer(self, batch, logp):
        data = self._data(batch)
        output = {"log_probs": model_output(logp, data), "entropy": model_output("entropy", data)}
        if self.queue:
            return self.queue.put(batch.keys, "train", tu.get_tensordict(output))
        return tu.get_tensordict(output, {"metrics": {"mfu": 0.0}})

    def compute_log_prob(self, batch):
        return self._infer(batch, "old_logprobs")

    def save_model_to_cpu(self, _):
        pass

    restore_model_from_cpu = clear_cpu_model = save_model_to_cpu

    def compute_ref_log_prob(self, batch):
        return self._infer(batch, "ref_logprobs")

    def update_actor(self, batch):
        # A worker's process has no driver in it.
        driver = sys.modules.get("rlvitals.integrations.verl.driver", SimpleNamespace(current=None))
        with mock.patch.object(driver, "current", None):
            for worker in self.workers:
                rank = worker.engine.get_data_parallel_rank()
                worker.train_mini_batch(data=tu.chunk_tensordict(self._data(batch), RANKS)[rank])
            # A loss that is only evaluated must not be counted.
            evaluated = self._data(batch)
            self.workers[0].infer_batch(data=evaluated)
        return tu.get_tensordict({}, {"metrics": {"mfu": [0.0], "grad_norm": [2.5]}})


class Queue:
    def __init__(self):
        self.fields, self.tags = {}, {}

    def put(self, keys, partition_id, fields, tags=None):
        for name, values in fields.items():
            rows = values.unbind() if isinstance(values, torch.Tensor) else values.tolist()
            for key, value in zip(keys, rows, strict=True):
                self.fields.setdefault(key, {})[name] = value
        self.tags |= dict(zip(keys, tags or [], strict=False))
        return tq.KVBatchMeta(keys, [self.tags[key] for key in keys], partition_id)

    def get(self, keys, partition_id, select_fields=None):
        names = [name for name in self.fields[keys[0]] if name in (select_fields or [name])]
        columns = {name: [self.fields[key][name] for key in keys] for name in names}
        if "row" in columns:  # verl makes its padding from a copy of a real row.
            padding = [self.tags[key].get("is_padding") for key in keys]
            columns["row"] = [
                torch.tensor(-1) if pad else row
                for pad, row in zip(padding, columns["row"], strict=True)
            ]
            columns["row_length"] = [torch.tensor(self.tags[key]["seq_len"]) for key in keys]
        return tu.get_tensordict({name: _joined(values) for name, values in columns.items()})


def _joined(values):
    if not isinstance(values[0], torch.Tensor):
        return values
    if values[0].ndim:
        return torch.nested.as_nested_tensor(values, layout=torch.jagged)
    return torch.stack(values)


def _rollout(row, sampler_logprobs):
    responses = torch.tensor(BATCH["token_ids"][row])
    tokens = torch.cat([torch.ones(PROMPT, dtype=torch.int64), responses])
    scores = torch.zeros(len(responses))
    scores[-1] = BATCH["reward"][row]
    fields = {
        "prompts": tokens[:PROMPT],
        "responses": responses,
        "input_ids": tokens,
        "attention_mask": torch.ones_like(tokens),
        "position_ids": torch.arange(len(tokens)),
        "response_mask": torch.ones_like(responses),
        "rm_scores": scores,
        "row": torch.tensor(row),
        "row_length": torch.tensor(len(tokens)),
    }
    if sampler_logprobs:
        fields["rollout_log_probs"] = column("rollout_logprobs", row)
    return fields


def _generate(config, invalid, version=lambda row: None):
    """A whole batch, as verl's agent loop manager returns it."""
    rows, sampled = rows_of("legacy"), config.actor_rollout_ref.rollout.calculate_log_probs
    fields = [_rollout(row, sampled) for row in rows]
    tensors = {
        name: torch.nn.utils.rnn.pad_sequence([each[name] for each in fields], True)
        if value.ndim
        else torch.stack([each[name] for each in fields])
        for name, value in fields[0].items()
    }
    extras = [extra_fields(row, version(row)) for row in rows]
    others = {name: np.array([each[name] for each in extras], object) for name in extras[0]}
    others["multi_modal_inputs"] = np.array([{}] * len(rows))
    if invalid is not None:
        others["invalid"] = np.array([row in invalid for row in rows])
    others |= {"acc": np.array(rows) % 2 == 1, "pred": np.array(["42"] * len(rows))}
    meta_info = {"timing": {}, "reward_extra_keys": ["acc", "pred"]}
    return DataProto.from_dict(tensors, others, meta_info=meta_info)


def _with_prompts(kind, config):
    rows = rows_of("legacy")
    prompts = [{"dummy": torch.zeros(1), "data_source": source(row)} for row in rows[::N]]
    roles = {Role.ActorRollout: None}
    return kind(config, None, roles, None, train_dataset=prompts, val_dataset=prompts)


def _legacy(config, invalid):
    trainer = _with_prompts(RayPPOTrainer, config)
    trainer.async_rollout_manager = SimpleNamespace(
        generate_sequences=lambda _: _generate(config, invalid)
    )
    return trainer, trainer.fit


def _one_step_off(config, invalid):
    """Like verl's servers, the sampler gives the number that came with its latest weights."""
    sent = []

    async def generate(_):
        return _generate(config, invalid, lambda row: sent[-1])

    trainer = _with_prompts(OneStepOffRayTrainer, config)
    trainer.checkpoint_manager = SimpleNamespace(update_weights=sent.append)
    trainer.async_rollout_manager = SimpleNamespace(generate_sequences=generate)
    return trainer, lambda: asyncio.run(trainer.fit())


def _fully_async(config, invalid):
    """The actor's class, pickled as Ray sends it. After step 1, odd rows are a version behind."""

    async def take_batch():
        newest = trainer.current_param_version
        if newest >= trainer.total_train_steps:
            return None, None
        batch = _generate(config, invalid, lambda row: max(newest - row % 2, 0))
        rows, columns = rows_of("legacy"), batch.non_tensor_batch
        columns["uid"] = np.array([str(BATCH["group_id"][row]) for row in rows], object)
        columns["data_source"] = np.array([source(row) for row in rows], object)
        batch.meta_info["trajectory_param_versions"] = columns["max_global_steps"]
        batch.meta_info["global_token_num"] = batch.batch["attention_mask"].sum(-1).tolist()
        return 0, batch

    def reset_staleness():
        timing = Future()
        timing.set_result({"fully_async/rollouter/idle_ratio": 0.25})
        return SimpleNamespace(future=lambda: timing)

    async def launch():  # As `fully_async_main` does.
        await trainer._fit_update_weights()
        await trainer._fit_validate(True)
        await trainer.fit()

    actor = fully_async_trainer.FullyAsyncTrainer.__ray_metadata__.modified_class
    trainer = ray.cloudpickle.loads(ray.cloudpickle.dumps(actor))(config, None, {}, None)
    trainer.set_total_train_steps(config.trainer.total_training_steps)
    trainer._get_samples_from_queue = take_batch
    trainer.checkpoint_manager = mock.AsyncMock()
    trainer.message_queue_client = SimpleNamespace(get_queue_size_sync=lambda: 0)
    trainer.rollouter = mock.Mock()
    trainer.rollouter.reset_staleness.remote = reset_staleness
    scores = {"val-core/math/acc/mean@1": 0.5}
    trainer.rollouter.do_validate.remote = mock.AsyncMock(return_value=scores)
    return trainer, lambda: asyncio.run(launch())


def _v1(config, invalid, queue, earlier_outputs):
    def sample(global_steps, **_):
        keys, fields, tags = [], [], []
        outputs = [(row, row, 1) for row in rows_of("v1") if row not in earlier_outputs]
        for row, session, index in outputs + [(r, s, 0) for r, s in earlier_outputs.items()]:
            uid = f"{global_steps}-{trainer.local_trigger_step}-{BATCH['group_id'][session]}"
            info = {} if invalid is None else {"invalid": session in invalid}
            info |= {"acc": session % 2 == 1, "pred": "42"}
            field = _rollout(row, config.actor_rollout_ref.rollout.calculate_log_probs)
            field |= {"uid": uid, "data_source": source(session), "num_turns": 2}
            field |= {"extra_fields": {"reward_extra_info": info} | extra_fields(row, 0)}
            keys.append(f"{uid}_{session}_{index}")
            fields.append(field | {"loss_mask": field["response_mask"]})
            tag = {"response_len": len(field["responses"]), "seq_len": len(field["input_ids"])}
            tags.append(tag | {"min_global_steps": 0, "max_global_steps": 0})
        return queue.put(keys, "train", tu.list_of_dict_to_tensordict(fields), tags), {}

    trainer = PPOTrainerSync(config)
    trainer.replay_buffer = SimpleNamespace(sample=sample)
    trainer.prepare_step = dict
    trainer.reward_loop_manager = mock.Mock()
    trainer.tokenizer = SimpleNamespace(eos_token_id=2)
    trainer.global_steps, trainer.steps_per_epoch = 0, 1
    trainer.total_training_steps = config.trainer.total_training_steps
    trainer._init_dump_executor()
    return trainer, partial(trainer.fit, None)


def train(kind, name, settings=None, *, invalid=None, earlier_outputs=None, prepare=None):
    """Run a trainer's `fit`, and return the engines.

    Args:
        invalid: The rows that the reward function flags. None if it has no such key.
        earlier_outputs: Rows to give as an earlier output of another row's session.
        prepare: Called with the trainer before it starts.
    """
    settings = SETTINGS | ASYNC.get(kind, {}) | {"trainer.experiment_name": name} | (settings or {})
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", [f"{key}={value}" for key, value in settings.items()])
    queue = Queue() if kind == "v1" else None
    with ExitStack() as stack:
        if queue:
            calls = {"kv_batch_get": queue.get, "kv_batch_put": queue.put, "kv_clear": mock.Mock()}
            stack.enter_context(mock.patch.multiple(tq, **calls))
            trainer, fit = _v1(config, invalid, queue, earlier_outputs or {})
        elif kind == "fully_async":
            stack.enter_context(mock.patch.object(ray, "get", lambda _: (0, 0)))
            trainer, fit = _fully_async(config, invalid)
        else:
            trainer, fit = {"legacy": _legacy, "one_step_off": _one_step_off}[kind](config, invalid)
        trainer.actor_rollout_wg = trainer.ref_policy_wg = workers = Workers(config, queue)
        trainer.ref_in_actor, trainer.distillation_config = False, workers.distillation
        if kind in ("legacy", "v1"):
            trainer.checkpoint_manager = mock.Mock(**{"update_weights.return_value": {}})
        trainer.resource_pool_manager = SimpleNamespace(get_n_gpus=lambda: RANKS)
        if prepare:
            prepare(trainer)
        fit()
    return [worker.engine for worker in workers.workers]


BYPASS = {
    "algorithm.rollout_correction.bypass_mode": True,
    "actor_rollout_ref.actor.policy_loss.loss_mode": "bypass_mode",
}
REGULARISED = {
    "actor_rollout_ref.actor.entropy_coeff": 0.01,
    "actor_rollout_ref.actor.use_kl_loss": True,
}
DISTILLED = {
    # In V1, verl's policy-gradient distillation fails on its own jagged importance weights.
    "algorithm.rollout_correction.rollout_is": "null",
    "distillation.enabled": True,
    "distillation.distillation_loss.loss_mode": "k1",
    "distillation.distillation_loss.use_policy_gradient": True,
    "distillation.distillation_loss.use_task_rewards": False,
    "distillation.distillation_loss.clip_ratio_low": 0.05,
    "distillation.distillation_loss.clip_ratio_high": 0.15,
}


def gradients(name):
    """The bytes of every update's gradient, under each trainer and several losses."""
    cases = [("legacy", REGULARISED), ("v1", {}), ("v1", BYPASS), ("v1", DISTILLED)]
    cases += [("one_step_off", {}), ("fully_async", BYPASS)]
    return [
        [engine.gradients for engine in train(kind, f"{name}-{index}", settings, invalid={1})]
        for index, (kind, settings) in enumerate(cases)
    ]
