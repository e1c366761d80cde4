"""The format of `POST /v1/rollouts`, in which responses are also spooled and stored.

Arrays are bytes, which JSON holds as base64: numbers are little-endian, and flags are packed eight
to a byte with the first in the highest bit. Unknown fields are ignored.
"""

from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from rlvitals import wire
from rlvitals.rollouts.response import Response

ROUTE = wire.ROLLOUTS_ROUTE
MAX_RESPONSES = 256
MAX_RESPONSE_TOKENS = 2**17
MAX_PROMPT_LENGTH = 2**15
MAX_NAMED_VALUES = 32
"""The most labels, and the most rewards, of one response."""

_NUMBERS = {"logp": "<f4", "rollout_logp": "<f4", "entropy": "<f4", "lag": "<f4", "tokens": "<i4"}
_FLAGS = ("mask", "kept", "repeated", "in_prompt")


class PackedResponse(msgspec.Struct, omit_defaults=True, kw_only=True, gc=False):
    """A `Response`, field for field. Without a `mask`, every token counts."""

    logp: Annotated[bytes, Meta(min_length=4, max_length=4 * MAX_RESPONSE_TOKENS)]
    reasons: Annotated[list[wire.Name], Meta(min_length=1, max_length=8)]
    mask: bytes | None = None
    rollout_logp: bytes | None = None
    entropy: bytes | None = None
    kept: bytes | None = None
    lag: bytes | None = None
    repeated: bytes | None = None
    in_prompt: bytes | None = None
    tokens: bytes | None = None
    pieces: list[str] | None = None
    prompt: Annotated[str, Meta(max_length=MAX_PROMPT_LENGTH)] | None = None
    rewards: Annotated[dict[wire.Name, float], Meta(max_length=MAX_NAMED_VALUES)] = {}
    group: wire.Natural | None = None
    id: wire.LabelText | None = None
    labels: Annotated[dict[wire.Name, wire.LabelText], Meta(max_length=MAX_NAMED_VALUES)] = {}
    index: wire.Natural = 0
    loops: bool | None = None
    omitted_tokens: wire.Natural = 0


class RolloutUpload(msgspec.Struct, omit_defaults=True, kw_only=True):
    """Part or all of one rank's sample of one step. The sender's fields are those of a push.

    Attributes:
        id: Unique to this upload, so that the sidecar can drop a repeat.
        logged: How many responses the rank had logged in this step, from which these were chosen.
    """

    run: wire.Name
    step: wire.Natural
    responses: Annotated[list[PackedResponse], Meta(max_length=MAX_RESPONSES)]
    id: wire.Name | None = None
    role: wire.Name = "trainer"
    rank: Annotated[int, Meta(ge=0, lt=wire.MAX_WORLD_SIZE)] = 0
    world_size: Annotated[int, Meta(ge=1, le=wire.MAX_WORLD_SIZE)] = 1
    attempt: wire.Natural = 0
    started: wire.UnixTime | None = None
    default_attempt: bool | None = None
    rollbacks: wire.Natural = 0
    time: wire.UnixTime | None = None
    sent_at: wire.UnixTime | None = None
    logged: wire.Natural | None = None


_PLAIN = ("prompt", "rewards", "group", "id", "labels", "index", "loops")


def pack(response: Response) -> PackedResponse:
    """Pack all that `response` holds, also its text. A very long one loses its end."""
    length = min(len(response.logp), MAX_RESPONSE_TOKENS)
    fields: dict[str, Any] = {name: getattr(response, name) for name in _PLAIN}
    for name, dtype in _NUMBERS.items():
        if (values := getattr(response, name)) is not None:
            fields[name] = np.asarray(values[:length], dtype).tobytes()
    for name in _FLAGS:
        if (values := getattr(response, name)) is not None:
            fields[name] = np.packbits(values[:length]).tobytes()
    return PackedResponse(
        reasons=list(response.reasons),
        pieces=response.pieces and response.pieces[:length],
        omitted_tokens=response.omitted_tokens + len(response.logp) - length,
        **fields,
    )


def unpack(packed: PackedResponse) -> Response:
    """The inverse of `pack`. Raises a `wire.PushError` if the arrays differ in length."""
    length = len(packed.logp) // 4
    fields: dict[str, Any] = {name: getattr(packed, name) for name in _PLAIN}
    fields["mask"] = np.ones(length, bool)
    for name, dtype in _NUMBERS.items():
        if (data := getattr(packed, name)) is not None:
            _check_length(name, len(data), 4 * length, "bytes")
            fields[name] = np.frombuffer(data, dtype)
    for name in _FLAGS:
        if (data := getattr(packed, name)) is not None:
            _check_length(name, len(data), (length + 7) // 8, "bytes")
            fields[name] = np.unpackbits(np.frombuffer(data, np.uint8), count=length).view(bool)
    if packed.pieces is not None:
        _check_length("pieces", len(packed.pieces), length, "items")
    return Response(
        reasons=tuple(packed.reasons),
        pieces=packed.pieces,
        omitted_tokens=packed.omitted_tokens,
        **fields,
    )


def _check_length(name: str, found: int, expected: int, unit: str) -> None:
    if found != expected:
        raise wire.PushError(
            name, f"it has {found} {unit}, not {expected}. Send one value for each token of `logp`."
        )
