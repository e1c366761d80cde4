"""Unsloth's names, as of August 2026: TRL's, and one that it keeps from TRL's early versions."""

from dataclasses import replace

from rlvitals.dialects.trl import TRL

UNSLOTH = replace(
    TRL,
    signature=r"^(train/)?completion_length$",
    copies={**TRL.copies, r"completion[_ ]length": "response_length"},
)
