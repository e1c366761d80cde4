"""From an upload's bytes to checked rollouts, in the form in which they are stored.

That form is part of the database format: MessagePack by field name, compressed with zlib, whose
checksum also shows damage.
"""

import hashlib
import zlib

import msgspec

from rlvitals import wire
from rlvitals.rollouts import packing
from rlvitals.rollouts.packing import PackedResponse, RolloutUpload
from rlvitals.rollouts.response import Response
from rlvitals_service.intake import parse
from rlvitals_service.intake.check import CheckedPush, check_push

# A row can leave as much of its page empty as it fills, but not more than half a page.
_MIN_OVERHEAD_BYTES, _MAX_OVERHEAD_BYTES = 2048, 4096
_CURE = "/docs describes the format, and a Reporter sends it for you."


class ResponseHeader(msgspec.Struct, omit_defaults=True, gc=False):
    """What is known of a response without reading its tokens. Most fields are a `Response`'s.

    `tokens` counts those in the mask, and `length` the environment's turns too.
    """

    tokens: int
    length: int
    reasons: tuple[str, ...]
    index: int = 0
    id: str | None = None
    loops: bool | None = None
    omitted_tokens: int = 0
    rewards: dict[str, float] = {}
    k3: float | None = None
    reward: float | None = None
    group: int | None = None
    labels: dict[str, str] = {}


class CheckedUpload(msgspec.Struct):
    """A valid upload, encoded for the store.

    Attributes:
        sender: A push without records from the same sender.
        digest: The same for a retry, and different for any other upload of this sender and step.
    """

    sender: CheckedPush
    step: int
    digest: bytes
    headers: bytes
    responses: list[bytes]

    @property
    def size(self) -> int:
        """Its bytes on disk, with an allowance for the database's indexes and unfilled pages."""
        sizes = [len(self.headers), *map(len, self.responses)]
        return sum(s + min(max(s, _MIN_OVERHEAD_BYTES), _MAX_OVERHEAD_BYTES) for s in sizes)


_encode = msgspec.msgpack.Encoder().encode
_decode_upload = msgspec.json.Decoder(RolloutUpload).decode
_decode_headers = msgspec.msgpack.Decoder(list[ResponseHeader]).decode
_decode_response = msgspec.msgpack.Decoder(PackedResponse).decode


def too_large() -> wire.PushError:
    return parse.PushTooLargeError(
        f"it is over the limit of {wire.MAX_BODY_BYTES // 2**20} MiB. "
        "Send fewer responses in each upload. A step may have several."
    )


def parse_upload(body: bytes) -> CheckedUpload:
    """Decode and check an upload, or raise `wire.PushError`."""
    try:
        upload = _decode_upload(body)
    except msgspec.ValidationError as error:
        field, problem = parse.locate(error)
        raise wire.PushError(field or "body", f"{problem}. {_CURE}") from None
    except (ValueError, RecursionError) as error:
        problem = f"it is not uncompressed JSON in UTF-8 ({error}). {_CURE}"
        raise parse.MalformedPushError(problem) from None
    return check_upload(upload)


def check_upload(upload: RolloutUpload) -> CheckedUpload:
    """Check and encode an upload, or raise `wire.PushError`."""
    for name in ("run", "role"):
        parse.check_text(getattr(upload, name), name)
    if not upload.responses:
        raise wire.PushError("responses", "it is empty. Send at least one response.")
    headers = [_header(packed, index) for index, packed in enumerate(upload.responses)]
    encoded = [_encode(packed) for packed in upload.responses]
    identity = upload.id.encode() if upload.id else b"".join(encoded)
    return CheckedUpload(
        sender=check_push(_empty_push(upload)),
        step=upload.step,
        digest=hashlib.blake2b(identity, digest_size=16).digest(),
        headers=zlib.compress(_encode(headers), 1),
        responses=[zlib.compress(each, 1) for each in encoded],
    )


def decode_headers(data: bytes) -> list[ResponseHeader]:
    return _decode_headers(zlib.decompress(data))


def decode_response(data: bytes) -> Response:
    return packing.unpack(_decode_response(zlib.decompress(data)))


def _header(packed: PackedResponse, index: int) -> ResponseHeader:
    try:
        response = packing.unpack(packed)
        if "rank" in response.labels:
            raise wire.PushError("labels.rank", "`rank` is reserved. Give this label another name.")
    except wire.PushError as error:
        raise wire.PushError(f"responses[{index}].{error.field}", error.problem) from None
    return ResponseHeader(
        tokens=int(response.mask.sum()),
        length=len(response.logp),
        index=response.index,
        id=response.id,
        loops=response.loops,
        omitted_tokens=response.omitted_tokens,
        rewards=response.rewards,
        reasons=response.reasons,
        k3=response.k3,
        reward=response.reward,
        group=response.group,
        labels=response.labels,
    )


def _empty_push(upload: RolloutUpload) -> wire.Push:
    return wire.Push(
        run=upload.run,
        records=[],
        role=upload.role,
        rank=upload.rank,
        world_size=upload.world_size,
        attempt=upload.attempt,
        started=upload.started,
        default_attempt=upload.default_attempt,
        rollbacks=upload.rollbacks,
        sent_at=upload.sent_at,
        next_seq=0,  # With this, only a push that has `sent_at` is taken for a heartbeat.
    )
