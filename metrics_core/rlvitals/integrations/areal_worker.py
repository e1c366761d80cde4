"""The part of the AReaL integration that runs beside the actor's engine."""

import base64
from importlib import import_module
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from rlvitals.integrations import seams
from rlvitals.integrations.offloading import make_reporter
from rlvitals.integrations.packed import Packed
from rlvitals.integrations.taps import Call, Function, Taps, around, uses
from rlvitals.tensors.measure import measure
from rlvitals.tensors.mismatch import mismatch_stats

AREAL = "areal", "1.0.4"

_ACTOR, _FUNCTIONAL = "areal.trainer.ppo.actor", "areal.utils.functional.functional"
_SURROGATE = "logprobs", "old_logprobs", "advantages", "loss_mask"
_CLIPPING = "proximal_logprobs", "eps_clip", "eps_clip_higher", "importance_sampling_level"
_PREFIX = "Watched_"


class Settings(NamedTuple):
    run: str
    url: str | None
    max_new_tokens: int
    max_tokens: int


def watched_class(engine: type, settings: Settings) -> type:
    """A subclass of `engine` that watches itself, in whichever process imports it.

    A controller tells its workers only a class's module and name, so the name carries everything.
    """
    described = msgspec.json.encode((engine.__module__, engine.__name__, settings))

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        engine.__init__(self, *args, **kwargs)  # type: ignore[misc]
        watch_engine(self, settings)

    name = _PREFIX + base64.urlsafe_b64encode(described).decode()
    return type(name, (engine,), {"__init__": __init__, "__module__": __name__})


def __getattr__(name: str) -> type:
    if not name.startswith(_PREFIX):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    described = base64.urlsafe_b64decode(name.removeprefix(_PREFIX))
    module, engine, settings = msgspec.json.decode(described, type=tuple[str, str, Settings])
    return watched_class(getattr(import_module(module), engine), settings)


def check_seams() -> None:
    try:
        actor, functional = import_module(_ACTOR), import_module(_FUNCTIONAL)
    except ModuleNotFoundError as error:
        raise seams.moved(*AREAL, f"its PPO actor can't be imported ({error})") from error
    ppo = seams.require(*AREAL, actor, "PPOActor")
    for owner, name, parameters, caller_owner, caller in (
        (ppo, "_compute_advantages", ("data",), ppo, "compute_advantages"),
        (ppo, "_ppo_update", (), ppo, "ppo_update"),
        (actor, "grpo_loss_fn", ("entropy", "input_data"), ppo, "_ppo_update"),
        (actor, "ppo_actor_loss_fn", _SURROGATE + _CLIPPING, actor, "grpo_loss_fn"),
        (actor, "sapo_loss_fn", _SURROGATE, actor, "grpo_loss_fn"),
        (functional, "apply_rejection_sampling", (), actor, "ppo_actor_loss_fn"),
    ):
        seams.require(*AREAL, owner, name, *parameters)
        if not uses(seams.require(*AREAL, caller_owner, caller), name):
            raise seams.moved(*AREAL, f"{caller} does not call {name}")


def watch_engine(engine: Any, settings: Settings) -> None:
    """Start once `engine` is initialised, which is when it knows its place in the job."""
    check_seams()
    for name in ("initialize", "get_version", "train_batch", "destroy"):
        seams.require(*AREAL, engine, name)
    if not hasattr(engine, "actor"):
        raise seams.moved(*AREAL, "its engine has no `actor`")

    def initialize(original: Function, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if _reports(engine):
            _Watcher(engine, settings)
        return result

    around(engine, "initialize", initialize)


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


class _Watcher:
    """Follows one engine. Its weights' version is AReaL's global step, also after a recovery."""

    def __init__(self, engine: Any, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self._notes = seams.Notes(settings.run)
        self._reporter = make_reporter(
            settings.run,
            settings.url,
            rank=engine.data_parallel_rank,
            world_size=engine.data_parallel_world_size,
        )
        self._updates = 0
        self._mismatch_measured = False
        _tap_loss()
        around(engine.actor, "_compute_advantages", self._rollouts)
        around(engine.actor, "_ppo_update", self._step)
        around(engine, "train_batch", self._update)
        around(engine, "destroy", self._destroy)

    def _rollouts(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Measure first: AReaL goes on to shape the rewards, and may overwrite the log-probs."""
        with self._notes.harmless("measuring rollouts"), torch.no_grad():
            data = Call(original, args, kwargs, None).arguments["data"]
            self._mismatch_measured = data.get("prox_logp") is not None
            mask = data["loss_mask"] != 0
            stats = measure(
                {
                    "reward": data["rewards"],
                    "response_length": mask.sum(-1),
                    "truncated_fraction": _truncated(mask, data["attention_mask"], self._settings),
                }
            )
            if self._mismatch_measured:
                # The trainer's log-probs stand one place before the tokens that they score.
                sampled = data["logprobs"][:, 1:]
                stats += mismatch_stats(data["prox_logp"][:, :-1], sampled, mask[:, 1:])
            self._reporter.log(self._engine.get_version(), stats)
        return original(*args, **kwargs)

    def _step(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        global _updating
        _updating, self._updates = self, 0
        try:
            result = original(*args, **kwargs)
        finally:
            _updating = None
        with self._notes.harmless("ending a step"):
            self._reporter.end_step(self._engine.get_version())
        return result

    def _update(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._updates += 1
        return result

    def _destroy(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._reporter.close()
        return original(*args, **kwargs)

    def micro_batch(self, loss: Call, calls: dict[str, Call]) -> None:
        with self._notes.harmless("measuring a micro-batch"), torch.no_grad():
            stats = self._packed(loss.arguments, calls).stats()
            self._reporter.log(self._engine.get_version(), stats, {"update": self._updates})

    def _packed(self, loss: dict[str, Any], calls: dict[str, Call]) -> Packed:
        data, given = loss["input_data"], calls["surrogate"].arguments
        computed, logp = calls["surrogate"].result[1], given["logprobs"]
        low, high = loss["eps_clip"], loss["eps_clip_higher"]
        packed = Packed(
            cu_seqlens=data.get("cu_seqlens") if logp.ndim == 1 else None,
            whole=logp.ndim == 2 or data.get("cu_seqlens") is not None,
            mask=data["loss_mask"] != 0,
            logp=logp,
            old_logp=given.get("proximal_logprobs", given["old_logprobs"]),
            loss=computed["loss"],
            clip=(low, low if high is None else high),
            entropy=loss["entropy"],
            ref_logp=data.get("ref_logp"),
            mismatch=None if self._mismatch_measured else (logp, given["old_logprobs"]),
        )
        only_distils = data.get("teacher_logp") is not None and data.get("rl_loss_weight", 1.0) == 0
        if only_distils:
            packed.loss = None
            self._notes.absent("clipfrac and policy_loss", "distillation discards the PPO loss.")
        elif "eps_clip" not in given:
            self._notes.absent("clipfrac", "SAPO does not clip.")
        elif given["importance_sampling_level"] == "token":
            packed.advantages = given["advantages"]
        else:
            packed.clipped = computed["clip_mask"]
            self._notes.absent("clipfrac_high and clipfrac_low", "GSPO clips whole sequences.")
        if (rejection := calls.get("rejection")) and not only_distils:
            packed.kept = rejection.result.loss_mask
            packed.weights = rejection.result.behave_imp_weight
        elif loss.get("m2_threshold") is not None:
            packed.kept = given["loss_mask"]
        elif rejection:
            self._notes.absent("rejection_fraction", "distillation discards rejection_sampling.")
        else:
            self._notes.absent("rejection_fraction", "no rejection_sampling or M2PO is in use.")
        if not packed.whole:
            self._notes.absent("seq_rejection_fraction", "the micro-batch has no cu_seqlens.")
        return packed


def _truncated(mask: Tensor, attention_mask: Tensor, settings: Settings) -> Tensor:
    """AReaL keeps no stop reason, so this is whether a turn or the whole reached its limit."""
    limit = settings.max_new_tokens
    generated = torch.nn.functional.pad(mask.cumsum(-1), (1, 0))
    full_turn = (generated[:, limit:] - generated[:, :-limit] == limit).any(-1)
    return full_turn | (attention_mask.sum(-1) >= settings.max_tokens)


# The loss is a function of AReaL's module, which all the engines in a process share.
_taps: Taps | None = None
_updating: _Watcher | None = None


def _tap_loss() -> None:
    global _taps
    if _taps:
        return
    taps = _taps = Taps()
    actor = import_module(_ACTOR)
    taps.tap(actor, "ppo_actor_loss_fn", "surrogate")
    taps.tap(actor, "sapo_loss_fn", "surrogate")
    taps.tap(import_module(_FUNCTIONAL), "apply_rejection_sampling", "rejection")

    def loss(original: Function, *args: Any, **kwargs: Any) -> Any:
        with taps.recording() as calls:
            result = original(*args, **kwargs)
        if _updating:
            _updating.micro_batch(Call(original, args, kwargs, result), calls)
        return result

    around(actor, "grpo_loss_fn", loss)
