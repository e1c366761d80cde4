"""A real critical alert for a trainer's run, at a moment that the test chooses."""

from tests.support.needs import eventually


def raise_critical_alert(sidecar, run, reporter):
    """Have another role reject most tokens, and wait until `reporter` has heard of it."""
    records = []
    for step in range(1, 75):
        rejected = {"sum": 100 + step % 3 if step < 60 else 9000, "count": 10_000}
        records.append({"step": step, "last": True, "stats": {"rejection_fraction": rejected}})
    sidecar.push(run, *records, role="critic")
    assert "critical" in [each["severity"] for each in sidecar.alerts(run=run)]
    eventually(lambda: any(each["severity"] == "critical" for each in reporter.alerts()))
