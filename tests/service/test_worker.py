"""Background workers: waking, backing off and stopping."""

import queue

import pytest

from rlvitals_service import worker
from tests.support.needs import PATIENCE, eventually

AN_HOUR = 3600


def test_waking_a_worker_starts_its_next_turn_and_stopping_it_runs_finish():
    calls = queue.Queue()
    job = worker.Worker("job", lambda: calls.put("turn"), AN_HOUR, lambda: calls.put("finish"))
    job.start()
    assert calls.get(timeout=PATIENCE) == "turn"
    job.wake()
    assert calls.get(timeout=PATIENCE) == "turn"
    worker.stop([job], PATIENCE)
    assert calls.get_nowait() == "finish"


def test_waking_a_failing_worker_does_not_cut_its_back_off_short():
    calls = queue.Queue()

    def fail():
        calls.put("turn")
        raise OSError("the disk is full")

    job = worker.Worker("job", fail, AN_HOUR)
    job.start()
    calls.get(timeout=PATIENCE)
    eventually(lambda: job.failures)
    job.wake()
    with pytest.raises(queue.Empty):
        calls.get(timeout=0.1)
    worker.stop([job], PATIENCE)
    assert (job.error, job.failures) == ("the disk is full", 1)
