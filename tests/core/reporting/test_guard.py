"""`alerts`, `checkpoint` and `Guard`, on a stub for the edges and on a real sidecar."""

import itertools
import random

import pytest

from rlvitals import Guard, Reporter
from rlvitals.integrations import on_alert
from tests.core.reporting.stub import accept, log_steps
from tests.support.needs import eventually
from tests.support.ranks import on_ranks

ALERT = {"id": 7, "incident": 7, "role": "trainer", "rule": "collapse", "metric": "entropy"}
ALERT |= {"severity": "critical", "step": 9, "first_step": 8, "message": "Bad.", "suspects": []}
ALERT |= {"last_good_step": 7, "checkpoint": "out/5", "checkpoint_step": 5}
ALERT |= {"muted": False, "liveness": False, "cause": None}
STEPS = itertools.count()


def tell(stub, reporter, *changes):
    """Have the reporter hear of one alert for each change to `ALERT`."""
    stub.answer = lambda push: accept(push, alerts=[ALERT | change for change in changes])
    log_steps(reporter, [next(STEPS)])
    assert reporter.flush(None)


def test_it_saves_once_for_each_incident(stub, new_reporter, warned):
    reporter = new_reporter(stub.url)
    guard = Guard(reporter, "save")
    assert guard.check() == "continue"
    tell(stub, reporter, {})
    assert [guard.check(), guard.check()] == ["save", "continue"]
    tell(stub, reporter, {}, {"id": 8})
    assert guard.check() == "continue"
    tell(stub, reporter, {}, {"id": 9, "incident": 9})
    assert [guard.check(), guard.check()] == ["save", "continue"]
    assert len(warned()) == 2
    assert "before the trouble began is out/5" in warned()[0]


@pytest.mark.parametrize(
    ("change", "options", "verdict"),
    [
        ({}, {}, "stop"),
        ({"muted": True}, {}, "continue"),
        ({"liveness": True}, {"rules": ["collapse"]}, "continue"),
        ({"severity": "warning"}, {}, "continue"),
        ({"severity": "warning"}, {"severity": "warning"}, "stop"),
        ({}, {"rules": ["k3"]}, "continue"),
        ({}, {"rules": "collapse"}, "stop"),
    ],
)
def test_which_alerts_it_acts_on(stub, new_reporter, change, options, verdict):
    reporter = new_reporter(stub.url)
    tell(stub, reporter, change)
    assert reporter.alerts() == [ALERT | change]
    assert Guard(reporter, **options).check() == verdict


def test_it_does_nothing_while_the_sidecar_is_out_of_reach(stub, new_reporter):
    reporter = new_reporter(stub.url)
    tell(stub, reporter, {})
    stub.answer = lambda push: None
    log_steps(reporter, [next(STEPS)])
    eventually(lambda: Guard(reporter).check() == "continue")
    assert reporter.alerts() == [ALERT]


@pytest.mark.parametrize("options", [{"action": "halt"}, {"severity": "high"}])
def test_a_bad_setting_is_refused(options):
    with pytest.raises(ValueError, match="Give"):
        Guard(Reporter("r", enabled=False), **options)


def test_ranks_agree_although_only_one_hears_and_one_is_disabled(stub, run, spool, tmp_path):
    import torch.distributed as dist

    stub.answer = lambda push: accept(push, alerts=[ALERT] * (push["rank"] == 1))

    def work():
        rank = dist.get_rank()
        place = {"rank": rank % 2, "world_size": 2, "attempt": 1, "enabled": rank < 2}
        reporter = Reporter(run, stub.url, spool_dir=spool, **place)
        log_steps(reporter, [1])
        assert reporter.flush(None)
        saver, deaf = Guard(reporter, "save"), Guard(reporter, group=dist.new_group([0, 2]))
        return [saver.check(), saver.check(), Guard(reporter).check(), rank == 1 or deaf.check()]

    verdicts = on_ranks(tmp_path, 3, work)
    assert [each[:3] for each in verdicts] == [["save", "continue", "stop"]] * 3
    assert verdicts[0][3] == verdicts[2][3] == "continue"


def test_a_rank_that_has_not_heard_says_why_it_stops(run, warned):
    guard = Guard(Reporter(run, enabled=False))
    guard._highest = lambda proposal: 2 * 7 + 1
    assert [guard.check(), guard.check()] == ["stop", "stop"]
    (said,) = warned()
    assert "saving and stopping" in said and "incident 7" in said


def test_a_rank_without_on_alert_turns_it_off_for_all_and_hangs_none(tmp_path):
    import torch.distributed as dist

    def work():
        together = on_alert.every_rank_has_a_guard()
        on_alert.ROLL_CALL_SECONDS = 0.2
        return together, dist.get_rank() < 2 and on_alert.every_rank_has_a_guard()

    assert on_ranks(tmp_path, 3, work) == [(True, False)] * 3


def test_a_checkpoint_is_no_record_to_an_older_sidecar(stub, new_reporter, tmp_path, warned):
    reporter = new_reporter(stub.url)
    reporter.checkpoint(5, tmp_path)
    assert reporter.flush(None)
    (sent,) = [each for push in stub.accepted for each in push.get("checkpoints", [])]
    assert (sent["step"], sent["path"], stub.records) == (5, str(tmp_path), [])
    assert (reporter.alerts(), Guard(reporter).check()) == ([], "continue")
    reporter.checkpoint("five", None)
    assert not reporter.flush(None)
    assert "ignored a call to checkpoint" in warned()[0]


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        ("s3://key:hush@bucket/5", "s3://key:[redacted]@bucket/5"),
        ("https://host/5?sv=1&sig=hush", "https://host/5?sv=1&sig=[redacted]"),
        ("https://hush@host/5", "https://[redacted]@host/5"),
        ("abfss://container@account/5", "abfss://container@account/5"),
        ("out/key=k3/5", "out/key=k3/5"),
    ],
)
def test_a_checkpoint_loses_its_secrets_and_nothing_else(stub, new_reporter, path, sent):
    reporter = new_reporter(stub.url)
    reporter.checkpoint(5, path)
    assert reporter.flush(None)
    (saved,) = [each for push in stub.accepted for each in push.get("checkpoints", [])]
    assert saved["path"] == sent


def train(reporter, steps, k3):
    noise = random.Random(0)
    for step in steps:
        reporter.log(step, {"k3": k3 * noise.gauss(1, 0.05)})
        reporter.end_step(step)
        if step % 25 == 0:
            reporter.checkpoint(step, f"out/{step}")
    assert reporter.flush(None)


@pytest.mark.parametrize("attempt", [None, 3])
def test_an_alert_reaches_every_role_of_its_launch_and_no_later_launch(
    sidecar, run, new_reporter, attempt, abandon
):
    trainer = new_reporter(sidecar.url, attempt=attempt)
    driver = new_reporter(sidecar.url, role="driver")
    train(trainer, range(1, 61), 1e-3)
    train(trainer, range(61, 81), 1.0)
    eventually(trainer.alerts)
    assert sidecar.alerts(run=run)
    log_steps(driver, [1])
    assert driver.flush(None)
    alert = driver.alerts()[0]
    found = alert["role"], alert["metric"], alert["last_good_step"], alert["checkpoint"]
    assert found == ("trainer", "k3", 60, "out/50")
    assert Guard(driver, severity="warning").check() == "stop"

    # The trainer's rotation may delete the checkpoint after the alert has named it.
    trainer._note_checkpoint(80, "out/50", deleted=True)
    assert trainer.flush(None)
    assert [(a["checkpoint"], a["checkpoint_step"]) for a in trainer.alerts()] == [("out/25", 25)]
    eventually(lambda: {each["checkpoint"] for each in sidecar.alerts(run=run)} == {"out/25"})

    # A checkpoint is pushed, so this launch has had a reply before it redoes any step.
    abandon(trainer)
    relaunched = new_reporter(sidecar.url, attempt=attempt)
    relaunched.checkpoint(50, "out/50")
    assert relaunched.flush(None)
    assert relaunched.alerts() == []
