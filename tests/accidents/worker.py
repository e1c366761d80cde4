"""A torchrun worker that saves checkpoints. In the first life, rank 1 is killed in mid-step."""

import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

import rlvitals as rv

SAVE_EVERY, FATAL_STEP = 4, 6


def values(life, rank, step):
    """One for each micro-batch, of which a higher rank has more."""
    return [10_000 * life + 100 * step + 10 * rank + batch for batch in range(rank + 2)]


def main(run, opened, folder, last_step):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    checkpoint, lives = folder / "checkpoint", folder / f"lives-{rank}"
    life = len(lives.read_text()) + 1 if lives.exists() else 1
    lives.write_text("." * life)
    # torchrun keeps its store across restarts, and gloo would find a dead rank's address there.
    store = dist.PrefixStore(str(life), next(dist.rendezvous("env://", rank, size))[0])
    # Made before the process group, a reporter can't agree on an attempt with the other ranks.
    early = rv.Reporter(run) if opened == "before" else None
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    first = int(checkpoint.read_text()) if checkpoint.exists() else 0
    with early or rv.Reporter(run) as reporter:
        for step in range(first, last_step + 1):
            for value in values(life, rank, step):
                reporter.log(step, {"a": value})
                if (life, rank, step) == (1, 1, FATAL_STEP):
                    reporter.flush(120)
                    os.kill(os.getpid(), signal.SIGKILL)
            reporter.end_step(step)
            dist.barrier()
            if rank == 0 and (step + 1) % SAVE_EVERY == 0:
                checkpoint.write_text(str(step + 1))
        assert reporter.flush(120)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:3], Path(sys.argv[3]), int(sys.argv[4]))
