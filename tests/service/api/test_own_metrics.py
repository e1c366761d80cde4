"""The sidecar's metrics of itself."""

import asyncio
import time

import pytest
from prometheus_client import generate_latest

from rlvitals_service import settings
from rlvitals_service.api.health import registry
from rlvitals_service.intake import limits, parse
from rlvitals_service.sidecar import Sidecar
from tests.support.prometheus import lint, samples


def test_the_sidecar_counts_its_own_pushes(new_sidecar):
    sidecar = new_sidecar().start()
    for _ in range(2):
        sidecar.push("r", {"seq": 0, "step": 0}, {"seq": 1, "step": 1}, started=1.0)
    for role in range(1, limits.MAX_ROLES):
        sidecar.push("r", role=f"role{role}")
    one_role_too_many = {"run": "r", "role": "last", "records": [{"step": 0}]}
    assert sidecar.request("POST", "/v1/push", json=one_role_too_many).status == 422
    stored = 2 + limits.MAX_ROLES - 1
    text = sidecar.get("/metrics")
    own = {name.removeprefix("rlvitals_sidecar_"): v for name, v in samples(text).items()}
    assert (own["pushes_total"], own["records_total"], own["refusals_total"]) == (stored, 2, 1)
    assert (own["commits_total"], own["waiting_bytes"]) == (stored + 1, 0)
    assert own["commit_seconds_total"] > 0
    assert not lint(text)


def test_alert_lag_lasts_until_the_rules_have_judged_a_step(tmp_path, monkeypatch):
    sidecar = Sidecar(settings.load(data_dir=tmp_path))  # Its workers are not started.

    def lag():
        text = b"".join(registry(sidecar).text(generate_latest)).decode()
        return samples(text)["rlvitals_sidecar_alert_lag_seconds"]

    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    push = b'{"run": "r", "records": [{"step": 0, "last": true, "stats": {"a": 1}}]}'
    asyncio.run(sidecar.writer.store(parse.parse_push(push)))
    now += 7
    assert lag() == pytest.approx(7)
    sidecar.alerter.turn()
    assert lag() == 0
    sidecar.database.close()
