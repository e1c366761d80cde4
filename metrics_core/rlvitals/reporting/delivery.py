"""Getting one sender's records stored, and what to do with those that the sidecar refuses."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rlvitals import wire
from rlvitals.configs import FlatConfig
from rlvitals.reporting import files
from rlvitals.reporting.folders import SenderEnding
from rlvitals.reporting.identity import Identity
from rlvitals.reporting.transport import Refused
from rlvitals.warn_once import WarnOnce

MAX_REFUSED_BYTES = 16 * 2**20

_CHECKPOINT_PREFIX = b'{"path":'
"""How a `wire.Checkpoint` begins in a spool, where it lies among the records."""

PushFields = dict[str, Any]


def push_fields(
    identity: Identity, records: list[bytes], ending: SenderEnding | None = None
) -> PushFields:
    """A push of records that are already JSON."""
    fields = msgspec.structs.asdict(identity) | msgspec.to_builtins(ending or SenderEnding())
    fields = {name: value for name, value in fields.items() if value is not None}
    fields |= {"gapless": True, "records": []}
    for record in records:
        # In a field of their own, checkpoints are ignored by a sidecar that predates them.
        name = "checkpoints" if record.startswith(_CHECKPOINT_PREFIX) else "records"
        fields.setdefault(name, []).append(msgspec.Raw(record))
    return fields


def warn_of_refused_config(warnings: WarnOnce, refusal: Refused) -> None:
    warnings.warn("config refused", f"the config and tags were not stored: {refusal.problem}")


@dataclass
class SenderDelivery:
    """Delivers for one sender, whose spool is `folder`.

    Attributes:
        push: Returns once a push is stored or refused.
        config: Goes with the first push. Alone, an older sidecar would take it for a heartbeat.
    """

    identity: Identity
    folder: Path
    push: Callable[[PushFields], wire.Reply | Refused]
    warnings: WarnOnce
    config: FlatConfig | None = None

    def send(self, records: list[bytes]) -> None:
        """Return once each record is stored or set aside.

        The sidecar refuses a push as a whole, so a refused one is bisected to find the bad records.
        That is pointless when the fault is in the identity, which every half would repeat.
        """
        if not records:
            return
        outcome = self._push_with_config(push_fields(self.identity, records))
        if isinstance(outcome, wire.Reply):
            return
        if len(records) > 1 and outcome.field not in Identity.__struct_fields__:
            self.send(records[: len(records) // 2])
            self.send(records[len(records) // 2 :])
        elif len(records) == 1 and self._send_with_fewer_slices(records[0]):
            self.warnings.lose(
                "slices",
                "sent records without their slices for some labels, which the sidecar refused: "
                f"{outcome.problem} Give each label fewer values, and pass sample ids as ids=.",
            )
        else:
            # Their numbers stay missing, so the sidecar calls their steps partial.
            where = self._set_aside(records)
            self.warnings.lose("refused", f"the sidecar refused records: {outcome.problem} {where}")

    def send_ending(self, ending: SenderEnding | None) -> None:
        if ending and ending.is_news:
            self._push_with_config(push_fields(self.identity, [], ending))

    def _push_with_config(self, fields: PushFields) -> wire.Reply | Refused:
        """A refusal may be the config's fault, so the push is then tried without it."""
        config, self.config = self.config, None
        if not config:
            return self.push(fields)
        outcome = self.push(fields | msgspec.to_builtins(config))
        if isinstance(outcome, Refused):
            warn_of_refused_config(self.warnings, outcome)
            return self.push(fields)
        return outcome

    def _send_with_fewer_slices(self, record: bytes) -> bool:
        """Leave out one slice label after another, so that too many slices cost nothing else."""
        while smaller := _without_largest_label(record):
            if isinstance(self.push(push_fields(self.identity, [smaller])), wire.Reply):
                return True
            record = smaller
        return False

    def _set_aside(self, records: list[bytes]) -> str:
        """Keep a refused push where the user can mend and resend it, and say where."""
        path = self.folder.with_name(f"{self.folder.name}.refused")
        try:
            files.make_folder(path.parent)
            if not path.exists() or path.stat().st_size < MAX_REFUSED_BYTES:
                files.write(path, msgspec.json.encode(push_fields(self.identity, records)) + b"\n")
        except OSError as error:
            return f"They could not be set aside: {error}."
        return f"They are set aside in {path}."


def _without_largest_label(encoded: bytes) -> bytes | None:
    """The record without the label that has the most slices. None if it has none, or is damaged."""
    try:
        record = msgspec.json.decode(encoded, type=wire.Record)
    except msgspec.DecodeError:
        return None
    breakdowns = [s.by for s in record.stats.values() if isinstance(s, wire.Stat) and s.by]
    sizes = Counter(dict.fromkeys(record.slice, len(record.stats)))
    for by in breakdowns:
        sizes.update({label: len(parts) for label, parts in by.items()})
    if not sizes:
        return None
    largest = max(sizes, key=lambda label: sizes[label])
    record.slice.pop(largest, None)
    for by in breakdowns:
        by.pop(largest, None)
    return msgspec.json.encode(record)
