"""Schemathesis, against the sidecar's own OpenAPI document."""

import subprocess
import sys
from pathlib import Path


def test_no_request_gets_a_server_error_or_an_undocumented_reply(new_sidecar, tmp_path):
    sidecar = new_sidecar().start()
    for step in range(3):
        histogram = {"bins": [-9, 384], "tokens": [5, 1], "sequences": [1, 1]}
        record = {"step": step, "last": True, "stats": {"k3": 0.5, "b": "NaN"}, "slice": {"e": 1}}
        sidecar.push("r", record | {"histograms": {"seq_mean_k3": histogram}})
    # Real names, so that the other parameters reach the code behind the look-up.
    known = '[[operations]]\ninclude-method = "GET"\nparameters = { run = "r", metric = "k3" }\n'
    (tmp_path / "schemathesis.toml").write_text(known)
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{sidecar.url}/openapi.json"]
    command += ["--checks", checks, "--phases", "fuzzing", "--max-examples", "20", "--seed", "1"]
    command += ["--exclude-path", "/v1/events", "--suppress-health-check", "all", "--no-color"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    assert "Traceback" not in sidecar.log
