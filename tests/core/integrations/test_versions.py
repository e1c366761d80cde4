"""A trainer's version is read from its real metadata, here in a folder on the path."""

import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from rlvitals.integrations import patching
from rlvitals.integrations.seams import Seams
from rlvitals.integrations.versions import version_warning
from rlvitals_service.cli import app


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setattr(patching, "_version_checked", set())

    def install(name, version):
        folder = tmp_path / f"{name}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize(
    ("name", "version", "said"),
    [
        ("trl", "1.20.3", None),
        ("verl", "0.9.1+cu128", None),
        ("trl", "1.200.0", "untested"),
        ("verl", "0.9.10", "untested"),
        ("verl", "0.9.1.dev0", "untested"),
        ("verl", "0.10.0", "untested"),
        ("verl", "0.8.0", "no plugin loader"),
    ],
)
def test_what_is_said_of_a_version(install, name, version, said):
    install(name, version)
    warning = version_warning(name)
    assert warning is None if said is None else said in warning and version in warning


def test_an_untested_trainer_is_hooked_with_one_warning(install, caplog):
    install("areal", "9.0.0")
    trainer, calls = SimpleNamespace(step=lambda: 1, save=lambda: 2), []
    for name in "step", "save":
        patcher = patching.Patcher(Seams("areal"), patching.HookWarnings("run"))
        patcher.hook(trainer, name, calls.append)
    assert (trainer.step(), trainer.save(), len(calls)) == (1, 2, 2)
    assert ["areal 9.0.0 is untested" in text for text in caplog.messages] == [True]


def test_doctor_warns_of_untested_trainers_alone(install, sidecar, tmp_path):
    install("verl", "0.7.1")
    install("areal", "1.0.4")
    arguments = ["doctor", "--json", "--url", sidecar.url, "--spool-dir", str(tmp_path / "spool")]
    result = CliRunner().invoke(app, arguments)
    checks = [each for each in json.loads(result.stdout)["checks"] if each["check"] == "trainer"]
    statuses = {each["detail"].split()[0]: each["status"] for each in checks}
    assert (result.exit_code, statuses["verl"], statuses.get("areal")) == (0, "warning", None)
