"""Letting background work know that someone is waiting for a reply."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rlvitals_service.sidecar import Sidecar


class Priority:
    """ASGI middleware. A read gives up the interpreter at every row, so a backlog would starve it.

    It counts as waiting until its reply begins, because a stream may stay open for days.
    """

    def __init__(self, app: ASGIApp, sidecar: Sidecar) -> None:
        self._app = app
        self._waiting = sidecar.waiting_reads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer(message: Message) -> None:
            self._waiting.discard(answer)
            await send(message)

        self._waiting.add(answer)
        try:
            await self._app(scope, receive, answer)
        finally:
            self._waiting.discard(answer)
