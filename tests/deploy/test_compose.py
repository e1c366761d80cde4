"""The compose file and the image, as far as they can be checked without an engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.files import DEPLOY, SERVICES, load, stage
from tests.support.needs import PATIENCE, ROOT, missing

CORE = {"sidecar", "prometheus", "alertmanager", "grafana"}


@pytest.fixture(scope="module")
def compose():
    """Resolve the file under these flags, apart from the developer's own variables."""
    for command in (["docker-compose"], ["docker", "compose"]):
        probe = [*command, "version"]
        if shutil.which(command[0]) and not subprocess.run(probe, capture_output=True).returncode:
            break
    else:
        missing("needs `docker compose` or `docker-compose` on PATH")

    def resolve(*flags, **variables):
        result = subprocess.run(
            [*command, "--env-file", os.devnull, *flags, "config", "--format", "json"],
            cwd=ROOT,
            env={name: os.environ[name] for name in ("PATH", "HOME")} | variables,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)["services"]

    return resolve


@pytest.mark.parametrize("profiles", [[], ["demo"], ["postgres"], ["demo", "postgres"]], ids=str)
def test_each_profile_adds_its_service_and_opens_only_loopback(compose, profiles):
    services = compose(*(f"--profile={name}" for name in profiles))
    assert set(services) == CORE | set(profiles)
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_the_env_file_points_the_sidecar_at_postgres(compose):
    assert compose()["sidecar"]["environment"]["RLVITALS_DATABASE_URL"] == ""
    services = compose("--env-file", "deploy/postgres.env", POSTGRES_PASSWORD="mine")
    assert services["postgres"]["environment"]["POSTGRES_PASSWORD"] == "mine"
    url = services["sidecar"]["environment"]["RLVITALS_DATABASE_URL"]
    assert url == "postgresql://rlvitals:mine@postgres/rlvitals"


def mounts(service):
    """The repository's folders in a service, by their path there."""
    pairs = [volume.split(":")[:2] for volume in SERVICES[service].get("volumes", [])]
    return {target: ROOT / source for source, target in pairs if source.startswith(".")}


def test_everything_mounted_exists():
    folders = [folder for service in SERVICES for folder in mounts(service).values()]
    assert folders
    assert [folder for folder in folders if not folder.exists()] == []
    for service in ("prometheus", "alertmanager"):
        config = Path(SERVICES[service]["command"][0].removeprefix("--config.file="))
        assert (mounts(service)[str(config.parent)] / config.name).is_file()


def test_images_are_pinned_and_have_health_checks():
    for service in SERVICES.values():
        if "build" in service:
            assert dict(stage(service["build"]["target"]))["USER"] == "10001:10001"
        else:
            assert re.search(r":v?\d+\.\d+", service["image"])
            assert service["healthcheck"]["test"]


def test_grafana_gets_prometheus_and_the_dashboards():
    [source] = load(DEPLOY / "grafana/datasources/prometheus.yml")["datasources"]
    assert (source["uid"], source["url"]) == ("prometheus", "http://prometheus:9090")
    scrapes = load(DEPLOY / "prometheus/prometheus.yml")["global"]["scrape_interval"]
    assert source["jsonData"]["timeInterval"] == scrapes
    [provider] = load(DEPLOY / "grafana/dashboards/rlvitals.yml")["providers"]
    # Grafana takes every JSON file under the folder for a dashboard.
    files = list(mounts("grafana")[provider["options"]["path"]].rglob("*.json"))
    assert files
    assert [file for file in files if "panels" not in json.loads(file.read_text())] == []


def test_the_build_is_given_all_that_it_copies():
    copied = {name for word, text in stage("build") if word == "COPY" for name in text.split()[:-1]}
    assert copied == set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M))
    assert [name for name in copied if not (ROOT / name).exists()] == []


def test_the_images_health_check_follows_the_sidecar(new_sidecar):
    sidecar = new_sidecar(env=os.environ | {"RLVITALS_TOKEN": "a-token-that-the-check-lacks"})
    check = dict(stage("sidecar"))["HEALTHCHECK"].partition("CMD ")[2]
    env = {"PATH": str(Path(sys.executable).parent), "RLVITALS_PORT": str(sidecar.port)}
    sidecar.start()
    assert subprocess.run(check, shell=True, env=env, timeout=PATIENCE).returncode == 0
    sidecar.stop()
    assert subprocess.run(check, shell=True, env=env, timeout=PATIENCE).returncode == 1
