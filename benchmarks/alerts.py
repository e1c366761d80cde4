"""Score the default alert rules on simulated incidents, beside a fixed threshold and a z-score.

    python benchmarks/alerts.py --seeds 101 102 103

The runs come from `alert_scenarios.py`, in the reference data beside the repository, and go
through `rlvitals backtest`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean, pstdev

GENERATOR = Path(__file__).parents[2] / "shared/tools/alert_scenarios.py"
IN_TIME = {"spike": 0, "shift": 2, "one_rank": 2, "ramp": 60}
MASK_RATE = "rejection_fraction"


def backtest(pushes):
    """Each run's warnings, as (step, first suspect)."""
    command = [sys.executable, "-m", "rlvitals_service", "backtest", "--json", "--fail-on", "never"]
    output = subprocess.run([*command, pushes], stdout=subprocess.PIPE, check=True).stdout
    return {
        result["run"]: [
            (alert["step"], next(iter(alert["suspects"]), None))
            for alert in result["alerts"]
            if alert["severity"] != "info"
        ]
        for result in json.loads(output)["runs"]
    }


def keep_token_fraction(source, target):
    """Write the pushes as a sender with only the token fraction would, and return each run's."""
    totals = defaultdict(lambda: defaultdict(lambda: [0, 0]))
    with source.open() as lines, target.open("w") as out:
        for push in map(json.loads, lines):
            [record] = push["records"]
            stat = record["stats"][MASK_RATE]
            record["stats"] = {MASK_RATE: stat}
            print(json.dumps(push), file=out)
            total = totals[push["run"]][record["step"]]
            total[:] = total[0] + stat["sum"], total[1] + stat["count"]
    return {run: [lost / all_ for lost, all_ in steps.values()] for run, steps in totals.items()}


def onsets(rates, is_high):
    """A peer alerts when its condition turns true, not at every step that it holds."""
    high = [is_high(rates[max(0, step - 50) : step], rate) for step, rate in enumerate(rates)]
    return [(step, None) for step, now in enumerate(high) if now and not (step and high[step - 1])]


def z_score(sigmas):
    return lambda past, rate: len(past) >= 20 and rate > fmean(past) + sigmas * pstdev(past)


PEERS = {
    "Above 5%": lambda past, rate: rate > 0.05,
    "Above 30%": lambda past, rate: rate > 0.3,
    "3σ over the last 50 steps": z_score(3),
    "5σ over the last 50 steps": z_score(5),
}


def score(run, alerts):
    kind, onset = run["kind"], run["onset"]
    first, last = onset, onset if kind == "spike" else run["steps"] - 1
    faulty = range(0) if kind == "healthy" else range(first, last + 1)
    tally = Counter(healthy=run["steps"] - len(faulty))
    tally["false"] = sum(step not in faulty for step, _ in alerts)
    if kind != "healthy":
        timely = [suspect for step, suspect in alerts if 0 <= step - onset <= IN_TIME[kind]]
        tally.update(incidents=1, caught=bool(timely))
        if kind == "one_rank":
            tally.update(one_rank=1, named=timely[:1] == [{"rank": str(run["bad_rank"])}])
        else:
            tally.update(everywhere=1, blamed=any(timely))
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    parser.add_argument("--runs", type=int, default=200, help="for each seed")
    parser.add_argument("--generator", type=Path, default=GENERATOR)
    args = parser.parse_args()

    tallies = defaultdict(Counter)
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            flags = ["--seed", str(seed), "--runs", str(args.runs), "--out", folder]
            subprocess.run([sys.executable, args.generator, *flags], check=True)
            rates = keep_token_fraction(folder / "pushes.jsonl", folder / "tokens.jsonl")
            found = {
                "rlvitals": backtest(folder / "pushes.jsonl"),
                "rlvitals, token fraction only": backtest(folder / "tokens.jsonl"),
            }
            for peer, is_high in PEERS.items():
                found[peer] = {run: onsets(each, is_high) for run, each in rates.items()}
            for run in json.loads((folder / "truth.json").read_text()):
                for rule, alerts in found.items():
                    tallies[rule].update(score(run, alerts[run["run"]]))

    print("| Rule | Caught in time | False alarms per 1,000 healthy steps ", end="")
    print("| Bad rank named first | A rank wrongly named |\n|---|---|---|---|---|")
    for rule, t in tallies.items():
        caught = f"{t['caught']} of {t['incidents']} ({t['caught'] / t['incidents']:.1%})"
        causes = f"{t['named']} of {t['one_rank']} | {t['blamed']} of {t['everywhere']}"
        causes = "|" if rule in PEERS else causes
        print(f"| {rule} | {caught} | {1000 * t['false'] / t['healthy']:.2f} | {causes} |")


if __name__ == "__main__":
    main()
