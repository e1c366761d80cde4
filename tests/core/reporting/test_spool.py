"""What is left on disk, and what the run's next reporter does with it."""

import errno
import signal
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlvitals.reporting import files
from rlvitals.reporting import spool as spooling
from tests.core.reporting.stub import accept, each_once, log_steps, means, trainer, until_spooled
from tests.support.needs import eventually


@pytest.fixture
def orphan(new_reporter, nowhere, abandon, spool):
    """The folder of a reporter that closed with steps 0 to 9 undelivered."""
    reporter = new_reporter(nowhere, attempt=1)
    log_steps(reporter, range(10))
    abandon(reporter)
    [owner] = spool.rglob("owner")
    return owner.parent


def test_a_killed_trainers_records_are_sent_by_the_next(new_reporter, sidecar, nowhere, run, spool):
    code = """
        import pathlib, re
        reporter = make(rank=1, world_size=2, attempt=5)
        for step in range(3):
            reporter.log(step, {"a": step})
            reporter.end_step(step)
        folder = pathlib.Path(%r)
        ended = re.compile(rb'"step":2,.*"last":true').search
        while not any(ended(path.read_bytes()) for path in folder.glob("*/[0-9]*/*")):
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
    """
    assert trainer(code % str(spool), nowhere, run, spool).returncode == -signal.SIGKILL
    with new_reporter(sidecar.url) as reporter:
        log_steps(reporter, [3])
        assert reporter.flush(30)
    assert means(sidecar, run) == each_once(range(4))
    series = sidecar.get("/v1/series", run=run, metric="a", by="rank", attempt=5)["series"]
    assert [(each["labels"], len(each["points"])) for each in series] == [({"rank": "1"}, 3)]
    assert [path.suffix for path in spool.glob("*/*")] == [".attempt"]


@pytest.mark.parametrize("clean", [True, False])
def test_an_orphan_is_closed_only_if_it_ended_well(new_reporter, stub, orphan, clean, warned):
    if not clean:
        (orphan / "ended").unlink()
    stub.answer = lambda push: accept(push, superseded=len(push["records"]))
    assert new_reporter(stub.url, attempt=2).flush(30)
    adopted = [push for push in stub.accepted if push["attempt"] == 1]
    assert all(push["records"] for push in adopted[:-1])  # No heartbeat in a dead process's name.
    assert adopted[-1].get("closed", False) == clean
    assert stub.steps == list(range(10))
    assert not orphan.exists()
    assert not any("don't count" in warning for warning in warned())


def test_live_spools_and_other_runs_are_left_alone(new_reporter, new_stub, orphan):
    down, stub = new_stub(lambda push: (500, b"")), new_stub()
    live = new_reporter(down.url, run="other")
    log_steps(live, [77])
    until_spooled(live)
    assert len({path.parent for path in orphan.parents[1].rglob("*.records")}) == 2
    assert new_reporter(stub.url, run="other").flush(30)
    assert stub.records == []
    down.answer = accept
    assert live.flush(30)
    assert down.steps == [77]


def test_an_adopter_that_gives_up_passes_the_orphan_on(new_reporter, new_stub, orphan, abandon):
    hanging, stub = new_stub(), new_stub()
    hanging.answer = lambda push: hanging.hang(push) if push["records"] else accept(push)
    adopter = new_reporter(hanging.url)
    eventually(lambda: len(hanging.requests) == 2)
    abandon(adopter)
    assert new_reporter(stub.url).flush(30)
    assert stub.steps == list(range(10))


@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        (lambda data: data.partition(b'"a":9.0')[0], [9]),
        (lambda data: data.replace(b'{"a":4.0}', b'{"a":5.0}'), [4]),
        (lambda data: data.replace(b'"attempt":1', b'"attempt":7'), []),
        (lambda data: data + bytes(4096), []),
    ],
    ids=["torn", "flipped", "header", "zeros"],
)
def test_only_the_damaged_part_is_skipped(new_reporter, stub, orphan, warned, damage, lost):
    for path in orphan.glob("*.records"):
        path.write_bytes(damage(path.read_bytes()))
    assert not new_reporter(stub.url).flush(30)
    assert stub.steps == [step for step in range(10) if step not in lost]
    assert {push["attempt"] for push in stub.accepted if push["records"]} == {1}
    assert sum("torn or corrupt" in warning for warning in warned()) == 1


@given(st.data())
def test_damage_never_spreads_or_invents_a_record(data):
    payloads = [b'{"step":%d}' % step for step in range(8)]
    size = len(files.frame(payloads[0]))
    start = data.draw(st.integers(0, 8 * size))
    end = data.draw(st.integers(start, 8 * size))
    whole = b"".join(map(files.frame, payloads))
    found, _ = files.unframe(whole[:start] + data.draw(st.binary()) + whole[end:])
    untouched = [p for i, p in enumerate(payloads) if (i + 1) * size <= start or i * size >= end]
    assert set(untouched) <= set(found) <= set(payloads)


def test_the_first_format_stays_readable(new_reporter, sidecar, spool):
    folder = (
        spool / "format_1-3d1df387c22b" / "0000000000000005.trainer-06ea17a8981d.0.0123456789ab"
    )
    folder.mkdir(parents=True)
    (folder / "0000000000000000.records").write_bytes(
        b'\x1e56400887 {"spool":1,"sender":{"run":"format/1","role":"trainer","rank":0,'
        b'"world_size":1,"attempt":5,"started":5.5}}\n'
        b'\x1e1f9f33ed {"step":3,"seq":0,"last":true,"stats":{"a":3.0}}\n'
    )
    assert new_reporter(sidecar.url, run="format/1").flush(30)
    assert means(sidecar, "format/1") == each_once([3])


def test_a_newer_format_is_left_as_it_is(new_reporter, stub, orphan, warned):
    newer = files.frame(b'{"spool":3,"sender":"anything"}') + files.frame(b'{"step":1}')
    for path in orphan.iterdir():
        path.write_bytes(newer)
    new_reporter(stub.url).flush(30)
    assert stub.records == []
    assert {path.read_bytes() for path in orphan.iterdir()} == {newer}
    assert "Upgrade rlvitals" in warned()[-1]


def test_the_spool_is_private(orphan, spool):
    for path in [spool, *spool.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path


def test_any_run_name_gets_a_folder_of_its_own(new_reporter, stub, spool):
    names = ["../up", "a/b", "a_b", "A_B", ".", "实验" * 128]
    for name in names:
        reporter = new_reporter(stub.url, run=name, role="../role")
        log_steps(reporter, [0])
        assert reporter.flush(30)
    assert list(spool.parent.iterdir()) == [spool]
    assert len({path.name.lower() for path in spool.iterdir()}) == len(names)
    assert {push["run"] for push in stub.accepted} == set(names)


def test_the_default_folder(new_reporter, stub, tmp_path, monkeypatch):
    for name, value, expected in [
        ("XDG_STATE_HOME", tmp_path / "state", "state/rlvitals/spool"),
        ("XDG_STATE_HOME", "", ".local/state/rlvitals/spool"),
        ("RLVITALS_SPOOL_DIR", "~/chosen", "chosen"),
    ]:
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv(name, str(value))
        new_reporter(stub.url, role=expected, spool_dir=None)
        assert (tmp_path / expected).is_dir()


def test_an_unwritable_spool_still_delivers(new_reporter, sidecar, run, spool, warned):
    spool.write_text("a file where the folder should be")
    reporter = new_reporter(sidecar.url)
    log_steps(reporter, range(20))
    assert reporter.flush(30)
    assert means(sidecar, run) == each_once(range(20))
    [warning] = warned()
    assert "RLVITALS_SPOOL_DIR" in warning


def test_a_disk_that_fills_mid_write_still_delivers(sidecar, run, spool):
    # The kernel cuts the write short and fails the next, as it does when a disk fills.
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
        with make() as reporter:
            for step in range(50):
                reporter.log(step, {"a": step, "b" * 200: 0})
                reporter.end_step(step)
            assert reporter.flush(60)
    """
    result = trainer(code, sidecar.url, run, spool)
    assert (result.returncode, result.stderr.count("can't write the spool")) == (0, 1)
    assert means(sidecar, run) == each_once(range(50))
    assert not list(spool.rglob("*.records"))


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_records_held_in_memory_are_spooled_at_close_if_there_is_room_again(
    new_reporter, nowhere, stub, abandon, warned, monkeypatch
):
    reporter = new_reporter(nowhere)
    with monkeypatch.context() as patch:
        patch.setattr(files, "write", full_disk)
        log_steps(reporter, range(5))
        eventually(lambda: any("No space" in warning for warning in warned()))
    abandon(reporter)
    assert new_reporter(stub.url).flush(30)
    assert stub.steps == list(range(5))


@pytest.mark.parametrize("limit", ["MAX_DISK_BYTES", "MAX_MEMORY_BYTES"])
def test_a_backlog_past_its_cap_loses_its_oldest_records(
    new_reporter, stub, warned, monkeypatch, limit
):
    monkeypatch.setattr(spooling, limit, 5_000)
    monkeypatch.setattr(spooling, "SEGMENT_BYTES", 500)
    if limit == "MAX_MEMORY_BYTES":
        monkeypatch.setattr(files, "write", full_disk)
    stub.answer = lambda push: stub.released.wait() and accept(push)
    reporter = new_reporter(stub.url)
    eventually(lambda: stub.requests)
    log_steps(reporter, range(500))
    until_spooled(reporter)
    stub.released.set()
    assert not reporter.flush(30)
    kept = stub.steps
    assert 40 < len(kept) < 100 and kept == list(range(500 - len(kept), 500))
    assert sum("oldest records are being dropped" in warning for warning in warned()) == 1
