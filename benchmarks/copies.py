"""Count the copies between the host and a simulated GPU, and the pinned memory of a long queue.

Run it as `python -m benchmarks.copies`.
"""

import argparse
import os
import tempfile
from collections.abc import Callable

import torch

import rlvitals as rv
from tests.support.fake_device import FakeDevice

CORRECTION = rv.Correction(rv.Weights("token", 2), [rv.Reject("seq_mean_k3", upper=0.00125)])
COUNTS = (
    "async to host",
    "blocking to host",
    "pinned to device",
    "pageable to device",
    "operators on other threads",
)
COPIES_UNDER_WAY = 8
"""How far the host runs ahead of the device while the queue fills."""


def cases(gpu: FakeDevice, log: Callable[..., None], sequences: int) -> dict[str, Callable]:
    new, old, sampled = (gpu.put(-torch.rand(sequences, 128)) for _ in range(3))
    host_mask = torch.ones(sequences, 128)
    mask, scores = gpu.put(host_mask), gpu.put(torch.randn(sequences))
    offsets = torch.arange(sequences + 1) * 128

    def stats(new, old, sampled, mask, **packing):
        drift = rv.policy_stats(new, old, mask, advantages=scores, entropy=new, **packing)
        return rv.correct(old, sampled, mask, CORRECTION, **packing).stats + drift

    def packed():
        flat = [each.flatten() for each in (new, old, sampled, host_mask)]
        log(stats(*flat, cu_seqlens=offsets))

    return {
        "padded": lambda: log(stats(new, old, sampled, mask)),
        "padded, labelled": lambda: log(
            stats(new, old, sampled, mask).label({"won": scores > 0}, ids=scores.long())
        ),
        "packed, host mask and offsets": packed,
        "a dict of 20 tensors": lambda: log({f"m{n}": scores.sum() for n in range(20)}),
        "rollouts": lambda: log(
            rv.Rollouts(old, sampled, mask, entropy=new, tokens=mask.long(), rewards=scores)
        ),
    }


def count_copies(gpu: FakeDevice, sequences: int) -> None:
    print("| Case |", " | ".join(COUNTS), "| contexts |")
    with tempfile.TemporaryDirectory() as spool, rv.Reporter("copies", spool_dir=spool) as reporter:
        for name, case in cases(gpu, lambda stats: reporter.log(0, stats), sequences).items():
            gpu.catch_up()
            gpu.counts.clear()
            case()
            assert reporter.flush(60)
            counts = [str(gpu.counts[each]) for each in COUNTS]
            print(f"| {name} |", " | ".join(counts), f"| {sorted(gpu.contexts)} |")


def fill_queue(gpu: FakeDevice, length: int) -> None:
    """A `Rollouts` starts its copy when it is made, so a list of them stands for a queue."""
    ones, queue = gpu.put(torch.ones(4, 128)), []
    for number in range(length):
        if number % COPIES_UNDER_WAY == 0:
            gpu.catch_up()
        queue.append(rv.Rollouts(ones, ones, ones))
    pinned = sum([each.nbytes() for each in gpu.pinned])
    print(f"{length:,} unread copies pinned {pinned / 1024:.0f} KiB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the batch and the queue")
    scale = parser.parse_args().scale
    os.environ["RLVITALS_OFFLINE"] = "1"
    with FakeDevice("cuda:1") as gpu:
        fill_queue(gpu, 3000 * scale)
        count_copies(gpu, 16 * scale)


if __name__ == "__main__":
    main()
