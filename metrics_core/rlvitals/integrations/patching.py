"""The one way to patch a trainer, built so that a hook can't harm the training.

A hook never calls the trainer's function. The wrapper does, between the hook's two halves. So an
error in a hook is ours, and becomes one warning, while an error in the function is the trainer's,
and passes through untouched.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from rlvitals.integrations.seams import Seams
from rlvitals.integrations.versions import version_warning
from rlvitals.warn_once import WarnOnce

Function = Callable[..., Any]

_version_checked: set[str] = set()


class PatchedCall:
    """One call of a patched function. `call[name]` is an argument, however it was passed.

    Attributes:
        result: What the function returned, once it has. A hook may replace it.
        skip: A hook that has set `result` itself sets this, so that the function is not run.
    """

    def __init__(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.result: Any = None
        self.skip = False

    @functools.cached_property
    def _bound(self) -> inspect.BoundArguments:
        return inspect.signature(self.function).bind(*self.args, **self.kwargs)

    def __contains__(self, name: str) -> bool:
        return name in self._bound.signature.parameters or name in self.kwargs

    def __getitem__(self, name: str) -> Any:
        given = self._bound.arguments | self.kwargs
        return given[name] if name in given else self._bound.signature.parameters[name].default

    def get(self, name: str) -> Any:
        """The argument, or None if this version of the function has no such parameter."""
        return self[name] if name in self else None  # noqa: SIM401

    def __setitem__(self, name: str, value: Any) -> None:
        self._bound.arguments[name] = value
        self.args, self.kwargs = self._bound.args, self._bound.kwargs


HookRun = Generator[None, None, None]
Hook = Callable[[PatchedCall], HookRun | None]
"""A plain function, which runs before the trainer's, or a generator, which yields once to let the
trainer's function run. If that raises, the error is raised at the `yield`, so that `finally` and
`with` can tidy up, but the hook can't swallow it."""


class _MustStop(Exception):
    """Carries its `__cause__` out of a hook and into the trainer."""


@contextmanager
def must_succeed() -> Iterator[None]:
    """Inside a hook, let errors stop the trainer after all.

    This is for the user's own mistakes at set-up, and for results that the training depends on.
    """
    try:
        yield
    except Exception as error:
        raise _MustStop from error


class HookWarnings(WarnOnce):
    """An integration's warnings, each given once."""

    def __init__(self, run: str) -> None:
        super().__init__(run)
        self._first_errors: dict[str, str] = {}

    @contextmanager
    def catching(self, activity: str) -> Iterator[None]:
        """Run our own code without gradients, and turn its error into a warning.

        Every hook runs inside this already. Use it in a callback, or so that one part of a hook
        may fail alone. Never put the trainer's code or a `yield` inside.
        """
        try:
            with torch.no_grad():
                yield
        except _MustStop:
            raise
        except Exception as error:
            # One renamed attribute may break several hooks in the same way.
            text = repr(error)
            if activity not in self._first_errors and text not in self._first_errors.values():
                self._first_errors[activity] = text
                self.warn(activity, f"failed while {activity}, so metrics may be missing: {text}")

    def absent(self, metrics: str, reason: str) -> None:
        """Explain what the trainer can't supply."""
        self.warn(f"absent {metrics}", f"not reporting {metrics}: {reason}")


class Patcher:
    """Patches one trainer's functions, after checking that they have the `parameters` we read.

    Patching a function again with the same hook does nothing. The first hook in a process warns if
    the trainer's version is untested.
    """

    def __init__(self, seams: Seams, warnings: HookWarnings) -> None:
        self._seams, self._warnings = seams, warnings

    def hook(self, owner: Any, name: str, hook: Hook, *parameters: str, activity: str = "") -> None:
        """Run `hook` on each call of `owner.name`. A warning says "failed while `activity`"."""
        function = self._seams.require(owner, name, *parameters)
        self._warn_if_untested()
        wrapper = hooked(function, hook, self._warnings, activity or f"watching {name}")
        _replace(owner, name, wrapper, hook)

    def record(self, owner: Any, name: str, kind: str, *parameters: str) -> None:
        """Keep the calls of `owner.name` under `kind`, whenever a `recording` is under way."""
        function = self._seams.require(owner, name, *parameters)
        _replace(owner, name, recorded(function, kind), kind)

    def _warn_if_untested(self) -> None:
        if (trainer := self._seams.trainer) not in _version_checked:
            _version_checked.add(trainer)
            if warning := version_warning(trainer):
                self._warnings.tell(warning)


def _replace(owner: Any, name: str, wrapper: Any, purpose: Hook | str) -> None:
    purposes = getattr(getattr(owner, name), "_rlvitals_hook", ())
    if purpose not in purposes:
        wrapper._rlvitals_hook = (*purposes, purpose)
        setattr(owner, name, wrapper)


def hooked(function: Function, hook: Hook, warnings: HookWarnings, activity: str) -> Function:
    """Return `function` with `hook` around it. For a coroutine, that is around its `await`."""

    def start(call: PatchedCall) -> HookRun:
        yield from hook(call) or ()

    def advance(run: HookRun) -> None:
        try:
            with warnings.catching(activity):
                next(run, None)
        except _MustStop as stop:
            raise stop.__cause__ or stop from None

    def unwind(run: HookRun, error: BaseException) -> None:
        traceback = error.__traceback__
        with warnings.catching(activity):
            try:
                run.throw(error)
            except StopIteration:  # The hook swallowed it. The wrapper raises it all the same.
                pass
            except BaseException as raised:
                if raised is not error:
                    raise
        error.__traceback__ = traceback  # Without the frames that `throw` added.

    # Ray pickles the wrapper by the original's name, and verl dispatches by its attributes.
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = PatchedCall(function, args, kwargs)
        run = start(call)
        advance(run)
        try:
            if not call.skip:
                call.result = function(*call.args, **call.kwargs)
        except BaseException as error:
            unwind(run, error)
            raise
        advance(run)
        return call.result

    @functools.wraps(function)
    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        call = PatchedCall(function, args, kwargs)
        run = start(call)
        advance(run)
        try:
            if not call.skip:
                call.result = await function(*call.args, **call.kwargs)
        except BaseException as error:
            unwind(run, error)
            raise
        advance(run)
        return call.result

    return async_wrapper if inspect.iscoroutinefunction(function) else wrapper


RecordedCalls = defaultdict[str, list[PatchedCall]]
_recording: ContextVar[RecordedCalls | None] = ContextVar("rlvitals_recording", default=None)


@contextmanager
def recording() -> Iterator[RecordedCalls]:
    """Collect the calls of recorded functions, by kind and in order.

    This is how an integration reads what a loss computes on the way, without repeating any of it.
    """
    calls: RecordedCalls = defaultdict(list)
    token = _recording.set(calls)
    try:
        yield calls
    finally:
        _recording.reset(token)


def recorded(function: Function, kind: str) -> Function:
    """Return `function`, made to add its calls to the current `recording`.

    The wrapper runs no tensor operation, so a checkpointed loss saves the same tensors when the
    backward pass recomputes it, at which time nothing is recording.
    """

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = PatchedCall(function, args, kwargs)
        call.result = function(*args, **kwargs)
        if (calls := _recording.get()) is not None:
            calls[kind].append(call)
        return call.result

    return wrapper
