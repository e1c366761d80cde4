"""Reading what a trainer's loss computes on the way, without changing or repeating any of it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Call(NamedTuple):
    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def arguments(self) -> dict[str, Any]:
        """By name, however they were passed."""
        bound = inspect.signature(self.function).bind(*self.args, **self.kwargs)
        bound.apply_defaults()
        return bound.arguments


def around(owner: Any, name: str, wrapper: Function) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def uses(function: Function, name: str) -> bool:
    """Whether its code still looks up `name`. A seam that nothing calls has moved too."""
    function = inspect.unwrap(function)
    # A decorator that doesn't use `functools.wraps` keeps the function in its closure.
    enclosed = inspect.getclosurevars(function).nonlocals.values()
    codes = [each.__code__ for each in (function, *enclosed) if inspect.isfunction(each)]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return any(name in code.co_names for code in codes)


class Taps:
    """Keeps the latest call of each tapped function, but only while `recording`.

    A tap runs no tensor operation, so a checkpointed loss saves the same tensors when it is
    recomputed. That happens in the backward pass, when nothing is recording.
    """

    def __init__(self) -> None:
        self._calls: dict[str, Call] | None = None

    def tap(self, owner: Any, name: str, key: str) -> None:
        around(owner, name, functools.partial(self.call, key))

    def call(self, key: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if self._calls is not None:
            self._calls[key] = Call(function, args, kwargs, result)
        return result

    @contextmanager
    def recording(self) -> Iterator[dict[str, Call]]:
        self._calls = {}
        try:
            yield self._calls
        finally:
            self._calls = None
