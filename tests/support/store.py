"""The store without HTTP, on a clock that the test sets."""

import json

import msgspec

from rlvitals.wire import MAX_INTEGER
from rlvitals_service.intake import parse, uploads
from rlvitals_service.store import blocks, log, points, streams, timeouts, totals
from rlvitals_service.store.attachments.saving import RolloutSaver
from rlvitals_service.store.database import Database
from rlvitals_service.store.ingest import ingest
from rlvitals_service.store.series import Window
from tests.support.responses import upload_body


class Store:
    def __init__(self, folder, url=None):
        self.folder, self.url = folder, url
        folder.mkdir(parents=True, exist_ok=True)  # PostgreSQL has no need of it, but exports do.
        self.database = Database(folder, url)
        self.now = 1000.0

    def reopen(self):
        self.database.close()
        self.database = Database(self.folder, self.url)

    def commit(self, *pushes):
        batch = [parse.parse_push(json.dumps(push).encode()) for push in pushes]
        with self.database.write() as tx:
            return ingest(tx, batch, self.now)

    def push(self, *records, run="r", **fields):
        return self.commit({"run": run, "records": records, **fields})[0]

    def step(self, step, stats, last=True, **fields):
        return self.push({"step": step, "last": last, "stats": stats}, **fields)

    def upload(self, step, responses, run="r", budget=10**9, alert_steps=(), **fields):
        saver = RolloutSaver(self.database, budget, lambda _tx, _run: alert_steps)
        return saver.save(
            uploads.parse_upload(upload_body(run, step, responses, **fields)), self.now
        )

    def wait(self, seconds, timeout=120):
        self.now += seconds
        while timeouts.expire(self.database, self.now, timeout):
            pass

    def pack(self):
        while blocks.pack(self.database):
            pass

    def series(self, metric, run="r", role="trainer", by=None, limit=None, **window):
        window = {"first": 0, "last": MAX_INTEGER} | window
        with self.database.read() as tx:
            stream = streams.find(tx, run, role)
            found = points.read(tx, Window(stream.id, **window), metric, by, limit)
        return json.loads(msgspec.json.encode(found))

    def points(self, metric, **options):
        found = self.series(metric, **options)
        return found[0]["points"] if found else []

    def column(self, field, metric="a", **options):
        return {point["step"]: point[field] for point in self.points(metric, **options)}

    def log(self, run="r", role="trainer"):
        with self.database.read() as tx:
            changes = log.read(tx, 0, 10**6, streams.find(tx, run, role).id)
        return [(change.kind.value, change.step) for change in changes]

    def totals(self, run="r", role="trainer"):
        with self.database.read() as tx:
            return totals.load(tx, streams.find(tx, run, role).id)
