"""Finding the samples that count, and reading their responses.

Whether a later launch has superseded a sample is worked out here, from the same facts as for its
step. So the answer doesn't depend on whether rollouts or statistics arrived first.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, islice
from typing import NamedTuple

import msgspec
import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals.configs import Scalar
from rlvitals.rollouts.response import Response
from rlvitals_service.intake import uploads
from rlvitals_service.intake.uploads import ResponseHeader
from rlvitals_service.launches import by_launch
from rlvitals_service.steps import ALL_SENDERS, Sender, counted_attempt, counted_senders
from rlvitals_service.store import configs, schema, streams
from rlvitals_service.store.database import Transaction, matching
from rlvitals_service.store.series import Window

MAX_TOKENS = 1_000_000
"""How many tokens are read for one diagnosis, unless the caller says otherwise."""


class StoredSample(NamedTuple):
    """A sample's entry in the index. `size` is what it counts for in its run's budget."""

    id: int
    stream: int
    step: int
    sender: Sender
    size: int


class StoredResponse(NamedTuple):
    """A response whose tokens have not been read."""

    sample: StoredSample
    position: int
    header: ResponseHeader

    @property
    def slices(self) -> dict[str, str]:
        return self.header.labels | {"rank": str(self.sample.sender.rank)}


class Arrival(msgspec.Struct):
    """A sample that was stored. Ids rise in commit order, together with those of the log."""

    id: int
    stream: int
    run: str
    role: str
    step: int


_samples, _responses, _streams = schema.samples, schema.responses, schema.streams
_INDEX = (
    sa.select(*(_samples.c[name] for name in ("id", "step", "attempt", "sender", "size")))
    .where(matching(_samples, "stream"))
    .where(_samples.c.step.between(bindparam("first"), bindparam("last")))
    .order_by(_samples.c.step.desc())
)
_ANY = sa.select(_samples.c.id).where(matching(_samples, "stream")).limit(1)
_HEADERS = sa.select(_samples.c.headers).where(matching(_samples, "id"))
_DATA = sa.select(_responses.c.data).where(matching(_responses, "stream", "sample", "position"))
# The `+ 0` makes the query planner start from the few new samples, and not from every stream.
_ARRIVALS = (
    sa.select(_samples.c.id, _samples.c.stream, _streams.c.run, _streams.c.role, _samples.c.step)
    .join_from(_samples, _streams, _streams.c.id == _samples.c.stream + sa.literal_column("0"))
    .where(_samples.c.id > bindparam("after"))
    .order_by(_samples.c.id)
    .limit(bindparam("limit"))
)
_HEAD = sa.select(sa.func.max(_samples.c.id))


def roles(tx: Transaction, run: str) -> list[streams.Stream]:
    """The run's streams that have rollouts."""
    return [each for each in streams.of_run(tx, run) if tx.value(_ANY, stream=each.id)]


def arrivals(tx: Transaction, after: int, limit: int) -> list[Arrival]:
    """The samples past a position, oldest first. Some may be of superseded launches."""
    return [Arrival(*row) for row in tx.rows(_ARRIVALS, after=after, limit=limit)]


def head(tx: Transaction) -> int:
    """The position of the newest sample."""
    return int(tx.value(_HEAD) or 0)


def steps(tx: Transaction, window: Window) -> list[int]:
    """The steps that have rollouts, in ascending order."""
    return [samples[0].step for samples in _counted_by_step(tx, window)][::-1]


def latest_window(
    tx: Transaction, stream: int, count: int, attempt: int | None = None
) -> Window | None:
    """The latest `count` steps that have rollouts, or fewer if their launch began since.

    A relaunch is often the cure for a fault, so the steps before it say nothing of the present.
    """
    latest = list(islice(_counted_by_step(tx, Window(stream, attempt=attempt)), count))
    if not latest:
        return None
    last = latest[0][0].step
    resumes = [sample.sender.resume_step for sample in latest[0]]
    began = last if None in resumes else min(last, max(filter(None, resumes), default=0))
    return Window(stream, max(began, latest[-1][0].step), last, attempt)


def listed(tx: Transaction, window: Window) -> Iterator[StoredResponse]:
    """The responses that count: the latest step first, and within it by rank and arrival."""
    for samples in _counted_by_step(tx, window):
        for sample in samples:
            headers = uploads.decode_headers(tx.value(_HEADERS, id=sample.id))
            for position, header in enumerate(headers):
                yield StoredResponse(sample, position, header)


def first_tokens(
    found: Iterable[StoredResponse], max_tokens: int = MAX_TOKENS
) -> list[StoredResponse]:
    """The first responses, up to the one with which they reach `max_tokens`."""
    taken = []
    for each in found:
        taken.append(each)
        max_tokens -= each.header.length
        if max_tokens <= 0:
            break
    return taken


def load(tx: Transaction, stored: StoredResponse) -> Response:
    """The whole response. Its labels gain `rank`, so that a diagnosis can name one."""
    sample = stored.sample
    data = tx.value(_DATA, stream=sample.stream, sample=sample.id, position=stored.position)
    return replace(uploads.decode_response(data), labels=stored.slices)


def load_without_text(tx: Transaction, stored: StoredResponse) -> Response:
    """What a diagnosis needs. The text would take more memory than all the rest."""
    return replace(load(tx, stored), pieces=None, prompt=None)


def configs_of(tx: Transaction, found: Sequence[StoredResponse]) -> list[dict[str, Scalar]]:
    """The configs that one stream's responses may have been sampled with."""
    stream = streams.get(tx, found[0].sample.stream) if found else None
    senders = {each.sample.id: each.sample.sender for each in found}
    return configs.of_senders(tx, stream, senders.values()) if stream else []


def responses(tx: Transaction, window: Window, max_tokens: int = MAX_TOKENS) -> list[Response]:
    """The responses that count, from the latest step back, until they reach `max_tokens`."""
    return [load(tx, each) for each in first_tokens(listed(tx, window), max_tokens)]


def all_samples(tx: Transaction, window: Window) -> Iterator[StoredSample]:
    """Every sample in the window's steps, the latest step first, whether or not it counts."""
    sender_of = cache(partial(_sender, tx, window.stream))
    rows = tx.scan(_INDEX, stream=window.stream, first=window.first, last=window.last)
    for sample_id, step, attempt, number, size in rows:
        yield StoredSample(sample_id, window.stream, step, sender_of(attempt, number), size)


def _sender(tx: Transaction, stream: int, attempt: int, number: int) -> Sender:
    """`launches.place` passes over a sender without records, but it may have left rollouts."""
    sender = streams.sender(tx, stream, attempt, number)
    if not sender.has_records:
        resumes = [
            later.resume_step
            for later in streams.senders(tx, stream, attempt)
            if later.order > sender.order
            and (later.rank == sender.rank or later.world_size != sender.world_size)
            and later.resume_step is not None
        ]
        sender.superseded_from = min(resumes, default=None)
    return sender


def _counted_by_step(tx: Transaction, window: Window) -> Iterator[list[StoredSample]]:
    if (stream := streams.get(tx, window.stream)) is None:
        return
    found = all_samples(tx, window)
    if window.attempt is not None and window.launch is not None:
        later = by_launch(streams.senders(tx, stream.id, window.attempt))[window.launch + 1 :]
        numbers = {sender.number for senders in later for sender in senders}
        found = (sample for sample in found if sample.sender.number not in numbers)
    for _, samples in groupby(found, lambda sample: sample.step):
        if counted := _counted(stream, list(samples), window.attempt):
            yield counted


def _counted(
    stream: streams.Stream, samples: Sequence[StoredSample], attempt: int | None
) -> list[StoredSample]:
    """Those of one step's samples that are from one launch, with one process for each rank."""
    step = samples[0].step
    standing = [each.sender for each in samples if not each.sender.is_superseded_at(step)]
    if attempt is None:
        attempts = {sender.attempt for sender in standing}
        attempt = counted_attempt(stream.role, step, attempts, stream.contents.resumes)
    senders = [sender for sender in standing if sender.attempt == attempt] or [
        each.sender for each in samples if each.sender.attempt == attempt
    ]
    numbers = {sender.number for sender in counted_senders(senders, ALL_SENDERS)}
    found = [s for s in samples if s.sender.attempt == attempt and s.sender.number in numbers]
    return sorted(found, key=lambda sample: (sample.sender.rank, sample.id))
