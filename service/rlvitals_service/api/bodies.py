"""Receiving large request bodies under a cap on memory."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.types import Receive, Scope

from rlvitals import wire
from rlvitals_service.api.replies import RequestError
from rlvitals_service.errors import UnavailableError

_STALL_SECONDS = 60.0

T = TypeVar("T")


class BodyReader:
    """Receives one route's bodies. Each route has its own, so a flood on one spares the others.

    Args:
        kind: What the bodies are, in the plural, for an error's text.
        too_large: Makes the error for a body that is over `wire.MAX_BODY_BYTES`.
        max_held_bytes: Of all bodies in memory. Beyond it, those over `small_bytes` are refused.
    """

    def __init__(
        self,
        kind: str,
        too_large: Callable[[], wire.PushError],
        max_held_bytes: int,
        small_bytes: int = 0,
    ) -> None:
        self._kind, self._too_large = kind, too_large
        self._max_held_bytes, self._small_bytes = max_held_bytes, small_bytes
        self._held_bytes = 0

    async def receive_and(
        self, handle: Callable[[bytes], Awaitable[T]], scope: Scope, receive: Receive
    ) -> T:
        """Receive a body and `handle` it. It counts against the cap until that has returned."""
        announced = int(dict(scope["headers"]).get(b"content-length", 0))
        self._check(announced, self._held_bytes + announced)  # Before any of it is read.
        chunks, size = [], 0
        try:
            more = True
            while more:
                message = await (asyncio.wait_for(receive(), _STALL_SECONDS) if size else receive())
                if message["type"] == "http.disconnect":
                    raise RequestError(400, "body", "the connection closed. Send it again.")
                chunks.append(chunk := message.get("body", b""))
                more = message.get("more_body", False)
                size += len(chunk)
                self._held_bytes += len(chunk)
                self._check(size, self._held_bytes)
            chunks = [b"".join(chunks)]  # Frees the pieces, so the body is held only once.
            return await handle(chunks[0])
        except asyncio.TimeoutError:  # A dead sender must not keep its share of the allowance.
            raise UnavailableError("The body stopped arriving part-way.") from None
        finally:
            self._held_bytes -= size

    def _check(self, size: int, held_bytes: int) -> None:
        if size > wire.MAX_BODY_BYTES:
            raise self._too_large()
        if size > self._small_bytes and held_bytes > self._max_held_bytes:
            raise UnavailableError(f"Too many large {self._kind} are arriving at once.")
