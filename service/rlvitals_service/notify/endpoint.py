"""Posting JSON to an address that is a secret."""

import logging
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote

import msgspec
import urllib3
from urllib3.util import parse_url

from rlvitals.http import connect, retry_after_seconds
from rlvitals_service.errors import SetupError
from rlvitals_service.notify.config import HttpConfig
from rlvitals_service.notify.receiver import DeliveryError

_TIMEOUT = urllib3.Timeout(connect=5, read=10)
_DOUBT_SECONDS = 3600.0

# urllib3 logs the address of each request, and as a warning if the reply's headers are malformed.
_posting = ContextVar("posting", default=False)
for _module in ("connection", "connectionpool", "poolmanager", "response", "util.retry"):
    logging.getLogger(f"urllib3.{_module}").addFilter(lambda _record: not _posting.get())


class Endpoint:
    def __init__(self, config: HttpConfig, suffix: str = "") -> None:
        """`suffix` is added to the address's path, unless it is there already."""
        address = parse_url(config.url.get_secret_value())
        if suffix:
            base = (address.path or "").rstrip("/").removesuffix(suffix)
            address = address._replace(path=base + suffix)
        self._url = address._replace(auth=None, fragment=None).url
        self._headers = urllib3.HTTPHeaderDict({"Content-Type": "application/json"})
        if address.auth:
            # Latin-1 both ways keeps the password's bytes as they are.
            self._headers.update(urllib3.make_headers(basic_auth=unquote(address.auth, "latin-1")))
        self._headers.update({k: v.get_secret_value() for k, v in config.headers.items()})
        try:
            self._http = connect(address)
        except ValueError:
            raise SetupError(
                f"{address.scheme}_proxy is not the address of an HTTP proxy. Correct it, or add "
                f"the host of the receiver {config.label} to no_proxy."
            ) from None

    def post(self, body: Any) -> None:
        token = _posting.set(True)
        try:
            reply = self._http.request(
                "POST",
                self._url,
                body=msgspec.json.encode(body),
                headers=self._headers,
                timeout=_TIMEOUT,
                retries=False,
                redirect=False,
                preload_content=False,
            )
            # The body is left unread: it may be endless, or echo the address.
            reply.close()
            reply.release_conn()
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise DeliveryError(f"can't be reached ({_cause(error)}).") from None
        finally:
            _posting.reset(token)
        if not 200 <= reply.status < 300:
            raise _refusal(reply.status, retry_after_seconds(reply))


def _cause(error: BaseException) -> str:
    """The kind of failure, without its text, which may quote the address."""
    while error.__cause__ and not isinstance(error, OSError):
        error = error.__cause__
    return type(error).__name__


def _refusal(status: int, retry_after: float) -> DeliveryError:
    answer = f"answered HTTP {status}."
    if status in (408, 429) or status > 500:
        return DeliveryError(answer, retry_after=retry_after)
    # These may be the fault of the setup, which can be mended, or of this one message.
    if status == 500:
        return DeliveryError(answer, _DOUBT_SECONDS, retry_after)
    if status < 400:
        return DeliveryError(f"{answer} Give the address that it redirects to.", _DOUBT_SECONDS)
    if status in (401, 403, 404, 405, 407):
        return DeliveryError(f"{answer} Check its url and headers.", _DOUBT_SECONDS, retry_after)
    return DeliveryError(answer, patience=0)
