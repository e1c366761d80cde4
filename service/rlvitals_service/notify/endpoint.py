"""Posting JSON for a receiver. Its address and headers are secrets, so no error or log has them."""

import logging
from contextvars import ContextVar
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec
import urllib3
from pydantic import AfterValidator, Field, SecretStr
from urllib3.util import parse_url

from rlvitals.http import connect, retry_after_seconds
from rlvitals_service.errors import SetupError
from rlvitals_service.notify.receiver import DeliveryError, Identifier, ReceiverConfig

_TIMEOUT = urllib3.Timeout(connect=5, read=10)
_RETRY_REFUSAL_SECONDS = 3600.0

# urllib3 logs the address of each request, and as a warning if the reply's headers are malformed.
# These filters drop its records while a thread is in `post`.
_posting = ContextVar("posting", default=False)
for _module in ("connection", "connectionpool", "poolmanager", "response", "util.retry"):
    logging.getLogger(f"urllib3.{_module}").addFilter(lambda _record: not _posting.get())


def check_url(url: str) -> str:
    """Return the address without surrounding spaces, or raise an error that does not quote it."""
    try:
        address = parse_url(url.strip())
    except ValueError:
        address = None
    if not (address and address.scheme in ("http", "https") and address.host):
        raise ValueError("give a whole address, starting with http:// or https://")
    return url.strip()


def _check_header(value: SecretStr) -> SecretStr:
    text = value.get_secret_value().strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("a header must be one line of ASCII text")
    return SecretStr(text)


SecretUrl = Annotated[
    SecretStr, AfterValidator(lambda url: SecretStr(check_url(url.get_secret_value())))
]
_SecretHeader = Annotated[SecretStr, AfterValidator(_check_header)]


class HttpReceiverConfig(ReceiverConfig):
    """The keys of a receiver that posts to an `Endpoint`."""

    url: SecretUrl
    headers: dict[Identifier, _SecretHeader] = Field(default={})


class Endpoint:
    def __init__(self, config: HttpReceiverConfig, suffix: str = "") -> None:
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
        """Post `body` as JSON, once. Anything but a 2xx reply raises `DeliveryError`."""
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
    """The error for an HTTP status, with how long the message is worth retrying."""
    answer = f"answered HTTP {status}."
    if status in (408, 429) or status > 500:
        return DeliveryError(answer, retry_after=retry_after)
    # For the next few, either the setup is wrong or this one message is. So the message is retried
    # long enough to correct the setup, and then dropped, so that it can't block the later ones.
    if status == 500:
        return DeliveryError(answer, _RETRY_REFUSAL_SECONDS, retry_after)
    if status < 400:
        return DeliveryError(
            f"{answer} Give the address that it redirects to.", _RETRY_REFUSAL_SECONDS
        )
    if status in (401, 403, 404, 405, 407):
        return DeliveryError(
            f"{answer} Check its url and headers.", _RETRY_REFUSAL_SECONDS, retry_after
        )
    return DeliveryError(answer, give_up_after=0)
