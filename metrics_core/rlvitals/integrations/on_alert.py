"""What the trainers' `on_alert` settings share."""

import itertools
import time

from rlvitals.reporting.guard import distributed
from rlvitals.reporting.identity import setting

ROLL_CALL_SECONDS = 30.0
_roll_calls = itertools.count()


def read_action(argument: str | None = None) -> str | None:
    """The argument, or else `RLVITALS_ON_ALERT`: "save", "stop", or None for off."""
    name, given = "on_alert", argument
    if given is None:
        name, given = "RLVITALS_ON_ALERT", setting("ON_ALERT") or "off"
    if (action := str(given).lower()) not in ("save", "stop", "off"):
        raise ValueError(f"{name} is {given!r}. Set it to save, stop or off.")
    return None if action == "off" else action


def every_rank_has_a_guard() -> bool:
    """Call it on each rank that has one, at the same point. They all get the same answer.

    A variable can be set on some machines only, and a guard's collective would then hang. So the
    ranks first count themselves in the process group's store, which the others need not touch.
    """
    dist = distributed()
    if dist is None:
        return True
    store, key = dist.distributed_c10d._get_default_store(), f"rlvitals/{next(_roll_calls)}"
    present, deadline = store.add(f"{key}/present", 1), time.monotonic() + ROLL_CALL_SECONDS
    while present < dist.get_world_size() and time.monotonic() < deadline:
        time.sleep(0.02)
        present = store.add(f"{key}/present", 0)
    # The first answer stands, in case the last rank comes just as another stops waiting.
    answer = "yes" if present >= dist.get_world_size() else "no"
    return bool(store.compare_set(f"{key}/answer", "", answer) == b"yes")
