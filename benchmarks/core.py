"""Time `correct` plus `policy_stats` beside verl's own functions. See benchmarks/README.md.

Run it in an environment that has verl 0.9.1 and rlvitals: python benchmarks/core.py
"""

import argparse
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from itertools import accumulate

import torch
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity, profile
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask
from verl.utils.torch_functional import masked_mean

import rlvitals as rv

SIZES = {(8, 1024): 100, (16, 8192): 20, (64, 16384): 7}
"""Sequences and their padded length, and the rounds that are timed."""
WEIGHTS = {"rollout_is": "token", "rollout_is_threshold": 2.0}
BY_SEQUENCE = WEIGHTS | {"rollout_rs": "seq_mean_k3", "rollout_rs_threshold": 0.00125}
BY_TOKEN = WEIGHTS | {"rollout_rs": "token_k1", "rollout_rs_threshold": "0.9_1.1"}
BY_BOTH = WEIGHTS | {
    "rollout_rs": "token_k1,seq_mean_k3",
    "rollout_rs_threshold": "0.9_1.1,0.00125",
}

Batch = dict[str, torch.Tensor]
Call = Callable[[], object]


def padded(sequences: int, length: int, longest: int | None = None) -> Batch:
    """As verl holds it, with an advantage per token. Responses have 25-100% of `longest` tokens."""
    longest = longest or length
    old = -3 * torch.rand(sequences, length)
    lengths = torch.randint(longest // 4, longest + 1, (sequences, 1))
    return {
        "new": old + 0.1 * torch.randn_like(old),
        "old": old,
        "rollout": old + 0.05 * torch.randn_like(old),
        "mask": (torch.arange(length) < lengths).float(),
        "advantages": torch.randn(sequences, 1).expand_as(old).contiguous(),
    }


def packed(batch: Batch) -> Batch:
    """The same responses without their padding."""
    real = batch["mask"].bool()
    offsets = torch.tensor([0, *accumulate(real.sum(1).tolist())])
    return {name: each[real] for name, each in batch.items()} | {"cu_seqlens": offsets}


def verl(config, new, old, rollout, mask, advantages):
    """Its correction, then the lines of its PPO loss that its three clip metrics need.

    Its whole loss function would also charge it for the loss, which `policy_stats` leaves out.
    """
    weights, kept, _ = compute_rollout_correction_and_rejection_mask(old, rollout, mask, **config)
    log_ratio = (new - old).clamp(-20, 20)
    ratio = log_ratio.exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)
    dual = (torch.maximum(plain, clipped) > -3 * advantages) * (advantages < 0).float()
    metrics = [
        masked_mean(each, mask).item() for each in (-log_ratio, (clipped > plain).float(), dual)
    ]
    return weights.batch["rollout_is_weights"], kept, metrics


def ours(rule, new, old, rollout, mask, advantages, **packing):
    fixed = rv.correct(old, rollout, mask, rule, **packing)
    drift = rv.policy_stats(new, old, mask, advantages=advantages, **packing)
    return fixed.weights, fixed.mask, fixed.stats + drift


def check_agreement(theirs: Call, mine: Call) -> None:
    (weights, kept, (kl, clipfrac, _)), (our_weights, our_kept, stats) = theirs(), mine()
    found = stats.summaries()
    torch.testing.assert_close(our_weights.sum(), weights.sum(), rtol=1e-4, atol=0)
    torch.testing.assert_close(our_kept.sum(), kept.sum(), rtol=1e-4, atol=0)
    torch.testing.assert_close(
        (found["policy_k1"].mean, found["clipfrac"].mean), (kl, clipfrac), rtol=0, atol=1e-5
    )


def race(calls: dict[str, Call], rounds: int) -> dict[str, float]:
    """Each call's median CPU time in ms. They take turns, and each warms its caches first."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            start = time.thread_time()
            call()
            times[name].append(1e3 * (time.thread_time() - start))
    return {name: statistics.median(each) for name, each in times.items()}


def compare(case: str, config: dict, batch: Batch, rounds: int, pack: bool = False) -> None:
    given = packed(batch) if pack else batch
    theirs = partial(verl, config, **batch)
    mine = partial(ours, rv.Correction.from_verl(config), **given)
    check_agreement(theirs, mine)
    ms = race(
        {
            "verl": theirs,
            "ours": mine,
            "summaries": lambda: mine()[2].summaries(),
            "read": lambda: [each.sum() for each in given.values()],
        },
        rounds,
    )
    cells = [f"{ms[name]:.2f} ms, {ms['verl'] / ms[name]:.1f}×" for name in ("ours", "summaries")]
    size = "{}×{:,}".format(*batch["mask"].shape)
    row = case, size, f"{ms['verl']:.2f} ms", *cells, f"{ms['ours'] / ms['read']:.0f}"
    print("|", " | ".join(row), "|", flush=True)


def peak_megabytes(call: Call) -> float:
    """The peaks of torch's allocator and of NumPy's, added up, with the results and the scratch."""

    def measure() -> float:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            tracemalloc.start()
            call()
            in_numpy = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
        in_torch = max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
        return (in_torch + in_numpy) / 1e6

    with ThreadPoolExecutor(1) as thread:  # A new thread has no scratch memory yet.
        return thread.submit(measure).result()


def compare_with_tenfold(mine: Callable[..., object], largest: Batch) -> None:
    sequences, length = largest["mask"].shape
    batches = largest, padded(10 * sequences, length)
    print("| Calls | Time, at ten times the sequences | Peak extra memory | At ten times |")
    print("|---|---|---|---|")
    for name, function, arrange in (
        ("verl", partial(verl, BY_SEQUENCE), dict),
        ("rlvitals, padded", mine, dict),
        ("rlvitals, packed", mine, packed),
    ):
        once, tenfold = [partial(function, **arrange(batch)) for batch in batches]
        ms = race({"once": once, "tenfold": tenfold}, 2)
        memory = [f"{peak_megabytes(call):.0f} MB" for call in (once, tenfold)]
        print("|", " | ".join([name, f"{ms['tenfold'] / ms['once']:.1f}×", *memory]), "|")


def compare_compiled(mine: Callable[..., object], batches: dict[tuple[int, int], Batch]) -> None:
    os.environ["RLVITALS_COMPILE"] = "1"
    start = time.perf_counter()
    mine(**batches[max(batches)])
    seconds, graphs = time.perf_counter() - start, counters["stats"]["unique_graphs"]
    for case, pack in ("`seq_mean_k3`, compiled", False), ("Packed and compiled", True):
        for size, rounds in list(SIZES.items())[1:]:  # Small batches are never compiled.
            compare(case, BY_SEQUENCE, batches[size], rounds, pack)
    for size in (2, 70_001), (300, 777), (9, 12_345), (33, 4097), (512, 512):
        mine(**padded(*size))
        mine(**packed(padded(*size)))
    again = counters["stats"]["unique_graphs"] - graphs
    print(f"\nCompiling took {seconds:.0f} s; 13 other shapes and layouts added {again} graphs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--compiled", action="store_true", help="time the compiled kernels")
    mode.add_argument("--tenfold", action="store_true", help="try ten times the largest size")
    arguments = parser.parse_args()
    os.environ.pop("RLVITALS_COMPILE", None)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"verl {version('verl')}, torch {torch.__version__}, one CPU thread\n")
    batches = {size: padded(*size) for size in SIZES}
    mine = partial(ours, rv.Correction.from_verl(BY_SEQUENCE))
    if arguments.tenfold:
        compare_with_tenfold(mine, batches[max(batches)])
        return

    print("| Case | Size | verl | rlvitals | With `summaries()` | Reads of the inputs |")
    print("|---|---|---|---|---|---|")
    if arguments.compiled:
        compare_compiled(mine, batches)
        return
    for case, config, pack in (
        ("`seq_mean_k3`", BY_SEQUENCE, False),
        ("`token_ratio`", BY_TOKEN, False),
        ("Both", BY_BOTH, False),
        ("`seq_mean_k3`, packed", BY_SEQUENCE, True),
    ):
        for size, rounds in SIZES.items():
            compare(case, config, batches[size], rounds, pack)
    size = sequences, length = max(SIZES)
    sparse = padded(sequences, length, longest=length // 2)
    compare("`seq_mean_k3`, half as long", BY_SEQUENCE, sparse, SIZES[size])


if __name__ == "__main__":
    main()
