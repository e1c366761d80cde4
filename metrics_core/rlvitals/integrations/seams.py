"""What every integration needs: checking a trainer's private seams, and staying harmless."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from typing import Any

from rlvitals.warn_once import WarnOnce


def require(trainer: str, tested: str, owner: Any, name: str, *parameters: str) -> Any:
    """Return `owner.name` if it is still a function with these parameters. Use it at set-up only.

    Args:
        trainer: The trainer's distribution name.
        tested: The versions that are known to work.
    """
    found = getattr(owner, name, None)
    if callable(found) and set(parameters) <= set(inspect.signature(found).parameters):
        return found
    where = getattr(owner, "__name__", type(owner).__name__)
    raise moved(trainer, tested, f"{where}.{name}({', '.join(parameters)}) is not there")


def moved(trainer: str, tested: str, what: str) -> RuntimeError:
    try:
        version = f"{trainer} {metadata.version(trainer)}"
    except metadata.PackageNotFoundError:
        version = f"this {trainer}"
    return RuntimeError(
        f"rlvitals can't watch {version}: {what}. It is tested with {trainer} {tested}. "
        "Use that, upgrade rlvitals, or log through rlvitals.Reporter yourself."
    )


class Notes(WarnOnce):
    """An integration's warnings, each given once."""

    @contextmanager
    def harmless(self, doing: str) -> Iterator[None]:
        """Turn an error in our own code into a warning. Never put the trainer's code inside."""
        try:
            yield
        except Exception as error:
            self.warn(doing, f"failed while {doing}, so those metrics may be missing: {error!r}")

    def absent(self, metrics: str, why: str) -> None:
        """Explain what the trainer can't supply."""
        self.warn(f"absent {metrics}", f"not reporting {metrics}: {why}")


def own_scalars(prefix: str, logged: Mapping[str, Any]) -> dict[str, Any]:
    """The single numbers that a trainer logs itself, under its prefix so they never join ours."""
    return {f"{prefix}/{name}": value for name, value in logged.items() if _is_scalar(value)}


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) in ((), (1,))
