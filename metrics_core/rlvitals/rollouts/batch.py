"""`Rollouts`, and its arrays once they are on the host."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlvitals import wire
from rlvitals.catalog import LENGTH_LABEL
from rlvitals.devices.results import start_copy
from rlvitals.readings import Readings
from rlvitals.rollouts.copies import ArrayCopy, ColumnCopy, copy_sequences
from rlvitals.rollouts.layout import BatchLayout
from rlvitals.rollouts.packing import MAX_NAMED_VALUES
from rlvitals.rollouts.repetition import ends_in_loop
from rlvitals.rollouts.response import TOTAL_REWARD, Response, token_k3
from rlvitals.stats import HostMeasurement, Stats, is_per_sequence
from rlvitals.summary import Summary

_TOKENS_PER_SEARCH = 2**18


class Rollouts:
    """A batch of whole responses, to log with a `Reporter` or to `diagnose`.

    It copies its arguments, so they may change afterwards, and it does not wait for a CUDA GPU.

    Args:
        logp: The trainer's log-probs of the sampled tokens, from before it trained on them: padded
            `[sequences, tokens]`, packed 1-D, a list of sequences, or jagged. Tensors, NumPy
            arrays and lists all serve.
        rollout_logp: The sampler's, in the same layout, or None.
        mask: Non-zero where a token counts, from before rejection. The tokens between two counted
            ones are the environment's turns.
        entropy: The entropy at each token, of the same policy as `logp`.
        tokens: The token ids. They leave the process only if the reporter has `text=True`.
        kept: Non-zero for what rejection left, per token or per sequence.
        lag: The trainer's policy version less the sampler's, per token or per sequence.
        rewards: A number per sequence, or a dict of such columns. The column `reward` ranks the
            responses, and without it their sum does.
        groups: Each sequence's prompt, or any id of it. Only a new numbering is sent.
        ids: Your own id for each sample. These are sent, also without `text=True`.
        labels: Slices, as in `Stats.label`.
        prompts: For each sequence: text, chat messages or token ids. They are private as `tokens`.
        cu_seqlens: For packed tensors, 0 and then each sequence's end.
    """

    def __init__(
        self,
        logp: Any,
        rollout_logp: Any,
        mask: Any,
        *,
        entropy: Any = None,
        tokens: Any = None,
        kept: Any = None,
        lag: Any = None,
        rewards: Any = None,
        groups: Any = None,
        ids: Any = None,
        labels: Mapping[str, Any] | None = None,
        prompts: Any = None,
        cu_seqlens: Any = None,
    ) -> None:
        first = copy_sequences("logp", logp, "float32")
        self._layout = layout = BatchLayout(first, cu_seqlens)
        self._per_token = {"logp": first.data, "mask": layout.per_token("mask", mask, "bool")}
        for name, value, dtype in (
            ("rollout_logp", rollout_logp, "float32"),
            ("entropy", entropy, "float32"),
            ("tokens", tokens, "int32"),
        ):
            if value is not None:
                self._per_token[name] = layout.per_token(name, value, dtype)
        self._per_sequence: dict[str, ArrayCopy] = {}
        for name, value, dtype in (("kept", kept, "bool"), ("lag", lag, "float32")):
            if value is not None:
                copy, is_per_token = layout.per_token_or_sequence(name, value, dtype)
                (self._per_token if is_per_token else self._per_sequence)[name] = copy

        if rewards is None or isinstance(rewards, Mapping):
            self._rewards = {
                name: layout.per_sequence(f"rewards[{name!r}]", column)
                for name, column in _named("rewards", rewards).items()
            }
        else:
            self._rewards = {TOTAL_REWARD: layout.per_sequence("rewards", rewards)}
        self._labels = {
            name: ColumnCopy(f"labels[{name!r}]", column, layout.sequences)
            for name, column in _named("labels", labels, reserved=("rank", LENGTH_LABEL)).items()
        }
        self._columns = {
            name: ColumnCopy(name, column, layout.sequences)
            for name, column in (("groups", groups), ("ids", ids), ("prompts", prompts))
            if column is not None
        }
        self._loops: NDArray[np.bool_] | None = None

        copies = layout.copies()
        for arrays in self._per_token, self._per_sequence, self._rewards:
            copies += arrays.values()
        for column in (*self._labels.values(), *self._columns.values()):
            copies += column.copies
        start_copy([result for each in copies for result in each.results])

    def __len__(self) -> int:
        return self._layout.sequences

    def __repr__(self) -> str:
        return f"<Rollouts: {len(self)} sequences with {', '.join(self._per_token)}>"

    def responses(self) -> list[Response]:
        """Each response that has a counted token, as NumPy arrays. This waits for the device."""
        batch = HostBatch(self)
        numbers: dict[str, int] = {}
        responses = [batch.response(row) for row in batch.rows]
        for response in responses:
            if (key := batch.groups[response.index]) is not None:
                response.group = numbers.setdefault(key, len(numbers))
        return responses


def _named(what: str, columns: Any, reserved: tuple[str, ...] = ()) -> Mapping[str, Any]:
    if columns is None:
        return {}
    if not isinstance(columns, Mapping):
        raise TypeError(f'Give {what} by name, as in {what}={{"task": ["math", "code"]}}.')
    if len(columns) > MAX_NAMED_VALUES:
        raise ValueError(f"{what} has {len(columns)} names. Give at most {MAX_NAMED_VALUES}.")
    for name in columns:
        if (
            not name
            or not isinstance(name, str)
            or wire.safe_label(name) != name
            or name in reserved
        ):
            others = f", other than {' and '.join(reserved)}" if reserved else ""
            raise ValueError(
                f"{name!r:.80} can't name one of the {what}. "
                f"Use a string of 1 to {wire.MAX_NAME_LENGTH} characters{others}."
            )
    return columns


def nbytes(rollouts: Rollouts) -> int:
    """The memory that `rollouts` keeps alive, roughly."""
    arrays = sum([each.nbytes for each in rollouts._per_token.values()])
    return arrays + sum([each.nbytes for each in rollouts._columns.values()])


class CountedTokens:
    """What follows from a batch's mask, on the host. Making one waits for the device.

    Attributes:
        counts: Each sequence's number of counted tokens.
        rows: The sequences that have any.
    """

    def __init__(self, rollouts: Rollouts) -> None:
        self._rollouts = rollouts
        self._offsets = rollouts._layout.offsets()
        self._mask = self._flat("mask")
        self._tokens = self._flat("tokens") if has_tokens(rollouts) else np.zeros(0, np.int32)
        self.counts = self._sums(self._mask, np.int64)
        self.rows: list[int] = np.flatnonzero(self.counts).tolist()
        self.labels = {
            name: [wire.safe_label(value) for value in column.read()]
            for name, column in rollouts._labels.items()
        }

    def loops(self) -> NDArray[np.bool_] | None:
        find_loops([self])
        return self._rollouts._loops

    def repetition_stats(self) -> Stats | None:
        """`repetition_fraction` over every response, if there are tokens."""
        found = self.loops()
        if found is None or not self.rows:
            return None
        loops, by = found.tolist(), {}
        for label, values in self.labels.items():
            parts: dict[str, list[bool]] = {}
            for row in self.rows:
                parts.setdefault(values[row], []).append(loops[row])
            by[label] = {value: _fraction(flags) for value, flags in parts.items()}
        fraction = _fraction([loops[row] for row in self.rows], by)
        return Stats(HostMeasurement(Readings({"repetition_fraction": fraction}), nbytes=0))

    def _flat(self, name: str) -> NDArray[Any]:
        return self._rollouts._per_token[name].read().reshape(-1)

    def _sums(self, values: NDArray[Any], dtype: Any) -> NDArray[Any]:
        """Add up a value per token for each sequence."""
        sums = np.zeros(len(self._rollouts), dtype)
        filled = self._offsets[:-1] < self._offsets[1:]  # `reduceat` can't take an empty range.
        sums[filled] = np.add.reduceat(values, self._offsets[:-1][filled], dtype=dtype)
        return sums


def has_tokens(rollouts: Rollouts) -> bool:
    return "tokens" in rollouts._per_token


def find_loops(batches: Sequence[CountedTokens]) -> None:
    """Search small batches together, which costs little more than one. Each keeps its result."""
    left = [b for b in batches if b._rollouts._loops is None and has_tokens(b._rollouts)]
    joined: list[CountedTokens] = []
    size = 0
    for batch in left:
        joined.append(batch)
        size += len(batch._mask)
        if size < _TOKENS_PER_SEARCH and batch is not left[-1]:
            continue
        tokens = np.concatenate([each._tokens[each._mask] for each in joined])
        loops = ends_in_loop(tokens, np.concatenate([each.counts for each in joined]))
        for each in joined:
            each._rollouts._loops, loops = loops[: len(each.counts)], loops[len(each.counts) :]
        joined, size = [], 0


def _fraction(flags: list[bool], by: dict[str, dict[str, Summary]] | None = None) -> Summary:
    count, total = len(flags), float(sum(flags))
    m2 = total * (count - total) / count
    return Summary(count, total, m2, float(min(flags)), float(max(flags)), by=by or None)


class HostBatch(CountedTokens):
    """A whole batch on the host. Making one waits for the device.

    Attributes:
        rewards: Each sequence's finite rewards, by name.
        groups: A key for each sequence's group, or None. It may hold the prompt itself.
    """

    def __init__(self, rollouts: Rollouts) -> None:
        super().__init__(rollouts)
        self._arrays = {name: self._flat(name) for name in rollouts._per_token}
        self._per_sequence = {
            name: np.broadcast_to(copy.read().reshape(-1), len(rollouts))
            for name, copy in rollouts._per_sequence.items()
        }
        self.rewards: list[dict[str, float]] = [{} for _ in range(len(rollouts))]
        for name, column in rollouts._rewards.items():
            for rewards, value in zip(self.rewards, column.read().ravel().tolist(), strict=True):
                if math.isfinite(value):
                    rewards[name] = value
        groups, self._ids, self._prompts = (
            rollouts._columns[name].read() if name in rollouts._columns else [None] * len(rollouts)
            for name in ("groups", "ids", "prompts")
        )
        self.groups = [None if each is None else repr(each) for each in groups]

    def k3(self) -> list[float | None]:
        """Each sequence's `Response.k3`."""
        if "rollout_logp" not in self._arrays:
            return [None] * len(self.counts)
        values, valid = token_k3(self._arrays["logp"], self._arrays["rollout_logp"], self._mask)
        totals, counts = self._sums(values, np.float64), self._sums(valid, np.int64)
        return [t / n if n else None for t, n in zip(totals.tolist(), counts.tolist(), strict=True)]

    def prompt_ids(self, row: int) -> list[int] | None:
        prompt = self._prompts[row]
        if isinstance(prompt, int):
            return [prompt]
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], int | np.integer):
            with suppress(TypeError, ValueError, OverflowError):  # Then it is shown as text.
                return list(map(int, prompt))
        return None

    def response(self, row: int) -> Response:
        """One of `rows`, without its group's number. It keeps none of the batch alive."""
        begin, end = self._offsets[row : row + 2]
        counted = np.flatnonzero(self._mask[begin:end])
        span = slice(begin + counted[0], begin + counted[-1] + 1)
        fields: dict[str, Any] = {name: data[span].copy() for name, data in self._arrays.items()}
        for name, values in self._per_sequence.items():
            fields[name] = np.full(span.stop - span.start, values[row])
        prompt_ids = self.prompt_ids(row)
        if (loops := self.loops()) is not None:
            tokens = fields["tokens"]
            fields["loops"] = bool(loops[row])
            fields["repeated"] = np.ones(len(tokens), bool)
            fields["repeated"][np.unique(tokens, return_index=True)[1]] = False
            # A row may begin with its prompt, outside the mask.
            earlier = {*self._arrays["tokens"][begin : span.start].tolist(), *(prompt_ids or ())}
            if earlier:
                fields["in_prompt"] = np.array([each in earlier for each in tokens.tolist()])
        return Response(
            index=row,
            rewards=self.rewards[row],
            id=wire.safe_label(self._ids[row]) or None,
            labels={name: values[row] for name, values in self.labels.items() if values[row]},
            prompt=None if prompt_ids else _prompt_text(self._prompts[row]),
            **fields,
        )


def _is_chat(prompt: Any) -> bool:
    return is_per_sequence(prompt) and any(isinstance(each, Mapping) for each in prompt)


def _prompt_text(prompt: Any) -> str | None:
    if _is_chat(prompt):
        return "\n\n".join(map(_message_text, prompt))
    return str(prompt) if prompt else None


def _message_text(message: Any) -> str:
    if not isinstance(message, Mapping):
        return str(message)
    return f"{message.get('role')}: {message.get('content') or ''}"
