"""Letting background work know that someone is waiting for a reply."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rlvitals_service.sidecar import Sidecar


class Priority:
    """ASGI middleware that keeps `sidecar.waiting_reads`, which a `worker.Throttle` watches.

    A read releases the GIL at every row, so a backlog of alerts or exports would make the page
    several times slower. A request counts as waiting only until its reply begins, because an event
    stream may stay open for days.
    """

    def __init__(self, app: ASGIApp, sidecar: Sidecar) -> None:
        self._app = app
        self._waiting = sidecar.waiting_reads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_reply(message: Message) -> None:
            self._waiting.discard(send_reply)
            await send(message)

        self._waiting.add(send_reply)
        try:
            await self._app(scope, receive, send_reply)
        finally:
            self._waiting.discard(send_reply)
