"""Unsloth, which replaces each of TRL's trainers with a copy that it generates.

The copy of GRPO samples as TRL does, so its rewards and lengths are read in the same way.
"""

from typing import Any, NoReturn

from rlvitals.integrations.seams import Seams

UNSLOTH = Seams("unsloth")
_PREFIX = "_Unsloth"


def copied_class(trainer_class: type) -> str:
    """The name of TRL's class of which this is Unsloth's copy, or an empty string."""
    name = trainer_class.__name__
    return name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else ""


def fused_loss(trainer: Any, base: type) -> NoReturn:
    """Takes the place of GRPO's token hooks, to say why there are none."""
    raise UNSLOTH.unsupported("Unsloth's fused loss keeps its log-probs inside compiled code")
