"""How a run ended, in its state and its alerts, on a clock that the test sets."""

import time

import pytest

from rlvitals_service.clock import ListeningClock
from rlvitals_service.notify.message import details, headline
from rlvitals_service.store import runs, streams
from tests.support.alerts import Watched

TIMEOUT = 120
OOM = "OutOfMemoryError: CUDA out of memory"


class Job:
    """Processes that push to a store, beside a sidecar's liveness checks."""

    def __init__(self, store, monkeypatch):
        self.store = store
        store.now = 1.8e9
        monkeypatch.setattr(time, "time", lambda: store.now)
        self.watched = Watched(store)
        self.wait(TIMEOUT)

    def launch(self, world_size=1, **fields):
        """Each rank's fields in a push. It has sent its first heartbeat."""
        self.store.now += 1
        fields |= {"world_size": world_size, "started": self.store.now}
        ranks = [fields | {"rank": rank} for rank in range(world_size)]
        self.beat(ranks)
        return ranks

    def beat(self, ranks, **fields):
        for rank in ranks:
            self.store.push(**rank, **fields, sent_at=self.store.now)

    def train(self, ranks, steps, rate=0.02):
        for step in steps:
            self.wait(1)
            for rank in ranks:
                self.store.step(step, self.watched.masked(rate), **rank)

    def wait(self, seconds, beating=()):
        for _ in range(seconds):
            self.store.wait(1)
            self.watched.clock.tick()
            if self.store.now % 10 == 0:
                self.beat(beating)
                self.alerts()

    def alerts(self):
        self.watched.alerts()
        self.watched.alerter.check_liveness()
        return self.watched.alerts()

    def run(self):
        silent_before = self.watched.clock.listened_until(TIMEOUT) - TIMEOUT
        with self.store.database.read() as tx:
            return runs.describe(tx, streams.of_run(tx, "r"), silent_before)[0]

    def ending(self):
        return self.run().state, self.run().error


@pytest.fixture
def job(store, monkeypatch):
    return Job(store, monkeypatch)


def test_one_ranks_exception_ends_the_run_at_once_and_a_relaunch_clears_it(job):
    ranks = job.launch(2)
    job.train(ranks, range(5))
    job.beat(ranks[1:], error=OOM)
    [alert] = job.alerts()
    assert (alert.rule, alert.severity, alert.suspects) == ("silent", "critical", [{"rank": "1"}])
    assert alert.message.startswith(f'Rank 1 ended on an exception after step 4: "{OOM}".')
    assert (job.ending(), job.run().roles[0].error) == (("silent", OOM), OOM)

    job.wait(300, beating=ranks[:1])  # Rank 0 waits in a collective, until that times out.
    assert job.ending() == ("silent", OOM)
    job.beat(ranks[:1], error="DistBackendError: timed out")
    assert (job.ending(), job.alerts()) == (("silent", OOM), [alert])

    job.train(job.launch(2), range(3, 8))
    assert job.ending() == ("running", None)
    assert [each.state for each in job.watched.notifications] == ["firing", "resolved"]


def test_no_rank_is_a_suspect_once_all_have_raised_the_same(job):
    job.train(ranks := job.launch(2), range(5))
    for rank, suspects in zip(ranks, ([{"rank": "0"}], []), strict=True):
        job.beat([rank], error=OOM)
        assert [each.suspects for each in job.alerts()] == [suspects]


def test_a_rank_that_goes_on_alone_keeps_the_run_running(job):
    ranks = job.launch(2)
    job.train(ranks, range(5))
    job.beat(ranks[1:], error=OOM)
    job.train(ranks[:1], range(5, 10 + TIMEOUT))
    assert job.ending() == ("running", OOM)


@pytest.mark.parametrize("earlier_steps", [0, 5])
def test_a_launch_that_raises_while_it_loads_is_reported_at_once(job, earlier_steps):
    if earlier_steps:
        job.train(earlier := job.launch(), range(earlier_steps))
        job.beat(earlier, closed=True)
    job.watched.start()  # Even by a sidecar that has only just started.
    job.beat(job.launch(), error="OSError: no such model")
    [alert] = job.alerts()
    assert alert.message.startswith('The run ended on an exception before finishing a step: "OSE')
    assert job.ending() == ("silent", "OSError: no such model")


def test_an_exception_that_arrives_late_replaces_the_guess(job):
    job.train(ranks := job.launch(), range(5))
    job.wait(TIMEOUT + 20)
    assert "killed or preempted" in job.alerts()[0].message
    job.store.push(**ranks[0], error=OOM)
    [alert] = job.alerts()
    assert (OOM in alert.message, "killed" in alert.message) == (True, False)
    assert len(job.watched.notifications) == 1


def test_the_drivers_exception_is_the_cause_of_its_workers_silence(job):
    driver, workers = job.launch(role="driver"), job.launch(2)
    job.train(driver + workers, range(5))
    job.beat(driver, error=OOM)
    assert job.ending() == ("silent", OOM)
    job.wait(TIMEOUT + 20)
    found = {each.role: (OOM in each.message, "killed" in each.message) for each in job.alerts()}
    assert found == {"driver": (True, False), "trainer": (True, False)}
    job.train(job.launch(2), range(5, 7))
    assert job.ending() == ("running", None)


def test_an_evaluations_exception_does_not_end_the_run(job):
    job.train(job.launch(), range(5))
    job.beat(job.launch(role="eval"), error=OOM)
    assert job.ending() == ("running", None)
    assert [role.error for role in job.run().roles] == [None, OOM]


@pytest.mark.parametrize("end", [{"closed": True}, {"error": OOM}, None], ids=str)
def test_an_idle_process_neither_ends_a_live_run_nor_hides_its_death(job, end):
    job.train(ranks := job.launch(2), range(5))
    idle = job.launch()
    job.beat(idle, **end or {})
    assert (job.ending(), job.alerts()) == (("running", None), [])
    job.train(ranks, range(5, 30))
    job.wait(TIMEOUT + 20, beating=[] if end else idle)
    assert (job.ending(), job.run().roles[0].world_size) == (("silent", None), 2)
    assert [(each.rule, "killed" in each.message) for each in job.alerts()] == [("silent", True)]


@pytest.mark.parametrize("world_size", [1, 2])
def test_steps_after_a_stray_one_are_still_judged(job, world_size):
    job.train(ranks := job.launch(world_size), range(40))
    job.train(ranks[:1], [1_000_000])
    job.train(ranks, range(40, 50))
    job.wait(TIMEOUT - 20, beating=ranks)
    job.train(ranks, range(50, 70))  # The other rank's time for the stray step runs out.
    job.train(ranks, range(70, 75), rate=0.77)
    assert [(each.rule, each.step) for each in job.alerts()] == [("mask_rate", 70)]
    assert job.run().step == 74


@pytest.mark.parametrize("new_size", [1, 2, 6])
def test_a_relaunch_at_another_size_may_take_its_time_and_is_then_followed(job, new_size):
    job.train(ranks := job.launch(4), range(60))
    job.train(ranks[:3], [60])  # This step times out while the relaunch is loading.
    ranks = job.launch(new_size)
    job.wait(3 * TIMEOUT, beating=ranks)
    job.train(ranks, range(40, 50))
    job.train(ranks, range(50, 53), rate=0.8)
    assert [(each.rule, each.step) for each in job.alerts()] == [("mask_rate", 50)]
    assert (job.run().step, job.run().roles[0].ranks) == (52, new_size)


def test_a_rollback_inside_the_processes_is_followed(job):
    job.train(job.launch(2), range(60))
    job.train(ranks := job.launch(2, rollbacks=1), range(40, 50))
    job.train(ranks, range(50, 53), rate=0.8)
    job.wait(TIMEOUT - 20, beating=ranks)
    assert [(each.rule, each.step) for each in job.alerts()] == [("mask_rate", 50)]
    assert (job.run().step, job.ending()) == (52, ("running", None))


def test_a_synced_run_raises_only_its_exception(job):
    offline = {"started": job.store.now - 9000, "gapless": True}
    job.store.push({"step": 0, "seq": 0, "last": True, "stats": {"a": 1}}, **offline)
    job.store.push(next_seq=1, **offline)
    job.wait(2 * TIMEOUT)
    assert (job.ending(), job.alerts()) == (("silent", None), [])
    job.store.push(error=OOM, **offline)
    assert [OOM in each.message for each in job.alerts()] == [True]


@pytest.mark.parametrize("restarts", [False, True], ids=["suspended", "restarted"])
@pytest.mark.parametrize("was_silent", [False, True])
def test_the_sidecars_absence_changes_no_state(job, restarts, was_silent):
    job.train(job.launch(), range(5))
    job.wait(TIMEOUT + 20 if was_silent else 10)
    before = job.ending(), job.alerts()
    assert before[0] == ("silent" if was_silent else "running", None)
    stopped_at = job.store.now
    job.store.now += 3600
    if restarts:
        job.watched.start(ListeningClock(listened_until=stopped_at))
    job.wait(TIMEOUT + 10)
    assert (job.ending(), job.alerts()) == before
    job.wait(10)
    assert (job.ending(), [each.rule for each in job.alerts()]) == (("silent", None), ["silent"])


def resolutions(job):
    return [(alert.rule, alert.role, alert.resolution) for alert in job.alerts()]


def test_a_missing_rank_is_placed_at_its_own_last_step(job):
    ranks = job.launch(3)
    job.train(ranks, range(30))
    job.train(ranks[:2], range(30, 170))
    [alert] = job.alerts()
    assert alert.message.startswith("Rank 2 sent nothing for 2 min after step 29,")


@pytest.mark.parametrize(("rate", "anew"), [(0.02, []), (0.9, [("mask_rate", "trainer", None)])])
def test_a_relaunch_ends_the_old_alerts_and_is_judged_afresh(job, rate, anew):
    first = job.launch()
    job.train(first, range(30))
    job.train(first, range(30, 35), rate=0.9)
    job.train(job.launch(), range(35, 37), rate=rate)
    assert resolutions(job) == [("mask_rate", "trainer", "relaunched"), *anew]


def test_a_run_that_finishes_ends_its_alerts_without_claiming_a_recovery(job):
    ranks = job.launch()
    job.train(ranks, range(5), rate=0.9)
    job.beat(ranks, closed=True)
    assert resolutions(job) == [("mask_rate", "trainer", "finished")]
    last = job.watched.notifications[-1]
    assert (last.state, last.severity) == ("resolved", "critical")
    assert headline(last).startswith("Ended: ")
    assert details(last).startswith("Still firing when the run finished.")


@pytest.mark.parametrize("closes", [True, False])
def test_a_role_that_stops_ends_its_alerts(job, closes):
    trainer, sampler = job.launch(), job.launch(role="sampler")
    job.train(sampler, range(5), rate=0.9)
    job.beat(sampler, closed=closes)
    job.train(trainer, range(140))
    silent = [] if closes else [("silent", "sampler", None)]
    assert resolutions(job) == [("mask_rate", "sampler", "stopped"), *silent]
