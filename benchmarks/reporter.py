"""What watching costs the trainer's process: `python -m benchmarks.reporter`.

A real sidecar runs in another process. There are three measurements:

- `threads`: the CPU time of the reporter's threads, beside that of the calls that feed them.
- `loop`: how much longer a step of one second takes, if it is all Python and so always wants the
  interpreter's lock.
- `queue`: the memory that waiting micro-batches take, beside what the queue counts for them.
"""

import argparse
import ctypes
import multiprocessing
import os
import random
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import torch

import rlvitals as rv
from rlvitals.readings import Readings
from tests.support.sidecar import Sidecar

SEQUENCES, TOKENS, VOCABULARY, GROUP_SIZE = 16, 128, 32_000, 8
CORRECTION = rv.Correction(
    weights=rv.Weights("token", upper=2.0), reject=[rv.Reject("seq_mean_k3", upper=0.01)]
)
LABELS = {
    "no label": {},
    "a label of 100 values": {"task": 100},
    "three labels of 100 values": {"task": 100, "source": 100, "sampler": 100},
}


def random_labels(labels):
    return {
        name: [f"{name}-{random.randrange(values)}" for _ in range(SEQUENCES)]
        for name, values in labels.items()
    }


class SampleBatch:
    """One micro-batch. `labels` gives each label's number of values."""

    def __init__(self, labels):
        shape = SEQUENCES, TOKENS
        self.old_logp = -torch.rand(shape)
        self.rollout_logp = self.old_logp + 0.1 * torch.randn(shape)
        self.logp = self.old_logp + 0.1 * torch.randn(shape)
        self.mask = torch.arange(TOKENS) < torch.randint(TOKENS // 4, TOKENS + 1, (SEQUENCES, 1))
        self.advantages, self.rewards = torch.randn(SEQUENCES), torch.rand(SEQUENCES)
        self.entropy, self.tokens = torch.rand(shape), torch.randint(VOCABULARY, shape)
        self.groups = torch.randint(2**40, (SEQUENCES // GROUP_SIZE,)).repeat_interleave(GROUP_SIZE)
        self.labels = random_labels(labels)

    def stats(self):
        stats = rv.correct(self.old_logp, self.rollout_logp, self.mask, CORRECTION).stats
        stats += rv.policy_stats(self.logp, self.old_logp, self.mask, advantages=self.advantages)
        return stats.label(self.labels) if self.labels else stats

    def rollouts(self):
        return rv.Rollouts(
            self.old_logp,
            self.rollout_logp,
            self.mask,
            entropy=self.entropy,
            tokens=self.tokens,
            rewards=self.rewards,
            groups=self.groups,
            labels=self.labels,
        )


def new_reporter(url, folder):
    return rv.Reporter(f"benchmark-{os.urandom(4).hex()}", url, spool_dir=folder)


def other_threads_seconds():
    return time.process_time() - time.thread_time()


def measure_threads(url, folder, name, batches, steps, slices=0):
    """With `slices`, each call is given one of that many values as its `slice=`."""
    calls, threads = [], []
    with new_reporter(url, folder) as reporter:
        for step in range(steps):
            began, others_began = time.thread_time(), other_threads_seconds()
            for index, batch in enumerate(batches):
                reporter.log(step, batch.stats(), {"task": index % slices} if slices else None)
            reporter.end_step(step)
            calls.append(time.thread_time() - began)
            assert reporter.flush(None)
            threads.append(other_threads_seconds() - others_began)
    print(
        f"  {name}: the calls {median(calls) * 1e3:.0f} ms, the reporter's threads "
        f"{median(threads) * 1e3:.0f} ms, {median(threads) / median(calls):.2f} times as much"
    )


def run_python(seconds):
    """Hold the interpreter's lock for this much CPU time, however fast the machine is just now."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        for _ in range(200):
            pass


def run_steps(reporter, steps, batches):
    """For each step of one second: its elapsed time, the calls' CPU time, and the threads'."""
    for step in steps:
        began, others_began, calls = time.perf_counter(), other_threads_seconds(), 0.0
        for batch in batches:
            run_python(1 / len(batches))
            call_began = time.thread_time()
            if reporter:
                reporter.log(step, batch.stats())
                reporter.log(step, batch.rollouts())
                if batch is batches[-1]:
                    reporter.end_step(step)
            calls += time.thread_time() - call_began
        yield time.perf_counter() - began, calls, other_threads_seconds() - others_began


def measure_loop(url, folder, micro_batches, values, steps):
    """Print the slowdown, and return the CPU time that watching adds to a step.

    Steps alone and watched take turns. The reporter finishes a step during the next, so the first
    watched step of each turn is left out.
    """
    batches = [SampleBatch({"task": values}) for _ in range(micro_batches)]
    alone, watched, turn = [], [], steps // 2 + 1
    with new_reporter(url, folder) as reporter:
        for first in 0, turn:
            alone += run_steps(None, range(2), batches)
            watched += list(run_steps(reporter, range(first, first + turn), batches))[1:]
            assert reporter.flush(None)
    usual = median(elapsed for elapsed, _, _ in alone)
    elapsed, calls, threads = (median(column) for column in zip(*watched, strict=True))
    print(
        f"  {micro_batches} micro-batches, a label of {values} values: {elapsed / usual - 1:.2%} "
        f"slower. CPU time a step: the calls {calls * 1e3:.1f} ms, the reporter's threads "
        f"{threads * 1e3:.1f} ms"
    )
    return calls + threads


class BusyDevice:
    """Statistics that keep the reporter's thread waiting, so that the queue grows."""

    nbytes = 0

    def __init__(self):
        self.reading = threading.Event()

    def read(self):
        self.reading.set()
        threading.Event().wait()
        return Readings()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class MallocInfo(ctypes.Structure):
    _fields_ = [
        ("earlier", ctypes.c_size_t * 8),
        ("free", ctypes.c_size_t),
        ("top", ctypes.c_size_t),
    ]


def free_heap_bytes():
    """The holes that freed tensors have left in glibc's heap, which later allocations can use."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    return mallinfo().free


def measure_queue(url, folder, name, micro_batches):
    """Run this in a new process, whose allocator has no freed memory to reuse."""
    torch.set_num_threads(1)
    reporter, device, batch = new_reporter(url, folder), BusyDevice(), SampleBatch(LABELS[name])
    reporter.log(0, batch.stats() + rv.Stats(device))
    device.reading.wait()
    resident_before, free_before = resident_bytes(), free_heap_bytes()
    for _ in range(micro_batches):
        batch.labels = random_labels(LABELS[name])  # New texts, as from a data loader.
        reporter.log(1, batch.stats())
    counted = reporter._member.sender.pipeline._queued_bytes
    resident = resident_bytes() - resident_before
    in_use = resident - (free_heap_bytes() - free_before)
    print(
        f"  {name}: counted as {counted / 1e6:.0f} MB. They use {in_use / 1e6:.0f} MB, and the "
        f"process grew by {resident / 1e6:.0f} MB",
        flush=True,
    )
    os._exit(0)  # Closing would wait for the device.


def report_threads(url, folder, scale, steps):
    count = round(256 * scale)
    print(f"{count} micro-batches of {SEQUENCES}x{TOKENS} a step, in CPU time:")
    for name, labels in LABELS.items():
        measure_threads(url, folder, name, [SampleBatch(labels) for _ in range(count)], steps)
    batches = [SampleBatch({}) for _ in range(count)]
    measure_threads(url, folder, "a slice= of 100 values", batches, steps, slices=100)


def report_loop(url, folder, scale, steps):
    print("A step of 1 s in Python, with statistics and rollouts of each micro-batch:")
    print(f"  Slowdowns need an idle machine. The load average is {os.getloadavg()[0]:.1f}.")
    few, usual, many = (max(1, round(count * scale)) for count in (2, 8, 32))
    cases = (few, 8), (usual, 8), (usual, 100), (many, 8)
    cpu = {case: measure_loop(url, folder, *case, steps) for case in cases}
    each = (cpu[many, 8] - cpu[usual, 8]) / (many - usual)
    print(
        f"  CPU time: {(cpu[usual, 8] - usual * each) * 1e3:.1f} ms a step, and "
        f"{each * 1e3:.2f} ms for each micro-batch"
    )


def report_queue(url, folder, scale):
    count = round(30_000 * scale)
    print(f"{count:,} micro-batches logged behind a busy device:", flush=True)
    for name in [name for name, labels in LABELS.items() if labels]:
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=measure_queue, args=(url, folder, name, count))
        process.start()
        process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["threads", "loop", "queue"])
    parser.add_argument("--scale", type=float, default=1, help="multiplies the micro-batches")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        sidecar, spool = Sidecar(Path(temporary)).start(), Path(temporary) / "spool"
        try:
            if args.only in (None, "threads"):
                report_threads(sidecar.url, spool, args.scale, args.steps)
            if args.only in (None, "loop"):
                report_loop(sidecar.url, spool, args.scale, args.steps)
            if args.only in (None, "queue"):
                report_queue(sidecar.url, spool, args.scale)
        finally:
            sidecar.stop()


if __name__ == "__main__":
    main()
