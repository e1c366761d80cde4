from tests.support.needs import eventually


def test_a_mask_rate_spike_shows_in_the_api_the_log_and_prometheus(sidecar, run):
    for step, rejected in enumerate([20, 22, 18, 25, 19] * 6 + [310]):
        sidecar.step(run, step, {"rejection_fraction": {"sum": rejected, "count": 1000}})
    [alert] = eventually(lambda: sidecar.get("/v1/alerts", run=run)["alerts"])
    assert (alert["metric"], alert["step"], alert["value"]) == ("rejection_fraction", 30, 0.31)
    assert (alert["state"], alert["severity"] != "info") == ("firing", True)
    eventually(lambda: alert["message"] in sidecar.log)
    lines = sidecar.get("/metrics").splitlines()
    [line] = [each for each in lines if each.startswith("rlvitals_alert_firing") and run in each]
    assert line.endswith(" 1.0")
