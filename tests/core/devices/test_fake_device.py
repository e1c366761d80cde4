"""Copies, waits and contexts on a simulated accelerator. Expected values are the CPU's."""

import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

import rlvitals as rv
from rlvitals.devices import pinned
from rlvitals.reporting.values import snapshot
from tests.core.devices import calls
from tests.support.fake_device import FakeDevice

HARMS = ("blocking to host", "pageable to device", "event waits", "operators on other threads")


@pytest.fixture
def gpu():
    with FakeDevice("cuda:1") as device:
        yield device


def harms(device):
    return {name: device.counts[name] for name in HARMS if device.counts[name]}


def totals(sidecar, run, metric):
    return [(point["step"], point["count"], point["sum"]) for point in sidecar.points(run, metric)]


@pytest.mark.parametrize("layout", calls.LAYOUTS)
def test_a_log_is_one_copy_and_nothing_waits_or_touches_gpu_0(layout, reporter):
    expected, expected_tensors = calls.statistics(calls.arguments(layout))
    with FakeDevice("cuda:1") as gpu:
        stats, tensors = calls.statistics(calls.arguments(layout, gpu.put))
        reporter.log(0, stats)
        assert reporter.flush(60)
        assert (gpu.counts["async to host"], harms(gpu), gpu.contexts) == (1, {}, {1})
    calls.assert_close(stats.summaries(), expected.summaries())
    torch.testing.assert_close([each.contents for each in tensors], expected_tensors)


@pytest.mark.parametrize("layout", ["padded", "packed, host mask"])
def test_so_is_what_an_integration_logs(layout, reporter):
    expected = calls.integration_statistics(calls.arguments(layout))
    with FakeDevice("cuda:1") as gpu:
        stats = calls.integration_statistics(calls.arguments(layout, gpu.put))
        reporter.log(0, stats)
        assert reporter.flush(60)
        assert (gpu.counts["async to host"], harms(gpu), gpu.contexts) == (1, {}, {1})
    calls.assert_close(stats.summaries(), expected.summaries())


@pytest.mark.parametrize("layout", ["packed", "list", "padded, host mask"])
def test_so_are_rollouts(layout, reporter):
    expected = calls.contents(calls.rollouts(calls.arguments(layout)))
    with FakeDevice("cuda:1") as gpu:
        given = calls.arguments(layout, gpu.put)
        rollouts = calls.rollouts(given)
        for tensor in tree_leaves(vars(given)):
            tensor.zero_()
        reporter.log(0, rollouts)
        assert reporter.flush(60)
        assert calls.contents(rollouts) == expected
        assert (gpu.counts["async to host"], harms(gpu), gpu.contexts) == (1, {}, {1})


def test_so_is_a_dict_of_tensors_which_may_change_at_once(gpu, reporter, sidecar, run):
    loss, tokens = gpu.put(torch.tensor(1.5).bfloat16()), gpu.put(torch.tensor([[7, 8], [9, 6]]))
    mean = {"sum": gpu.put(torch.tensor(3.0).double()), "count": tokens[1:, 0]}
    reporter.log(4, {"flag": loss > 0, "loss": loss, "mean": mean, "wide": tokens})
    loss.zero_(), tokens.zero_()
    assert not reporter.flush(60)  # "wide" is no single number.
    assert (gpu.counts["async to host"], harms(gpu), gpu.contexts) == (1, {}, {1})
    found = [totals(sidecar, run, name) for name in ("flag", "loss", "mean")]
    assert found == [[(4, 1, 1)], [(4, 1, 1.5)], [(4, 9, 3)]]


def test_so_is_a_summary_that_was_built_from_tensors(gpu, reporter, sidecar, run):
    count, total = gpu.put(torch.tensor(4)), gpu.put(torch.tensor(6.0))
    by = {"task": {"math": rv.Summary(count, total)}}
    reporter.log(0, {"loss": rv.Summary(count, total, by=by)})
    count.zero_(), total.zero_(), by.clear()
    assert reporter.flush(60)
    assert (gpu.counts["async to host"], harms(gpu), gpu.contexts) == (1, {}, {1})
    [series] = sidecar.get("/v1/series", run=run, metric="loss", by="task")["series"]
    assert (series["labels"]["task"], series["points"][0]["mean"]) == ("math", 1.5)


@pytest.mark.parametrize("name", ["mps:0", "privateuseone:1"])
def test_another_device_sees_no_second_thread_and_no_float64(name, reporter, sidecar, run):
    """An Ascend NPU is PyTorch's `privateuseone`, under another name."""
    layout = "packed, host mask"
    expected, _ = calls.statistics(calls.arguments(layout))
    expected_rollouts = calls.contents(calls.rollouts(calls.arguments(layout)))
    with FakeDevice(name) as device:
        given = calls.arguments(layout, device.put)
        stats, rollouts = calls.statistics(given)[0], calls.rollouts(given)
        kl = rv.exact_kl(given.scores, given.scores)
        for each in stats, rollouts, {"kl": kl}:
            reporter.log(0, each)
        assert reporter.flush(60)
        assert set(+device.counts) == {"blocking to host", "pageable to device"}
        assert not device.contexts and not device.pinned
    calls.assert_close(stats.summaries(), expected.summaries())
    assert calls.contents(rollouts) == expected_rollouts
    assert totals(sidecar, run, "kl") == [(0, 1, 0)]


def test_no_device_memory_is_held_after_a_log_so_a_trainer_may_unmap_it(gpu, reporter):
    stats = rv.measure({"x": gpu.put(torch.ones(3))})
    [result] = rv.stats.device_results(stats)
    held = weakref.ref(result._items[0])
    reporter.log(0, stats)
    assert held() is None


def test_statistics_that_were_never_logged_are_read_in_one_copy_by_any_thread(gpu):
    ones = gpu.put(torch.ones(2, 3))
    stats = sum(rv.measure({"x": ones * n}) for n in range(4))
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(gpu.on_this_thread()(stats.summaries)).result()["x"].sum == 36
    assert pickle.loads(pickle.dumps(stats)).summaries()["x"].sum == 36
    assert (gpu.counts["async to host"], gpu.contexts) == (1, {1})


def test_an_empty_batch_is_copied_too(gpu):
    nothing = gpu.put(torch.zeros(0))
    assert rv.group_advantages(nothing, nothing.long()).stats.summaries()["reward"].count == 0


def test_a_dry_run_on_pytorchs_fake_tensors_gives_no_number():
    with FakeTensorMode():
        stats = rv.measure({"x": torch.zeros((), device="cuda")})
    with pytest.raises(RuntimeError, match="subclass"):
        stats.summaries()


def test_a_compiled_loop_may_log_what_cannot_be_read():
    @torch.compile(backend="eager")
    def step(loss):
        snapshot({"x": loss * 2})
        return loss + 1

    assert step(torch.ones((), device="meta")).is_meta


def test_a_copy_follows_the_stream_that_computed_its_values(gpu):
    side = gpu.new_stream()
    with torch.cuda.stream(side):
        stats = rv.measure({"x": gpu.put(torch.ones(3))})
    assert (stats + rv.measure({"x": gpu.put(torch.ones(4))})).summaries()["x"].sum == 7
    assert len(side.queued) == len(gpu.default_stream.queued) == 1


def unread(gpu, value, tokens=2):
    """A copy that has been started, as if it waited in the reporter's queue."""
    ones = gpu.put(torch.ones(1, tokens))
    return rv.Rollouts(ones * value, None, ones)


def first_logps(batches):
    return [each.responses()[0].logp[0] for each in batches]


def test_a_long_queue_pins_only_the_copies_that_are_under_way(gpu):
    queue = []
    for value in range(30):
        queue.append(unread(gpu, value))
        if value % 3 == 2:
            gpu.catch_up()
    assert (len(gpu.pinned), harms(gpu)) == (3, {})
    assert first_logps(queue) == list(range(30))


def test_beyond_the_limit_on_pinned_memory_a_large_copy_waits_instead(gpu, monkeypatch):
    monkeypatch.setattr(pinned, "MAX_PINNED_BYTES", 2**19)
    queue = [unread(gpu, value, tokens=2**14) for value in range(4)]  # Each takes 2**17 bytes.
    assert (len(gpu.pinned), gpu.counts["async to host"]) == (3, 3)
    queue.append(unread(gpu, 4))
    assert gpu.counts["async to host"] == 4
    assert first_logps(queue) == [0, 1, 2, 3, 4]


def test_if_the_system_pins_nothing_a_copy_waits_instead(gpu, monkeypatch):
    def refuse(tensor):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(gpu, "pin", refuse)
    assert first_logps([unread(gpu, 5)]) == [5]


def test_dropping_a_copy_frees_no_event_or_buffer_which_would_abort_a_forked_child(gpu):
    unread(gpu, 1)
    assert len(gpu.events) == 1 and gpu.events[0]() is not None


@pytest.mark.parametrize("captured", ["call", "log"])
def test_a_captured_graph_gives_a_warning_and_no_number(captured, gpu, reporter, caplog):
    gpu.is_capturing = captured == "call"
    stats = rv.measure({"x": gpu.put(torch.ones(3))})
    gpu.is_capturing = captured == "log"
    reporter.log(0, stats)
    assert not reporter.flush(60)
    assert "capture of a CUDA graph" in caplog.text
