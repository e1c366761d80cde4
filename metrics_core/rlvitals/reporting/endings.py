"""Whether an exception is a failure, and what the sidecar is told of it."""

import sys
from collections.abc import Iterable

from rlvitals import wire
from rlvitals.redaction import redact
from rlvitals.text import plain

_MAX_SEARCHED_LENGTH = 5_000
"""Far more than is sent, so that a secret which this cuts in two is never sent."""


def is_normal_end(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code in (None, 0)
    return error is None or isinstance(error, KeyboardInterrupt | GeneratorExit)


def unhandled_error() -> BaseException | None:
    """The exception whose traceback Python last printed. None at a prompt, which goes on."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def describe(error: BaseException, secrets: Iterable[str] = ()) -> str:
    """The exception's type and first line, without secrets."""
    # Ray's wrapper begins with the worker's address, and keeps the real exception as `cause`.
    if type(error).__module__ == "ray.exceptions":
        error = getattr(error, "cause", None) or error
    try:
        message = str(error).strip()
    except Exception:
        message = ""
    line = plain(redact(message[:_MAX_SEARCHED_LENGTH], secrets).partition("\n")[0]).strip()
    name = plain(type(error).__name__)
    return (f"{name}: {line}" if line else name)[: wire.MAX_ERROR_LENGTH]
