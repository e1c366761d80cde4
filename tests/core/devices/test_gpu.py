"""What only a real GPU can show. These tests have never been run, for want of one."""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch

import rlvitals as rv
from rlvitals.devices import pinned
from tests.core.devices import calls
from tests.core.tensors import test_harmless as harmless
from tests.support.needs import PATIENCE, ROOT

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@contextmanager
def raising_on_a_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def on_gpu(layout, **options):
    given = calls.arguments(layout, torch.Tensor.cuda, **options)
    torch.cuda.synchronize()
    return given


@pytest.mark.parametrize("layout", calls.LAYOUTS)
def test_no_call_or_log_waits_and_the_values_are_the_cpus(layout, reporter):
    given, on_host = on_gpu(layout), calls.arguments(layout)
    with raising_on_a_wait():  # It holds for the reporter's threads too.
        (stats, tensors), rollouts = calls.statistics(given), calls.rollouts(given)
        for each in stats, rollouts, {"loss": tensors[-1]}:
            reporter.log(0, each)
        assert reporter.flush(60)
    expected, expected_tensors = calls.statistics(on_host)
    calls.assert_close(stats.summaries(), expected.summaries())
    torch.testing.assert_close(tensors, expected_tensors, check_device=False)
    assert calls.contents(rollouts) == calls.contents(calls.rollouts(on_host))


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_nor_does_an_integration(layout):
    given = on_gpu(layout)
    with raising_on_a_wait():
        found = calls.integration_statistics(given).summaries()
    calls.assert_close(found, calls.integration_statistics(calls.arguments(layout)).summaries())


def test_nor_do_jagged_tensors():
    given = harmless.batch("jagged", "cuda")
    with raising_on_a_wait():
        found = harmless.everything(**given).summaries()
    calls.assert_close(found, harmless.everything(**harmless.batch("jagged")).summaries())


def correction_stats(given):
    tensors = given.logp, given.other, given.mask
    return rv.correct(*tensors, calls.CORRECTION, groups=given.groups, **given.packing).stats


@pytest.mark.parametrize("layout", ["packed", "packed, host mask"])
def test_a_log_returns_while_its_stream_is_still_busy(layout, reporter):
    """This also sees the waits that the debug mode misses, such as a copy from pageable memory."""
    given, side = on_gpu(layout), torch.cuda.Stream()
    for _ in range(2):  # The first round loads kernels and pins memory, either of which may wait.
        with torch.cuda.stream(side):
            torch.cuda._sleep(2 * 10**9)
            stats, rollouts = correction_stats(given), calls.rollouts(given)
        reporter.log(0, stats)
        reporter.log(0, rollouts)
        was_busy = not side.query()
        assert reporter.flush(60)
        side.synchronize()
    assert was_busy
    calls.assert_close(stats.summaries(), correction_stats(calls.arguments(layout)).summaries())


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_the_same_inputs_give_the_same_bits(layout):
    given = on_gpu(layout, lengths=[8000, 17, 3000, 5000] * 16)
    (stats, tensors), *others = (calls.statistics(given) for _ in range(5))
    for other_stats, other_tensors in others:
        assert other_stats.summaries() == stats.summaries()
        assert all(map(torch.equal, other_tensors, tensors))


def test_a_long_queue_reuses_one_pinned_buffer():
    ones, queue = torch.ones(1, 2, device="cuda"), []
    for value in range(100):
        queue.append(rv.Rollouts(ones * value, None, ones))
        torch.cuda.synchronize()
    assert len(pinned._all_buffers) == 1
    assert [each.responses()[0].logp[0] for each in queue] == list(range(100))


def test_a_forked_child_may_drop_copies():
    queue = [calls.rollouts(on_gpu("padded"))]
    if not (child := os.fork()):
        try:
            queue.clear()
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def test_a_captured_correction_can_be_replayed_but_gives_no_statistics():
    given, graph = on_gpu("padded"), torch.cuda.CUDAGraph()
    rule = rv.Correction(rv.Weights("token", 2))
    correct = partial(rv.correct, given.logp, given.other, given.mask, rule)
    correct()
    with torch.cuda.graph(graph):
        captured = correct()
    given.logp.mul_(0.5)
    graph.replay()
    assert torch.equal(captured.weights, correct().weights)
    with pytest.raises(RuntimeError, match="capture of a CUDA graph"):
        captured.stats.summaries()


RANK_1 = """
import sys, torch, rlvitals as rv
from tests.core.devices import calls

torch.cuda.set_device(1)
given = calls.arguments("packed, host mask", torch.Tensor.cuda)
with rv.Reporter(*sys.argv[1:]) as reporter:
    for each in calls.statistics(given)[0], calls.rollouts(given), {"x": given.scores[0]}:
        reporter.log(0, each)
        assert reporter.flush(60)  # So that the reporter's threads wait for each copy themselves.
print([gpu for gpu in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(gpu)])
"""


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_a_rank_opens_no_context_on_another_ranks_gpu(sidecar, run):
    command = [sys.executable, "-c", RANK_1, run, sidecar.url]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout == "[1]\n", done.stderr
