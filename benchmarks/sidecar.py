"""Measure the reporter and the sidecar beside their peers, in one run. Linux only.

python -m benchmarks.sidecar --trackio-python .venv-trackio/bin/python [PART ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from operator import truediv
from pathlib import Path
from statistics import median

from benchmarks import scale, servers
from benchmarks.load import flood
from tests.support.postgres import Postgres

CONNECTIONS = 16
SECONDS = 4
ROUNDS = 5


def rate(server, records_per_push):
    """Records per second that were accepted and can be read back."""
    pushes = 2000 if records_per_push == 1 else max(8, 6400 // records_per_push)
    requests = [
        [
            server.request(c, range(n * records_per_push, (n + 1) * records_per_push))
            for n in range(pushes)
        ]
        for c in range(CONNECTIONS)
    ]
    with tempfile.TemporaryDirectory() as folder, server.serve(Path(folder)) as port:
        warm, _ = flood(port, [own[:3] for own in requests], SECONDS)
        time.sleep(server.settling_seconds)
        accepted, seconds = flood(port, [own[3:] for own in requests], SECONDS)
        readable = server.readable((warm + accepted) * records_per_push)
    return (readable - warm * records_per_push) / seconds


def _by_turns(size, peers, ours, rounds):
    """The servers take turns, because a shared machine's speed drifts from minute to minute."""
    rates = defaultdict(list)
    for _ in range(rounds):
        for name, server in (peers | ours()).items():
            rates[name].append(rate(server, size))
    for name, found in rates.items():
        spread = f"{median(found):,.0f} records/s ({min(found):,.0f} to {max(found):,.0f})"
        ratios = {peer: sorted(map(truediv, found, rates[peer])) for peer in peers}
        compared = [
            f"{median(each):.2f}× {peer} ({each[0]:.2f} to {each[-1]:.2f})"
            for peer, each in ratios.items()
            if name not in peers
        ]
        yield f"{size} per push: {name}", ", ".join([spread, *compared])


def _one_run():
    return {"16 ranks of one run": servers.Rlvitals(CONNECTIONS)}


def single_pushes(args):
    return _by_turns(1, {"Pushgateway": servers.Pushgateway()}, _one_run, ROUNDS)


def large_pushes(args):
    size = 64 * args.times
    return _by_turns(size, {"trackio": servers.Trackio(args.trackio_python)}, _one_run, ROUNDS)


def other_ingest(args):
    """One round each, for the cases that are slower."""
    postgres = Postgres().start()

    def ours():
        url = postgres.new_database()
        return {
            "16 runs of one rank": servers.Rlvitals(1),
            "16 ranks, on PostgreSQL": servers.Rlvitals(CONNECTIONS, "--database-url", url),
        }

    batch_peers = {
        "VictoriaMetrics": servers.VictoriaMetrics(),
        "trackio": servers.Trackio(args.trackio_python),
    }
    try:
        yield from _by_turns(1, {"Pushgateway": servers.Pushgateway()}, ours, 1)
        yield from _by_turns(64, batch_peers, ours, 1)
    finally:
        postgres.remove()


def log_call(args):
    script = Path(__file__).with_name("log_call.py")
    with tempfile.TemporaryDirectory() as folder, servers.watched_sidecar(Path(folder)) as sidecar:

        def microseconds(python, *words):
            env = os.environ | servers.OFFLINE | {"TRACKIO_DIR": folder}
            done = subprocess.run(
                [python, script, *words],
                cwd=folder,
                env=env,
                capture_output=True,
                text=True,
                check=True,
            )
            return next(float(line) for line in done.stdout.splitlines() if line[:1].isdigit())

        ours = microseconds(sys.executable, "rlvitals", sidecar.url)
        yield "`Reporter.log`, 20 values", f"{ours:.1f} µs"
        for name, python in (("trackio", args.trackio_python), ("wandb", sys.executable)):
            theirs = microseconds(python, name)
            yield (
                f"`{name}.log`, 20 values",
                f"{theirs:.0f} µs, of which ours is 1/{theirs / ours:.1f}",
            )


def _in_a_folder(part):
    def measure(_args):
        with tempfile.TemporaryDirectory() as folder:
            yield from part(Path(folder))

    return measure


PARTS = {part.__name__: part for part in (log_call, single_pushes, large_pushes, other_ingest)} | {
    part.__name__: _in_a_folder(part) for part in (scale.long_history, scale.many_runs, scale.disk)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--trackio-python", default=sys.executable, type=os.path.abspath)
    parser.add_argument("--times", default=1, type=int, help="multiplies a large push's records")
    args = parser.parse_args()
    print("| Work | Measured |\n|---|---|")
    for part in args.parts or PARTS:
        for work, measured in PARTS[part](args):
            print(f"| {work} | {measured} |", flush=True)


if __name__ == "__main__":
    main()
