"""How the commands and `Client` talk to a running sidecar."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlencode

import urllib3

from rlvitals.errors import SetupError
from rlvitals.reporting.transport import Transport


class RefusedError(SetupError):
    """The sidecar answered with an error."""

    def __init__(self, status: int, answer: Any) -> None:
        problem = answer.get("error") if isinstance(answer, dict) else None
        super().__init__(problem or f"HTTP {status}: {answer}")
        self.status = status
        self.answer = answer


class SidecarConnection:
    """Every failure is a `SetupError`. Its cure calls the sidecar's address by `url_option`."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        timeout: float = 60,
        url_option: str = "--url",
    ):
        self._url_option = url_option
        try:
            self._transport = Transport(url, token)
        except ValueError as error:
            raise SetupError(str(error)) from None
        self.url = self._transport.url
        self._timeout = urllib3.Timeout(connect=5, read=timeout)

    def get(self, path: str, **query: Any) -> Any:
        return self.call("GET", path, **query)

    def call(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        """Send `body` as JSON, and return the reply's. A parameter that is None is left out."""
        with self.open(method, path, body, **query) as reply:
            return self._decode(reply)

    @contextmanager
    def open(self, method: str, path: str, body: Any = None, **query: Any) -> Iterator[Any]:
        """Like `call`, but give the reply as a binary file."""
        given = {name: value for name, value in query.items() if value is not None}
        parameters = urlencode(given, doseq=True)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        reply = None
        try:
            reply = self._transport.request(method, f"{path}?{parameters}", data, self._timeout)
            if reply.status != 200:
                raise RefusedError(reply.status, self._decode(reply))
            yield reply
        except urllib3.exceptions.HTTPError as error:
            if reply is None:
                raise SetupError(
                    f"Can't reach the sidecar at {self.url} ({error.__cause__ or error}). "
                    + self._transport.cure(error, f"give {self._url_option}")
                ) from None
            raise SetupError(
                "The sidecar's reply broke off. The run may have been deleted meanwhile, or the "
                "connection was lost. Try again, and see the sidecar's log."
            ) from None

    def _decode(self, reply: urllib3.BaseHTTPResponse) -> Any:
        try:
            return json.loads(reply.data)
        except ValueError:
            cure = self._transport.proxy_cure or f"Check {self._url_option}."
            raise SetupError(
                f"{self.url} answered HTTP {reply.status}, and not as a sidecar would. {cure}"
            ) from None
