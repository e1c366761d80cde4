"""Which alerts come from an imported file. They are history, and say nothing of a live job."""

from rlvitals_service.alerts import storage
from rlvitals_service.alerts.model import Alert
from rlvitals_service.store import streams
from rlvitals_service.store.database import Transaction


def is_history(tx: Transaction, alert: Alert, position: int | None = None) -> bool:
    """Whether its role was being imported at this position in the log, or else is so now."""
    stream = streams.find(tx, alert.run, alert.role)
    return stream is not None and stream.contents.is_history(position)


def load_marked(tx: Transaction, run: str | None = None) -> list[Alert]:
    """As `storage.load`, but this also marks the firing alerts that an earlier version stored."""
    alerts = storage.load(tx, run)
    for alert in alerts:
        if alert.state == "firing" and not alert.imported:
            alert.imported = is_history(tx, alert)
    return alerts
