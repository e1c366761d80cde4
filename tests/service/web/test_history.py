"""What was imported or rolled back does not pass for a live run, in any place that shows it."""

import re

from playwright.sync_api import expect

from rlvitals_service.alerts import imported, storage

COLLAPSE = [0.02] * 60 + [0.9] * 10


def exposed(sidecar, run):
    """The sums of `rlvitals_alert_firing` and of `rlvitals_alerts_total`."""
    text = sidecar.get("/metrics")
    return [
        sum(map(float, re.findall(rf'^rlvitals_{name}{{.*run="{run}".*}} (.*)$', text, re.M)))
        for name in ("alert_firing", "alerts_total")
    ]


def test_an_imported_collapse_is_history_until_a_live_run_repeats_it(tab, sidecar, run, tmp_path):
    log = tmp_path / "old.csv"
    rows = [f"{step},{rate}" for step, rate in enumerate(COLLAPSE)]
    log.write_text("\n".join(["step,rejection_fraction", *rows]))
    assert sidecar.command("import", log, "--run", run).returncode == 0
    assert [alert["imported"] for alert in sidecar.alerts(run=run)] == [True]
    assert exposed(sidecar, run) == [0, 0]
    listed = sidecar.command("alerts", "--run", run).stdout
    assert "imported, unresolved where the file ends" in listed

    page = tab.open(sidecar, run=run)
    expect(page.locator("#signs")).to_contain_text("Imported")
    expect(page.locator(".verdict")).to_contain_text("The imported file ends with 1 alert")
    expect(page.locator(".alert")).to_contain_text("unresolved where the file ends")
    expect(page.locator(".alert")).not_to_contain_text(re.compile("firing|just now|rank|Mute"))

    for step in range(50, 60):
        sidecar.step(run, step, {"rejection_fraction": {"sum": 900, "count": 1000}}, attempt=1)
    assert [alert["imported"] for alert in sidecar.alerts(run=run)] == [True, False]
    assert exposed(sidecar, run) == [1, 1]
    expect(page.locator("#signs .pill")).to_have_text(["Critical", "Resumed from step 50"])


def test_an_imported_alert_that_was_stored_unmarked_is_marked_when_read(store):
    store.commit({"run": "r", "imported": True, "records": [{"step": 0, "stats": {"a": 1}}]})
    fields = {"run": "r", "role": "trainer", "attempt": 0, "rule": "nonfinite", "metric": "a"}
    fields |= {"severity": "critical", "step": 0, "first_step": 0, "message": "", "fired_at": 1}
    with store.database.write() as tx:
        storage.save(tx, storage.Alert(id=1, value=None, baseline=None, **fields))
        assert [alert.imported for alert in imported.load_marked(tx, "r")] == [True]
