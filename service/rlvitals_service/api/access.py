"""Who may do what: tokens, and keeping other websites out of the user's sidecar."""

import base64
import binascii
import hmac
import ipaddress
import socket
from functools import lru_cache
from typing import Literal
from urllib.parse import urlsplit

from pydantic import SecretStr
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rlvitals_service.api import push, sign_in, upload
from rlvitals_service.api.replies import RequestError, refusal
from rlvitals_service.settings import Settings

Right = Literal["push", "read", "admin"]
Headers = dict[bytes, bytes]

_MAX_OTHER_BODY_BYTES = 2**20  # Pushes and rollouts have their own limits.
_PAGES = ("/", "/docs", sign_in.PATH)
_PRIVATE_ENDINGS = (".localhost", ".local", ".internal", ".svc")


class _TokenError(RequestError):
    """The request's token, if it has one, does not grant the `needed` right."""

    def __init__(self, status: int, needed: Right, is_offered: bool, is_known: bool) -> None:
        self.needed = needed
        self.fault = "a token is needed"
        if is_offered:
            self.fault = (
                "the token does not allow this" if is_known else "the token was not accepted"
            )
        cure = (
            f"needs the {needed} token. Set RLVITALS_TOKEN, send it as a Bearer token, "
            "or in a browser give it as the password, with any user name."
        )
        problem = f"{self.fault}: this {cure}" if is_offered else f"this {cure}"
        super().__init__(status, "Authorization", problem)


class AccessControl:
    """ASGI middleware. It refuses a request, or puts its rights in `request.state.rights`."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        limited = (settings.push_token, settings.read_token)
        given: list[tuple[SecretStr | None, set[Right]]] = [
            (settings.push_token, {"push"}),
            (settings.read_token, {"read"}),
            (settings.admin_token, {"push", "read", "admin"}),
            # `token` grants everything, unless it repeats a limited token: a sidecar that starts in
            # a job's environment finds the job's push token under that name.
            (None if settings.token in limited else settings.token, {"push", "read", "admin"}),
        ]
        self._tokens = [(t.get_secret_value().encode(), rights) for t, rights in given if t]
        self._public_host = urlsplit(settings.public_url or "").netloc.lower()
        own = (
            socket.gethostname(),
            settings.host,
            _host_name(self._public_host),
            *settings.allowed_hosts,
        )
        self._hosts = frozenset(name.lower() for name in own)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                rights = self._admit(scope)
            except RequestError as error:
                return await _refusal(error, scope)(scope, receive, send)
            scope.setdefault("state", {}).update(rights=rights, needs_token=bool(self._tokens))
        return await self._app(scope, receive, send)

    def _admit(self, scope: Scope) -> set[Right]:
        headers: Headers = dict(scope["headers"])
        host = headers.get(b"host", b"").decode("latin-1").lower()
        if self._is_from_another_site(scope, headers, host):
            raise RequestError(403, "Origin", "another website may not use this sidecar.")
        size = headers.get(b"content-length", b"0")
        needed = _needed_right(scope["method"], scope["path"])
        if needed != "push" and (
            b"transfer-encoding" in headers or int(size) > _MAX_OTHER_BODY_BYTES
        ):
            raise RequestError(413, "body", "send at most 1 MiB here, with a Content-Length.")
        if not self._tokens:
            # A website can point its own name at this machine, and would then be the same origin.
            if not _is_trusted(host, self._hosts):
                cure = "Add it to allowed_hosts, or use a token."
                raise RequestError(
                    403, "Host", f"the name {_host_name(host)!r} is not known. {cure}"
                )
            return {"push", "read", "admin"}
        offered = _offered_token(headers.get(b"authorization", b""))
        rights: set[Right] = set()
        for token, granted in self._tokens:
            if hmac.compare_digest(token, offered):
                rights |= granted
        if needed and needed not in rights:
            # A browser gets 401 even with a valid token, so that it asks the user for another.
            is_browser = b"sec-fetch-site" in headers or _opens_a_page(scope)
            status = 403 if rights and not is_browser else 401
            raise _TokenError(status, needed, is_offered=bool(offered), is_known=bool(rights))
        return rights

    def _is_from_another_site(self, scope: Scope, headers: Headers, host: str) -> bool:
        """Whether a browser sent this on behalf of another website's page."""
        if site := headers.get(b"sec-fetch-site"):
            following_link = headers.get(b"sec-fetch-dest") == b"document"
            harmless = following_link and scope["method"] == "GET"
            return site not in (b"same-origin", b"none") and not harmless
        # Over plain HTTP to another machine, a browser sends no Sec-Fetch headers, only Origin.
        if origin := headers.get(b"origin"):
            proxied = headers.get(b"x-forwarded-host", b"").decode("latin-1").lower()
            claimed = origin.decode("latin-1").lower().partition("://")[2]
            return not claimed or claimed not in (host, proxied, self._public_host)
        return False


def _opens_a_page(scope: Scope) -> bool:
    accepted = dict(scope["headers"]).get(b"accept", b"")
    return scope["method"] == "GET" and scope["path"] in _PAGES and b"text/html" in accepted


def _refusal(error: RequestError, scope: Scope) -> Response:
    if isinstance(error, _TokenError) and _opens_a_page(scope):
        query = scope["query_string"].decode("latin-1")
        return sign_in.refusal_page(error.fault, error.needed, scope["path"], query)
    return refusal(error)


def _needed_right(method: str, path: str) -> Right | None:
    if path == "/healthz":
        return None
    if path == sign_in.PATH:
        return "admin"
    if path.rstrip("/") == push.PATH or upload.is_upload(method, path):
        return "push"
    return "read" if method in ("GET", "HEAD") or path == "/v1/backtest" else "admin"


def _offered_token(header: bytes) -> bytes:
    scheme, _, value = header.strip().partition(b" ")
    if scheme.lower() == b"basic":
        try:
            return base64.b64decode(value).partition(b":")[2]
        except binascii.Error:
            return b""
    return value.strip() if scheme.lower() == b"bearer" else b""


def _host_name(host: str) -> str:
    """A Host header without its port, or the brackets of an IPv6 address."""
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


@lru_cache(maxsize=64)
def _is_trusted(host: str, allowed: frozenset[str]) -> bool:
    """Whether a Host header is safe from DNS rebinding.

    IP addresses, and names that no website can own, need not be in `allowed`.
    """
    name = _host_name(host).rstrip(".")
    if name in allowed or "*" in allowed or "." not in name or name.endswith(_PRIVATE_ENDINGS):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
