"""Read the tensors that TRL's methods keep in local variables.

TRL returns only a loss. Its per-token loss, masks and weights are read from the method's own frame,
so they are the ones that it trained with, whatever the loss type, and nothing is computed twice.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import CodeType, FrameType, FunctionType
from typing import Any

from rlvitals.integrations.patching import HookRun, PatchedCall, Patcher
from rlvitals.integrations.seams import Seams

TRL = Seams("trl", tested="1.20 (GRPO, RLOO) and 1.12 (PPO)")

Locals = dict[str, Any]


def method_code(trainer: Any, base: type, name: str, *, uses: Iterable[str]) -> CodeType:
    """The code of TRL's method `name`, if the trainer reaches it and it has these names in it."""
    code: CodeType = inspect.unwrap(TRL.require(base, name)).__code__
    known = {*code.co_varnames, *code.co_cellvars, *code.co_names}
    if gone := [each for each in uses if each not in known]:
        raise TRL.unsupported(f"{base.__name__}.{name} does not use {', '.join(gone)}")
    classes = type(trainer).__mro__
    for subclass in classes[: classes.index(base)]:
        override = inspect.unwrap(vars(subclass).get(name, code))
        if inspect.isfunction(override) and not _calls_inherited(override, name):
            raise TRL.unsupported(f"{subclass.__name__}.{name} does not call {base.__name__}'s")
    return code


def _calls_inherited(override: FunctionType, name: str) -> bool:
    """By name, as with `super()`, or through a closure, as Unsloth's wrappers do."""
    if name in override.__code__.co_names:
        return True
    for cell in override.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            held = cell.cell_contents
            if inspect.isfunction(held) and held is not override and held.__name__ == name:
                return True
    return False


def calling_frame(code: CodeType) -> FrameType | None:
    """The nearest caller that runs `code`."""
    frame = sys._getframe().f_back
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame


def locals_of(frame: FrameType | None) -> Locals:
    if frame is None:
        raise LookupError("TRL's own method was bypassed")
    view = frame.f_locals
    copy = dict(view)
    # Before Python 3.13 the frame keeps this snapshot, and so the logits that TRL deletes.
    if isinstance(view, dict):
        view.clear()
    return copy


def read_locals_after(
    patcher: Patcher,
    trainer: Any,
    name: str,
    code: CodeType,
    inner: str,
    read: Callable[[Locals], None],
) -> None:
    """When the trainer's method `name` returns in training, `read` the last locals of `code`.

    Args:
        code: The method's own code, or that of one which it calls.
        inner: A method of the trainer that `code` calls, which is our chance to find its frame.
    """
    frame: FrameType | None = None
    waiting = False

    def find_frame(call: PatchedCall) -> None:
        nonlocal frame
        if waiting:
            frame = calling_frame(code) or frame

    def read_frame(call: PatchedCall) -> HookRun:
        nonlocal frame, waiting
        if not trainer.model.training:
            return
        waiting = True
        try:
            yield
            read(locals_of(frame))
        finally:
            frame, waiting = None, False

    patcher.hook(trainer, inner, find_frame)
    patcher.hook(trainer, name, read_frame, activity=f"reading TRL's {name}")
