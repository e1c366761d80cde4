"""The KL divergence over the whole vocabulary, a few positions at a time."""

import math
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from rlvitals.devices.placement import widest_float
from rlvitals.dtensors import whole_tensor
from rlvitals.tensors.engine.operators import precision

_CPU_CHUNK = 2**19
_DEVICE_CHUNK = 2**22
"""Logits per pass, or one position's if that is more. A pass holds four float64 copies at most."""

_SAME = "Give both the same layout, positions and vocabulary, on one device."


@overload
def exact_kl(rollout_logits: Tensor, logits: Tensor) -> Tensor: ...
@overload
def exact_kl(rollout_logits: Sequence[Tensor], logits: Sequence[Tensor]) -> list[Tensor]: ...
@torch.no_grad()
def exact_kl(rollout_logits: Any, logits: Any) -> Tensor | list[Tensor]:
    """Compute KL(rollout ‖ trainer) at each position, for `correct(..., token_kl=...)`.

    It is `Σ p (log p - log q)` over the vocabulary, for the sampler's `p` and the trainer's `q`.

    Args:
        rollout_logits: The sampler's logits or log-probs, with the vocabulary last: padded
            `[sequences, tokens, words]`, packed `[tokens, words]`, a list of those, or jagged.
            Divide both arguments by the sampling temperature first. -∞ rules a word out.
        logits: The trainer's, in the same layout.

    Returns:
        That layout without the vocabulary, detached, in float32 unless an input is float64. It is
        ∞ where only the trainer rules a word out, and NaN where the logits are no distribution.
    """
    rollout_logits = whole_tensor("rollout_logits", rollout_logits)
    logits = whole_tensor("logits", logits)
    layouts = _layout("rollout_logits", rollout_logits), _layout("logits", logits)
    if layouts[0] != layouts[1]:
        raise ValueError(f"rollout_logits is {layouts[0]} but logits is {layouts[1]}. {_SAME}")
    if not isinstance(logits, Tensor):
        return [exact_kl(*pair) for pair in zip(rollout_logits, logits, strict=True)]
    return _nested(rollout_logits, logits) if logits.is_nested else _dense(rollout_logits, logits)


def _layout(name: str, value: object) -> str:
    if isinstance(value, list | tuple):
        return f"a list of {len(value)} sequences"
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a tensor or a list of tensors.")
    if value.is_nested:
        return f"a {value.layout} nested tensor of {value.size(0)} sequences on {value.device}"
    return f"a tensor of shape {tuple(value.shape)} on {value.device}"


def _nested(rollout_logits: Any, logits: Any) -> Tensor:
    pair = rollout_logits, logits
    if any(each.dim() != 3 or not isinstance(each.size(2), int) for each in pair):
        raise ValueError("Nested logits must be [sequences, tokens, words], ragged in the tokens.")
    if logits.layout != torch.jagged or any(each.lengths() is not None for each in pair):
        parts = exact_kl(list(rollout_logits.unbind()), list(logits.unbind()))
        return torch.nested.nested_tensor(parts, layout=logits.layout)
    kl, offsets = exact_kl(rollout_logits.values(), logits.values()), logits.offsets()
    differ = (rollout_logits.offsets() != offsets).any()
    if differ.is_cpu and differ:
        raise ValueError(f"The sequence lengths of rollout_logits and logits differ. {_SAME}")
    # Raising would wait for a device, so there the result is NaN, which rejects every token.
    return torch.nested.nested_tensor_from_jagged(kl.masked_fill_(differ, math.nan), offsets)


def _dense(rollout_logits: Tensor, logits: Tensor) -> Tensor:
    if not logits.ndim or not logits.shape[-1]:
        raise ValueError(
            f"logits has shape {tuple(logits.shape)}. Its last dimension must be the vocabulary."
        )
    kl = logits.new_empty(logits.shape[:-1], dtype=precision(rollout_logits, logits))
    _fill(kl, rollout_logits, logits, _CPU_CHUNK if logits.is_cpu else _DEVICE_CHUNK)
    return kl


def _fill(kl: Tensor, rollout_logits: Tensor, logits: Tensor, limit: int) -> None:
    """Split along the leading dimensions. Flattening them would copy all of `logits[:, :-1]`."""
    if logits.numel() <= limit or logits.ndim == 1:
        kl.copy_(_divergence(rollout_logits, logits))
        return
    step = limit // logits[0].numel()
    parts = [
        torch.split(each, step) if step else each.unbind() for each in (kl, rollout_logits, logits)
    ]
    for out, rollout_part, part in zip(*parts, strict=True):
        _fill(out, rollout_part, part, limit)


def _divergence(rollout_logits: Tensor, logits: Tensor) -> Tensor:
    # The terms cancel: float32 would err by 1e-6, which is the size of a well-matched sampler's KL.
    dtype = widest_float(logits.device)
    logp = rollout_logits.log_softmax(-1, dtype=dtype)
    terms = logits.log_softmax(-1, dtype=dtype).neg_().add_(logp)
    p = logp.exp_()
    return terms.masked_fill_(p == 0, 0.0).mul_(p).sum(-1).clamp_(min=0)
