"""Score the default alert rules on real runs and on simulated incidents.

    python benchmarks/alerts.py
    python benchmarks/alerts.py --seeds --runs-in DIR    # No simulation, and more real runs.

The runs and the simulator are in the reference data beside the repository. A further folder needs
an `index.json` like that of `real_runs`. Every run goes through `rlvitals backtest`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean, pstdev

from typer.testing import CliRunner

from rlvitals_service import cli

SHARED = Path(__file__).parents[2] / "shared"
MASK_RATE = "rejection_fraction"
IN_TIME = {"spike": 0, "shift": 2, "one_rank": 2, "ramp": 60}
"""For each kind of simulated incident, how many steps after its onset it must be caught."""
POINTS_IN_TIME, DEAD_STEPS_IN_TIME = 3, 15
PUBLIC_RUNS = [
    {"file": "collapse.jsonl", "label": "incident", "onset": 56},
    {"file": "truncation_jump.jsonl", "label": "incident", "onset": 153},
    {"file": "noisy_small_batch.jsonl", "label": "healthy"},
    {"file": "healthy_verl.jsonl", "label": "healthy"},
    {"file": "healthy_trl.jsonl", "label": "healthy"},
]
"""The folder `public_runs` has no index, so these are the labels from its description."""


def backtest(path):
    """Each run's alerts that are warnings or worse, in the order in which they fired."""
    arguments = ["backtest", "--json", "--fail-on", "never", str(path)]
    result = CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
    if result.exit_code:
        sys.exit(result.output)
    return {
        run["run"]: sorted(
            (alert for alert in run["alerts"] if alert["severity"] != "info"),
            key=lambda alert: alert["step"],
        )
        for run in json.loads(result.stdout)["runs"]
    }


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|")


def print_header(*cells):
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def logged_steps(path):
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return sorted({record["step"] for row in rows for record in row.get("records", [row])})


def listed(alerts):
    return ", ".join(f"`{alert['rule']}` at {alert['step']}" for alert in alerts)


def score_failure(run, steps, alerts):
    """Print a failure's row. Only an alert from its onset on counts, and earlier ones are shown."""
    onset = run["onset"]
    earlier = [alert for alert in alerts if alert["step"] < onset]
    first = next((alert for alert in alerts if alert["step"] >= onset), None)
    standing = [a for a in earlier if a["resolved_step"] is None or a["resolved_step"] > onset]
    if first is None:
        delay, in_time = "", False
    elif run["label"] == "dead":
        in_time = first["step"] - onset < DEAD_STEPS_IN_TIME
        delay = f"{first['step'] - onset} steps"
    else:
        points = sum(onset < step <= first["step"] for step in steps)
        delay, in_time = f"{points} points", points <= POINTS_IN_TIME
    verdict = (
        "in time" if in_time else "already firing" if standing else "late" if first else "missed"
    )
    name = Path(run["file"]).stem
    print_row(name, onset, listed([first] if first else []), delay, verdict, listed(earlier))
    return verdict


def score_folder(folder):
    index = folder / "index.json"
    is_public = folder.name == "public_runs" and not index.exists()
    runs = PUBLIC_RUNS if is_public else json.loads(index.read_text(encoding="utf-8"))
    print_header(folder.name, "Onset", "First alert", "Delay", "Verdict", "Alerts before the onset")
    verdicts, healthy = Counter(), Counter()
    for run in runs:
        if run["label"] not in ("healthy", "incident", "dead"):
            continue
        path = folder / run["file"]
        [alerts], steps = backtest(path).values(), logged_steps(path)
        if run["label"] != "healthy":
            verdicts[score_failure(run, steps, alerts)] += 1
            continue
        incidents = len({alert["incident"] for alert in alerts})
        healthy.update(runs=1, points=len(steps), incidents=incidents)
        if alerts:
            print_row(path.stem, "healthy", listed(alerts), "", f"false incidents: {incidents}", "")
    counts = [
        f"{verdicts[each]} {each}" for each in ("in time", "already firing", "late", "missed")
    ]
    print(f"\nOf {verdicts.total()} failures: {', '.join(counts)}.")
    print("Incidents in {runs} healthy runs ({points:,} points): {incidents}.".format_map(healthy))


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
    starts = [step for step, now in enumerate(high) if now and not (step and high[step - 1])]
    return [{"step": step, "suspects": []} for step in starts]


def z_score(sigmas):
    return lambda past, rate: len(past) >= 20 and rate > fmean(past) + sigmas * pstdev(past)


PEERS = {
    "Above 5%": lambda past, rate: rate > 0.05,
    "Above 30%": lambda past, rate: rate > 0.3,
    "3σ over the last 50 steps": z_score(3),
    "5σ over the last 50 steps": z_score(5),
}


def first_suspects(alert):
    """Those that it named when it fired. A firing alert's own `suspects` follow later steps."""
    return (alert.get("initial") or alert)["suspects"]


def score_simulated(run, alerts):
    kind, onset = run["kind"], run["onset"]
    first, last = onset, onset if kind == "spike" else run["steps"] - 1
    faulty = range(0) if kind == "healthy" else range(first, last + 1)
    guilty = [{"rank": str(run["bad_rank"])}] if kind == "one_rank" else []
    tally = Counter(healthy=run["steps"] - len(faulty), alerts=len(alerts))
    for alert in alerts:
        tally["false"] += alert["step"] not in faulty
        allowed = guilty if alert["step"] in faulty else []
        named = alert["suspects"] + first_suspects(alert)
        tally["innocent"] += any(suspect not in allowed for suspect in named)
    if kind != "healthy":
        timely = [alert for alert in alerts if 0 <= alert["step"] - onset <= IN_TIME[kind]]
        tally.update(incidents=1, caught=bool(timely))
        if guilty:
            tally.update(one_rank=1, named=bool(timely) and first_suspects(timely[0])[:1] == guilty)
    return tally


def simulate(generator, seeds, runs, with_peers):
    tallies = defaultdict(Counter)
    for seed in seeds:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            flags = ["--seed", str(seed), "--runs", str(runs), "--out", folder]
            subprocess.run([sys.executable, generator, *flags], check=True)
            found = {"rlvitals": backtest(folder / "pushes.jsonl")}
            if with_peers:
                rates = keep_token_fraction(folder / "pushes.jsonl", folder / "tokens.jsonl")
                found["rlvitals, token fraction only"] = backtest(folder / "tokens.jsonl")
                for peer, is_high in PEERS.items():
                    found[peer] = {run: onsets(each, is_high) for run, each in rates.items()}
            for run in json.loads((folder / "truth.json").read_text()):
                for rule, alerts in found.items():
                    tallies[rule].update(score_simulated(run, alerts[run["run"]]))

    false_alarms = "False alarms per 1,000 healthy steps"
    innocent = "Alerts that name an innocent rank or slice"
    print_header("Rule", "Caught in time", false_alarms, "Bad rank named first", innocent)
    for rule, t in tallies.items():
        where = share(t["named"], t["one_rank"]), share(t["innocent"], t["alerts"])
        false = f"{1000 * t['false'] / t['healthy']:.2f}"
        print_row(
            rule, share(t["caught"], t["incidents"]), false, *(("", "") if rule in PEERS else where)
        )


def share(part, whole):
    return f"{part} of {whole} ({part / whole:.1%})" if whole else "none"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    option = parser.add_argument
    option("--shared", type=Path, default=SHARED, help="the folder of reference data")
    option("--runs-in", type=Path, nargs="+", default=[], help="further folders of labelled runs")
    option("--seeds", type=int, nargs="*", default=[101], help="none skips the simulator")
    option("--runs", type=int, default=100, help="simulated runs for each seed")
    option("--peers", action="store_true", help="also score a fixed threshold and a z-score")
    option("--generator", type=Path, help="the simulator, if it is not in the reference data")
    args = parser.parse_args()
    folders = [args.shared / "data/real_runs", args.shared / "data/public_runs", *args.runs_in]
    if absent := [folder for folder in folders if not folder.is_dir()]:
        parser.error(f"{absent[0]} is not a folder. --shared says where the reference data is.")
    for folder in folders:
        score_folder(folder)
    if args.seeds:
        generator = args.generator or args.shared / "tools/alert_scenarios.py"
        simulate(generator, args.seeds, args.runs, args.peers)


if __name__ == "__main__":
    main()
