"""The reporter that holds its logs until the trainer has waited for the device."""

import pytest
import torch

import rlvitals as rv
from rlvitals.integrations.offloading import OffloadingReporter
from tests.support.needs import eventually


@pytest.fixture
def reporter(sidecar, run):
    with OffloadingReporter(run, sidecar.url) as reporter:
        yield reporter


def test_an_unreadable_value_costs_only_itself(reporter, sidecar, run, caplog):
    reporter.log(0, {"x": 1})
    reporter.log(0, {"wide": torch.zeros(2), "x": torch.tensor(3.0)})
    reporter.log(0, "no statistics")
    reporter.log(0, rv.measure({"x": 5}))
    reporter.end_step(0)
    assert not reporter.flush(60)
    assert [(point["count"], point["sum"]) for point in sidecar.points(run, "x")] == [(3, 9)]
    assert "'wide': it has shape (2,)" in caplog.text


@pytest.mark.parametrize("leave", ["close", "with"])
def test_closing_sends_what_is_held(reporter, sidecar, run, leave):
    reporter.log(0, {"x": 7})
    if leave == "close":
        reporter.close()
    else:
        with reporter:
            pass
    eventually(lambda: sidecar.points(run, "x"))
    assert sidecar.points(run, "x")[0]["sum"] == 7
