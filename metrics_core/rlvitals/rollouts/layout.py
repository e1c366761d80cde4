"""Where a batch's sequences lie among its tokens, and whether each argument agrees."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlvitals.rollouts.copies import ArrayCopy, SequencesCopy, copy_sequences


class BatchLayout:
    """The layout of `logp`. Shapes are checked at once, and offsets on a device when they are read.

    Attributes:
        sequences: How many there are, counting those without tokens.
    """

    def __init__(self, logp: SequencesCopy, cu_seqlens: Any) -> None:
        shape = logp.data.shape
        self._logp, self._tokens = logp, math.prod(shape)
        if len(shape) not in (1, 2):
            raise ValueError(
                f"logp has shape {shape}. Pass the log-prob of each sampled token, as "
                "[sequences, tokens], or as [tokens] with cu_seqlens for several sequences."
            )
        self._is_flat = len(shape) == 1 or shape[0] == 1
        if cu_seqlens is not None:
            self._offsets = self._copy_cu_seqlens(cu_seqlens)
        else:
            rows = shape[0] if len(shape) == 2 else 1
            self._offsets = logp.offsets or ArrayCopy(np.arange(rows + 1) * shape[-1])
        self.sequences = self._offsets.shape[0] - 1
        self._unchecked: list[SequencesCopy] = []
        if self._offsets.is_on_host:
            self.offsets()

    def copies(self) -> list[ArrayCopy]:
        """All that `offsets` reads."""
        return [self._offsets, *[each.offsets for each in self._unchecked if each.offsets]]

    def offsets(self) -> NDArray[np.int64]:
        """0, and then the end of each sequence. This may wait for a device."""
        offsets = self._offsets.read()
        if offsets[0] != 0 or offsets[-1] != self._tokens or (offsets[1:] < offsets[:-1]).any():
            raise ValueError(
                f"cu_seqlens must rise from 0 to the number of tokens, {self._tokens}, but is "
                f"{offsets[:8].tolist()}. Pass cumulative lengths, with a leading 0."
            )
        for each in self._unchecked:
            self._check_lengths(each)
        return offsets

    def per_token(self, name: str, value: Any, dtype: str) -> ArrayCopy:
        copy = copy_sequences(name, value, dtype)
        if not self._fits_tokens(copy):
            raise self._shape_error(
                copy, "If it includes the prompt, slice it to the response tokens."
            )
        return self._checked(copy)

    def per_sequence(self, name: str, value: Any) -> ArrayCopy:
        copy = copy_sequences(name, value, "float64")
        if not self._fits_sequences(copy):
            raise ValueError(
                f"{name} has {copy.describe()} but there are {self.sequences} sequences. Give one "
                "number for each sequence. If you have one for each token, sum them."
            )
        return copy.data

    def per_token_or_sequence(self, name: str, value: Any, dtype: str) -> tuple[ArrayCopy, bool]:
        """The copy, and whether it has a value per token. One value may also stand for all."""
        copy = copy_sequences(name, value, dtype)
        if not copy.data.shape:
            return copy.data, False
        # Beside a ragged `logp`, values per token would be ragged too.
        is_dense_beside_ragged = self._logp.offsets and not copy.offsets
        if self._fits_sequences(copy) and (is_dense_beside_ragged or not self._fits_tokens(copy)):
            return copy.data, False
        if not self._fits_tokens(copy):
            raise self._shape_error(
                copy, f"Or give one value for each of {self.sequences} sequences."
            )
        return self._checked(copy), True

    def _copy_cu_seqlens(self, cu_seqlens: Any) -> ArrayCopy:
        if self._logp.offsets or not self._is_flat:
            raise ValueError(
                f"cu_seqlens is for packed 1-D tensors, but logp has {self._logp.describe()}. "
                "Leave cu_seqlens out."
            )
        copy = copy_sequences("cu_seqlens", cu_seqlens, "int64")
        if copy.offsets or len(copy.data.shape) != 1 or not copy.data.shape[0]:
            raise ValueError(
                f"cu_seqlens has {copy.describe()}. Pass 1-D integers: 0, then the end of each "
                "sequence."
            )
        return copy.data

    def _fits_tokens(self, copy: SequencesCopy) -> bool:
        shape = copy.data.shape
        if math.prod(shape) != self._tokens:
            return False
        if copy.offsets:
            return copy.offsets.shape == self._offsets.shape
        if self._is_flat and shape in ((self._tokens,), (1, self._tokens)):
            return True
        return len(shape) == 2 and shape[0] == self.sequences

    def _fits_sequences(self, copy: SequencesCopy) -> bool:
        is_one_each = not copy.offsets or copy.offsets.shape == self._offsets.shape
        return is_one_each and copy.data.shape in ((self.sequences,), (self.sequences, 1))

    def _checked(self, copy: SequencesCopy) -> ArrayCopy:
        """Compare its sequences' lengths with those of `logp`: now, if that costs no wait."""
        shape = copy.data.shape
        if not copy.offsets and len(shape) == 2 and shape != self._logp.data.shape and shape[0] > 1:
            copy = copy._replace(offsets=ArrayCopy(np.arange(shape[0] + 1) * shape[1]))
        if copy.offsets and copy.offsets.is_on_host and self._offsets.is_on_host:
            self._check_lengths(copy)
        elif copy.offsets:
            self._unchecked.append(copy)
        return copy.data

    def _check_lengths(self, copy: SequencesCopy) -> None:
        if copy.offsets and not np.array_equal(copy.offsets.read(), self._offsets.read()):
            raise ValueError(
                f"The sequence lengths of {copy.name} differ from those of logp. "
                "Pass the same sequences, in the same order, in every argument."
            )

    def _shape_error(self, copy: SequencesCopy, hint: str) -> ValueError:
        return ValueError(
            f"{copy.name} has {copy.describe()} but logp has {self._logp.describe()}. "
            f"Give both the same layout and shape. {hint}"
        )
