"""`rlvitals grafana push`, against a mock."""

import os
import subprocess
import sys

import pytest

from rlvitals_service.cli import main
from tests.deploy.files import DEPLOY, load
from tests.support.grafana import Grafana, boards
from tests.support.needs import ROOT, free_port


@pytest.fixture
def push(monkeypatch, capsys):
    """Returns the exit status and all output, which must not hold the secret."""
    monkeypatch.delenv("GRAFANA_TOKEN", raising=False)

    def run(url, *flags):
        monkeypatch.setattr(sys, "argv", ["rlvitals", "grafana", "push", "--url", url, *flags])
        with pytest.raises(SystemExit) as end:
            main()
        output = "".join(capsys.readouterr())
        assert "hush" not in output
        return end.value.code, output

    return run


def test_pushing_twice_leaves_one_copy_of_each(push, monkeypatch):
    monkeypatch.setenv("GRAFANA_TOKEN", "hush\n")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    with Grafana() as grafana:
        (status, output), again = push(grafana.url), push(grafana.url)
    assert (status, again) == (0, (0, output))
    assert f"{grafana.url}/d/rlvitals-runs\n" in output
    [provider] = load(DEPLOY / "grafana/dashboards/rlvitals.yml")["providers"]
    assert list(grafana.folders) == [provider["folderUid"]] == ["rlvitals"]
    assert grafana.dashboards == {board["uid"]: board for board in boards().values()}


def test_an_installed_wheel_pushes_its_own_copy(tmp_path):
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", site, ROOT], check=True)
    assert len(list(site.glob("rlvitals_service/dashboards/*"))) == 4
    with Grafana() as grafana:
        env = {"PYTHONPATH": str(site), "GRAFANA_URL": grafana.url, "GRAFANA_TOKEN": "hush"}
        command = [sys.executable, "-m", "rlvitals_service", "grafana", "push"]
        subprocess.run(command, check=True, cwd=site, env=os.environ | env)
    assert grafana.dashboards == {board["uid"]: board for board in boards().values()}


def test_a_password_a_path_and_the_variables_defaults(push):
    with Grafana("Basic bWU6aHVzaC8=", prefix="/g") as grafana:  # me:hush/
        url = grafana.url.replace("//", "//me:hush%2F@") + "/"
        flags = ["--folder", "rl", "--datasource", "mimir", "--public-url", "https://rl.test/v/"]
        assert push(url, *flags)[0] == 0
    assert (list(grafana.folders), len(grafana.dashboards)) == (["rl"], 4)
    for board in grafana.dashboards.values():
        source, page = board["templating"]["list"][:2]
        assert (source["current"]["value"], source["query"]) == ("mimir", "prometheus")
        assert page["current"]["value"] == page["query"] == "https://rl.test/v"


@pytest.mark.parametrize(
    ("mock", "message"),
    [
        ({"authorization": "other"}, "HTTP 401. Check the token"),
        ({"answer": (403, {"message": "hush"})}, "Editor role"),
        ({"answer": (404, "hush")}, "Check --url"),
        ({"answer": (412, {"message": "hush"})}, "Give its uid as --folder"),
        ({"answer": (502, "hush")}, "HTTP 502"),
        ({"answer": (302, "")}, "It redirects"),
        ({"answer": (200, "<html>hush")}, "not Grafana's answer"),
        ({"answer": (200, {})}, "not Grafana's answer"),
    ],
)
def test_a_refusal_is_explained(push, mock, message):
    with Grafana(**mock) as grafana:
        status, output = push(grafana.url, "--token", "hush")
    assert status == 2
    assert message in output


@pytest.mark.parametrize(
    ("url", "flags", "message"),
    [
        ("http://me:hush@HERE", [], "can't be reached"),
        ("me:hush@HERE", [], "whole address"),
        ("http://HERE/hush@HERE", [], "Percent-encode"),
        ("http://HERE", [], "Set GRAFANA_TOKEN"),
        ("http://HERE", ["--token", "hush\nhush"], "one line"),
        ("http://HERE", ["--folder", "My runs"], "takes a uid"),
        ("http://HERE", ["--public-url", "http://me:hush@rl.test"], "password out"),
    ],
)
def test_a_bad_setup_is_explained(push, url, flags, message):
    status, output = push(url.replace("HERE", f"127.0.0.1:{free_port()}"), *flags)
    assert status == 2
    assert message in output


def test_a_missing_extra_is_named(push, monkeypatch):
    monkeypatch.setitem(sys.modules, "grafana_api.grafana_face", None)
    assert "`grafana` extra" in push(f"http://127.0.0.1:{free_port()}", "--token", "hush")[1]
