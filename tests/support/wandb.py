"""Reading offline W&B runs back, with the SDK's own reader."""

import json
import subprocess
import sys
from dataclasses import dataclass, field

from tests.support.needs import PATIENCE


@dataclass
class WandbRun:
    """One W&B run, over all the times that it was resumed.

    Attributes:
        rows: Its history, without the keys that the SDK keeps for itself.
        records: Everything that the SDK wrote, such as alerts and definitions of metrics.
    """

    id: str
    project: str
    group: str
    name: str
    rows: list = field(default_factory=list)
    records: list = field(default_factory=list)

    def series(self, key):
        return [(row["step"], row[key]) for row in self.rows if key in row]

    def of_type(self, kind):
        return [record[kind] for record in self.records if record["type"] == kind]


def files(data_dir):
    """A file for each time that a W&B run was opened, oldest first."""
    found = (data_dir / "wandb").glob("offline-run-*/run-*.wandb")
    return sorted(found, key=lambda path: path.stat().st_mtime_ns)


def read_runs(data_dir, skip=()):
    """The W&B runs under a sidecar's data folder, by group and then in the order they began."""
    runs = {}
    for path in files(data_dir):
        if path in skip:
            continue
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(path)]
        output = subprocess.run(command, capture_output=True, check=True, timeout=PATIENCE).stdout
        records = [json.loads(line) for line in output.splitlines()]
        about = next(record["run"] for record in records if record["type"] == "run")
        names = [about[key] for key in ("run_id", "project", "run_group", "display_name")]
        run = runs.setdefault(names[0], WandbRun(*names))
        run.records += records
        run.rows += [_own(r["history"]["item"]) for r in records if r["type"] == "history"]
    return sorted(runs.values(), key=lambda run: (run.group, int(run.id.rpartition("-")[2])))


def _own(item):
    return {key: value for key, value in item.items() if not key.startswith("_")}
