"""What one process means: reporters that add up, rollbacks, a new `train()`, and failures."""

import contextlib

import pytest

from rlvitals import Reporter
from rlvitals.integrations.patching import HookWarnings, hooked
from rlvitals.integrations.training import TrainingReporter
from rlvitals.reporting import timeline
from tests.core.reporting.stub import means, trainer


def train(reporter, steps, **values):
    for step in steps:
        reporter.log(step, values)
        reporter.end_step(step)


def senders(stub):
    """The steps that each sender ended, in the order in which the senders started."""
    ended = {}
    for push in stub.accepted:
        steps = ended.setdefault((push["started"], push.get("rollbacks", 0)), [])
        steps += [record["step"] for record in push["records"] if record.get("last")]
    return [(rollbacks, steps) for (_, rollbacks), steps in sorted(ended.items())]


def ends(stub):
    return [p.get("error", "closed") for p in stub.accepted if p.get("closed") or p.get("error")]


@pytest.fixture
def attached(run, spool):
    """A training reporter, with a way to run a function as its `train()`."""
    with contextlib.ExitStack() as stack:

        def make(url, **options):
            reporter = stack.enter_context(TrainingReporter(run, url, spool_dir=spool, **options))
            hook, warnings = lambda call: reporter.follow_training(), HookWarnings(run)
            return reporter, hooked(lambda body: body(), hook, warnings, "training")

        yield make


def test_reporters_that_are_open_together_add_up(new_reporter, sidecar, run):
    first, second = new_reporter(sidecar.url), new_reporter(sidecar.url + "/")
    train(first, range(3), a=1)
    first.close()
    assert means(sidecar, run) == [(step, 1, 1) for step in range(3)]
    train(second, range(4), a=3)
    second.close()
    assert means(sidecar, run) == [(0, 2, 2), (1, 2, 2), (2, 2, 2), (3, 3, 1)]


def test_a_step_waits_for_a_reporter_that_keeps_pace_but_not_for_ever(new_reporter, stub):
    first, second = new_reporter(stub.url), new_reporter(stub.url)
    for step in range(3):
        train(first, [step], a=1)
        train(second, [step], b=1)
    train(first, [3], a=1)
    assert first.flush(30) and senders(stub) == [(0, [0, 0, 1, 2])]
    ended_with = [list(record["stats"]) for record in stub.records[2:] if record.get("last")]
    assert ended_with[-2:] == [["b"], ["b"]]
    train(first, [4], a=1)
    assert first.flush(30) and senders(stub) == [(0, [0, 0, 1, 2, 3, 4])]


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_a_cell_that_is_run_again_supersedes(sidecar, run, spool, closed):
    reporter = Reporter(run, sidecar.url, spool_dir=spool)
    train(reporter, range(4), a=1)
    if closed:
        reporter.close()
    with Reporter(run, sidecar.url, spool_dir=spool) as reporter:
        train(reporter, range(2, 4), a=5)
    assert means(sidecar, run) == [(0, 1, 1), (1, 1, 1), (2, 5, 1), (3, 5, 1)]


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_rollback_replaces_the_steps_that_it_redoes(new_reporter, sidecar, run, world_size):
    ranks = [new_reporter(sidecar.url, rank=r, world_size=world_size) for r in range(world_size)]
    for steps, value in (range(8), 1), (range(3, 6), 9):
        for reporter in ranks:
            train(reporter, steps, a=value)
            assert reporter.flush(30)
    assert means(sidecar, run) == [(step, 1 if step < 3 else 9, world_size) for step in range(6)]


def test_reporters_roll_back_together(new_reporter, sidecar, run):
    first, second = new_reporter(sidecar.url), new_reporter(sidecar.url)
    for steps, value in (range(0, 60, 10), 1), (range(20, 60, 10), 9):
        for step in steps:
            train(first, [step], a=value)
            train(second, [step], a=value + 2)
    assert first.flush(30)
    assert means(sidecar, run) == [(s, 2 if s < 20 else 10, 2) for s in range(0, 60, 10)]


def test_a_rollback_keeps_what_one_reporter_logged_before_another_ended_the_step(
    new_reporter, sidecar, run
):
    first, second = new_reporter(sidecar.url), new_reporter(sidecar.url)
    for steps, value in (range(5), 1), (range(2, 5), 9):
        for step in steps:
            first.log(step, {"a": value})
            second.end_step(step)
            first.end_step(step)
    assert first.flush(30)
    assert means(sidecar, run) == [(step, 1 if step < 2 else 9, 1) for step in range(5)]


def test_a_rollback_sends_nothing_again_from_the_first_pass(new_reporter, sidecar, run):
    first, second = new_reporter(sidecar.url), new_reporter(sidecar.url)
    train(second, [0, 0], b=1)
    train(first, range(6), a=1)
    train(first, range(3, 6), a=9)
    assert first.flush(30)
    assert means(sidecar, run) == [(step, 1 if step < 3 else 9, 1) for step in range(6)]


def redo_long_steps(reporter, label):
    """Ends steps 0 to 3, then redoes 1 to 3. Each has 12 records, as a slow step would."""
    for steps, value in (range(4), 1), (range(1, 4), 9):
        for step in steps:
            for batch in range(12):
                reporter.log(step, {"a": value}, {"env": label(batch)})
                reporter.flush(30)
            reporter.end_step(step)
    assert reporter.flush(30)


def test_a_rollback_of_long_steps_is_whole(new_reporter, sidecar, run, monkeypatch):
    monkeypatch.setattr(timeline, "_MAX_KEPT_RECORDS", 10)
    redo_long_steps(new_reporter(sidecar.url), lambda batch: batch % 2)
    assert means(sidecar, run) == [(0, 1, 12), (1, 9, 12), (2, 9, 12), (3, 9, 12)]


def test_steps_too_large_to_send_again_add_up_with_a_warning(
    new_reporter, sidecar, run, warned, monkeypatch
):
    monkeypatch.setattr(timeline, "_MAX_KEPT_RECORDS", 10)
    redo_long_steps(new_reporter(sidecar.url), lambda batch: batch)
    assert means(sidecar, run) == [(0, 1, 12), (1, 5, 24), (2, 5, 24), (3, 5, 24)]
    [warning] = warned()
    assert "close the reporter" in warning


@pytest.mark.parametrize(
    ("steps", "values"),
    [
        ([2], {"a": 1}),
        ([2, 2], {"a": 1}),
        ([1, 3], {"a": 1}),
        ([3, 2], {"a": 1}),
        ([2, 5, 3], {"a": 1}),
        ([2, 3], {"late": 1}),
        ([2, 3], {"a": 1, "eval/x": 1, "eval/y": 1}),
        ([2, 3], {}),
    ],
)
def test_amendments_are_no_rollback(new_reporter, stub, steps, values):
    reporter = new_reporter(stub.url)
    train(reporter, range(5), a=1)
    train(reporter, steps, **values)
    assert reporter.flush(30) and senders(stub) == [(0, [*range(5), *steps])]


def test_a_second_pass_with_another_slice_adds_up(new_reporter, sidecar, run):
    reporter = new_reporter(sidecar.url)
    for env, value in ("math", 1), ("code", 3):
        for step in range(3):
            reporter.log(step, {"a": value}, {"env": env})
            reporter.end_step(step)
    assert reporter.flush(30) and means(sidecar, run) == [(step, 2, 2) for step in range(3)]


def test_an_unfinished_step_is_not_carried_over_a_rollback(new_reporter, stub):
    reporter = new_reporter(stub.url)
    for _ in range(3):
        train(reporter, range(3), a=1)
        reporter.log(3, {"a": 100})
    assert reporter.flush(30)
    assert senders(stub) == [(0, [0, 1, 2, 0]), (1, [0, 1, 2, 0]), (2, [0, 1, 2])]
    latest = [r for push in stub.accepted if push.get("rollbacks") == 2 for r in push["records"]]
    assert [(r["seq"], r["step"]) for r in latest] == [(0, 0), (1, 1), (2, 2), (3, 3)]


def test_training_ends_the_run_and_the_next_goes_on(attached, sidecar, run):
    def state():
        return [each["state"] for each in sidecar.get("/v1/runs")["runs"] if each["run"] == run]

    reporter, fit = attached(sidecar.url)
    fit(lambda: train(reporter, range(3), a=1))
    assert state() == ["finished"]
    train(reporter, [2], score=7)
    assert reporter.flush(30) and means(sidecar, run, "score") == [(2, 7, 1)]
    assert means(sidecar, run) == [(0, 1, 1), (1, 1, 1), (2, 1, 1)]

    def again():
        train(reporter, [2], a=5)
        assert reporter.flush(30) and state() == ["running"]

    fit(again)
    assert state() == ["finished"] and means(sidecar, run) == [(0, 1, 1), (1, 1, 1), (2, 5, 1)]


def test_a_caught_exception_of_training_is_reported_at_once(attached, new_reporter, stub):
    _, fit = attached(stub.url, token="our-own-token")
    train(new_reporter(stub.url), [0], a=1)

    def fail():
        raise MemoryError("loading with our-own-token\nsecond line")

    with pytest.raises(MemoryError):
        fit(fail)
    assert ends(stub) == ["MemoryError: loading with [redacted]"]


@pytest.mark.parametrize(
    ("failing_logs", "other_goes_on", "end"),
    [(True, True, "closed"), (True, False, "OSError: x"), (False, False, "closed")],
)
def test_one_reporters_failure_stands_unless_the_other_goes_on(
    new_reporter, stub, failing_logs, other_goes_on, end
):
    other = new_reporter(stub.url)
    train(other, [0], a=1)
    with contextlib.suppress(OSError), new_reporter(stub.url) as failing:
        train(failing, [0] * failing_logs, b=1)
        raise OSError("x")
    assert ends(stub) == []
    train(other, [1] * other_goes_on, a=1)
    other.close()
    assert ends(stub) == [end]


def test_an_exception_before_the_first_step_is_reported(stub, run, spool):
    trainer("reporter = make(); raise OSError('no weights')", stub.url, run, spool)
    assert ends(stub) == ["OSError: no weights"]


def test_only_a_chosen_attempt_is_called_explicit(new_reporter, stub):
    for role, attempt in ("a", None), ("b", 3):
        new_reporter(stub.url, role=role, attempt=attempt).close()
    assert {(p["role"], p["default_attempt"]) for p in stub.accepted} == {("a", True), ("b", False)}


@pytest.mark.parametrize(("before", "after"), [(4, 2), (1, 2)])
def test_a_relaunch_counts_under_slurms_variables_alone(
    new_reporter, sidecar, run, monkeypatch, tmp_path, before, after
):
    for size, steps, value in (before, range(8), 1), (after, range(4, 6), 9):
        monkeypatch.setenv("SLURM_NTASKS", str(size))
        monkeypatch.setattr("rlvitals.reporting.sharing._latest", {})  # As in new processes.
        ranks = []
        for rank in range(size):
            monkeypatch.setenv("SLURM_PROCID", str(rank))
            ranks.append(new_reporter(sidecar.url, spool_dir=tmp_path / f"{size}-{rank}"))
        for reporter in ranks:
            train(reporter, steps, a=value)
            assert reporter.flush(30)
        for reporter in ranks:
            reporter.close()
    assert means(sidecar, run) == [(s, 1, before) for s in range(4)] + [(4, 9, 2), (5, 9, 2)]
