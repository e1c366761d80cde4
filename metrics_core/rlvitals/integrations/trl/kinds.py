"""Which trainer `attach` was given, and how much of it can be reached."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from rlvitals import dialects
from rlvitals.dialects import Dialect
from rlvitals.integrations.seams import Seams, UnsupportedTrainerError
from rlvitals.integrations.swift.grpo import SWIFT, SwiftHooks
from rlvitals.integrations.trl.frames import TRL
from rlvitals.integrations.trl.grpo import GrpoHooks, RlooHooks
from rlvitals.integrations.trl.ppo import PpoHooks
from rlvitals.integrations.trl.sampling import SamplingHooks
from rlvitals.integrations.unsloth import UNSLOTH, copied_class, fused_loss

if TYPE_CHECKING:
    from rlvitals.integrations.trl.callback import StepCallback


class TrainerHooks(Protocol):
    def install(self, callback: "StepCallback") -> None: ...


MakeHooks = Callable[[Any, type], TrainerHooks]
"""Given the trainer and its base class. It raises if it can't reach what it reads."""

_TRL_HOOKS: dict[str, tuple[MakeHooks, ...]] = {
    "GRPOTrainer": (GrpoHooks, SamplingHooks),
    "RLOOTrainer": (RlooHooks, SamplingHooks),
    "PPOTrainer": (PpoHooks,),
}


class TrainerKind(NamedTuple):
    """One family of trainers.

    Attributes:
        seams: The package that the trainer comes from.
        base: The class whose methods the hooks read.
        dialect: The names in its log.
        choices: Hooks to try in turn, from those that read the most.
    """

    seams: Seams
    base: type
    dialect: Dialect
    choices: tuple[MakeHooks, ...]

    def install(self, trainer: Any, callback: "StepCallback") -> None:
        """Hook all that can be reached, and say once what comes from the log instead."""
        reasons = []
        for make in self.choices:
            try:
                _check_ranks_have_their_own_data(trainer)
                hooks = make(trainer, self.base)
            except UnsupportedTrainerError as error:
                reasons.append(error.reason)
            else:
                hooks.install(callback)
                break
        if reasons:
            pooled = "Only rewards and lengths are" if callback.pools_rewards else "Nothing is"
            callback.absent(
                "token metrics or rollouts from the trainer's tensors",
                f"{reasons[0]}. The trainer's own log is reported under the catalog's names "
                f"instead, every logging_steps. {pooled} pooled or sliced.",
            )


def kind_of(trainer: Any) -> TrainerKind:
    classes = type(trainer).__mro__[::-1]
    for each in classes:
        if each.__name__ == "GRPOTrainer" and each.__module__.startswith("swift."):
            return TrainerKind(SWIFT, each, dialects.SWIFT, (SwiftHooks,))
    for each in classes:
        original = copied_class(each)
        if original == "GRPOTrainer":
            return TrainerKind(UNSLOTH, each, dialects.UNSLOTH, (fused_loss, SamplingHooks))
        if original in _TRL_HOOKS:
            return TrainerKind(UNSLOTH, each, dialects.UNSLOTH, _TRL_HOOKS[original])
        if each.__name__ in _TRL_HOOKS and each.__module__.startswith("trl."):
            return TrainerKind(TRL, each, dialects.TRL, _TRL_HOOKS[each.__name__])
    raise TypeError(
        f"attach takes a {', '.join(_TRL_HOOKS)} of TRL, ms-swift or Unsloth, not a "
        f"{type(trainer).__name__}. For another loop, use rlvitals.Reporter."
    )


def _check_ranks_have_their_own_data(trainer: Any) -> None:
    """TRL takes every process for a data-parallel rank when it shares out rollouts, as we do."""
    for short, kind in ("tp", "tensor"), ("cp", "context"), ("sp", "sequence"):
        size = getattr(trainer, f"get_{short}_size", None)
        if size and size() > 1:
            raise TRL.unsupported(f"under {kind} parallelism, tokens would count more than once")
