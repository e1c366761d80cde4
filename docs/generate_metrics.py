"""Write docs/metrics.md from the catalog: `python docs/generate_metrics.py`."""

from itertools import groupby
from pathlib import Path

from rlvitals import catalog

PATH = Path(__file__).with_name("metrics.md")
INTRODUCTION = f"""\
<!-- Written by docs/generate_metrics.py from the catalog. Edit those, not this file. -->
# Metrics

`d = logp - old_logp` and `r = e^d` measure policy drift, and `A` is the advantage.
`x = logp - rollout_logp` and `ρ = e^x` measure engine mismatch, before any rejection.

- Only tokens where `mask` is true count. A sequence counts if it has such a token.
- A NaN or infinite input goes into `nonfinite`, not `count`. The rejection rates count it anyway.
- A log-ratio is clamped to ±{catalog.LOG_RATIO_LIMIT:g} before every use but the vetoes'.
- Any other name is welcome too, and is pooled in the same way.
- Evaluations go in the role `eval`. Their scores are `reward` and `reward/NAME`. Higher is better.

Every metric is a `Summary`. Summaries merge with `+`, in any order.

| Field | Is |
|---|---|
| `count`, `sum`, `mean` | Over the finite observations. With none, `mean` is `None`, never 0. |
| `variance`, `min`, `max` | Of the population. `None` if any part came without it. |
| `nonfinite` | The NaN and infinite observations. |
| `mean_of_means` | The plain average of the micro-batches' means: what a naive logger shows. |
"""


def render() -> str:
    metrics = list(catalog.METRICS.values())
    after = metrics.index(catalog.METRICS["seq_rejection_fraction"]) + 1
    metrics[after:after] = [catalog.describe(f"{catalog.CRITERION_PREFIX}CRITERION")]
    after = metrics.index(catalog.METRICS["reward"]) + 1
    metrics[after:after] = [catalog.describe(f"{catalog.COMPONENT_PREFIX}NAME")]
    metrics.append(catalog.describe(f"{catalog.SECONDS_PREFIX}PHASE"))
    lines = [INTRODUCTION.rstrip()]
    for group, members in groupby(metrics, key=lambda metric: metric.group):
        lines += ["", f"## {group}", "", "| Metric | Over | Value | Meaning |", "|---|---|---|---|"]
        lines += [f"| `{m.name}` | {m.over} | {m.formula} | {m.meaning} |" for m in members]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PATH.write_text(render(), encoding="utf-8")
