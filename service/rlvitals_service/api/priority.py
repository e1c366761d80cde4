"""Sharing the sidecar's one interpreter among pushes, reads and background work."""

import asyncio
from contextlib import ExitStack
from typing import Any, Literal

from fastapi import Depends, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rlvitals_service.errors import UnavailableError
from rlvitals_service.sidecar import Sidecar

ReadKind = Literal["long", "short", "scrape", "diagnosis"]
"""Each kind has its own queue, so that long reads hold up neither the main charts nor a scrape."""

_RUNNING_AT_ONCE: dict[ReadKind, int] = {"long": 2, "short": 2, "scrape": 1, "diagnosis": 1}


class Priority:
    """ASGI middleware that keeps track of the requests that are waiting for their reply.

    It keeps `sidecar.waiting_reads`, which a `worker.Throttle` watches. A read releases the GIL at
    every row, so a backlog of alerts or exports would make the page several times slower.

    It also keeps the queues in which costly reads `wait_turn`. More of them at once would finish no
    sooner, but each would take memory, a connection, and a share of the GIL from every push.

    A request counts as waiting, and keeps its turn, only until its reply begins, because an event
    stream may stay open for days, and a client may read slowly.
    """

    def __init__(self, app: ASGIApp, sidecar: Sidecar) -> None:
        self._app = app
        self._waiting = sidecar.waiting_reads
        self._queues = {kind: asyncio.Semaphore(count) for kind, count in _RUNNING_AT_ONCE.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_reply(message: Message) -> None:
            until_reply.close()
            await send(message)

        with ExitStack() as until_reply:
            self._waiting.add(send_reply)
            until_reply.callback(self._waiting.discard, send_reply)
            scope.setdefault("state", {}).update(queues=self._queues, until_reply=until_reply)
            await self._app(scope, receive, send_reply)


def queue(request: Request, kind: ReadKind) -> asyncio.Semaphore:
    found: asyncio.Semaphore = request.state.queues[kind]
    return found


async def wait_turn(request: Request, kind: ReadKind) -> None:
    """Wait without holding a thread or a connection. The turn ends when the reply begins."""
    had_to_wait = (turns := queue(request, kind)).locked()
    await turns.acquire()
    request.state.until_reply.callback(turns.release)
    if had_to_wait and await request.is_disconnected():
        raise UnavailableError("The client left while this read waited for its turn.")


def turn(kind: ReadKind) -> Any:
    """For the `dependencies` of a route whose reads are all of one kind."""

    async def wait(request: Request) -> None:
        await wait_turn(request, kind)

    return Depends(wait)
