"""A hook's errors only warn, and the trainer's own pass through."""

import traceback
from types import SimpleNamespace

import pytest
import torch

from rlvitals.integrations.patching import HookWarnings, Patcher, must_succeed, recording
from rlvitals.integrations.seams import Seams


@pytest.fixture
def patcher():
    return Patcher(Seams("toy", tested="1.0"), HookWarnings("run"))


@pytest.fixture
def trainer():
    def divide(x, by=2):
        trainer.calls += 1
        return x / by

    trainer = SimpleNamespace(divide=divide, calls=0)
    return trainer


def fails_before(call):
    call["x"].renamed_attribute()


def fails_after(call):
    yield
    call.result.renamed_attribute()


@pytest.mark.parametrize("hooks", [[fails_before], [fails_after], [fails_before, fails_after]])
def test_a_renamed_attribute_gives_one_warning(patcher, trainer, caplog, hooks):
    for hook in hooks:
        patcher.hook(trainer, "divide", hook, activity=hook.__name__)
    assert [trainer.divide(6.0), trainer.divide(8.0)] == [3, 4]
    assert trainer.calls == 2
    assert ["renamed_attribute" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("reaction", ["none", "swallows", "fails"])
def test_the_trainers_error_passes_through_any_hook(patcher, trainer, caplog, reaction):
    tidied = []

    def hook(call):
        try:
            yield
        except ZeroDivisionError:
            tidied.append(True)
            if reaction == "fails":
                fails_before(call)
            if reaction == "none":
                raise

    patcher.hook(trainer, "divide", hook)
    with pytest.raises(ZeroDivisionError) as raised:
        trainer.divide(1, by=0)
    frames = [frame.name for frame in traceback.extract_tb(raised.value.__traceback__)]
    assert frames[1:] == ["wrapper", "divide"]
    assert (tidied, trainer.calls, raised.value.__context__) == ([True], 1, None)
    assert len(caplog.messages) == (reaction == "fails")


def test_only_the_hook_runs_without_gradients(patcher, trainer):
    enabled = []

    def hook(call):
        enabled.append(torch.is_grad_enabled())
        yield
        enabled.append(torch.is_grad_enabled())

    patcher.hook(trainer, "divide", hook)
    assert trainer.divide(torch.ones(1, requires_grad=True)).requires_grad
    assert enabled == [False, False]


def test_a_hook_can_stop_the_trainer_on_purpose(patcher, trainer):
    def hook(call):
        with must_succeed():
            raise ValueError("misspelt")

    patcher.hook(trainer, "divide", hook)
    with pytest.raises(ValueError, match="misspelt"):
        trainer.divide(1)
    assert trainer.calls == 0


def test_patching_twice_acts_once_and_records_only_while_asked(patcher, trainer):
    def halve_more(call):
        call["by"] *= 2

    for _ in range(2):
        patcher.record(trainer, "divide", "division", "x")
        patcher.hook(trainer, "divide", halve_more, "by")
    with recording() as calls:
        trainer.divide(8)
    assert trainer.divide(4) == 1
    assert [(call["x"], call["by"], call.result) for call in calls["division"]] == [(8, 4, 2)]


def test_a_renamed_parameter_fails_at_set_up(patcher, trainer):
    with pytest.raises(RuntimeError, match=r"divide\(divisor\) is not there.*toy 1\.0"):
        patcher.hook(trainer, "divide", fails_before, "divisor")
