"""Reading per-token log-probs from a trainer's dump, as `.npz` or JSON Lines."""

import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rlvitals import wire
from rlvitals.errors import SetupError
from rlvitals.rollouts import Response, Rollouts
from rlvitals.stats import is_per_sequence
from rlvitals_service.importers import json_text
from rlvitals_service.importers.input_file import InputFile, error_at

# The arguments of `Rollouts` that a diagnosis uses, and their names in dumps. The first name that
# is present wins, so the log-probs from before the update come ahead of the current ones.
_NAMES = {
    "logp": (
        "old_logp",
        "old_log_probs",
        "old_per_token_logps",
        "prev_logprobs",
        "logp",
        "trainer_logprobs",
        "log_probs",
    ),
    "rollout_logp": (
        "rollout_logp",
        "rollout_log_probs",
        "sampling_per_token_logps",
        "generation_logprobs",
        "inference_logprobs",
    ),
    "mask": (
        "mask",
        "response_mask",
        "completion_mask",
        "token_loss_mask",
        "loss_mask",
        "loss_masks",
    ),
    "entropy": ("entropy", "entropies", "entropys"),
    "tokens": ("tokens", "token_ids", "response_ids", "completion_ids", "responses"),
    "lag": ("lag",),
    "prompts": ("prompts", "prompt_ids"),
    "cu_seqlens": ("cu_seqlens",),
}
_TOOL_MASK = "tool_mask"  # TRL keeps the environment's turns apart from its `completion_mask`.
_LABELS = ("sampler", "version", "rank", "env_name", "data_source")
_LABEL_PREFIX = "labels/"
_USED = {_TOOL_MASK, *_LABELS, *(name for names in _NAMES.values() for name in names)}
_ESSENTIAL = {_TOOL_MASK, "cu_seqlens", *_NAMES["logp"], *_NAMES["rollout_logp"], *_NAMES["mask"]}

_ZIP_MAGIC = b"PK"
_OTHER_MAGIC = (b"\x80", b"\x93NUMPY", b"PAR1")  # A pickle, one array, and Parquet.
_HOW_TO_SAVE = (
    "Save the batch with numpy.savez(path, logp=..., rollout_logp=..., mask=...), or as JSON Lines "
    "with those keys and a response on each line."
)


@dataclass
class RolloutDump:
    """The responses of some files. `notes` says, once each, what was assumed or left out."""

    responses: list[Response] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def read(self, path: Path, encoding: str | None = None) -> None:
        """Add a file's responses. Every fault in it is a `SetupError`."""
        before = len(self.responses)
        try:
            with path.open("rb") as file:
                start = file.read(8)
            if start.startswith(_OTHER_MAGIC):
                raise _not_a_dump(path)
            if start.startswith(_ZIP_MAGIC):
                self._add(str(path), self._arrays(path))
            else:
                for where, row in _rows(InputFile(path, encoding)):
                    if not isinstance(row, dict):
                        raise error_at(where, f"it is not a JSON object. {_HOW_TO_SAVE}")
                    self._add(where, self._as_batch(where, row))
        except OSError as error:
            raise SetupError(f"Can't read {path}: {error.strerror or error}.") from None
        added = self.responses[before:]
        if not added:
            raise SetupError(
                f"{path} has no counted token. The mask must be 1 on the sampled tokens."
            )
        if not any(each.logp[each.mask].any() for each in added):
            raise SetupError(
                f"{path}: the trainer's log-probs are all 0, so they were never computed. NeMo-RL "
                "skips them with `force_on_policy_ratio`. Dump a step in which they are computed."
            )

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _arrays(self, path: Path) -> dict[str, Any]:
        """Every array by name. One that is not used, or would need unpickling, is None."""
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                if not all(name.endswith(".npy") for name in archive.zip.namelist()):
                    raise _not_a_dump(path)
                return {name: self._array(path, archive, name) for name in archive.files}
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
            raise SetupError(f"{path} is a damaged .npz file ({error}). Copy it again.") from None

    def _array(self, path: Path, archive: Any, name: str) -> Any:
        if name not in _USED and not name.startswith(_LABEL_PREFIX):
            return None
        try:
            return archive[name]
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
        problem = f"`{name}` holds Python objects, which are never unpickled"
        if name in _ESSENTIAL:
            raise SetupError(
                f"{path}: {problem}. Pad the responses to one length and save arrays of numbers, "
                "or write JSON Lines with a response on each line."
            )
        self._note(f"{problem}, so it was left out.")
        return None

    def _as_batch(self, where: str, row: dict[str, Any]) -> dict[str, Any]:
        """A line holds one response, or a batch. Each of NeMo-RL's is a batch of one."""
        if isinstance(labels := row.get("labels"), dict):
            row |= {_LABEL_PREFIX + name: value for name, value in labels.items()}
        if (name := _name_of("logp", row)) is None:
            raise _missing(where, "logp", "the trainer's log-probs", row)
        logp = row[name]
        if not isinstance(logp, list):
            raise error_at(where, f"`{name}` is not a list. Give a log-prob for each token.")
        is_packed = _name_of("cu_seqlens", row) is not None
        if not is_packed and not (logp and all(isinstance(each, list) for each in logp)):
            row = {key: None if value is None else [value] for key, value in row.items()}
        if _name_of("mask", row) is None and not is_packed:
            self._note("Without a `mask`, every token was counted, also any prompt or padding.")
            row["mask"] = [[1] * len(each) for each in row[name]]
        return row

    def _add(self, where: str, batch: Mapping[str, Any]) -> None:
        names = {argument: name for argument in _NAMES if (name := _name_of(argument, batch))}
        if "logp" not in names:
            raise _missing(where, "logp", "the trainer's log-probs", batch)
        if not names.keys() & {"rollout_logp", "entropy"}:
            raise _missing(where, "rollout_logp", "the sampler's log-probs", batch)
        if "mask" not in names:
            raise _missing(where, "mask", "a mask of the sampled tokens", batch)
        if "tokens" in names and _is_text(batch[names["tokens"]]):
            self._note(f"`{names.pop('tokens')}` holds text and not token ids, so it was left out.")
        given = {"rollout_logp": None} | {argument: batch[name] for argument, name in names.items()}
        try:
            if batch.get(_TOOL_MASK) is not None:
                given["mask"] = _without_tool_turns(given["mask"], batch[_TOOL_MASK])
            rollouts = Rollouts(**given)
            responses = rollouts.responses()
            labels = _labels(batch, len(rollouts))
        except (TypeError, ValueError, OverflowError) as error:
            renamed = [f"{key} is `{name}`" for key, name in names.items() if key != name]
            legend = f" In this file, {', '.join(renamed)}." if renamed else ""
            raise error_at(where, f"{error}{legend}") from None
        for response in responses:
            response.labels = {name: values[response.index] for name, values in labels.items()}
        self.responses += responses


def _rows(file: InputFile) -> Iterator[tuple[str, Any]]:
    """JSON Lines are streamed, because a step's dump can be gigabytes."""
    lines = ((number, line.strip()) for number, line in file.numbered_lines())
    is_streamed = next((line.endswith("}") for _, line in lines if line[:1] in ("{", "[")), False)
    if (start := json_text.first_line(file)) is None:
        raise _not_a_dump(file.path)
    document = None if is_streamed else json_text.read_document(file, start)
    if document is None:
        yield from json_text.read_lines(file, start)
    elif isinstance(document, list):
        yield from ((f"{file.path}, item {n}", row) for n, row in enumerate(document, 1))
    else:
        yield str(file.path), document


def _name_of(argument: str, batch: Mapping[str, Any]) -> str | None:
    return next((name for name in _NAMES[argument] if batch.get(name) is not None), None)


def _is_text(values: Any) -> bool:
    while is_per_sequence(values) and len(values):
        values = values[0]
    return isinstance(values, str | bytes)


def _without_tool_turns(mask: Any, tool_mask: Any) -> list[Any]:
    try:
        return [np.logical_and(a, b) for a, b in zip(mask, tool_mask, strict=True)]
    except (TypeError, ValueError):
        raise ValueError(f"{_TOOL_MASK} differs from mask in shape. Give both the same.") from None


def _labels(batch: Mapping[str, Any], sequences: int) -> dict[str, list[str]]:
    labels = {}
    for name, column in batch.items():
        if column is None or not (name in _LABELS or name.startswith(_LABEL_PREFIX)):
            continue
        values = column.tolist() if isinstance(column, np.ndarray) else column
        values = values if isinstance(values, list) else [values] * sequences
        if len(values) != sequences:
            raise ValueError(
                f"{name} has {len(values)} values but there are {sequences} sequences. Give one "
                "for each sequence."
            )
        labels[name.removeprefix(_LABEL_PREFIX)] = [wire.safe_label(each) for each in values]
    return labels


def _missing(where: str, argument: str, meaning: str, found: Collection[str]) -> SetupError:
    others = ", ".join(name for name in _NAMES[argument] if name != argument)
    return error_at(
        where,
        f"it lacks {meaning}. Save that as `{argument}`, or as one of {others}. "
        f"It has: {', '.join(map(repr, found)) or 'nothing':.300}.",
    )


def _not_a_dump(path: Path) -> SetupError:
    return SetupError(
        f"{path} is neither .npz nor JSON Lines. Pickles, such as those of torch.save, are never "
        f"loaded. {_HOW_TO_SAVE}"
    )
