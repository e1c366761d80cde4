"""Prometheus and Alertmanager, on the files that compose gives them."""

import os
import re
import shutil
import subprocess
from functools import partial

import pytest
import urllib3

from tests.deploy.files import DEPLOY, SERVICES
from tests.support.alertmanager import Inbox
from tests.support.needs import PATIENCE, ROOT, eventually, free_port, program
from tests.support.server import Server


@pytest.mark.parametrize(
    "words",
    [
        "check config deploy/prometheus/prometheus.yml",
        "check rules --lint-fatal deploy/prometheus/rules.yml",
        "test rules tests/deploy/rules_test.yml",
    ],
)
def test_promtool_passes(words):
    command = [program("promtool"), *words.split()]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stdout + result.stderr


def serving(name, executable, folder, ports, webhook):
    """A compose service's command on loopback, with its waits cut short."""
    config = shutil.copytree(DEPLOY / name, folder / name)
    for file in config.iterdir():
        text = re.sub(r"(_interval|_wait|\bfor): \d+[smh]", r"\1: 1s", file.read_text())
        text = text.replace("# webhook_configs", "webhook_configs")
        text = text.replace("https://pager.example.com/hook", webhook)
        file.write_text(on_loopback(text, ports))
    flags = [
        flag.replace(f"=/etc/{name}/", f"={config}/").replace(f"=/{name}", f"={config}-data")
        for flag in SERVICES[name]["command"]
    ]
    ready = urllib3.util.parse_url(SERVICES[name]["healthcheck"]["test"][-1]).path
    return Server([executable, *flags], folder / f"{name}.log", ports[name], ready)


def on_loopback(text, ports):
    """Move each service's address, which must have the port that compose gives it."""
    for name, port in ports.items():
        inside = SERVICES[name]["ports"][0].split(":")[-1]
        text = text.replace(f"{name}:{inside}", f"127.0.0.1:{port}")
    assert not re.search(rf"\b({'|'.join(SERVICES)}):\d", text)
    return text


def test_alerts_of_the_sidecar_and_about_it_reach_the_receiver(new_sidecar, tmp_path):
    prometheus_program = program("prometheus")
    alertmanager_program = program("prometheus-alertmanager", "alertmanager")
    sidecar = new_sidecar()
    ports = {"sidecar": sidecar.port, "prometheus": free_port(), "alertmanager": free_port()}
    sidecar.env = os.environ | {
        name: on_loopback(value, ports)
        for name, value in SERVICES["sidecar"]["environment"].items()
        if "$" not in value
    }
    with (
        Inbox() as inbox,
        serving("alertmanager", alertmanager_program, tmp_path, ports, inbox.url) as alertmanager,
        serving("prometheus", prometheus_program, tmp_path, ports, inbox.url) as prometheus,
    ):

        def query(expression):
            found = prometheus.get("/api/v1/query", query=expression)["data"]["result"]
            return [float(each["value"][1]) for each in found]

        def received(name, **labels):
            wanted = {"alertname": name, **labels}.items()
            alerts = [alert for body in inbox.bodies for alert in body["alerts"]]
            return [alert for alert in alerts if wanted <= alert["labels"].items()]

        def inhibited():
            alerts = alertmanager.get("/api/v2/alerts")
            return [each["labels"]["alertname"] for each in alerts if each["status"]["inhibitedBy"]]

        sidecar.start()
        # The name by which Prometheus and the demo reach it.
        assert sidecar.request("GET", "/metrics", headers={"Host": "sidecar:9747"}).status == 200
        sidecar.push("grpo")
        eventually(lambda: query("rlvitals_rejection_fraction_count_total") == [0])
        # The steps' own rates average 65%.
        for step, (masked, tokens) in enumerate([(90, 100), (360, 900)] * 5):
            rate = {"rejection_fraction": {"sum": masked, "count": tokens}}
            sidecar.step("grpo", step, rate | dict.fromkeys(["k3", "approxkl", "clipfrac"], 0.001))
        pooled = "run_role:rlvitals_rejection_fraction:ratio_rate10m"
        eventually(lambda: query(pooled) == [pytest.approx(450 / 1000)])

        [alert, *_] = eventually(lambda: received("mask_rate", run="grpo"))
        assert alert["annotations"]["link"].startswith("http://127.0.0.1:9747/")
        assert eventually(inhibited) == ["RlvitalsMaskRateHigh"]

        rules = (DEPLOY / "prometheus/rules.yml").read_text()
        for name in re.findall(r"\brlvitals_\w+\b(?!:)", rules):
            # Over a window, because one scrape that times out hides the series from a plain query.
            assert query(f"last_over_time({name}[10m])"), f"the sidecar does not export {name}"

        # It may have fired before the sidecar was up, or after a slow scrape.
        eventually(lambda: not query('ALERTS{alertname="RlvitalsSidecarDown"}'))
        sidecar.stop()
        inbox.posts.clear()
        down = partial(received, "RlvitalsSidecarDown", instance=f"127.0.0.1:{sidecar.port}")
        eventually(lambda: "firing" in [alert["status"] for alert in down()])
