"""The `serve` process: settings, signals and crashes."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

from rlvitals.errors import SetupError
from rlvitals_service import settings
from tests.support.needs import PATIENCE, eventually


def test_flags_win_over_the_environment_which_wins_over_the_file(tmp_path, monkeypatch):
    config = tmp_path / "rlvitals.toml"
    config.write_text("port = 1\nstep-timeout = 1\nstale_after = 1\n", encoding="utf-8-sig")
    monkeypatch.setenv("RLVITALS_PORT", "2")
    monkeypatch.setenv("RLVITALS_STEP_TIMEOUT", "2")
    monkeypatch.setenv("RLVITALS_URL", "the reporter's own variable")
    loaded = settings.load(config, port=3, host=None)
    assert (loaded.port, loaded.step_timeout, loaded.stale_after) == (3, 2, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step_timout = 5", "Did you mean step_timeout"),
        ("stale_after = -1", "stale_after is invalid"),
        ('host = ""', "host is invalid"),
        ("port = true", "port is invalid"),
        ("port = = 1", "line 1"),
    ],
)
def test_a_bad_config_names_the_fault(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(SetupError, match=message):
        settings.load(tmp_path / "bad.toml")


def test_a_taken_port_or_folder_is_refused_clearly(sidecar, tmp_path):
    for port, folder, message in [
        (sidecar.port, tmp_path, "another --port"),
        (0, sidecar.data_dir, "Another sidecar"),
    ]:
        command = [sys.executable, "-m", "rlvitals_service", "serve", "--port", str(port)]
        done = subprocess.run([*command, "--data-dir", folder], capture_output=True, text=True)
        assert done.returncode == 2
        assert message in done.stderr
        assert "Traceback" not in done.stderr


def test_a_missing_rank_makes_the_step_partial(new_sidecar):
    sidecar = new_sidecar(env=os.environ | {"RLVITALS_STEP_TIMEOUT": "0.5"}).start()
    sidecar.step("r", 1, {"a": 1}, world_size=2)
    eventually(lambda: sidecar.points("r", "a")[0]["state"] == "partial")


def test_kills_lose_nothing_acknowledged_and_count_nothing_twice(new_sidecar):
    sidecar, done, ranks = new_sidecar().start(), threading.Event(), 4
    ends = [-1] * ranks

    def send(rank):
        """Resend only what got no answer, so an acknowledged record that is lost stays lost."""
        who = {"rank": rank, "world_size": ranks, "started": 1}
        while True:
            step = ends[rank] + 1
            try:
                sidecar.push("r", {"seq": step, "step": step, "stats": {"a": 2**rank}}, **who)
            except urllib3.exceptions.HTTPError:
                if done.is_set() and sidecar.process.poll() is not None:
                    raise
                time.sleep(0.02)
                continue
            ends[rank] = step
            if done.is_set():
                return

    def until_every_rank_gets_through():
        before = list(ends)
        eventually(lambda: all(now > then + 1 for now, then in zip(ends, before, strict=True)))

    with ThreadPoolExecutor(ranks) as pool:
        senders = [pool.submit(send, rank) for rank in range(ranks)]
        try:
            for index, how in enumerate([signal.SIGKILL] * 3 + [signal.SIGTERM]):
                until_every_rank_gets_through()
                time.sleep(random.Random(index).uniform(0, 0.3))  # Only to vary the moment.
                assert sidecar.stop(how) == (0 if how == signal.SIGTERM else -how)
                sidecar.start()
        finally:
            done.set()
    for sender in senders:
        sender.result()
    expected = [sum(2**r for r in range(ranks) if ends[r] >= s) for s in range(max(ends) + 1)]
    assert [point["sum"] for point in sidecar.points("r", "a")] == expected
    assert "Traceback" not in sidecar.log


def test_the_port_variable_that_kubernetes_injects_is_ignored(monkeypatch):
    monkeypatch.setenv("RLVITALS_PORT", "tcp://127.0.0.1:80")
    assert settings.load().port == 9747


def test_a_reply_that_is_a_single_write_is_not_held_back(sidecar, run):
    """curl waits for `100 Continue` before it sends a large body."""
    body = json.dumps({"run": run, "records": []}).encode()
    head = f"POST /v1/push HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    with socket.create_connection(("127.0.0.1", sidecar.port), PATIENCE) as link:
        link.sendall(f"{head}Expect: 100-continue\r\nConnection: close\r\n\r\n".encode())
        with link.makefile("rb") as replies:
            assert replies.readline() == b"HTTP/1.1 100 Continue\r\n"
            link.sendall(body)
            assert b'{"accepted":0,' in replies.read()
