"""What logging `Rollouts` adds to a training step: `python -m benchmarks.rollout_logging`.

The cost is the CPU time of the whole process, so of the reporter's threads too, from making the
batches until their sample is in the spool. The peer is one forward and backward pass of a very
small transformer over the same tokens, which is less than any real step takes.
"""

import os
import statistics
import tempfile
import time
from typing import Any

import torch

import rlvitals as rv

SEQUENCES, TOKENS, MICRO_BATCH = 256, 512, 8
VOCABULARY, WIDTH, LAYERS = 4096, 256, 4
STEPS = 15


def model_seconds() -> tuple[float, int]:
    """The CPU time of a step, scaled up from one micro-batch, and the model's parameters."""
    layers = [
        torch.nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        for _ in range(LAYERS)
    ]
    model = torch.nn.Sequential(
        torch.nn.Embedding(VOCABULARY, WIDTH), *layers, torch.nn.Linear(WIDTH, VOCABULARY)
    )
    tokens, times = torch.randint(VOCABULARY, (MICRO_BATCH, TOKENS)), []
    for _ in range(3):
        began = time.process_time()
        loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        torch.autograd.backward(loss)
        times.append(time.process_time() - began)
    return min(times) * SEQUENCES / MICRO_BATCH, sum(p.numel() for p in model.parameters())


def logging_seconds(size: int, *, text: bool) -> tuple[float, float]:
    """A step's median CPU time on the training thread, and on all threads."""
    logp = -torch.rand(SEQUENCES, TOKENS)
    columns: dict[str, Any] = {
        "logp": logp,
        "rollout_logp": logp + 0.01 * torch.randn_like(logp),
        "mask": torch.ones_like(logp),
        "entropy": torch.rand_like(logp),
        "tokens": torch.randint(VOCABULARY, logp.shape),
        "rewards": torch.rand(SEQUENCES),
        "groups": torch.arange(SEQUENCES) // 8,
    }
    batches = [
        {name: column[start : start + size] for name, column in columns.items()}
        for start in range(0, SEQUENCES, size)
    ]
    own, everyone = [], []
    with (
        tempfile.TemporaryDirectory() as spool,
        rv.Reporter(
            "benchmark", spool_dir=spool, text=text, decode=lambda ids: list(map(str, ids))
        ) as reporter,
    ):
        for step in range(STEPS):
            began, began_here = time.process_time(), time.thread_time()
            for batch in batches:
                reporter.log(step, rv.Rollouts(**batch))
            reporter.end_step(step)
            own.append(time.thread_time() - began_here)
            reporter.flush()
            everyone.append(time.process_time() - began)
    return statistics.median(own), statistics.median(everyone)


def main() -> None:
    os.environ["RLVITALS_OFFLINE"] = "1"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    step, parameters = model_seconds()
    print(f"{SEQUENCES} x {TOKENS} tokens through {parameters:,} parameters: {step:.1f} s")
    for size, text in (SEQUENCES, False), (MICRO_BATCH, False), (MICRO_BATCH, True):
        own, everyone = logging_seconds(size, text=text)
        print(
            f"{SEQUENCES // size:2} batches, text={text!s:5}: {own * 1e3:.1f} ms on the training "
            f"thread, {everyone * 1e3:.1f} ms in all, {everyone / step:.2%} of the step"
        )


if __name__ == "__main__":
    main()
