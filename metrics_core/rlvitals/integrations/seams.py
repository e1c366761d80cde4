"""Set-up checks of a trainer's seams: the private functions that an integration hooks."""

import inspect
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

from rlvitals.integrations.versions import installed_version, tested_versions


class UnsupportedTrainerError(RuntimeError):
    """The installed trainer can't be watched. `reason` is the cause alone, without the advice."""

    reason = ""


@dataclass(frozen=True)
class Seams:
    """Checks one trainer's seams. The checks raise, so use them at set-up only.

    Attributes:
        trainer: The name of the trainer's distribution.
        tested: The versions that are known to work, for error messages. Leave it out for a
            trainer that is in `versions.TESTED`.
    """

    trainer: str
    tested: str = ""

    def module(self, name: str) -> ModuleType:
        """Import one of the trainer's modules."""
        try:
            return import_module(name)
        except ModuleNotFoundError as error:
            raise self.unsupported(f"{name} can't be imported ({error})") from error

    def require(
        self, owner: Any, name: str, *parameters: str, caller: tuple[Any, str] | None = None
    ) -> Any:
        """Return `owner.name` if it is still a function with these parameters.

        Args:
            caller: The owner and name of a function that must still call it, since a hook on a
                function that nothing calls would see nothing.
        """
        found = getattr(owner, name, None)
        if not callable(found) or set(parameters) - set(inspect.signature(found).parameters):
            where = getattr(owner, "__name__", type(owner).__name__)
            raise self.unsupported(f"{where}.{name}({', '.join(parameters)}) is not there")
        if caller and not _mentions(self.require(*caller), name):
            raise self.unsupported(f"{caller[1]} does not call {name}")
        return found

    def unsupported(self, reason: str) -> RuntimeError:
        """The error to raise when the installed trainer can't be watched."""
        version = installed_version(self.trainer)
        installed = f"{self.trainer} {version}" if version else f"this {self.trainer}"
        error = UnsupportedTrainerError(
            f"rlvitals can't watch {installed}: {reason}. It is tested with {self.trainer} "
            f"{self.tested or tested_versions(self.trainer)}. Use that, upgrade rlvitals, or log "
            "through rlvitals.Reporter yourself."
        )
        error.reason = reason
        return error


def _mentions(function: Any, name: str) -> bool:
    """Whether the code of `function`, or of a function nested in it, looks up `name`."""
    function = inspect.unwrap(function)
    # A decorator that doesn't use `functools.wraps` keeps the function in its closure.
    enclosed = inspect.getclosurevars(function).nonlocals.values()
    codes = [each.__code__ for each in (function, *enclosed) if inspect.isfunction(each)]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return any(name in code.co_names for code in codes)
