"""How the commands talk to a running sidecar."""

import json
from typing import Any
from urllib.parse import urlencode

import urllib3

from rlvitals.reporting.transport import Transport
from rlvitals_service.errors import SetupError

_TIMEOUT = urllib3.Timeout(connect=5, read=600)


class RefusedError(SetupError):
    """The sidecar answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """Finds the sidecar as a reporter would. Every failure is a `SetupError`."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        try:
            self._transport = Transport(url, token)
        except ValueError as error:
            raise SetupError(str(error)) from None
        self.url = self._transport.url

    def get(self, path: str, **query: Any) -> Any:
        return self.call("GET", path, **query)

    def call(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        """Send `body` as JSON, and return the reply's. A parameter that is None is left out."""
        parameters = urlencode({name: value for name, value in query.items() if value is not None})
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            reply = self._transport.request(method, f"{path}?{parameters}", data, _TIMEOUT)
            answer = json.loads(reply.data)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise SetupError(
                f"Can't reach the sidecar at {self.url} ({error.__cause__ or error}). "
                "Start it with `rlvitals serve`, or give --url."
            ) from None
        except ValueError:
            raise SetupError(
                f"{self.url} answered HTTP {reply.status}, and not as a sidecar would. Check --url."
            ) from None
        if reply.status != 200:
            problem = answer.get("error") if isinstance(answer, dict) else None
            raise RefusedError(reply.status, problem or f"HTTP {reply.status}: {answer}")
        return answer
