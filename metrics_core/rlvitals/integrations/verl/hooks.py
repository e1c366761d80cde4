"""Wrapping verl's functions, and recording the tensors that they are given.

verl pads and aligns its tensors with host syncs. Taking them from its own calls repeats none.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rlvitals.integrations.seams import require

TESTED = "0.9.1"


class Call:
    """One call of a wrapped function. `call[name]` is an argument, and `call()` runs it."""

    result: Any = None

    def __init__(self, function: Callable[..., Any], bound: inspect.BoundArguments) -> None:
        self._function = function
        self._bound = bound

    def __getitem__(self, name: str) -> Any:
        given = self._bound.arguments | self._bound.kwargs
        return given[name] if name in given else self._bound.signature.parameters[name].default

    def __setitem__(self, name: str, value: Any) -> None:
        self._bound.arguments[name] = value

    def __call__(self) -> Any:
        self.result = self._function(*self._bound.args, **self._bound.kwargs)
        return self.result


Seen = defaultdict[str, list[Call]]
_seen: ContextVar[Seen | None] = ContextVar("rlvitals_verl_seen", default=None)


def around(owner: Any, name: str, *parameters: str, hook: Callable[[Call], Any]) -> None:
    """Send calls of `owner.name` to `hook`. Raises if it has moved, and does nothing twice."""
    function = require("verl", TESTED, owner, name, *parameters)
    if getattr(function, "_rlvitals_hook", None) is not hook:
        setattr(owner, name, wrapped(function, hook))


def wrapped(function: Callable[..., Any], hook: Callable[[Call], Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)

    # Ray pickles the wrapper by the original's name, and verl dispatches by its attributes.
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:  # The function has its own answer to that.
            return function(*args, **kwargs)
        return hook(Call(function, bound))

    wrapper._rlvitals_hook = hook  # type: ignore[attr-defined]
    return wrapper


@functools.cache
def recorder(kind: str) -> Callable[[Call], Any]:
    """A hook that keeps each call under `kind`, while a `recording` is under way."""

    def record(call: Call) -> Any:
        result = call()
        if (seen := _seen.get()) is not None:
            seen[kind].append(call)
        return result

    return record


@contextmanager
def recording() -> Iterator[Seen]:
    seen: Seen = defaultdict(list)
    token = _seen.set(seen)
    try:
        yield seen
    finally:
        _seen.reset(token)
