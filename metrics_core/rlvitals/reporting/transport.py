"""One HTTP push, and what its answer means."""

import contextlib
from importlib import import_module
from typing import NamedTuple

import msgspec
import urllib3
from urllib3.util import Url, parse_url

from rlvitals import wire
from rlvitals.http import connect, retry_after_seconds
from rlvitals.text import plain

TIMEOUT = urllib3.Timeout(connect=5, read=30)
_MAX_REPLY_BYTES = 2**16


class Refused(NamedTuple):
    """The sidecar will never take this body. `field` is the path to the fault, if it has one."""

    problem: str
    field: str | None = None


class Failed(NamedTuple):
    """The same body may go through later, but not within `retry_after` seconds."""

    kind: str
    problem: str
    retry_after: float = 0.0


class _Refusal(msgspec.Struct):
    error: str
    field: str | None


class Transport:
    """A connection to the sidecar. A bad address or token raises a ValueError with the cure."""

    def __init__(self, url: str | None, token: str | None) -> None:
        address = _parse(url or "127.0.0.1")
        self.url = address.url
        self._headers = {"Content-Type": "application/json"}
        self._token = token = token.strip() if isinstance(token, str) else token
        if token:
            if not (isinstance(token, str) and token.isascii() and token.isprintable()):
                raise ValueError("token must be one line of ASCII text. Copy it again.")
            self._headers["Authorization"] = f"Bearer {token}"
        self._http = connect(address)
        # Connecting, and a date in Retry-After, would import these on the sender's thread. A worker
        # that the trainer forked at that moment would inherit half a module, for good.
        import_module("encodings.idna")
        import_module("calendar")

    def push(self, body: bytes) -> wire.Reply | Refused | Failed:
        try:
            response = self.request("POST", "/v1/push", body, TIMEOUT)
            data = response.read(_MAX_REPLY_BYTES)
            if len(data) == _MAX_REPLY_BYTES:
                response.close()
            response.release_conn()
        except (urllib3.exceptions.HTTPError, OSError) as error:
            return Failed(
                "unreachable",
                f"can't reach the sidecar at {self.url} ({self._quote(error.__cause__ or error)}). "
                + self.cure(error, "set RLVITALS_URL"),
            )
        return self._judge(response, data)

    def request(
        self, method: str, path: str, body: bytes | None, timeout: urllib3.Timeout
    ) -> urllib3.BaseHTTPResponse:
        """One try, whose reply is still to be read."""
        return self._http.request(
            method,
            self.url + path,
            body=body,
            headers=self._headers,
            timeout=timeout,
            retries=False,
            redirect=False,
            preload_content=False,
        )

    def cure(self, error: Exception, point_elsewhere: str) -> str:
        """What to do about a request that got no answer."""
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return "Use the name on its certificate, and set SSL_CERT_FILE if that is your own."
        if isinstance(error, urllib3.exceptions.SSLError):
            return "If it serves without TLS, begin its address with http://."
        if isinstance(error, urllib3.exceptions.ProtocolError) and self.url.startswith("http:"):
            return "It hung up. If it serves with TLS, begin its address with https://."
        return f"Start it with `rlvitals serve`, or {point_elsewhere}."

    def close(self) -> None:
        self._http.clear()

    def _judge(
        self, response: urllib3.BaseHTTPResponse, data: bytes
    ) -> wire.Reply | Refused | Failed:
        status = response.status
        # Only the sidecar's own words may take records out of the spool: a login page says 200 too.
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            if status == 200:
                return msgspec.json.decode(data, type=wire.Reply)
            if status in (400, 413, 422):
                refusal = msgspec.json.decode(data, type=_Refusal)
                return Refused(self._quote(refusal.error), refusal.field)
        answer = f"{self.url} answered HTTP {status}"
        if status == 413:  # A proxy's limit may be lower than the sidecar's.
            return Refused(f"{answer}, too large. Raise the limit of the proxy in between.")
        if status in (401, 403):
            return Failed("denied", f"{answer}. Set RLVITALS_TOKEN to the sidecar's push token.")
        if status == 429 or status >= 500:
            return Failed(
                "unwell", f"{answer}. See the sidecar's log.", retry_after_seconds(response)
            )
        return Failed("stranger", f"{answer}, and not as a sidecar would. Check RLVITALS_URL.")

    def _quote(self, said: object) -> str:
        """Someone else's words, fit for one line of a log."""
        text = str(said).replace(self._token, "<token>") if self._token else str(said)
        return plain(text[:300])


def _parse(url: str) -> Url:
    # The message doesn't repeat the address, which may hold a password.
    wrong = ValueError(
        "The url (or RLVITALS_URL) is not a sidecar's address. Give one like "
        f"http://host:{wire.DEFAULT_PORT}, with no query or password; give a token apart from it."
    )
    try:
        text = url.strip()
        address = parse_url(text if "://" in text else f"http://{text}")
    except (ValueError, TypeError, AttributeError):
        raise wrong from None
    extras = address.auth or address.query or address.fragment
    if address.scheme not in ("http", "https") or not address.host or extras:
        raise wrong
    return Url(
        address.scheme,
        host=address.host,
        port=address.port or (None if "://" in text else wire.DEFAULT_PORT),
        path=(address.path or "").rstrip("/").removesuffix("/v1/push"),
    )
