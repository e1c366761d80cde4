"""Who a reporter is: from its arguments, then `RLVITALS_*`, then the job's launcher."""

import contextlib
import os
import sys
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rlvitals import wire
from rlvitals.reporting import files
from rlvitals.reporting.values import check_name, whole_number

_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True}
_BOOLEANS |= {"0": False, "false": False, "no": False, "off": False}
_PROCESS = uuid.uuid4().hex
"""Tells this process from one of an earlier launch that had the same process id."""


class Identity(msgspec.Struct, frozen=True):
    """The fields of a push that say who sent it."""

    run: str
    role: str
    rank: int
    world_size: int
    attempt: int
    started: float
    default_attempt: bool | None = None
    rollbacks: int = 0


class DefaultAttempt(int):
    """An attempt that an integration took from the clock, and that the user did not choose."""


class Place(NamedTuple):
    """A reporter's place in its job. `attempt` is None unless it was given."""

    run: str
    role: str
    rank: int
    world_size: int
    attempt: int | None

    def fits(self, sender: Identity) -> bool:
        """Whether a reporter here can add to `sender`, which has the same run, role and rank.

        A world size of 1 fits any: it is how a reporter on the first rank alone describes itself.
        """
        return self.world_size in (1, sender.world_size) and self.attempt in (None, sender.attempt)

    def new_sender(self, spool_root: Path) -> Identity:
        run, role, rank, world_size, attempt = self
        started = time.time()
        is_default = attempt is None or isinstance(attempt, DefaultAttempt)
        if attempt is None:
            marker = files.run_folder(spool_root, run) / f"{files.safe_name(role)}.attempt"
            attempt = _default_attempt(world_size, marker, started)
        return Identity(run, role, rank, world_size, int(attempt), started, is_default)


def setting(name: str) -> str | None:
    """The value of `RLVITALS_<name>`. Job templates leave variables empty, which means unset."""
    return os.environ.get(f"RLVITALS_{name}", "").strip() or None


def switch(name: str, *, default: bool) -> bool:
    """The value of `RLVITALS_<name>`, which is true or false."""
    text = setting(name) or str(default)
    if text.lower() not in _BOOLEANS:
        raise ValueError(f"RLVITALS_{name} is {text!r}. Set it to true or false.")
    return _BOOLEANS[text.lower()]


def enabled_by_environment() -> bool:
    return switch("ENABLED", default=True)


def resolve(
    run: str, role: str, rank: int | None, world_size: int | None, attempt: int | None
) -> Place:
    """Fill in what the caller left out. Raises a ValueError with a cure."""
    run, role = check_name("run", run), check_name("role", role)
    rank, world_size = _rank_and_world_size(
        _argument_or_setting("rank", rank), _argument_or_setting("world_size", world_size)
    )
    if not isinstance(attempt, DefaultAttempt):
        attempt = _argument_or_setting("attempt", attempt)
    return Place(run, role, rank, world_size, attempt)


def _argument_or_setting(name: str, given: object) -> int | None:
    if given is not None:
        return whole_number(name, given)
    return _integer_variable(f"RLVITALS_{name.upper()}")


def _integer_variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return whole_number(name, int(text) if text.isdecimal() else text) if text else None


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        launched = _from_launcher()
        if launched is None and world_size:
            raise ValueError(
                f"world_size is {world_size}, but no launcher gives this process a rank. "
                "Pass rank= or set RLVITALS_RANK."
            )
        launched = launched or (0, 1)
        rank = launched[0] if rank is None else rank
        world_size = launched[1] if world_size is None else world_size
    if not 1 <= world_size <= wire.MAX_WORLD_SIZE:
        raise ValueError(f"world_size is {world_size}. Give one from 1 to {wire.MAX_WORLD_SIZE}.")
    if rank >= world_size:
        raise ValueError(
            f"rank is {rank} but world_size is {world_size}. Pass both rank= and world_size=, "
            "counting from 0 over the processes that have data of their own."
        )
    return rank, world_size


def _from_launcher() -> tuple[int, int] | None:
    """The rank and world size from torch.distributed, torchrun or Slurm, in that order."""
    if dist := _distributed():
        return dist.get_rank(), dist.get_world_size()
    sources = [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]
    # A batch script is a single process, though it sees the task count of the whole allocation.
    if os.environ.get("ENVIRONMENT") != "BATCH":
        sources.append(("SLURM_PROCID", "SLURM_NTASKS"))
    for rank_name, size_name in sources:
        # Some launchers set RANK to -1 for a job that is not distributed.
        if os.environ.get(rank_name, "").isdecimal() and (size := _integer_variable(size_name)):
            return int(os.environ[rank_name]), size
    return None


def _distributed() -> Any:
    """torch.distributed if the trainer has set it up, and otherwise None."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def _default_attempt(world_size: int, marker: Path, now: float) -> int:
    """Choose an attempt that is higher than any earlier launch's, and the same on every rank.

    It is the launch's start time, raised above the last attempt, which the file `marker` holds.
    Otherwise a relaunch within the same second, or after the clock fell back, would not count.
    Several ranks agree on it through torch.distributed's store. Without that store they all use 0.
    """
    attempt = int(now)
    with contextlib.suppress(OSError, ValueError):
        attempt = max(attempt, whole_number("attempt", int(marker.read_bytes()) + 1))
    if world_size > 1:
        dist = _distributed()
        if not dist or dist.get_world_size() < world_size:
            return 0
        try:
            store = dist.distributed_c10d._get_default_store()
            attempt = agree(store, dist.get_rank(), dist.get_world_size(), attempt)
        except (RuntimeError, AttributeError):
            return 0
    with contextlib.suppress(OSError):
        files.make_folder(marker.parent)
        files.write(marker, b"%d" % attempt, "wb")
    return attempt


def agree(store: Any, rank: int, world_size: int, proposal: int) -> int:
    """Agree on a launch's attempt without waiting for any other rank: the first proposal wins.

    torchrun keeps its store when it restarts the workers, and its restart count differs between
    nodes, so neither tells launches apart alone. Instead each process claims its rank, and its
    node's restart count, under the stored attempt. A claim that someone else holds shows that the
    attempt is an earlier launch's, and whoever sees that first replaces it.
    """
    key = f"rlvitals/attempt/{world_size}"
    node = os.environ.get("GROUP_RANK", "0")
    claims = {
        f"node/{node}": os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"),
        f"rank/{rank}": f"{_PROCESS}-{os.getpid()}",
    }
    stale = ""  # `compare_set` takes the empty string to mean that the key is not there.
    while True:
        proposal = max(proposal, int(stale or 0) + 1)
        attempt = store.compare_set(key, stale, str(proposal)).decode()
        if all(
            store.compare_set(f"{key}/{attempt}/{name}", "", claim).decode() == claim
            for name, claim in claims.items()
        ):
            return int(attempt)
        stale = attempt
