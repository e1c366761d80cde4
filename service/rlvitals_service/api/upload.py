"""The route that senders upload rollouts to."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from starlette.types import ASGIApp, Receive, Scope, Send

from rlvitals import wire
from rlvitals.rollouts import packing
from rlvitals_service.api.bodies import BodyReader
from rlvitals_service.api.replies import RequestError, refusal, reply, storing
from rlvitals_service.errors import UnavailableError
from rlvitals_service.intake import uploads
from rlvitals_service.sidecar import Sidecar
from rlvitals_service.worker import Throttle

_MAX_HELD_BYTES = 2 * wire.MAX_BODY_BYTES
_MAX_WAITING = 64

PATH = packing.ROUTE
OPERATION = storing(
    "upload_rollouts",
    "Store some of one step's responses. A repeat is dropped.",
    packing.RolloutUpload,
)


def is_upload(method: str, path: str) -> bool:
    return method == "POST" and path.rstrip("/") == PATH


class UploadEndpoint:
    """Serves `POST /v1/rollouts`, and passes every other request on to `app`.

    Statistics come first. Uploads have their own cap on memory and their own thread, which takes
    one at a time, and which rests between them while pushes keep the writer busy.
    """

    def __init__(self, app: ASGIApp, sidecar: Sidecar) -> None:
        self._app = app
        self._saver = sidecar.rollouts
        self._bodies = BodyReader("uploads of rollouts", uploads.too_large, _MAX_HELD_BYTES)
        self._thread = ThreadPoolExecutor(1, "rollouts")
        self._throttle = Throttle(lambda: sidecar.writer.is_busy)
        self._rest_until = 0.0
        self._waiting = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not is_upload(scope["method"], scope["path"]):
            return await self._app(scope, receive, send)
        try:
            answer = reply(await self._bodies.receive_and(self._store, scope, receive))
        except (RequestError, wire.PushError, UnavailableError) as error:
            answer = refusal(error)
        return await answer(scope, receive, send)

    async def _store(self, body: bytes) -> wire.Reply:
        if self._waiting >= _MAX_WAITING:
            raise UnavailableError("Rollouts are arriving faster than they can be stored.")
        self._waiting += 1
        try:
            return await asyncio.wrap_future(self._thread.submit(self._parse_and_save, body))
        finally:
            self._waiting -= 1

    def _parse_and_save(self, body: bytes) -> wire.Reply:
        time.sleep(max(0.0, self._rest_until - time.monotonic()))
        began = time.monotonic()
        try:
            return self._saver.save(uploads.parse_upload(body), time.time())
        finally:
            ended = time.monotonic()
            self._rest_until = ended + self._throttle.rest_after(ended - began)
