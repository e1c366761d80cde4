"""Where each response came from: its sampler, the version of its weights, and its prompt.

Only the agent loop's process knows the server and all of the data set's columns. It notes them in
each output's `extra_fields`, which verl carries to the driver and to the workers.
"""

import math
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

from rlvitals import wire
from rlvitals.catalog import LENGTH_LABEL
from rlvitals.integrations.patching import HookRun, PatchedCall
from rlvitals.integrations.verl.seams import patcher, plugin_warnings
from rlvitals.reporting.identity import setting

ORIGIN_KEY = "rlvitals_origin"
"""Holds `sampler`, `id` and `slices`, as plain values that any process can unpickle."""

VERSION_KEY = "min_global_steps"
"""verl's own number for the oldest weights that sampled a response."""

SEVERAL_SAMPLERS = "several"
_MAX_SLICES = 8
_OWN_LABELS = ("rank", LENGTH_LABEL, "data_source", "sampler", "version", "lag", "update")

_servers: ContextVar[set[str] | None] = ContextVar("rlvitals_servers", default=None)
"""The servers that have answered the current task's rollout."""


class Origins(NamedTuple):
    """A value for each row of a batch, which is None where it is unknown.

    Attributes:
        notes: What the agent loop left under `ORIGIN_KEY`.
        versions: How many steps had trained the oldest weights that sampled the row.
    """

    sources: Sequence[Any]
    notes: Sequence[Mapping[str, Any] | None]
    versions: Sequence[int | None]

    @property
    def ids(self) -> list[str | None] | None:
        return _if_any([note and note["id"] for note in self.notes])

    def renumbered(self, first_version: int | None) -> "Origins":
        """Correct the versions of the one-step-off trainer, which alone gives a `first_version`.

        It numbers weights by the step in which it sends them, which has not trained them yet. Only
        those that the launch began with have their true number.
        """
        if first_version is None:
            return self
        versions = [None if v is None else max(v - 1, first_version) for v in self.versions]
        return self._replace(versions=versions)

    def labels(self, rows: Sequence[int] | None = None) -> dict[str, list[Any]]:
        """The slices of `rows`, or of all rows, by data and by sampler."""
        named = [
            {"data_source": self.sources[row]}
            | ({**note["slices"], "sampler": note["sampler"]} if (note := self.notes[row]) else {})
            for row in (range(len(self.notes)) if rows is None else rows)
        ]
        names = dict.fromkeys(name for each in named for name in each if each[name] is not None)
        return {name: [each.get(name) for each in named] for name in names}

    def mismatch_labels(self) -> dict[str, list[Any]]:
        """These include `version`, which would mislead elsewhere: slow rollouts have older ones."""
        versions = _if_any(list(self.versions))
        return self.labels() | ({"version": versions} if versions else {})

    def lags(self, step: int) -> list[float] | None:
        """The freshest weights for `step` are those that `step - 1` steps have trained."""
        if not _if_any(list(self.versions)):
            return None
        return [math.nan if each is None else step - 1 - each for each in self.versions]


def _if_any(values: list[Any]) -> list[Any] | None:
    return values if any(value is not None for value in values) else None


def slice_columns() -> list[str]:
    """The data set's columns that the user slices by."""
    names = [name for each in (setting("SLICES") or "").split(",") if (name := each.strip())]
    for name in names:
        if name in _OWN_LABELS or wire.safe_label(name) != name:
            raise ValueError(
                f"RLVITALS_SLICES names {name!r:.80}. Give columns of up to {wire.MAX_NAME_LENGTH} "
                f"characters, other than {', '.join(_OWN_LABELS)}, which rlvitals sets itself."
            )
    if len(names) > _MAX_SLICES:
        raise ValueError(f"RLVITALS_SLICES names {len(names)} columns. Give at most {_MAX_SLICES}.")
    return names


def hook_client(module: ModuleType) -> None:
    client = getattr(module, "LLMServerClient", module)
    patcher.hook(client, "_release_server", _note_server, "server_id")


def hook_agent_loop(module: ModuleType) -> None:
    patcher.hook(getattr(module, "AgentLoopBase", module), "__init__", _hook_run)


def _note_server(call: PatchedCall) -> None:
    if (servers := _servers.get()) is not None:
        servers.add(str(call["server_id"]))


def _hook_run(call: PatchedCall) -> None:
    """Each kind of agent loop has a `run` of its own, and users add kinds."""
    patcher.hook(type(call["self"]), "run", _note_origin, activity="labelling rollouts")


def _note_origin(call: PatchedCall) -> HookRun:
    if _servers.get() is not None:  # One loop runs another, and the outer one gives the outputs.
        return
    servers: set[str] = set()
    token = _servers.set(servers)
    try:
        yield
    finally:
        _servers.reset(token)
    sampler = SEVERAL_SAMPLERS if len(servers) > 1 else next(iter(servers), None)
    note: dict[str, Any] = {"sampler": sampler, "id": None, "slices": {}}
    with plugin_warnings.catching("reading a prompt's columns"):
        note |= _describe_prompt(call.kwargs)
    # Every output gets the key, because verl can join only batches that have the same columns.
    for output in call.result if isinstance(call.result, list) else [call.result]:
        output.extra_fields[ORIGIN_KEY] = note


def _describe_prompt(columns: Mapping[str, Any]) -> dict[str, Any]:
    extra = columns.get("extra_info")
    extra = extra if isinstance(extra, Mapping) else {}
    slices = {name: columns.get(name, extra.get(name)) for name in slice_columns()}
    for name in slices.keys() - columns.keys() - extra.keys():
        reason = "a prompt has no such column, nor such a key in extra_info. Check RLVITALS_SLICES."
        plugin_warnings.absent(f"the slice {name!r}", reason)
    index = extra.get("index")
    return {
        "id": _text(columns.get("uid") if index is None else index),
        "slices": {name: _text(value) for name, value in slices.items()},
    }


def _text(value: Any) -> str | None:
    return None if value is None else wire.safe_label(value)
