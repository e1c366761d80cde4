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
_NO_WAIT = urllib3.Timeout(connect=0.15, read=0.01)
_MAX_REPLY_BYTES = 2**16


class Refused(NamedTuple):
    """The sidecar will never take this body. `field` is the path to the fault, if it has one."""

    problem: str
    field: str | None = None


class Failed(NamedTuple):
    """The same body may go through later, but not within `retry_after` seconds.

    `kind` groups failures, so that each kind is warned of once.
    """

    kind: str
    problem: str
    retry_after: float = 0.0
    is_unknown_route: bool = False


class _ErrorReply(msgspec.Struct):
    error: str
    field: str | None


class Transport:
    """A connection to the sidecar. A bad address or token raises a ValueError with the cure."""

    def __init__(self, url: str | None, token: str | None) -> None:
        address = _parse_address(url or "127.0.0.1")
        self.url = address.url
        self._headers = {"Content-Type": "application/json"}
        self._token = token = token.strip() if isinstance(token, str) else token
        if token:
            if not (isinstance(token, str) and token.isascii() and token.isprintable()):
                raise ValueError("token must be one line of ASCII text. Copy it again.")
            self._headers["Authorization"] = f"Bearer {token}"
        self._http = connect(address)
        self._host = address.host
        # Connecting, and parsing a date in Retry-After, would import these on the upload thread. A
        # worker that the trainer forked at that moment would be left with a half-imported module.
        import_module("encodings.idna")
        import_module("calendar")

    def another(self) -> "Transport":
        """A second connection to the same sidecar."""
        return Transport(self.url, self._token)

    def push(self, body: bytes, route: str = "/v1/push") -> wire.Reply | Refused | Failed:
        try:
            response = self.request("POST", route, body, TIMEOUT)
            data = response.read(_MAX_REPLY_BYTES)
            if len(data) == _MAX_REPLY_BYTES:  # The rest is unread, so don't reuse the connection.
                response.close()
            response.release_conn()
        except (urllib3.exceptions.HTTPError, OSError) as error:
            return Failed(
                "unreachable",
                f"can't reach the sidecar at {self.url} ({self._quote(error.__cause__ or error)}). "
                + self.cure(error, "set RLVITALS_URL"),
            )
        return self._interpret(response, data)

    def push_without_waiting(self, body: bytes) -> None:
        """Hand a push to the sidecar's machine, which keeps it until a paused sidecar reads it."""
        with contextlib.suppress(urllib3.exceptions.HTTPError, OSError):
            self.request("POST", "/v1/push", body, _NO_WAIT).close()

    def request(
        self, method: str, path: str, body: bytes | None, timeout: urllib3.Timeout
    ) -> urllib3.BaseHTTPResponse:
        """Make one request, without retries or redirects. The caller reads the reply's body."""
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

    @property
    def proxy_cure(self) -> str | None:
        """What to do if the proxy is at fault. None if requests go through no proxy."""
        if not self._http.proxy:
            return None
        return (
            f"The request went to the proxy {self._http.proxy.url}. "
            f"Check that proxy, or add {self._host} to no_proxy."
        )

    def cure(self, error: Exception, how_to_set_address: str) -> str:
        """What to do about a request that got no answer."""
        if isinstance(error, urllib3.exceptions.ProxyError) and self.proxy_cure:
            return self.proxy_cure
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return "Use the name on its certificate, and set SSL_CERT_FILE if that is your own."
        if isinstance(error, urllib3.exceptions.SSLError):
            return "If it serves without TLS, begin its address with http://."
        if self.proxy_cure:
            return self.proxy_cure
        if isinstance(error, urllib3.exceptions.ProtocolError) and self.url.startswith("http:"):
            return "It hung up. If it serves with TLS, begin its address with https://."
        return f"Start it with `rlvitals serve`, or {how_to_set_address}."

    def close(self) -> None:
        self._http.clear()

    def _interpret(
        self, response: urllib3.BaseHTTPResponse, data: bytes
    ) -> wire.Reply | Refused | Failed:
        status = response.status
        # Records leave the spool only on a reply in the sidecar's format. The status is not enough:
        # a proxy's login page also comes with 200.
        refusal = None
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            if status == 200:
                reply = msgspec.json.decode(data, type=wire.Reply)
                reply.warnings = [self._quote(warning) for warning in reply.warnings]
                return reply
            refusal = msgspec.json.decode(data, type=_ErrorReply)
        if refusal and status in (400, 413, 422):
            return Refused(self._quote(refusal.error), refusal.field)
        answer = f"{self.url} answered HTTP {status}"
        if status == 413:  # A proxy's limit may be lower than the sidecar's.
            return Refused(f"{answer}, too large. Raise the limit of the proxy in between.")
        if self.proxy_cure and not refusal:
            problem = f"got HTTP {status} for {self.url}, but not from a sidecar. {self.proxy_cure}"
            return Failed("proxy", problem, retry_after_seconds(response))
        if status in (401, 403):
            return Failed("denied", f"{answer}. Set RLVITALS_TOKEN to the sidecar's push token.")
        if status == 429 or status >= 500:
            cause = f": {self._quote(refusal.error)}" if refusal else "."
            problem = f"{answer}{cause} See the sidecar's log."
            return Failed("server error", problem, retry_after_seconds(response))
        problem = f"{answer}, and not as a sidecar would. Check RLVITALS_URL."
        return Failed("not a sidecar", problem, is_unknown_route=status in (404, 405))

    def _quote(self, untrusted: object) -> str:
        """Shorten an error or a reply to one safe line of a log, with the token hidden."""
        text = str(untrusted).replace(self._token, "<token>") if self._token else str(untrusted)
        return plain(text[:600])


def _parse_address(url: str) -> Url:
    # The message doesn't repeat the address, which may hold a password.
    invalid = ValueError(
        "The url (or RLVITALS_URL) is not a sidecar's address. Give one like "
        f"http://host:{wire.DEFAULT_PORT}, with no query or password; give a token apart from it."
    )
    try:
        text = url.strip()
        address = parse_url(text if "://" in text else f"http://{text}")
    except (ValueError, TypeError, AttributeError):
        raise invalid from None
    extras = address.auth or address.query or address.fragment
    if address.scheme not in ("http", "https") or not address.host or extras:
        raise invalid
    return Url(
        address.scheme,
        host=address.host,
        port=address.port or (None if "://" in text else wire.DEFAULT_PORT),
        path=(address.path or "").rstrip("/").removesuffix("/v1/push"),
    )
