"""The compose file and the image, as far as they can be checked without an engine."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import urllib3

from rlvitals.http import connect
from rlvitals_service.demo.scenario import STEPS
from tests.deploy.files import DEPLOY, NETWORK, SERVICES, environment, load, stage
from tests.support.needs import PATIENCE, ROOT

CORE = {"sidecar", "prometheus", "alertmanager", "grafana"}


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


@pytest.mark.parametrize("demo", [[], ["demo"]], ids=str)
def test_postgres_goes_with_the_demo_and_with_a_dotenv(compose, demo):
    flags = ["--env-file", "deploy/postgres.env", *(f"--profile={name}" for name in demo)]
    assert set(compose(*flags)) == CORE | {"postgres", *demo}
    dotenv = "GRAFANA_PASSWORD=g\nPOSTGRES_PASSWORD=p\n"
    services = compose("--env-file", ".env", *flags, dotenv=dotenv)
    assert set(services) == CORE | {"postgres", *demo}
    assert environment(services["grafana"])["GF_SECURITY_ADMIN_PASSWORD"] == "g"
    assert environment(services["postgres"])["POSTGRES_PASSWORD"] == "p"
    assert ":p@postgres/" in environment(services["sidecar"])["RLVITALS_DATABASE_URL"]


def test_the_demo_lasts_minutes_and_prints_the_published_address(compose):
    services = compose("--profile=demo", RLVITALS_TOKEN="secret")
    command = services["demo"]["command"]
    flags = dict(zip(command[1::2], command[2::2], strict=True))
    assert float(flags["--step-seconds"]) * STEPS == 300
    [port] = services["sidecar"]["ports"]
    assert flags["--public-url"] == f"http://{port['host_ip']}:{port['published']}"
    assert environment(services["demo"])["RLVITALS_TOKEN"] == "secret"


@pytest.mark.parametrize("name", ["sidecar", "demo", "grafana"])
def test_only_outside_addresses_go_to_dockers_proxy(compose, monkeypatch, name):
    services = compose("--profile=demo", NO_PROXY="wandb.corp")
    # Docker adds its proxy's variables, where the service does not set them itself.
    docker = {"http_proxy": "http://127.0.0.1:1", "no_proxy": "other", "NO_PROXY": "other"}
    for variable, value in (docker | environment(services[name])).items():
        monkeypatch.setenv(variable, value)
    hosts = ["sidecar:9747", "alertmanager:9093", "prometheus:9090", "wandb.corp", "slack.example"]
    pools = [connect(urllib3.util.parse_url(f"http://{host}")) for host in hosts]
    assert [pool.proxy is not None for pool in pools] == [False] * 4 + [True]


def test_wandb_gets_the_shells_variables_and_no_empty_one(compose):
    assert not [name for name in environment(compose()["sidecar"]) if "WANDB" in name]
    shell = {"WANDB_API_KEY": "k", "WANDB_ENTITY": "team", "RLVITALS_WANDB_PROJECT": "p"}
    assert shell.items() <= environment(compose(**shell)["sidecar"]).items()
    assert "wandb" in dict(stage("build"))["ARG"].removeprefix("EXTRAS=").split(",")


def test_the_sidecar_alone_is_opened_to_the_network_and_only_with_a_token(compose):
    url = {"RLVITALS_PUBLIC_URL": "http://monitor:9747"}
    with pytest.raises(ValueError, match="RLVITALS_TOKEN"):
        compose(*NETWORK, RLVITALS_TOKEN="", **url)
    services = compose(*NETWORK, RLVITALS_TOKEN="secret", **url)
    addresses = {name: [port.get("host_ip") for port in services[name]["ports"]] for name in CORE}
    assert addresses == {name: ["127.0.0.1"] for name in CORE} | {"sidecar": [None]}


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
