"""Scores `rlvitals.diagnose` on a folder of batches that `benchmarks.mismatch.sample` made.

python -m benchmarks.mismatch.score batches/test
"""

import argparse
import json
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import rlvitals as rv
from rlvitals.diagnosis import CAUSES

NO_FAULT = {"none", "unknown"}
# One batch can't separate these two, so they may be offered together.
ALIKE = {"prompt", "weights"}


@dataclass
class SampledBatch:
    name: str
    causes: list[str]
    arrays: dict[str, np.ndarray]

    def rollouts(self, copies: int = 1) -> rv.Rollouts:
        return rv.Rollouts(**{k: np.concatenate([v] * copies) for k, v in self.arrays.items()})

    def found(self, copies: int = 1) -> list[str]:
        return [finding.cause for finding in rv.diagnose(self.rollouts(copies)).findings]


def load(folder: Path, without: list[str]) -> list[SampledBatch]:
    batches = []
    for name, entry in json.loads((folder / "index.json").read_text()).items():
        with np.load(folder / f"{name}.npz") as file:
            arrays = {key: file[key] for key in file if key not in without}
        batches.append(SampledBatch(name, entry["causes"], arrays))
    return batches


def answer(cause: str, found: list[str]) -> str:
    """The first finding, or the true cause where it is one of a pair that is offered first."""
    return cause if cause in ALIKE and set(found[:2]) == ALIKE else found[0]


def report(title: str, wrong: list[str], total: int, count_wrong: bool = False) -> None:
    count = len(wrong) if count_wrong else total - len(wrong)
    print(f"{title}: {count} of {total} ({count / max(total, 1):.1%})")
    for line in wrong:
        print(f"    {line}")


def print_confusion(batches: list[SampledBatch], found: dict[str, list[str]]) -> None:
    print("| True cause | Batches | Named first | Named instead |\n|---|---|---|---|")
    for cause in CAUSES:
        answers = Counter(answer(cause, found[b.name]) for b in batches if b.causes == [cause])
        if total := answers.total():
            right = answers.pop(cause, 0)
            others = ", ".join(f"`{name}` ({count})" for name, count in answers.items())
            print(f"| `{cause}` | {total} | {right} | {others} |")


def print_accuracy(batches: list[SampledBatch], found: dict[str, list[str]]) -> None:
    def line(batch: SampledBatch) -> str:
        return f"{batch.name}: {', '.join(found[batch.name])}"

    healthy = [b for b in batches if b.causes == ["none"]]
    faulty = [b for b in batches if len(b.causes) == 1 and b.causes != ["none"]]
    pairs = [b for b in batches if len(b.causes) == 2]
    missed = [line(b) for b in faulty if answer(b.causes[0], found[b.name]) != b.causes[0]]
    report("\nOne fault, named first", missed, len(faulty))
    extra = [
        line(b)
        for b in faulty + pairs
        if set(found[b.name]) - NO_FAULT - set(b.causes) - (ALIKE if ALIKE & {*b.causes} else set())
    ]
    report("Faulty, with a false cause at any rank", extra, len(faulty + pairs), count_wrong=True)
    halves = [line(b) for b in pairs if not set(b.causes) <= set(found[b.name])]
    report("Two faults, both found", halves, len(pairs))
    for copies in (1, 100):
        first = {b.name: b.found(copies)[0] for b in healthy}
        blamed = [f"{name}: {cause}" for name, cause in first.items() if cause not in NO_FAULT]
        report(f"Healthy, blamed (copies: {copies})", blamed, len(healthy), count_wrong=True)
        print(f"    unknown: {list(first.values()).count('unknown')}")


def print_times(batches: list[SampledBatch], joined: int) -> None:
    """One batch of each cause, copied to a million tokens, with `joined` responses in each row."""
    seconds = {}
    for cause, batch in {b.causes[0]: b for b in reversed(batches) if len(b.causes) == 1}.items():
        mask = batch.arrays["mask"]
        copies, rows = -(-1_000_000 // int(mask.sum())), len(mask) // joined
        arrays = {
            name: np.tile(values.reshape(rows, -1), (copies, 1))
            for name, values in batch.arrays.items()
            if values.ndim == 2
        }
        runs = []
        for _ in range(2):
            start = time.process_time()
            rv.diagnose(rv.Rollouts(**arrays))
            runs.append(time.process_time() - start)
        seconds[cause] = min(runs)
    print(f"CPU seconds for a million tokens in {rows * copies:,} rows, at best of two:")
    print("   ", ", ".join(f"{cause} {value:.2f}" for cause, value in seconds.items()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--without", nargs="*", default=[], choices=["entropy", "tokens"], help="arrays to withhold"
    )
    parser.add_argument("--time", action="store_true", help="also time a million tokens")
    args = parser.parse_args()
    batches = load(args.folder, args.without)
    found = {batch.name: batch.found() for batch in batches}
    print_confusion(batches, found)
    print_accuracy(batches, found)
    if args.time:
        print_times(batches, joined=16)
        print_times(batches, joined=1)


if __name__ == "__main__":
    main()
