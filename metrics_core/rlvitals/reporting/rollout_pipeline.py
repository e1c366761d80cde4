"""The path of logged rollouts: a thread that samples them into their spool, and their uploader.

The statistics' spooler only measures repetition and hands them on, so it never waits for this path.
This module needs NumPy, and is imported when the first `Rollouts` is logged.
"""

import os
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from rlvitals import wire
from rlvitals.reporting.identity import Identity
from rlvitals.reporting.records import END_OF_STEP, Entry, LoggedRollouts, slice_labels
from rlvitals.reporting.rollout_spool import RolloutSpool
from rlvitals.reporting.rollout_uploader import RolloutUploader
from rlvitals.reporting.transport import Transport
from rlvitals.reporting.values import whole_number
from rlvitals.rollouts import packing
from rlvitals.rollouts.batch import CountedTokens, HostBatch, find_loops, has_tokens, nbytes
from rlvitals.rollouts.pieces import valid_text
from rlvitals.rollouts.response import Response
from rlvitals.rollouts.sampling import Candidate, StepSample, Turns
from rlvitals.stats import Stats
from rlvitals.warn_once import WarnOnce

MAX_QUEUE_BYTES = 256 * 2**20
LONGEST_WAIT_SECONDS = 3.0
"""The most that `flush` or `close` waits for rollouts."""

_BATCH_BYTES = 32 * 2**10
"""Added for each batch, so that the queue's limit also bounds the work that small ones make."""
_WAITING_SHARE = 1 / 16
"""Batches wait to be handled together, which is cheaper, until they fill this much of the queue."""
_UPLOAD_BYTES = 2**20 - 2**12
"""An upload is split above this, which is just under the default limit of nginx."""
_MAX_OPEN_STEPS = 3
_REMEMBERED_STEPS = 64
_POLL_SECONDS = 0.005


@dataclass
class _SampledStep:
    """`waiting` has the calls that `sample` has not seen yet. They still take room in the queue."""

    sample: StepSample
    waiting: list[Entry] = field(default_factory=list)
    waiting_bytes: int = 0
    time: float = 0.0
    is_open: bool = False


class RolloutPipeline:
    """Without a `transport` it is offline, and only spools. `admit` and `wait` take no lock."""

    def __init__(
        self, identity: Identity, root: Path, transport: Transport | None, warnings: WarnOnce
    ) -> None:
        self._identity, self._warnings = identity, warnings
        self._spool = RolloutSpool(root, identity, warnings)
        self._uploader = RolloutUploader(self._spool, transport, warnings) if transport else None
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._admitted_bytes = self._diverted_bytes = self._freed_bytes = 0
        self._flushes_asked = self._flushes_done = 0
        self._stopped = False
        self._turns = Turns(identity.rank, identity.world_size)
        self._steps: dict[int, _SampledStep] = {}
        # Drawing from the global generator would change a seeded training run.
        self._random = random.Random()

    def start(self) -> None:
        threading.Thread(target=self._run, name="rlvitals-sampler", daemon=True).start()
        if self._uploader:
            self._uploader.thread.start()

    def admit(self, logged: LoggedRollouts) -> bool:
        """Reserve room in the queue, if there is any."""
        if self._admitted_bytes - self._freed_bytes > MAX_QUEUE_BYTES:
            self._warnings.warn(
                "rollout queue full",
                "rollouts are coming faster than they can be sampled, so some are being dropped, "
                "and repetition_fraction counts only the rest. Other statistics are not affected.",
            )
            return False
        self._admitted_bytes += _queue_bytes(logged)
        return True

    @property
    def is_piling_up(self) -> bool:
        """Whether so much waits for `divert` that it should not wait for the end of its step."""
        return self._admitted_bytes - self._diverted_bytes > _WAITING_SHARE * MAX_QUEUE_BYTES

    def divert(self, entries: list[Entry], sender: Callable[[], Identity]) -> Iterator[Entry]:
        """Take the rollouts out of `entries`, and leave their repetition in their place.

        `sender` is asked as each is reached, because an earlier entry may begin a new one.
        """
        repetition = self._measure_repetition(entries)
        for index, entry in enumerate(entries):
            step, logged, labels, when, *rest = entry
            if logged is END_OF_STEP:
                self._tasks.put(partial(self._end_step, step))
            if not isinstance(logged, LoggedRollouts):
                yield entry
                continue
            self._diverted_bytes += _queue_bytes(logged)
            try:
                if stats := repetition.get(index):
                    yield (step, stats, labels, when, *rest)
            finally:
                self._tasks.put(partial(self._receive, entry, sender()))

    def _measure_repetition(self, entries: list[Entry]) -> dict[int, Stats | None]:
        """By position. Errors end here, because later they would count as lost statistics."""
        batches: dict[int, CountedTokens] = {}
        for index, (_, logged, *_) in enumerate(entries):
            if isinstance(logged, LoggedRollouts) and has_tokens(logged.rollouts):
                with self._dropping_on_error():
                    batches[index] = CountedTokens(logged.rollouts)
        with self._dropping_on_error():
            find_loops(list(batches.values()))
            return {index: batch.repetition_stats() for index, batch in batches.items()}
        return {}

    def flush(self) -> None:
        """Send the samples of the steps that have not ended, too. Then call `wait`."""
        self._flushes_asked += 1
        self._tasks.put(self._flush)

    def wait(self, began: float, deadline: float) -> None:
        """Wait briefly for the last `flush`, and not at all for a sidecar that takes nothing."""
        deadline = min(deadline, max(began + LONGEST_WAIT_SECONDS, time.monotonic() + 0.05))
        while time.monotonic() < deadline and not self._stopped:
            is_spooled = self._flushes_done >= self._flushes_asked
            if is_spooled and not (self._uploader and self._uploader.is_worth_waiting_for):
                return
            time.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        self._stopped = True
        self._tasks.put(None)
        if self._uploader:
            self._uploader.stop()

    def _run(self) -> None:
        while (task := self._tasks.get()) and not self._stopped:
            with self._dropping_on_error():
                task()
            del task  # It holds a batch, which would otherwise live until the next one comes.

    @contextmanager
    def _dropping_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warnings.warn("bad rollouts", f"dropped rollouts: {error}")

    def _receive(self, entry: Entry, sender: Identity) -> None:
        raw_step, logged, _, when, *_ = entry
        size = _queue_bytes(logged)
        try:
            if sender is not self._identity:
                self._spool_steps(self._open_steps())
                self._identity, self._steps = sender, {}
            step = whole_number("the step", raw_step)
        except Exception:
            self._freed_bytes += size
            raise
        if step not in self._steps:
            self._steps[step] = _SampledStep(StepSample(self._turns.at(step), self._random))
        sampled = self._steps[step]
        if sampled.sample.wants_more:
            sampled.time, sampled.is_open = when, True
            sampled.waiting.append(entry)
            sampled.waiting_bytes += size
        else:
            self._freed_bytes += size
        if sampled.waiting_bytes > _WAITING_SHARE * MAX_QUEUE_BYTES:
            self._sample_waiting(sampled)
            sampled.sample.release_batches()
        # A loop need not call `end_step`.
        self._spool_steps(self._open_steps()[:-_MAX_OPEN_STEPS])
        closed = [step for step, each in self._steps.items() if not each.is_open]
        for step in closed[:-_REMEMBERED_STEPS]:
            del self._steps[step]

    def _sample_waiting(self, sampled: _SampledStep) -> None:
        for _, logged, labels, *_ in sampled.waiting:
            if sampled.sample.wants_more:
                with self._dropping_on_error():
                    slices = dict(slice_labels(labels, self._warnings))
                    context = logged._replace(rollouts=None), slices
                    sampled.sample.add(HostBatch(logged.rollouts), context)
        self._freed_bytes += sampled.waiting_bytes
        sampled.waiting, sampled.waiting_bytes = [], 0

    def _open_steps(self) -> list[int]:
        return [step for step, each in self._steps.items() if each.is_open]

    def _end_step(self, raw_step: object) -> None:
        if open_steps := self._open_steps():
            ended = whole_number("the step", raw_step)
            self._spool_steps([step for step in open_steps if step <= ended])

    def _flush(self) -> None:
        try:
            self._spool_steps(self._open_steps())
        finally:
            if self._uploader:
                self._uploader.hurry()
            self._flushes_done += 1

    def _spool_steps(self, steps: list[int]) -> None:
        for step in steps:
            sampled = self._steps[step]
            sampled.is_open = False
            self._sample_waiting(sampled)
            packed = [packing.pack(self._to_send(each)) for each in sampled.sample.take()]
            for responses in self._split(packed):
                upload = packing.RolloutUpload(
                    step=step,
                    id=os.urandom(12).hex(),
                    time=sampled.time,
                    logged=sampled.sample.logged,
                    responses=responses,
                    **msgspec.structs.asdict(self._identity),
                )
                self._spool.add(msgspec.json.encode(upload))
            if self._uploader:
                self._uploader.wake()

    def _split(self, packed: list[packing.PackedResponse]) -> list[list[Any]]:
        """The responses of each upload, as JSON."""
        uploads: list[list[msgspec.Raw]] = []
        total = 0
        for response in packed:
            encoded = msgspec.json.encode(response)
            if len(encoded) > wire.MAX_BODY_BYTES - 2**12:
                response.pieces = None  # The arrays alone always fit.
                encoded = msgspec.json.encode(response)
            if not uploads or total + len(encoded) > _UPLOAD_BYTES:
                uploads.append([])
                total = 0
            uploads[-1].append(msgspec.Raw(encoded))
            total += len(encoded)
        return uploads

    def _to_send(self, candidate: Candidate) -> Response:
        """The one place where text and token ids are let out, or not."""
        logged, labels = candidate.context
        response = candidate.response
        response.labels = dict(
            list((labels | response.labels).items())[-packing.MAX_NAMED_VALUES :]
        )
        if not logged.text:
            response.tokens = response.pieces = response.prompt = None
            return response
        try:
            if logged.decoder and response.tokens is not None:
                ids = response.tokens[: packing.MAX_RESPONSE_TOKENS].tolist()
                response.pieces = logged.decoder.pieces(ids)
            if logged.decoder and candidate.prompt_ids:
                response.prompt = logged.decoder.prompt(candidate.prompt_ids)
        except Exception as error:
            self._warnings.warn(
                "decode",
                f"sent rollouts without their text, because decode= failed: {error!r}. Pass a "
                "tokenizer, or a function from a list of token ids to a list of their texts.",
            )
        if response.prompt and len(response.prompt) > packing.MAX_PROMPT_LENGTH:
            response.prompt = "…" + response.prompt[1 - packing.MAX_PROMPT_LENGTH :]
        response.prompt = response.prompt and valid_text(response.prompt)
        return response


def _queue_bytes(logged: LoggedRollouts) -> int:
    return _BATCH_BYTES + nbytes(logged.rollouts)
