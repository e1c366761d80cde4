"""Write a sample of what the W&B export and the Alertmanager receiver store.

Run `python -m tests.formats.make_exports NUMBER` after `tests.formats.make`, with the same number.
"""

import gzip
import json
import os
import sys
import tempfile
from pathlib import Path

from tests.formats.make import record
from tests.support.alertmanager import Inbox
from tests.support.needs import eventually
from tests.support.patience import WANDB
from tests.support.sidecar import Sidecar
from tests.support.wandb import read_runs


def main(target, scratch):
    """The run `late` has a partial step that W&B's export still waits for.

    The run `old` was rolled back, so it is in its second W&B run. Alertmanager has been told of
    its incident, which still fires.
    """
    sidecar = Sidecar(scratch, "--step-timeout", 1).start()
    sidecar.push("late", record(0, 10), rank=0, world_size=2, started=1)
    eventually(lambda: "partial" in str(sidecar.points("late", "rejection_fraction")))
    sidecar.stop()

    with Inbox() as inbox:
        flags = ["--wandb-project", "p", "--alertmanager-url", inbox.url]
        sidecar = Sidecar(scratch, *flags, constants=WANDB).start()
        sidecar.push("old", *(record(step, 2) for step in range(40)), attempt=1, started=1)
        sidecar.push("old", record(38, 2), record(39, 90), attempt=2, started=2)
        eventually(lambda: 'deliveries_total{receiver="wandb"} 1.0' in sidecar.get("/metrics"))
        [alert] = eventually(lambda: inbox.bodies)[0]
        sidecar.stop()

    sent = {
        "wandb_run_id": read_runs(sidecar.data_dir)[-1].id,
        "alertmanager": {key: alert[key] for key in ("labels", "startsAt")},
    }
    (target / "exports.json").write_text(json.dumps(sent, indent=2) + "\n")
    database = (sidecar.data_dir / "rlvitals.db").read_bytes()
    (target / "exports.db.gz").write_bytes(gzip.compress(database))


if __name__ == "__main__":
    os.environ["WANDB_MODE"] = "offline"
    with tempfile.TemporaryDirectory() as name:
        main(Path(__file__).with_name(sys.argv[1]), Path(name))
