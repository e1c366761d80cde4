"""The pooling rules said as plainly as possible, to check the store against."""

from collections import defaultdict, namedtuple
from math import inf

Sent = namedtuple("Sent", "attempt rank world_size started seq step last value")


def to_push(run, sent, role="trainer"):
    record = {"seq": sent.seq, "step": sent.step, "last": sent.last, "stats": {"a": sent.value}}
    fields = {name: getattr(sent, name) for name in ("attempt", "rank", "world_size", "started")}
    return {"run": run, "role": role, "records": [record], **fields}


def expected(records, role="trainer"):
    """`{step: (complete, count, sum)}` of metric `a`, from a set of records."""
    result, by_step, by_attempt = {}, defaultdict(list), defaultdict(list)
    for r in records:
        by_step[r.step].append(r)
        by_attempt[r.attempt].append(r)
    marked = {a: min((r.step for r in own if r.last), default=inf) for a, own in by_attempt.items()}
    for step, here in sorted(by_step.items()):
        if role == "eval":
            attempt = max(r.attempt for r in here)
        else:
            resumed = {attempt for attempt, first in marked.items() if first <= step}
            standing = [r.attempt for r in here if all(a <= r.attempt for a in resumed)]
            if not standing:
                continue
            attempt = min(standing)
        here = [r for r in here if r.attempt == attempt]
        world_size = max(here, key=lambda r: r.started).world_size
        newest = {r.rank: max(o.started for o in here if o.rank == r.rank) for r in here}
        here = [r for r in here if r.started == newest[r.rank] and r.world_size == world_size]
        launch = [r for r in by_attempt[attempt] if r.world_size == world_size]
        since = {r.rank: r.started for r in here}
        complete = all(
            _finished(step, [r for r in launch if r.rank == n and r.started >= since.get(n, 0)])
            for n in range(world_size)
        )
        result[step] = (complete, len(here), sum(r.value for r in here))
    return result


def _finished(step, records):
    marking = {r.started for r in records if r.last}
    return any(
        r.last and r.step >= step if r.started in marking else r.step > step for r in records
    )


def observed(points):
    return {p["step"]: (p["state"] == "complete", p["count"], p["sum"]) for p in points}
