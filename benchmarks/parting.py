"""How often two runs are wrongly said to part, and how near a true parting is placed.

Run it as `python -m benchmarks.parting`. It uses the limits for runs whose configs differ.
"""

import json
from pathlib import Path

import numpy as np

from rlvitals_service.overview import parting
from rlvitals_service.overview.comparison import WATCHED

REAL_RUNS = Path(__file__).parents[2] / "shared" / "data" / "real_runs"
PAIRS = 500
LENGTHS = (30, 200, 1000)


def reward(rng: np.random.Generator, steps: int, carried: float) -> parting.Values:
    """About 0.5, with noise of 0.1, of which the share `carried` lasts into the next step."""
    noise = rng.normal(size=steps)
    for step in range(1, steps):
        noise[step] = carried * noise[step - 1] + np.sqrt(1 - carried**2) * noise[step]
    return 0.5 + 0.1 * noise


def simulated() -> None:
    rng, least = np.random.default_rng(1), WATCHED["reward"]
    for steps in LENGTHS:
        for carried in (0.0, 0.8):
            pairs = [[reward(rng, steps, carried) for _ in "ab"] for _ in range(PAIRS)]
            false = sum(parting.find(a, b, least) is not None for a, b in pairs)
            fall = 0.4 * (np.arange(steps) >= steps // 2)
            splits = [parting.find(a, b - fall, least) for a, b in pairs]
            errors = [abs(split.onset - steps // 2) for split in splits if split]
            print(
                f"{steps} steps, autocorrelation {carried}: {false / PAIRS:.1%} false, "
                f"{len(errors) / PAIRS:.0%} of falls found, "
                f"9 in 10 of them within {np.quantile(errors, 0.9):.0f} steps"
            )


def real() -> None:
    """A real run's odd and even steps stand in for two seeds, with its own trend and noise."""
    compared, parted = 0, []
    for path in sorted(REAL_RUNS.glob("*.jsonl")):
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        for metric, least in WATCHED.items():
            values = np.array([row.get(metric) for row in rows], dtype=float)
            values = values[np.isfinite(values)]
            if (half := len(values) // 2) >= parting.MIN_STEPS:
                compared += 1
                if parting.find(values[0::2][:half], values[1::2][:half], least):
                    parted.append(f"{path.stem} {metric}")
    print(f"Real runs, odd against even steps: {len(parted)} of {compared} series part {parted}")


if __name__ == "__main__":
    simulated()
    real()
