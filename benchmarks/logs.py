"""What it costs to import a large log, and to follow one: `python -m benchmarks.logs`.

It reads /proc, so it needs Linux. The logs are written to a temporary folder, and deleted.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from rlvitals_service.importers.following import journal, text_tail
from tests.support.needs import eventually
from tests.support.sidecar import Sidecar

COMMAND = [sys.executable, "-m", "rlvitals_service"]
NAMES = ["actor/entropy", "critic/score/mean", *(f"timing_s/part{n}" for n in range(58))]
PREFIX = "\x1b[36m(TaskRunner pid=71)\x1b[0m "
OTHER_OUTPUT = 250 * (
    f"{PREFIX}[prompt] {'A train leaves the station at nine and travels north. ' * 5}\n"
    f"{PREFIX}[response] {'So the next step is 12 - 5 = 7, and we divide by the speed. ' * 9}\n"
    "INFO 03-01 10:00:00 [loggers.py:111] Avg generation throughput: 912.4 tokens/s\n"
)
NEW_LINES = 20


def step_line(kind, step):
    values = {name: random.random() for name in NAMES}
    if kind == "jsonl":
        return json.dumps({"step": step, **values}) + "\n"
    pairs = " - ".join(f"{name}:{value}" for name, value in values.items())
    return f"{PREFIX}step:{step} - {pairs}\n"


def write_log(path, kind, megabytes):
    """Returns the number of steps."""
    other = OTHER_OUTPUT if kind == "console" else ""
    step = 0
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            step += 1
            file.write(other + step_line(kind, step))
    return step


def has_step(sidecar, run, step):
    return bool(sidecar.points(run, "entropy", **{"from": step}))


def usage(pid):
    """A process's CPU seconds, bytes read and peak megabytes so far."""
    folder = Path(f"/proc/{pid}")
    ticks = (folder / "stat").read_text().rpartition(")")[2].split()[11:13]
    cpu = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    read = int((folder / "io").read_text().split()[1])
    peak = int((folder / "status").read_text().partition("VmHWM:")[2].split()[0]) / 1e3
    return cpu, read, peak


def measure_import(path, sidecar, run, steps):
    start = time.monotonic()
    words = ["import", path, "--run", run, "--url", sidecar.url]
    process = subprocess.Popen(COMMAND + words, stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    seconds = time.monotonic() - start
    assert status == 0
    assert has_step(sidecar, run, steps)
    return (
        f"import: {seconds:.1f} s, CPU {used.ru_utime + used.ru_stime:.1f} s, "
        f"peak {used.ru_maxrss / 1e3:.0f} MB"
    )


def store_position(path, sidecar, run):
    """As if an earlier watcher had read all but the last megabyte."""
    offset = max(0, path.stat().st_size - 10**6)
    kept = journal.Journal(journal.default_path(path, run, sidecar.url))
    with closing(kept), kept.transaction(), path.open("rb") as file:
        kept.state.text = text_tail.TextPosition(offset, 1, text_tail._mark(file, offset))


def measure_watch(path, sidecar, run, steps, kind):
    words = ["watch", path, "--run", run, "--url", sidecar.url]
    with subprocess.Popen(COMMAND + words, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: time.sleep(0.5) or has_step(sidecar, run, steps), timeout=1800)
            caught_up_cpu, caught_up_read, _ = usage(process.pid)
            delays = []
            for step in range(steps + 1, steps + 1 + NEW_LINES):
                time.sleep(random.uniform(0, 0.25))
                with path.open("a") as file:
                    file.write(step_line(kind, step))
                start = time.monotonic()
                eventually(lambda step=step: has_step(sidecar, run, step))
                delays.append(time.monotonic() - start)
            cpu, read, peak = usage(process.pid)
        finally:
            process.terminate()
    return (
        f"watch: catching up CPU {caught_up_cpu:.1f} s, peak {peak:.0f} MB; a new line: "
        f"median {statistics.median(delays):.2f} s, longest {max(delays):.2f} s, "
        f"CPU {(cpu - caught_up_cpu) / NEW_LINES * 1e3:.0f} ms, "
        f"{(read - caught_up_read) / NEW_LINES / 1e3:.0f} kB read"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1, 100, 1000])
    parser.add_argument("--kind", choices=["console", "steps-only", "jsonl"], default="console")
    parser.add_argument("--only", choices=["import", "watch"])
    parser.add_argument("--restart", action="store_true", help=store_position.__doc__)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["XDG_STATE_HOME"] = name
        sidecar = Sidecar(folder).start()
        try:
            for size in options.megabytes:
                path = folder / f"{size}.log"
                steps = write_log(path, options.kind, size)
                print(f"{size} MB, {steps} steps of {len(NAMES)} values", flush=True)
                if options.only != "watch":
                    print(measure_import(path, sidecar, f"imported-{size}", steps), flush=True)
                if options.only != "import":
                    run = f"watched-{size}"
                    if options.restart:
                        store_position(path, sidecar, run)
                    print(measure_watch(path, sidecar, run, steps, options.kind), flush=True)
                path.unlink()
        finally:
            sidecar.stop()


if __name__ == "__main__":
    main()
