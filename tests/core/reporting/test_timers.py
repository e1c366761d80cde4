"""`Reporter.timer`, on a clock that the test moves, through a real sidecar."""

import asyncio
import pickle

import pytest
import torch

from rlvitals import Reporter
from rlvitals.reporting import timers


class Clock:
    now = 1000.0

    def spend(self, reporter, step, phase, seconds):
        with reporter.timer(step, phase):
            self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timers, "perf_counter", lambda: clock.now)
    return clock


@pytest.fixture
def reporter(new_reporter, sidecar):
    return new_reporter(sidecar.url)


@pytest.fixture
def seconds(reporter, sidecar, run):
    def read(phase):
        reporter.flush(60)
        points = sidecar.points(run, f"seconds/{phase}")
        assert {point["count"] for point in points} <= {1}
        return {point["step"]: point["sum"] for point in points}

    return read


def test_a_steps_times_add_up_and_nested_time_counts_once(reporter, clock, seconds):
    for step in 0, 1:
        clock.now += 100  # Before the first step this is set-up. Later it is a part of the step.
        with reporter.timer(step, "generate"):
            clock.now += 3
            clock.spend(reporter, step, "reward", 2)
        clock.spend(reporter, step, "update", 1)
        reporter.flush(60)
        clock.spend(reporter, step, "update", 4)
        reporter.end_step(step)
        clock.spend(reporter, step, "save", 30)
    assert seconds("generate") == {0: 3, 1: 3}
    assert seconds("reward") == {0: 2, 1: 2}
    assert seconds("update") == {0: 5, 1: 5}
    assert seconds("save") == {0: 30, 1: 30}
    assert seconds("step") == {0: 10, 1: 110}


def test_a_timer_named_step_is_the_whole(reporter, clock, seconds):
    with reporter.timer(0, "step"):
        clock.now += 1
        clock.spend(reporter, 0, "generate", 2)
    clock.now += 50
    reporter.end_step(0)
    assert (seconds("step"), seconds("generate")) == ({0: 3}, {0: 2})


def test_the_timers_of_two_tasks_do_not_nest(reporter, clock, seconds):
    async def call(phase):
        with reporter.timer(0, phase):
            await asyncio.sleep(0)
            clock.now += 1

    async def both():
        await asyncio.gather(call("generate"), call("reward"))

    asyncio.run(both())
    reporter.end_step(0)
    assert (seconds("generate"), seconds("reward")) == ({0: 1}, {0: 2})


def test_an_error_passes_through_and_closing_sends_the_time(reporter, clock, seconds):
    with pytest.raises(KeyError, match="theirs"), reporter.timer(torch.tensor(4), "generate"):
        clock.now += 2
        raise KeyError("theirs")
    reporter.close()
    assert seconds("generate") == {4: 2}


def test_a_loop_that_ends_no_step_still_sends_its_times(reporter, clock, seconds):
    for step in range(100):
        clock.spend(reporter, step, "generate", 1)
    assert seconds("generate") == dict.fromkeys(range(35), 1)


@pytest.mark.parametrize(
    ("step", "phase"),
    [(-1, "a"), ("1", "a"), (1.5, "a"), (torch.empty((), device="meta"), "a"), (1, None), (1, "")],
)
def test_a_bad_timer_runs_its_block_and_warns(reporter, clock, warned, step, phase):
    clock.spend(reporter, step, phase, 1)
    reporter.end_step(1)
    assert clock.now == 1001
    assert ["ignored a timer" in each for each in warned()] == [True]


def test_a_disabled_or_pickled_reporter_only_runs_the_block(reporter, clock):
    for each in Reporter("off", enabled=False), pickle.loads(pickle.dumps(reporter)):
        clock.spend(each, 0, "generate", 1)
    assert clock.now == 1002
