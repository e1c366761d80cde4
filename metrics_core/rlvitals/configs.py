"""A run's config and tags as they are sent and stored: flat, bounded in size, and without secrets.

The reporter applies this before it spools anything, and the sidecar applies it to every push.
"""

import argparse
import dataclasses
import datetime
import decimal
import enum
import fractions
import heapq
import json
import math
import numbers
import os
import re
import types
import uuid
import zlib
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import count, islice
from typing import Any, NamedTuple

import msgspec

from rlvitals import redaction, wire
from rlvitals.redaction import REDACTED

Scalar = str | int | float | bool | None

MAX_SETTINGS = 4_000
MAX_BYTES = 256 * 2**10
MAX_TEXT_LENGTH = 1_000
MAX_TAGS = 64
CUT_KEY = "(cut)"
"""This key is true in a config that lost settings to a limit."""

_MAX_DEPTH = 12
_MAX_LIST_ITEMS = 500
_MAX_SECTION_ITEMS = 2_000  # So that a vocabulary in one section leaves room for the others.
_MAX_VISITS = 50_000
_MAX_SEARCHED_LENGTH = 4_000  # Well past what is kept, so no secret is cut in two before that.
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_NAMED_BY_STR = (datetime.date, datetime.timedelta, decimal.Decimal, fractions.Fraction, uuid.UUID)

_SETTINGS_CUT = (
    f"the config was cut, from its largest sections first. It may have {MAX_SETTINGS:,} settings "
    f"in {MAX_BYTES // 2**10} KiB, nested {_MAX_DEPTH} deep. Keep data out of it."
)
_TEXT_CUT = f"some values of the config were cut to {MAX_TEXT_LENGTH:,} characters."
_NO_SETTINGS = (
    "ignored a config that has no named settings. Give a dict, a dataclass, a namespace, or an "
    "object with to_dict()."
)
_TAGS_CUT = (
    f"some tags were left out or cut. Give at most {MAX_TAGS}, each a text of up to "
    f"{wire.MAX_NAME_LENGTH} characters."
)


class FlatConfig(msgspec.Struct, omit_defaults=True):
    """The `config` and `tags` of a push. The keys of nested sections are joined with dots."""

    config: dict[str, Scalar] = {}
    tags: list[str] = []

    def __bool__(self) -> bool:
        return bool(self.config or self.tags)


def flatten(config: Any, tags: Any, secrets: Iterable[str] = ()) -> tuple[FlatConfig, list[str]]:
    """Copy a config of any kind and its tags, with a warning for whatever was lost. Never raises.

    Args:
        secrets: Values to leave out, beside those that look like secrets.
    """
    walk = _Walk(secrets)
    flat = FlatConfig({} if config is None else walk.settings(config), walk.tags(tags))
    return flat, sorted(walk.warnings)


def merge(parts: Sequence[FlatConfig]) -> FlatConfig:
    """All their settings and tags. Where two have the same key, the later wins."""
    config = {key: value for part in parts for key, value in part.config.items()}
    return FlatConfig(config, list(dict.fromkeys(tag for part in parts for tag in part.tags)))


class _Node(NamedTuple):
    """A value that waits to be read.

    Attributes:
        crowding: The product of the sizes of the sections above it.
        parents: Those sections, by which a cycle is found.
    """

    crowding: int
    number: int
    key: str
    value: Any
    parents: tuple[Any, ...]


class _Walk:
    """Reads the least crowded settings first, so that a limit costs bulk data before them."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self.warnings: set[str] = set()
        self._secrets = redaction.known_secrets(secrets)
        self._waiting: list[_Node] = []  # A heap.
        self._numbers = count()
        self._visits = 0

    def settings(self, config: Any) -> dict[str, Scalar]:
        try:
            self._queue_section(
                _Node(1, 0, "", config, ()), _top_level_items(config), MAX_SETTINGS + 1
            )
        except Exception:
            self.warnings.add(_NO_SETTINGS)
        found: dict[str, Scalar] = {}
        room = MAX_BYTES
        while self._waiting:
            node = heapq.heappop(self._waiting)
            for value in self._read_safely(node):
                size = len(msgspec.json.encode((node.key, value)))
                if node.key == CUT_KEY or (len(found) < MAX_SETTINGS and size <= room):
                    found[node.key], room = value, room - size * (node.key != CUT_KEY)
                else:
                    self.warnings.add(_SETTINGS_CUT)
                    self._waiting.clear()
        if _SETTINGS_CUT in self.warnings:
            found[CUT_KEY] = True
        return dict(sorted(found.items()))

    def tags(self, tags: Any) -> list[str]:
        try:
            given = [] if tags is None else [tags] if isinstance(tags, str) else tags
            given = sorted(given, key=str) if isinstance(given, Set) else given
            scalars = [_scalar(tag) for tag in islice(given, MAX_TAGS + 1)]
        except Exception:
            self.warnings.add(_TAGS_CUT)
            return []
        texts = [self._clean(wire.label_text(tag)).strip() for tag in scalars if tag is not None]
        if len(scalars) > MAX_TAGS or any(len(text) > wire.MAX_NAME_LENGTH for text in texts):
            self.warnings.add(_TAGS_CUT)
        kept = [_shorten(text, wire.MAX_NAME_LENGTH) for text in texts[:MAX_TAGS] if text]
        return list(dict.fromkeys(kept))

    def _read_safely(self, node: _Node) -> list[Scalar]:
        try:
            return self._read(node)
        except Exception:
            return [_type_name(node.value)]

    def _read(self, node: _Node) -> list[Scalar]:
        """The node's one value, or none if it is a section, whose members are then queued."""
        key, value, parents = node.key, node.value, node.parents
        if any(value is parent for parent in parents):
            return ["<cycle>"]
        if (items := _named_items(value)) is None:
            if (members := self._list_members(value)) is None:
                return [self._finish(key, _scalar(value))]
            if all(map(_is_leaf, members)):
                texts = [self._finish(key, _scalar(member)) for member in members]
                return [self._finish(key, json.dumps(texts, ensure_ascii=False))]
            items = enumerate(members)
        if len(parents) >= _MAX_DEPTH:
            self.warnings.add(_SETTINGS_CUT)
            return []
        return [] if self._queue_section(node, items, _MAX_SECTION_ITEMS) else ["{}"]

    def _queue_section(self, node: _Node, items: Iterable[tuple[Any, Any]], most: int) -> bool:
        """Return whether it has any member."""
        most = max(0, min(most, _MAX_VISITS - self._visits))
        members = list(islice(items, most + 1))
        self._visits += len(members)
        if len(members) > most:
            self.warnings.add(_SETTINGS_CUT)
        named = {str(_scalar(name)): value for name, value in members[:most]}
        # This is how Kubernetes lists environment variables.
        name = named.get("name")
        if isinstance(name, str) and redaction.is_secret_setting(name, named.get("value")):
            named["value"] = REDACTED
        crowding, parents = node.crowding * len(named), (*node.parents, node.value)
        for name, value in named.items():
            key = f"{node.key}.{self._clean(name)}" if node.parents else self._clean(name)
            kept = REDACTED if redaction.is_secret_setting(key, value) else value
            key = _shorten(key, wire.MAX_NAME_LENGTH)
            heapq.heappush(self._waiting, _Node(crowding, next(self._numbers), key, kept, parents))
        return bool(members)

    def _list_members(self, value: Any) -> list[Any] | None:
        if _is_small_array(value):
            value = value.tolist()
        if not _is_list(value):
            return None
        members = list(islice(value, _MAX_LIST_ITEMS + 1))
        self._visits += len(members) // 10
        if len(members) > _MAX_LIST_ITEMS:
            self.warnings.add(_SETTINGS_CUT)
        if isinstance(value, Set):  # Its order changes from one process to the next.
            members.sort(key=lambda member: str(_scalar(member)))
        # A command line has a secret after its flag, and a pair has it after its name.
        for index, name in enumerate(members[:-1]):
            is_name = isinstance(name, str) and (name.startswith("-") or len(members) == 2)
            if is_name and redaction.is_secret_setting(name, members[index + 1]):
                members[index + 1] = REDACTED
        return members[:_MAX_LIST_ITEMS]

    def _finish(self, key: str, value: Scalar) -> Scalar:
        if not isinstance(value, str):
            return value
        is_revision = redaction.is_revision(key, value) and value not in self._secrets
        text = value if is_revision else self._clean(value)
        if len(text) > MAX_TEXT_LENGTH:
            self.warnings.add(_TEXT_CUT)
        return _shorten(text, MAX_TEXT_LENGTH, len(value))

    def _clean(self, text: str) -> str:
        storable = _UNSTORABLE.sub("\ufffd", text[:_MAX_SEARCHED_LENGTH])
        return redaction.redact_known(storable, self._secrets)


def _shorten(text: str, most: int, whole_length: int = 0) -> str:
    """It ends in a checksum, so that most texts which differ only past the cut still differ."""
    if len(text) <= most:
        return text
    ending = f"… [cut {zlib.crc32(text.encode(), whole_length):08x}]"
    return text[: most - len(ending)] + ending


def _top_level_items(config: Any) -> Iterable[tuple[Any, Any]]:
    """Only here is any object or class read by its attributes. Further down it could be a model."""
    if (items := _named_items(config)) is not None:
        return items
    own = vars(config)
    attributes = dict(own) if isinstance(config, type) else {**vars(type(config)), **own}
    return [
        (name, value)
        for name, value in attributes.items()
        if not (name.startswith("_") or hasattr(value, "__get__"))
    ]


def _named_items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The members of a section, or None if `value` is not one. No config library is imported."""
    if value is None or isinstance(value, str | int | float | type | enum.Enum):
        return None
    if isinstance(value, Mapping):
        return ((key, _member(value, key)) for key in value)
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return list(vars(value).items())
    if (names := _field_names(type(value))) is not None:
        return ((name, _attribute(value, name)) for name in names)
    # A table or a dataset has `to_dict` too, and would load all its rows.
    is_data = any(hasattr(type(value), name) for name in ("shape", "column_names"))
    if hasattr(type(value), "to_dict") and not is_data:
        return list(value.to_dict().items())
    return None


def _field_names(kind: type) -> Iterable[str] | None:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if fields := getattr(kind, "__attrs_attrs__", None):
        return [field.name for field in fields]
    # pydantic 2 and 1, msgspec, and named tuples.
    for name in ("model_fields", "__fields__", "__struct_fields__", "_fields"):
        if isinstance(names := getattr(kind, name, None), dict | tuple):
            return list(names)
    return None


def _member(section: Mapping[Any, Any], key: Any) -> Any:
    try:
        return section[key]
    except Exception:  # OmegaConf raises for a missing value, or a reference that it can't resolve.
        return "<unreadable>"


def _attribute(section: Any, name: str) -> Any:
    try:
        return getattr(section, name)
    except Exception:
        return "<unreadable>"


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence | Set) and not isinstance(value, str | bytes | bytearray)


def _is_small_array(value: Any) -> bool:
    """Of NumPy. A tensor is never read, because that could wait for its device."""
    return type(value).__module__ == "numpy" and 0 < getattr(value, "size", 0) <= _MAX_LIST_ITEMS


def _is_leaf(value: Any) -> bool:
    try:
        return not _is_list(value) and _named_items(value) is None
    except Exception:
        return True


def _scalar(value: Any) -> Scalar:
    """It never calls an unknown `repr`, which may be slow, hold a secret or differ in each run."""
    if isinstance(value, enum.Enum):
        value = value.value if isinstance(value.value, str) else value.name
    if _is_small_array(value) and value.ndim == 0:
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, numbers.Integral):
        return int(value) if abs(int(value)) <= wire.MAX_INTEGER else str(int(value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(float(value))
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    kind = type(value)
    is_torch_name = kind.__module__ == "torch" and kind.__name__ in ("dtype", "device")
    if is_torch_name or isinstance(value, _NAMED_BY_STR):
        return str(value)
    if isinstance(value, type | types.FunctionType | types.MethodType | types.BuiltinFunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    return _type_name(value)


def _type_name(value: Any) -> str:
    return f"<{type(value).__name__}>"
