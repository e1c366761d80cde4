"""The built package works outside the checkout, without torch."""

import shutil
import subprocess
import sys

from tests.support.needs import ROOT

CHECK = """
import importlib.util, sys
import rlvitals as rv
assert importlib.util.find_spec("torch") is None
for rank, (mean, count) in enumerate([(1, 4), (3, 2)]):
    with rv.Reporter("r", sys.argv[1], rank=rank, world_size=2) as reporter:
        reporter.log(1, {"a": {"mean": mean, "count": count}})
        reporter.end_step(1)
        assert reporter.flush(30)
"""


def test_an_installed_wheel_serves_and_pools_without_torch(tmp_path, new_sidecar):
    source, python = tmp_path / "source", tmp_path / "venv/bin/python"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", source], check=True)
    shutil.rmtree(source)

    sidecar = new_sidecar(python=python).start()
    subprocess.run([python, "-c", CHECK, sidecar.url], check=True, cwd=tmp_path)
    assert [point["mean"] for point in sidecar.points("r", "a")] == [5 / 3]
    for path in ("/", "/static/app.js", "/static/plotly.min.js", "/metrics"):
        assert sidecar.request("GET", path).status == 200
