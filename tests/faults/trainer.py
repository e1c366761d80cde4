"""One rank of the fault harness's job. It prints each step that it ended, or saw acknowledged."""

import itertools
import os
import select
import sys

import rlvitals as rv

RANKS = 2
STEP_SECONDS = 0.02


def value(attempt, rank, step):
    return attempt * 10**7 + rank * 10**6 + step


def main(url, spool_dir, attempt, rank, first):
    who = {"rank": rank, "world_size": RANKS, "attempt": attempt}
    with rv.Reporter("faults", url, spool_dir=spool_dir, **who) as reporter:
        for step in itertools.count(first):
            # The NaN raises alerts, which go to a receiver that hangs.
            loss = float("nan") if step % 100 == 0 else 1.0
            reporter.log(step, {"a": value(attempt, rank, step), "loss": loss})
            reporter.end_step(step)
            os.write(1, b"ended %d\n" % step)
            stopping = select.select([sys.stdin], [], [], STEP_SECONDS)[0]
            if step % 10 == 0 or stopping:
                reporter.flush(0)  # Forget earlier trouble, such as a damaged spool.
                if reporter.flush(120 if stopping else 0.05):
                    os.write(1, b"acknowledged %d\n" % step)
            if stopping:
                return


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
