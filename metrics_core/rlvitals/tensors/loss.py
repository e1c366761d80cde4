"""Reduce a per-token loss to a total and a weight, which add across micro-batches and ranks."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from rlvitals.dtensors import whole_tensor
from rlvitals.tensors.engine.grid import Grid
from rlvitals.tensors.engine.groups import Groups, group_index
from rlvitals.tensors.engine.layouts import Offsets, Tokens, Unpacked, on_one_device, unpack
from rlvitals.tensors.engine.operators import precision
from rlvitals.tensors.engine.shards import ShardGroup

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_MODES = ("token_mean", "seq_mean", "prompt_mean", "constant")
_DENOMINATORS = ("kept", "original")


@dataclass(frozen=True, eq=False)
class Loss:
    """The loss of one or more micro-batches. `a + b` and `sum` merge.

    Attributes:
        total: 0-d and differentiable, in float32 unless the loss was float64.
        weight: 0-d int64: the tokens, sequences or groups that the mean is over. With `shards=`,
            this and `total` are one rank's part, and add up over the ranks to those of the whole.
    """

    total: Tensor
    weight: Tensor
    _aggregation: str = field(repr=False)
    _weight_of_all_shards: Tensor | None = field(default=None, repr=False)

    @property
    def mean(self) -> Tensor:
        """`total / weight`. With nothing left it is 0, with zero gradients.

        With `shards=` it divides by the weight of all shards, so the ranks' means add up too.
        """
        weight = self.weight if self._weight_of_all_shards is None else self._weight_of_all_shards
        return self.total / weight.clamp(min=1)

    def __add__(self, other: Loss) -> Loss:
        if not isinstance(other, Loss):
            return NotImplemented
        if other._aggregation != self._aggregation:
            raise ValueError(
                f"One loss has {self._aggregation} and the other {other._aggregation}, so their "
                "weights count different things. Aggregate both alike, or add their means."
            )
        own, others = self._weight_of_all_shards, other._weight_of_all_shards
        of_all_shards = None
        if own is not None or others is not None:
            of_all_shards = self.weight if own is None else own
            of_all_shards = of_all_shards + (other.weight if others is None else others)
        total, weight = self.total + other.total, self.weight + other.weight
        return Loss(total, weight, self._aggregation, of_all_shards)

    def __radd__(self, other: int) -> Loss:
        """Let the built-in `sum`, which starts from 0, merge a list."""
        return self if isinstance(other, int) and other == 0 else NotImplemented


def aggregate_loss(
    loss: Tokens,
    mask: Tokens,
    mode: str = "token_mean",
    *,
    kept: Tokens | None = None,
    denominator: str = "kept",
    groups: Groups | None = None,
    divisor: float | None = None,
    cu_seqlens: Offsets | None = None,
    shards: ProcessGroup | None = None,
) -> Loss:
    """Aggregate a per-token loss. What lies outside `mask` or `kept` gets a zero gradient.

    Args:
        loss: Padded `[sequences, tokens]`, packed 1-D, a list of 1-D tensors, or jagged.
        mask: Non-zero where a token counts, before rejection.
        mode: What is averaged: `token_mean`, tokens; `seq_mean`, each sequence's token mean;
            `prompt_mean`, each group's token mean; `constant`, each sequence's sum over `divisor`.
            A sequence or a group must be whole in one call, or in the calls of `shards` together.
        kept: Non-zero for what rejection left, per token or per sequence.
        denominator: With `kept`, rejected tokens leave every denominator, and so do sequences and
            groups that have none left. With `original` they stay.
        groups: For `prompt_mean`, an id per sequence. The other modes ignore it.
        divisor: For `constant` only, such as the longest response allowed.
        cu_seqlens: For packed tensors, 0 and then each sequence's end. Without it a 1-D tensor is
            one sequence.
        shards: The process group over which sequences are cut. Each of its ranks must make this
            call, with its shard of the same sequences in the same order. It costs one collective.
    """
    _check_mode(mode, denominator, groups)
    divisor = _checked_divisor(mode, divisor)
    first = unpack("loss", loss)
    grid = Grid(first, unpack("mask", mask), cu_seqlens, skip_padding=False)
    trained = _kept_tokens(grid, kept)
    counted = trained if denominator == "kept" else grid.mask
    _assert_offsets(grid)
    weight, tokens, weight_of_all_shards = _denominators(grid, counted, mode, groups, shards)

    data, dtype = _with_gradient(loss, first), precision(first.data)
    # The loss stays in its own layout, so that its backward pass has nothing to gather or add up.
    # Multiplying by the mask would keep a NaN.
    terms = torch.where(grid.restore(trained), data.reshape(first.data.shape), 0)
    if tokens is not None:
        terms = terms.to(dtype) / grid.to_tokens(tokens.clamp(min=1))
    total = terms.sum(dtype=dtype)
    aggregation = f"mode {mode} with denominator {denominator}"
    total = total if divisor is None else total / divisor
    return Loss(total, weight, aggregation, weight_of_all_shards)


def loss_weight(
    mask: Tokens,
    mode: str = "token_mean",
    *,
    kept: Tokens | None = None,
    denominator: str = "kept",
    groups: Groups | None = None,
    cu_seqlens: Offsets | None = None,
    shards: ProcessGroup | None = None,
) -> Tensor:
    """Return the `.weight` that `aggregate_loss` will give for these arguments, as 0-d int64.

    Add it up over a step's micro-batches and ranks before the first backward pass. Then each
    micro-batch can call `(part.total / step_weight.clamp(min=1)).backward()`. With `shards`,
    the ranks to add over include that group's.
    """
    _check_mode(mode, denominator, groups)
    first = unpack("mask", mask)
    grid = Grid(first, first, cu_seqlens, skip_padding=False)
    trained = _kept_tokens(grid, kept)
    counted = trained if denominator == "kept" else grid.mask
    _assert_offsets(grid)
    return _denominators(grid, counted, mode, groups, shards).weight


def _kept_tokens(grid: Grid, kept: Tokens | None) -> Tensor:
    """The tokens in the numerator. It is a copy, because the backward pass will read it."""
    if kept is None:
        return grid.mask.clone()
    flags = unpack("kept", kept)
    return grid.mask & grid.spread(flags._replace(data=flags.data.bool()))


class _Denominators(NamedTuple):
    """The `weight`, and the number of `tokens` to divide each sequence's sum by, if any."""

    weight: Tensor
    tokens: Tensor | None
    weight_of_all_shards: Tensor | None = None


def _denominators(
    grid: Grid, counted: Tensor, mode: str, groups: Groups | None, shards: ProcessGroup | None
) -> _Denominators:
    shard_group = None if shards is None else ShardGroup(shards)
    if mode == "token_mean":
        weight = counted.sum()
        return _Denominators(weight, None, shard_group.add_up(weight) if shard_group else None)
    tokens = grid.sequence_sums(counted.sum(1))
    if shard_group:
        tokens = shard_group.add_up(tokens)
    divisors: Tensor | None
    if mode == "prompt_mean" and groups is not None:
        index = group_index(groups, grid.sequences, grid.device)
        by_group = torch.zeros_like(tokens).index_add_(0, index, tokens)
        weight, divisors = (by_group > 0).sum(), by_group[index]
    else:
        weight, divisors = (tokens > 0).sum(), tokens if mode == "seq_mean" else None
    if shard_group:
        return _Denominators(weight * int(shard_group.counts_sequences), divisors, weight)
    return _Denominators(weight, divisors)


def _assert_offsets(grid: Grid) -> None:
    """Have the device check the offsets that `Grid` could not check without waiting for it.

    Statistics check theirs when they are read. A loss is never read, and would silently leave out
    the tokens that its offsets miss.
    """
    if not grid.unchecked_offsets:
        return
    first, *others = grid.unchecked_offsets
    conditions = [first[:1] == 0, first[-1:] == grid.tokens, first[1:] >= first[:-1]]
    torch._assert_async(
        torch.cat(conditions + [first == other for other in others]).all(),
        "rlvitals: cu_seqlens must rise from 0 to the number of tokens, and ragged arguments "
        "must have the same sequence lengths. Pass cumulative lengths, with a leading 0.",
    )


def _with_gradient(loss: Any, first: Unpacked) -> Tensor:
    """The numbers of `first.data`, but still in their graph."""
    if isinstance(loss, Tensor):
        if not loss.is_nested:
            return whole_tensor("loss", loss)
        if loss.layout == torch.jagged and loss.is_contiguous():
            return loss.values()
        loss = loss.unbind()
    if isinstance(loss, list | tuple) and any(isinstance(each, Tensor) for each in loss):
        return torch.cat([each.reshape(-1) for each in on_one_device(first.name, loss)])
    return first.data


def _check_mode(mode: str, denominator: str, groups: Groups | None) -> None:
    if mode not in _MODES:
        raise ValueError(f"mode is {mode!r:.80}. Choose one of {', '.join(_MODES)}.")
    if denominator not in _DENOMINATORS:
        raise ValueError(f"denominator is {denominator!r:.80}. Choose kept or original.")
    if mode == "prompt_mean" and groups is None:
        raise ValueError("prompt_mean needs groups. Give each sequence its prompt's id.")


def _checked_divisor(mode: str, divisor: object) -> float | None:
    if mode != "constant":
        if divisor is not None:
            raise ValueError(f"{mode} takes no divisor. Leave it out, or use the mode constant.")
        return None
    if not isinstance(divisor, float | Real) or not 0 < float(divisor) < math.inf:
        raise ValueError(
            f"divisor is {divisor!r:.80}. The mode constant needs a positive, finite number, such "
            "as the longest response allowed."
        )
    return float(divisor)
