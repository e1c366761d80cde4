"""Posting JSON for a receiver. Its address and headers are secrets, so no error or log has them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec
import urllib3
from pydantic import AfterValidator, Field, SecretStr
from urllib3.util import parse_url

from rlvitals.errors import SetupError
from rlvitals.http import connect, retry_after_seconds
from rlvitals_service.notify.receiver import DeliveryError, Identifier, ReceiverConfig

_TIMEOUT = urllib3.Timeout(connect=5, read=10)
RETRY_REFUSAL_SECONDS = 3600.0
_MAX_REPLY_BYTES = 4096

# urllib3 logs the address of each request, and as a warning if the reply's headers are malformed.
# These filters drop its records while a thread is in `unlogged`.
_posting = ContextVar("posting", default=False)
for _module in ("connection", "connectionpool", "poolmanager", "response", "util.retry"):
    logging.getLogger(f"urllib3.{_module}").addFilter(lambda _record: not _posting.get())


@contextmanager
def unlogged() -> Iterator[None]:
    """Keep this thread's requests out of urllib3's log."""
    token = _posting.set(True)
    try:
        yield
    finally:
        _posting.reset(token)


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
        """Post `body` as JSON, once. Any reply but a 2xx with no error code raises an error."""
        with unlogged():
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
            except (urllib3.exceptions.HTTPError, OSError) as error:
                raise DeliveryError(f"can't be reached ({_cause(error)}).") from None
            is_success = 200 <= reply.status < 300
            code = _error_code(reply) if is_success else None
            reply.close()
            reply.release_conn()
        if not is_success:
            raise refusal(reply.status, retry_after_seconds(reply))
        if code:
            raise DeliveryError(
                f"answered HTTP {reply.status}, but with the error code {code}. A chat service "
                'such as Feishu needs a receiver of type = "apprise".',
                RETRY_REFUSAL_SECONDS,
            )


class _CodedReply(msgspec.Struct):
    """Feishu and Lark report a failure in `code`, and DingTalk and WeCom in `errcode`."""

    code: int = 0
    errcode: int = 0
    msg: Any = None
    message: Any = None


def _error_code(reply: urllib3.BaseHTTPResponse) -> int | None:
    """The code of a failure that a 2xx reply holds, if it holds one.

    The body may be endless or echo the address, so it gets one read, and only a number is kept.
    """
    try:
        body = msgspec.json.decode(reply.read1(_MAX_REPLY_BYTES), type=_CodedReply)
    except (urllib3.exceptions.HTTPError, OSError, ValueError, RecursionError):
        return None
    # Other services put their own code for success there, such as 1, 200 or 20000.
    says_success = str(body.msg or body.message).lower() in ("ok", "success")
    return body.errcode or (body.code if body.code >= 400 and not says_success else None)


def _cause(error: BaseException) -> str:
    """The kind of failure, without its text, which may quote the address."""
    while error.__cause__ and not isinstance(error, OSError):
        error = error.__cause__
    return type(error).__name__


def refusal(
    status: int, retry_after: float = 0.0, advice: str = "Check its url and headers."
) -> DeliveryError:
    """The error for an HTTP status, with how long the message is worth retrying."""
    answer = f"answered HTTP {status}."
    if status in (408, 429) or status > 500:
        return DeliveryError(answer, retry_after=retry_after)
    # For the next few, either the setup is wrong or this one message is. So the message is retried
    # long enough to correct the setup, and then dropped, so that it can't block the later ones.
    if status == 500:
        return DeliveryError(answer, RETRY_REFUSAL_SECONDS, retry_after)
    if status < 400:
        return DeliveryError(
            f"{answer} Give the address that it redirects to.", RETRY_REFUSAL_SECONDS
        )
    if status in (401, 403, 404, 405, 407):
        return DeliveryError(f"{answer} {advice}", RETRY_REFUSAL_SECONDS, retry_after)
    return DeliveryError(answer, give_up_after=0)
