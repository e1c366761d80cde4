"""The part of the AReaL integration that runs beside the actor's engine."""

import base64
from importlib import import_module
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from rlvitals.integrations.areal.loss import read_loss
from rlvitals.integrations.areal.responses import read_rollouts
from rlvitals.integrations.areal.seams import ACTOR, AREAL, FUNCTIONAL, check_seams
from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.integrations.patching import (
    HookRun,
    HookWarnings,
    PatchedCall,
    Patcher,
    must_succeed,
    recording,
)
from rlvitals.reporting import identity
from rlvitals.reporting.reporter import Reporter
from rlvitals.tensors.measure import measure

_CLASS_PREFIX = "Watched_"


class WorkerOptions(NamedTuple):
    """What a worker must be told, since it never sees the trainer's config."""

    run: str
    url: str | None
    max_new_tokens: int
    max_tokens: int


def watched_class(engine: type, options: WorkerOptions) -> type:
    """A subclass of `engine` that watches itself, in whichever process imports it.

    A controller tells its workers only a class's module and name, so the name carries everything,
    and this module's `__getattr__` rebuilds the class from it.
    """
    described = msgspec.json.encode((engine.__module__, engine.__name__, options))

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        engine.__init__(self, *args, **kwargs)  # type: ignore[misc]
        watch_engine(self, options)

    name = _CLASS_PREFIX + base64.urlsafe_b64encode(described).decode()
    return type(name, (engine,), {"__init__": __init__, "__module__": __name__})


def __getattr__(name: str) -> type:
    if not name.startswith(_CLASS_PREFIX):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    described = base64.urlsafe_b64decode(name.removeprefix(_CLASS_PREFIX))
    module, engine, options = msgspec.json.decode(described, type=tuple[str, str, WorkerOptions])
    return watched_class(getattr(import_module(module), engine), options)


def watch_engine(engine: Any, options: WorkerOptions) -> None:
    """Start once `engine` is initialised, which is when it knows its place in the job."""
    check_seams()
    for name in ("get_version", "train_batch", "destroy"):
        AREAL.require(engine, name)
    if not hasattr(engine, "actor"):
        raise AREAL.unsupported("its engine has no `actor`")
    warnings = HookWarnings(options.run)

    def start(call: PatchedCall) -> HookRun:
        yield
        if _reports(engine):
            ArealWorker(engine, options, warnings)

    Patcher(AREAL, warnings).hook(engine, "initialize", start)


def _reports(engine: Any) -> bool:
    """Pick one rank of each model replica, on the stage that computes the loss.

    AReaL gathers tensor- and context-parallel shards before the loss, so each such rank sees all.
    """
    ranks = sorted(dist.get_process_group_ranks(engine.context_and_model_parallel_group))
    place = ranks.index(dist.get_rank())
    if hasattr(engine, "pp_has_last_stage"):  # Archon's V-shaped schedules end on the first rank.
        first_of_stage = place % (len(ranks) // engine.parallel_dims.pp) == 0
        return bool(engine.pp_has_last_stage and first_of_stage)
    return place == len(ranks) - 1


class ArealWorker:
    """Follows one engine. Its weights' version is AReaL's global step, also after a recovery."""

    def __init__(self, engine: Any, options: WorkerOptions, warnings: HookWarnings) -> None:
        self._engine, self._options, self._warnings = engine, options, warnings
        rank, world_size = engine.data_parallel_rank, engine.data_parallel_world_size
        with must_succeed():
            self._with_text = identity.switch("TEXT", default=False)
            tokenizer = getattr(engine, "tokenizer", None)
            self._reporter = Reporter(
                options.run, options.url, rank=rank, world_size=world_size, decode=tokenizer
            )
        self._groups: list[int] | None = None
        self._update = 0
        self._mismatch_measured = False

        patcher, actor = Patcher(AREAL, warnings), import_module(ACTOR)
        patcher.hook(engine.actor, "compute_advantages", self._note_groups)
        patcher.hook(engine.actor, "_compute_advantages", self._measure_rollouts)
        patcher.hook(engine.actor, "_ppo_update", self._follow_step)
        patcher.hook(engine, "train_batch", self._count_update)
        patcher.hook(engine, "destroy", lambda call: self._reporter.close())
        patcher.hook(actor, "grpo_loss_fn", _measure_loss, activity="measuring a micro-batch")
        patcher.record(actor, "ppo_actor_loss_fn", "surrogate")
        patcher.record(actor, "sapo_loss_fn", "surrogate")
        if hasattr(actor, "cispo_loss_fn"):
            patcher.record(actor, "cispo_loss_fn", "surrogate")
        patcher.record(import_module(FUNCTIONAL), "apply_rejection_sampling", "rejection")

    def _note_groups(self, call: PatchedCall) -> HookRun:
        """Each trajectory holds one prompt's responses, and AReaL is about to join them all."""
        sizes = [len(trajectory["input_ids"]) for trajectory in call["data"]]
        self._groups = [group for group, size in enumerate(sizes) for _ in range(size)]
        try:
            yield
        finally:
            self._groups = None

    def _measure_rollouts(self, call: PatchedCall) -> None:
        """Measure first: AReaL goes on to shape the rewards, and may overwrite the log-probs."""
        data = call["data"]
        self._mismatch_measured = data.get("prox_logp") is not None
        mask = data["loss_mask"] != 0
        stats = measure(
            {
                "reward": data["rewards"],
                "response_length": mask.sum(-1),
                "truncated_fraction": _truncated(mask, data["attention_mask"], self._options),
            }
        )
        if self._mismatch_measured:
            # The trainer's log-probs stand one place before the tokens that they score.
            stats += MicroBatch(
                mask=mask[:, 1:],
                old_logp=data["prox_logp"][:, :-1],
                rollout_logp=data["logprobs"][:, 1:],
            ).stats()
        step = self._engine.get_version()
        self._reporter.log(step, stats)
        with self._warnings.catching("logging rollouts"):
            self._reporter.log(step, read_rollouts(data, step, self._groups, self._with_text))

    def _follow_step(self, call: PatchedCall) -> HookRun:
        global _updating
        _updating, self._update = self, 0
        try:
            yield
        finally:
            _updating = None
        self._reporter.end_step(self._engine.get_version())

    def _count_update(self, call: PatchedCall) -> HookRun:
        yield
        self._update += 1

    def measure_loss(self, call: PatchedCall) -> HookRun:
        with recording() as calls:
            yield
        batch = read_loss(call, calls, self._warnings, with_mismatch=not self._mismatch_measured)
        self._reporter.log(self._engine.get_version(), batch.stats(), {"update": self._update})


# The loss is a function of AReaL's module, so all the engines in a process share its hook.
_updating: ArealWorker | None = None


def _measure_loss(call: PatchedCall) -> HookRun | None:
    return _updating.measure_loss(call) if _updating else None


def _truncated(mask: Tensor, attention_mask: Tensor, options: WorkerOptions) -> Tensor:
    """AReaL keeps no stop reason, so this is whether a turn or the whole reached its limit."""
    limit = options.max_new_tokens
    generated = torch.nn.functional.pad(mask.cumsum(-1), (1, 0))
    full_turn = (generated[:, limit:] - generated[:, :-limit] == limit).any(-1)
    return full_turn | (attention_mask.sum(-1) >= options.max_tokens)
