"""Who a reporter says it is."""

import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from rlvitals.reporting import identity
from tests.core.reporting.stub import log_steps, trainer
from tests.support.needs import eventually

TORCHRUN = {"RANK": "3", "WORLD_SIZE": "8"}
SLURM = {"SLURM_PROCID": "2", "SLURM_NTASKS": "16"}


@pytest.mark.parametrize(
    ("environment", "arguments", "place"),
    [
        ({}, {}, (0, 1)),
        (TORCHRUN, {}, (3, 8)),
        (SLURM, {}, (2, 16)),
        (SLURM | TORCHRUN, {}, (3, 8)),
        (SLURM | {"ENVIRONMENT": "BATCH", "SLURM_STEP_NUM_TASKS": "4"}, {}, (2, 4)),
        (SLURM | {"ENVIRONMENT": "BATCH", "SLURM_PROCID": "0"}, {}, (0, 1)),
        (TORCHRUN | {"RANK": "-1"}, {}, (0, 1)),
        (TORCHRUN | {"RLVITALS_RANK": "1", "RLVITALS_WORLD_SIZE": "2"}, {}, (1, 2)),
        (TORCHRUN | {"RLVITALS_RANK": ""}, {}, (3, 8)),
        (TORCHRUN | {"RLVITALS_RANK": "1"}, {"rank": 0, "world_size": 4}, (0, 4)),
        (TORCHRUN, {"world_size": 1}, (0, 1)),
    ],
)
def test_rank_and_world_size(new_reporter, stub, monkeypatch, environment, arguments, place):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    new_reporter(stub.url, **arguments)
    push = eventually(lambda: stub.accepted)[0]
    assert (push["rank"], push["world_size"]) == place
    # Ranks that have no store to agree through must not each use a time of their own.
    assert push["attempt"] == (0 if place[1] > 1 else pytest.approx(time.time(), abs=120))


def test_address_and_attempt_from_the_environment(new_reporter, new_stub, monkeypatch):
    ambient, given = new_stub(), new_stub()
    monkeypatch.setenv("RLVITALS_URL", ambient.url)
    monkeypatch.setenv("RLVITALS_ATTEMPT", "12")
    new_reporter(None)
    new_reporter(given.url, attempt=0)
    assert eventually(lambda: ambient.accepted)[0]["attempt"] == 12
    assert eventually(lambda: given.accepted)[0]["attempt"] == 0


@pytest.mark.parametrize(
    ("environment", "arguments", "cure"),
    [
        ({}, {"run": ""}, "run is ''. Give a string"),
        ({}, {"role": 3}, "role is 3"),
        ({}, {"rank": 2}, "Pass both rank= and world_size="),
        ({}, {"world_size": 2}, "RLVITALS_RANK"),
        ({}, {"rank": 0, "world_size": 0}, "from 1 to 65536"),
        ({}, {"attempt": -1}, "whole number"),
        ({}, {"token": "two\nlines"}, "one line"),
        ({"RLVITALS_RANK": "first"}, {}, "RLVITALS_RANK is 'first'"),
        ({"RLVITALS_ENABLED": "maybe"}, {}, "true or false"),
    ],
)
def test_set_up_errors_name_the_cure(new_reporter, stub, monkeypatch, environment, arguments, cure):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=cure):
        new_reporter(stub.url, **arguments)


@pytest.mark.parametrize("url", ["ftp://{}", "http://me:hunter2@{}", "{}?token=hunter2", "{}x"])
def test_a_bad_address_is_refused_without_repeating_it(new_reporter, stub, url):
    with pytest.raises(ValueError, match="Give one like") as caught:
        new_reporter(url.format(f"127.0.0.1:{stub.port}"))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(("enabled", "variable"), [(False, "true"), (True, "0")])
def test_a_disabled_reporter_does_nothing(
    new_reporter, stub, spool, warned, monkeypatch, enabled, variable
):
    monkeypatch.setenv("RLVITALS_ENABLED", variable)
    with new_reporter(stub.url, enabled=enabled, rank=9) as reporter:
        log_steps(reporter, [0])
        assert reporter.flush(30)
    assert (stub.requests, spool.exists(), warned()) == ([], False, [])


def test_a_relaunch_is_later_even_if_the_clock_is_not(stub, run, spool):
    for now in (1000.2, 1000.7, 900.0):
        trainer(f"time.time = lambda: {now}; make()", stub.url, run, spool)
    assert [push["attempt"] for push in stub.accepted if push.get("closed")] == [1000, 1001, 1002]


def test_launches_that_share_a_store_get_rising_attempts(monkeypatch):
    store = dist.HashStore()

    def join(launch, rank, now, restarts=0):
        monkeypatch.setattr(identity, "_PROCESS", f"{launch}-{rank}")
        monkeypatch.setenv("GROUP_RANK", str(rank // 2))
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        return identity.agree(store, rank, 4, now)

    assert [join("a", 2, 100), join("a", 0, 105), join("a", 3, 99), join("a", 0, 200)] == [100] * 4
    # Rank 1 died before it made a reporter. Only its own node counts the restart.
    again = [join("b", 1, 100, restarts=1), join("b", 3, 101), join("b", 0, 107, restarts=1)]
    assert again == [101] * 3
    # A node was replaced, which no restart count shows.
    assert [join("c", 3, 300), join("c", 0, 301, restarts=1), join("c", 2, 302)] == [300] * 3


RANK_SCRIPT = """
import torch.distributed as dist

launch, rank = int(os.environ["LAUNCH"]), int(os.environ["TEST_RANK"])
store = dist.TCPStore("127.0.0.1", int(os.environ["STORE_PORT"]))
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
time.time = lambda: 1000.5 + 50 * rank
if rank:
    dist.barrier()  # So rank 0 can't have waited for this rank.
reporters = [make(role=role) for role in ("trainer", "eval")]
if not rank:
    dist.barrier()
for reporter in reporters:
    reporter.end_step(launch)
    assert reporter.flush(60)
dist.barrier()
dist.destroy_process_group()
"""


def test_real_ranks_agree_on_an_attempt_in_a_store_that_outlives_them(stub, run, tmp_path):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    # As torchrun's agent holds it.
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())

    def start(launch, rank):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        names = {"LAUNCH": launch, "TEST_RANK": rank, "STORE_PORT": port}
        env = {name: str(value) for name, value in names.items()} | {"GLOO_SOCKET_IFNAME": loopback}
        # A new spool each time, so that only the store remembers the first launch.
        return trainer(RANK_SCRIPT, stub.url, run, tmp_path / f"{launch}-{rank}", env)

    for launch in (0, 1):
        with ThreadPoolExecutor() as pool:
            for result in pool.map(start, [launch] * 2, [0, 1]):
                assert result.returncode == 0, result.stderr
        pushes = [p for p in stub.accepted for r in p["records"] if r["step"] == launch]
        assert {(p["role"], p["rank"], p["world_size"], p["attempt"]) for p in pushes} == {
            (role, rank, 2, 1000 + launch) for role in ("trainer", "eval") for rank in (0, 1)
        }
        for key in store.list_keys():
            if "rlvitals" not in key:  # gloo would dial the last launch's addresses.
                store.delete_key(key)
