"""`rlvitals watch`, against a real sidecar."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rlvitals.client.connection import SidecarConnection
from rlvitals.errors import SetupError
from rlvitals_service.cli.importing import import_file
from rlvitals_service.importers import upload
from rlvitals_service.importers.following.journal import Journal
from rlvitals_service.importers.following.watcher import Watcher
from rlvitals_service.importers.input_file import InputFile
from rlvitals_service.importers.name_map import NO_NAME_MAP
from tests.support.alertmanager import Inbox
from tests.support.needs import PATIENCE, eventually, free_port

SAMPLES = Path(__file__).parent / "samples"


class Following:
    """A watcher whose turns the test takes."""

    def __init__(self, sidecar, run, folder):
        self.sidecar, self.run, self.folder = sidecar, run, folder
        self.path = folder / "train.log"
        self.journal = self.watcher = None

    def restart(self, url=None):
        """As after a kill: it is given no chance to finish."""
        self.close()
        self.journal = Journal(self.folder / "journal.db")
        client = SidecarConnection(url or self.sidecar.url)
        self.watcher = Watcher(InputFile(self.path), self.run, NO_NAME_MAP, client, self.journal)

    def close(self):
        if self.watcher:
            self.watcher.close()
            self.journal.close()

    def poll(self):
        if not self.watcher:
            self.restart()
        for _ in range(3):
            while self.watcher.turn():
                pass

    def append(self, content, path=None):
        with (path or self.path).open("ab") as file:
            file.write(content.encode() if isinstance(content, str) else content)

    def write(self, content):
        self.append(content)
        self.poll()

    def values(self, metric="entropy"):
        points = self.sidecar.points(self.run, metric)
        assert {point["count"] for point in points} <= {1}
        return {point["step"]: point["sum"] for point in points}

    def attempts(self):
        return {
            push.attempt for push in upload.stored(SidecarConnection(self.sidecar.url), self.run)
        }


@pytest.fixture
def following(sidecar, run, tmp_path):
    made = Following(sidecar, run, tmp_path)
    yield made
    made.close()


def lines(*steps, add=0):
    return "".join(f"other text\nstep:{n} - actor/entropy:{n + add}\n" for n in steps)


def plainly(*steps):
    return {step: step for step in steps}


def table(sidecar, run):
    """The run's CSV export, without its name and times."""
    header, *rows = (row.split(",") for row in sidecar.get("/v1/export", run=run).splitlines())
    kept = [index for index, name in enumerate(header) if name not in ("run", "time")]
    return sorted([row[index] for index in kept] for row in rows)


def assert_same_as_import(following):
    sidecar, other = following.sidecar, f"{following.run}-imported"
    import_file(following.path, other, url=sidecar.url)
    assert table(sidecar, following.run) == table(sidecar, other) != []


@pytest.mark.parametrize(
    "name",
    ["verl.txt", "rows.jsonl", "wide.csv", "export.csv", "pushes.jsonl", "trainer_state.json"],
)
def test_a_file_written_in_pieces_gives_what_an_import_does(following, name):
    content = (SAMPLES / name).read_bytes()
    size = len(content) // 12 + 1
    for start in range(0, len(content), size):
        following.write(content[start : start + size])
        following.restart()
    assert_same_as_import(following)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-8-sig", "cp1252"])
def test_a_table_in_any_encoding_may_be_cut_anywhere(following, encoding):
    content = "step;µs;note\r\n1;0,5;é\r\n2;1,25;x\r\n3;2;y\r\n".encode(encoding)
    for start in range(0, len(content), 3):
        following.write(content[start : start + 3])
    assert following.values("µs") == {1: 0.5, 2: 1.25, 3: 2}


def test_a_half_written_line_waits_for_its_end(following):
    following.poll()  # The file is not there yet.
    following.write(lines(1) + "step:2 - actor/entropy:2")
    assert following.values() == {1: 1}
    following.write("5\n")
    assert following.values() == {1: 1, 2: 25}


def test_a_bad_line_costs_only_itself(following, caplog):
    following.write('{"step": 1, "entropy": 1}\n{"step": 2, "ent\n{"step": 3, "entropy": 3}\n')
    following.write('oops\n{"step": 4, "entropy": 4}\n')
    assert following.values() == plainly(1, 3, 4)
    assert "train.log, line 2: it is not JSON" in caplog.text
    assert "train.log, line 4: it is not JSON" in caplog.text


def test_a_console_log_may_start_like_json_or_a_table(following):
    for text in ('{"lr": 1}\n', "step,epoch\n", lines(1), '{"step": 9, "entropy": 9}\n', lines(2)):
        following.write(text)
    assert following.values() == plainly(1, 2)


@pytest.mark.parametrize("is_stopped", [False, True])
@pytest.mark.parametrize("rotate", [os.rename, shutil.copy])
def test_rotation_loses_no_line(following, rotate, is_stopped):
    following.write(lines(1, 2))
    for number, step in ((2, 3), (1, 4)):
        following.append(lines(step))
        rotated = following.path.with_name(f"train.log.{number}")
        rotate(following.path, rotated)
        os.utime(rotated, (step, step))
        following.path.write_text("")
    following.append(lines(5, 6, 7))
    if is_stopped:
        following.restart()
    following.poll()
    assert (following.values(), following.attempts()) == (plainly(*range(1, 8)), {0})


@pytest.mark.parametrize("start", ["2,2\n", "step,entropy\n2,2\n", "entropy,a,step\n2,0,2\n"])
def test_a_rotated_table_keeps_its_header_unless_it_has_another(following, start):
    following.write("step,entropy\n1,1\n")
    following.path.unlink()
    following.write(start)
    assert following.values() == plainly(1, 2)


def test_a_truncated_file_that_has_grown_past_the_position_is_read_from_its_start(following):
    following.write(lines(1, 2, 3))
    following.path.write_text(lines(2, 3, 4, 5, add=10))
    following.poll()
    assert following.values() == {1: 1, 2: 12, 3: 13, 4: 14, 5: 15}


def test_a_table_that_is_rewritten_with_more_columns_is_no_resume(following):
    following.write("step,entropy\n1,1\n2,2\n")
    following.path.write_text("step,a,entropy\n1,,1\n2,,2\n3,7,3\n")
    following.poll()
    assert (following.values(), following.attempts()) == (plainly(1, 2, 3), {0})


def test_a_gzip_file_is_read_again_when_it_changes(following):
    for step in (1, 2):
        following.write(gzip.compress(lines(step).encode()))
    assert (following.values(), following.attempts()) == (plainly(1, 2), {0})


def test_a_resume_supersedes_the_steps_that_it_undid(following):
    following.write(lines(1, 2, 3, 4, 5))
    following.restart()
    following.write(lines(3, add=10))
    following.write(lines(4, 4, add=10))
    assert following.values() == {1: 1, 2: 2, 3: 13, 4: 14}
    assert_same_as_import(following)


def test_a_restart_reads_only_what_is_new(following, monkeypatch):
    following.write("other text, and much of it\n" * 100_000 + lines(1))
    following.restart()
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *a: sizes.append(len(data := pread(*a))) or data)
    following.write(lines(2))
    assert following.values() == plainly(1, 2)
    assert 0 < sum(sizes) < 50_000


def test_values_are_kept_for_an_absent_sidecar_although_the_file_is_gone(following):
    following.restart(f"http://127.0.0.1:{free_port()}")
    following.write(lines(1, 2))
    following.path.write_text(lines(3))
    following.poll()
    following.path.unlink()
    assert following.values() == {}
    following.restart()
    following.poll()
    assert following.values() == plainly(1, 2, 3)


def test_a_lost_reply_counts_nothing_twice(following, monkeypatch):
    following.write(lines(1))
    call = SidecarConnection.call

    def lose_reply(*arguments):
        call(*arguments)
        monkeypatch.undo()
        raise SetupError("The reply broke off.")

    monkeypatch.setattr(SidecarConnection, "call", lose_reply)
    following.write(lines(2))
    assert following.journal.count_unsent() == 1
    eventually(lambda: following.poll() or not following.journal.count_unsent())
    assert following.values() == plainly(1, 2)


def test_imports_and_a_lost_journal_count_nothing_twice(following, capsys):
    def imported():
        import_file(following.path, following.run, as_json=True, url=following.sidecar.url)
        return json.loads(capsys.readouterr().out)["runs"][0]["added"]

    following.append(lines(1, 2))
    assert imported() == 2
    following.write(lines(3))
    assert imported() == 0
    following.append(lines(4))
    assert imported() == 1
    following.restart()
    following.write(lines(5))
    following.journal.clear()
    following.restart()
    following.write(lines(6))
    assert following.values() == plainly(*range(1, 7))


def test_another_run_of_the_same_name_is_refused(following):
    following.sidecar.step(following.run, 1, {"entropy": 9})
    with pytest.raises(SetupError, match="has a different run named"):
        following.write(lines(1, 2))
    assert following.values() == {1: 9}


def test_a_run_that_a_watcher_finished_goes_on_under_the_next(following):
    def state():
        runs = following.sidecar.get("/v1/runs")["runs"]
        return next(each["state"] for each in runs if each["run"] == following.run)

    following.write(lines(1))
    following.watcher.finish()
    assert state() == "finished"
    following.restart()
    following.write(lines(2))
    assert (state(), following.values()) == ("running", plainly(1, 2))


def test_a_second_watcher_is_refused(following):
    following.poll()
    with pytest.raises(SetupError, match="Another `rlvitals watch`"):
        Journal(following.journal.path)


def test_a_tensorboard_folder_is_followed_through_a_resume(following, tmp_path):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    def events(time, steps):
        with (tmp_path / "events").open("wb") as file:
            writer = RecordWriter(file)
            writer.write(Event(wall_time=time, file_version="brain.Event:2").SerializeToString())
            for step, value in steps.items():
                for tag in ("actor/entropy", "actor/pg_clipfrac"):
                    event = Event(wall_time=time + step, step=step)
                    event.summary.value.add(tag=tag, simple_value=value)
                    writer.write(event.SerializeToString())
        return (tmp_path / "events").read_bytes()

    following.path = tmp_path / "board"
    following.path.mkdir()
    following.poll()
    for time, steps in ((1_700_000_000, plainly(1, 2, 3, 4)), (1_700_000_100, {3: 13})):
        content = events(time, steps)
        for start in range(0, len(content), 70):
            following.append(content[start:][:70], following.path / f"events.out.tfevents.{time}")
            following.poll()
            following.restart()
    assert following.values() == {1: 1, 2: 2, 3: 13}
    assert_same_as_import(following)


def test_the_command_reports_its_names_notifies_and_finishes_the_run(new_sidecar, tmp_path):
    path = tmp_path / "job.jsonl"
    path.write_text('{"step": 1, "score": 0.5}\n')
    with Inbox() as inbox:
        sidecar = new_sidecar("--webhook-url", inbox.url).start()
        words = ["watch", path, "--url", sidecar.url, "--map", "score=reward"]
        with subprocess.Popen(
            [sys.executable, "-m", "rlvitals_service", *words], stdout=subprocess.PIPE, text=True
        ) as process:
            try:
                eventually(lambda: sidecar.points("job", "reward"))
                assert sidecar.get("/v1/runs")["runs"][0]["state"] == "running"
                with path.open("a") as file:
                    file.write('{"step": 2, "score": 0.5, "loss": NaN}\n')
                eventually(lambda: inbox.bodies)
            finally:
                process.send_signal(signal.SIGTERM)
            output = process.communicate(timeout=PATIENCE)[0]
        assert "nonfinite" in json.dumps(inbox.bodies[0])
    assert process.returncode == 0
    assert "The rules watch, in trainer: reward" in output
    assert sidecar.get("/v1/runs")["runs"][0]["state"] == "finished"


def test_the_command_fails_if_the_rules_watched_nothing(sidecar, run, tmp_path):
    path = tmp_path / "job.jsonl"
    path.write_text('{"step": 1, "my_figure": 0.5}\n')
    words = ["watch", path, "--url", sidecar.url, "--run", run]
    with subprocess.Popen(
        [sys.executable, "-m", "rlvitals_service", *words], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            eventually(lambda: sidecar.points(run, "my_figure"))
        finally:
            process.send_signal(signal.SIGTERM)
        errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 2
    assert "No rule watches any name" in errors
