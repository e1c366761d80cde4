"""A training process: `python -m rlvitals_service.demo.rank RANK JOB`, with the job as JSON."""

import signal
import sys
import time
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist

import rlvitals as rv
from rlvitals_service.demo.scenario import RANKS, Conditions, DemoJob
from rlvitals_service.demo.task import decode
from rlvitals_service.demo.training import DemoTrainer


def main(rank: int, job: DemoJob) -> None:
    torch.set_num_threads(1)
    folder = Path(job.folder)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    with rv.Reporter(
        job.run,
        job.url,
        rank=rank,
        world_size=RANKS,
        spool_dir=folder / "spool",
        text=True,
        decode=decode,
    ) as reporter:
        # Unwind when told to stop, so that the sidecar sees a closed run and not a silent one.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        trainer = DemoTrainer(reporter)
        due = 0.0
        for step in range(job.steps):
            with reporter.timer(step, "pause"):  # Only so that a person can follow.
                time.sleep(max(0.0, due - time.monotonic()))
            due = time.monotonic() + job.step_seconds
            trainer.train(step, job.fault.at(step, rank) if job.fault else Conditions())
        if not reporter.flush(60):
            sys.exit("The sidecar did not take this rank's last steps.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), msgspec.json.decode(sys.argv[2], type=DemoJob))
