"""Queueing a made-up notification."""

import time

from rlvitals_service.alerts import model, storage
from rlvitals_service.notify import outbox


def notify(store, courier, incident=1, state="firing", ago=0, reason=None, sequence=0, **fields):
    at = time.time() - ago
    about = {"run": "r", "role": "trainer", "rule": "mask", "metric": "m", "severity": "warning"}
    about |= {"attempt": 0, "step": 3, "first_step": 3, "value": 1.0, "baseline": 0.0}
    about |= {"message": "High.", "fired_at": at, "state": state}
    alert = model.Alert(id=incident, incident=incident, **about | fields)
    notification = model.Notification(
        incident, alert.run, state, alert.severity, at, [alert], reason, sequence
    )
    with store.database.write() as tx:
        storage.save(tx, alert)
        outbox.enqueue([courier.receiver], tx, notification)
    return alert
