"""Any service that Apprise speaks, such as Feishu, Teams, Discord, PagerDuty and e-mail."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal

from pydantic import SecretStr

from rlvitals.errors import SetupError
from rlvitals_service.alerts.model import Notification
from rlvitals_service.notify import endpoint
from rlvitals_service.notify.message import details, headline
from rlvitals_service.notify.receiver import (
    DeliveryError,
    Receiver,
    ReceiverConfig,
    ReceiverContext,
)

if TYPE_CHECKING:
    from apprise import NotifyBase

# Without a status, an outage can't be told from a message that will never be taken.
_RETRY_UNKNOWN_SECONDS = 86_400.0
# Once some recipients have a message, the next one should not wait long for the others.
_RETRY_PARTIAL_SECONDS = 60.0
# The start of a mention, a tag or a link. A zero-width space after it leaves plain text.
_ACTIVE_TEXT = re.compile(r"@(?=[A-Za-z])|<(?=\S)|\](?=\()")
_MARKDOWN = re.compile(r"[\\`*_~#|\[\]<>]")

_complaints: ContextVar[list[str]] = ContextVar("complaints")


class AppriseConfig(ReceiverConfig):
    type: Literal["apprise"] = "apprise"
    url: SecretStr

    def build(self, context: ReceiverContext) -> Receiver:
        return AppriseReceiver(self, context)


class AppriseReceiver(Receiver):
    def __init__(self, config: AppriseConfig, context: ReceiverContext) -> None:
        super().__init__(config, context)
        self._service = _service(config)
        self._lock = threading.Lock()  # `rlvitals alerts test` sends from another thread.
        # Apprise asks these two before and after each recipient, so that a retry repeats nothing.
        self._reached = reached = _Reached()
        vars(self._service).update(is_delivered=reached.has, mark_delivered=reached.add)

    def send(self, notification: Notification) -> None:
        from apprise import NotifyFormat, NotifyType

        service, link = self._service, self.link(notification)
        title, text = headline(notification), details(notification)
        if service.service_name != "E-Mail":
            title, text = (_ACTIVE_TEXT.sub("\\g<0>\u200b", each) for each in (title, text))
        body_format, ending = NotifyFormat.TEXT, f"\n{link}"
        # Discord renders Markdown even in what Apprise sends as text.
        if service.resolve_format(body_format) == "markdown" or service.service_name == "Discord":
            # Apprise escapes no title, so the headline becomes the first paragraph.
            text = _MARKDOWN.sub(r"\\\g<0>", f"{title}\n{text}").replace("\n", "\n\n")
            title, body_format, ending = "", NotifyFormat.MARKDOWN, f"\n\n[Open the run]({link})"
        room = max(service.body_maxlen - len(title) - len(ending) - 2, 1)
        text = text if len(text) <= room else f"{text[: room - 1]}…"

        kind = NotifyType.FAILURE if notification.severity == "critical" else NotifyType.WARNING
        kind = NotifyType.SUCCESS if notification.state == "resolved" else kind
        with self._lock, _kept_from_the_log() as complaints:
            self._reached.follow(notification)
            sent = service.notify(
                body=text + ending, title=title, notify_type=kind, body_format=body_format
            )
            if not sent:
                raise _failure(" ".join(complaints), is_partial=self._reached.has_recipients)
            self._reached.follow(None)


class _Reached:
    """The recipients that have taken the notification that is being sent or retried."""

    def __init__(self) -> None:
        self._notification: Notification | None = None
        self._keys: list[tuple[object, bool]] = []

    def follow(self, notification: Notification | None) -> None:
        if notification != self._notification:
            self._notification, self._keys = notification, []

    def has(self, key: object, per_message: bool = False) -> bool:
        return (key, per_message) in self._keys

    def add(self, key: object, per_message: bool = False) -> None:
        """With `per_message`, the key is not a recipient but an extra, such as an icon."""
        self._keys.append((key, per_message))

    @property
    def has_recipients(self) -> bool:
        return any(not per_message for _, per_message in self._keys)


def _service(config: AppriseConfig) -> "NotifyBase":
    try:
        import apprise
    except ImportError:
        raise SetupError(
            "A receiver of type apprise needs rlvitals installed with its `apprise` extra."
        ) from None
    # Without images, a message loads nothing from Apprise's own site.
    asset = apprise.AppriseAsset(
        app_id="rlvitals", app_desc="rlvitals", image_url_mask="", image_url_logo=""
    )
    with _kept_from_the_log():
        service = apprise.Apprise.instantiate(config.url.get_secret_value().strip(), asset=asset)
    if service is None:
        raise SetupError(
            f"Apprise can't use the url of the receiver {config.label}. Give one whole address, "
            "such as feishu://TOKEN, and install any package that its service needs."
        )
    return service


class _ComplaintHandler(logging.Handler):
    """Apprise says why it failed only in its log, which may also quote the address."""

    def emit(self, record: logging.LogRecord) -> None:
        _complaints.get([]).append(record.getMessage())


_logger = logging.getLogger("apprise")
_logger.addHandler(_ComplaintHandler(logging.WARNING))
_logger.setLevel(logging.WARNING)
_logger.propagate = False


@contextmanager
def _kept_from_the_log() -> Iterator[list[str]]:
    """Yield the list that collects Apprise's warnings on this thread."""
    complaints: list[str] = []
    token = _complaints.set(complaints)
    try:
        with endpoint.unlogged():
            yield complaints
    finally:
        _complaints.reset(token)


def _failure(complaints: str, *, is_partial: bool) -> DeliveryError:
    """Only a status or a code is taken from the complaints, because the rest may be secret."""
    # An e-mail and its copies go out as one, so a retry would repeat it to those who took it.
    is_copy_refused = re.search(r"SMTP recipient \S+ was refused", complaints)
    if is_partial or is_copy_refused:
        return DeliveryError(
            "reached only some of its recipients. `apprise -vv -b test URL` says which.",
            0.0 if is_copy_refused else _RETRY_PARTIAL_SECONDS,
        )
    if status := re.search(r"\berror=([2-5]\d\d)\.", complaints):
        return endpoint.refusal(int(status[1]), advice="Check its url.")
    if code := re.search(r"rejected our notification: code=(\d{1,9})\b", complaints):
        return DeliveryError(
            f"answered with the error code {code[1]}. Check its url and the bot's settings.",
            endpoint.RETRY_REFUSAL_SECONDS,
        )
    return DeliveryError(
        "can't be reached, or refused the message. `apprise -vv -b test URL` says which.",
        _RETRY_UNKNOWN_SECONDS,
    )
