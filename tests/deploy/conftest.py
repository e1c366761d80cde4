import json
import os
import shutil
import subprocess

import pytest

from tests.support.needs import PATIENCE, ROOT, missing


@pytest.fixture
def compose(tmp_path):
    """Render the services in a copy of the files, apart from the developer's own variables.

    Raises `ValueError` with Compose's message if it refuses or warns.
    """
    for command in (["docker-compose"], ["docker", "compose"]):
        probe = [*command, "version"]
        if shutil.which(command[0]) and not subprocess.run(probe, capture_output=True).returncode:
            break
    else:
        missing("needs `docker compose` or `docker-compose` on PATH")
    project = tmp_path / "project"
    shutil.copytree(ROOT / "deploy", project / "deploy")
    shutil.copy(ROOT / "docker-compose.yml", project)

    def render(*flags, dotenv=None, **variables):
        if dotenv:
            (project / ".env").write_text(dotenv)
        result = subprocess.run(
            [*command, *flags, "config", "--format", "json"],
            cwd=project,
            env={name: os.environ[name] for name in ("PATH", "HOME")} | variables,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        if result.returncode or result.stderr:
            raise ValueError(result.stderr)
        # The output is itself a compose file, so it doubles each dollar sign.
        return json.loads(result.stdout.replace("$$", "$"))["services"]

    return render
