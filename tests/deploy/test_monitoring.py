"""Prometheus and Alertmanager, on the files that compose gives them."""

import os
import re
import shutil
import subprocess
from functools import partial

import pytest
import urllib3

from tests.deploy.files import DEPLOY, SERVICES, environment
from tests.support.alertmanager import Inbox
from tests.support.needs import PATIENCE, ROOT, eventually, free_port, program
from tests.support.patience import WANDB
from tests.support.server import Server
from tests.support.wandb import read_runs


@pytest.mark.parametrize(
    "words",
    [
        "check config --syntax-only deploy/prometheus/prometheus.yml",
        "check rules --lint-fatal deploy/prometheus/rules.yml",
        "test rules tests/deploy/rules_test.yml",
    ],
)
def test_promtool_passes(words):
    command = [program("promtool"), *words.split()]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stdout + result.stderr


def serving(name, services, executable, folder, ports, webhook=None, slack=None):
    """A rendered service's command on loopback, with its waits cut short."""
    service = services[name]
    config = shutil.copytree(DEPLOY / name, folder / name)
    token_file = ("/tmp/rlvitals-token", str(folder / "token"))
    destinations = {"pager": ("webhook_configs", webhook), "slack": ("slack_configs", slack)}
    for file in config.iterdir():
        text = re.sub(r"(_interval|_wait|\bfor): \d+[smh]", r"\1: 1s", file.read_text())
        for host, (key, url) in destinations.items():
            if url:
                text = text.replace(f"# {key}", key).replace(
                    f"https://{host}.example.com/hook", url
                )
        file.write_text(on_loopback(text.replace(*token_file), ports))
    flags = [
        flag.replace(f"=/etc/{name}/", f"={config}/").replace(f"=/{name}", f"={config}-data")
        for flag in service["command"]
    ]
    entrypoint = [word.replace(*token_file) for word in service["entrypoint"] or [executable]]
    variables = [f"{variable}={value}" for variable, value in environment(service).items()]
    ready = urllib3.util.parse_url(service["healthcheck"]["test"][-1]).path
    command = ["env", *variables, *entrypoint, *flags]
    return Server(command, folder / f"{name}.log", ports[name], ready)


def configure(sidecar, services, ports):
    variables = environment(services["sidecar"])
    sidecar.env = os.environ | {name: on_loopback(text, ports) for name, text in variables.items()}


def on_loopback(text, ports):
    """Move each service's address, which must have the port that compose gives it."""
    for name, port in ports.items():
        inside = SERVICES[name]["ports"][0].split(":")[-1]
        text = text.replace(f"{name}:{inside}", f"127.0.0.1:{port}")
    assert not re.search(rf"\b({'|'.join(SERVICES)}):\d", text)
    return text


def test_alerts_of_the_sidecar_and_about_it_reach_the_receiver(compose, new_sidecar, tmp_path):
    prometheus_program = program("prometheus")
    alertmanager_program = program("prometheus-alertmanager", "alertmanager")
    sidecar = new_sidecar()
    ports = {"sidecar": sidecar.port, "prometheus": free_port(), "alertmanager": free_port()}
    services = compose()
    configure(sidecar, services, ports)
    with (
        Inbox() as inbox,
        serving(
            "alertmanager", services, alertmanager_program, tmp_path, ports, inbox.url
        ) as alertmanager,
        serving("prometheus", services, prometheus_program, tmp_path, ports) as prometheus,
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


def test_everything_at_once_with_a_trainer_on_another_node(
    compose, new_sidecar, postgres, tmp_path
):
    """PostgreSQL, tokens from a .env, and Slack and W&B from the shell."""
    prometheus_program = program("prometheus")
    sidecar = new_sidecar(constants=WANDB)
    ports = {"sidecar": sidecar.port, "prometheus": free_port(), "alertmanager": free_port()}
    dotenv = "COMPOSE_FILE=docker-compose.yml:deploy/network.yml\n"
    dotenv += "RLVITALS_TOKEN='all %s $x'\nRLVITALS_PUSH_TOKEN=push\n"
    dotenv += "RLVITALS_PUBLIC_URL=http://monitor.example:9747\n"
    files = ["--env-file", ".env", "--env-file", "deploy/postgres.env"]
    with Inbox() as slack:
        shell = {"RLVITALS_SLACK_URL": slack.url, "RLVITALS_WANDB_PROJECT": "p"}
        services = compose(*files, dotenv=dotenv, WANDB_MODE="offline", **shell)
        configure(sidecar, services, ports)
        address = sidecar.env["RLVITALS_DATABASE_URL"]
        user = "postgresql://rlvitals:rlvitals@postgres/rlvitals"
        sidecar.env["RLVITALS_DATABASE_URL"] = address.replace(user, postgres.new_database())
        with serving("prometheus", services, prometheus_program, tmp_path, ports) as prometheus:
            sidecar.start()

            def push(token):
                rate = {"rejection_fraction": {"sum": 70, "count": 100}}
                records = [{"step": step, "last": True, "stats": rate} for step in range(10)]
                headers = {"Host": "monitor.example:9747", "Authorization": f"Bearer {token}"}
                body = {"run": "remote", "records": records}
                return sidecar.request("POST", "/v1/push", json=body, headers=headers).status

            def scraped():
                found = prometheus.get("/api/v1/query", query='{run="remote"}')
                return found["data"]["result"]

            assert (push("wrong"), push("push")) == (401, 200)
            eventually(scraped)
            assert (
                "http://monitor.example:9747/?run=remote"
                in eventually(lambda: slack.bodies)[0]["text"]
            )
            sidecar.stop()
    [run] = read_runs(sidecar.data_dir)
    assert run.series("trainer/rejection_fraction") == [(step, 0.7) for step in range(10)]
    assert not list(sidecar.data_dir.glob("*.db"))


def test_alertmanagers_slack_message_shows_the_suspect_as_text(compose, tmp_path):
    executable, ports = (
        program("prometheus-alertmanager", "alertmanager"),
        {"alertmanager": free_port()},
    )
    alert = {
        "labels": {"alertname": "mask_rate", "run": "<!channel>"},
        "annotations": {"summary": "High.", "description": "Rank 1 & <b>", "link": "http://v/?a&b"},
    }
    with (
        Inbox() as slack,
        serving("alertmanager", compose(), executable, tmp_path, ports, slack=slack.url) as server,
    ):
        urllib3.request("POST", f"{server.url}/api/v2/alerts", json=[alert])
        [message] = eventually(lambda: slack.bodies)[0]["attachments"]
    assert message["title"] == "[FIRING] mask_rate &lt;!channel&gt;"
    assert message["text"] == "High.\nRank 1 &amp; &lt;b&gt;\n<http://v/?a&amp;b|Open the run>\n"
    assert "text" not in message["mrkdwn_in"]
