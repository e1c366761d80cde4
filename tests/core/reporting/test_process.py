"""How a reporter ends with its process, and what a fork does to it."""

import sys

import pytest

from tests.core.reporting.stub import accept, log_steps, trainer

ONE_STEP = 'reporter.log(0, {"a": 7}); reporter.end_step(0)'


def test_an_error_surfaces_and_the_last_step_is_kept(sidecar, run, spool):
    code = f"with make() as reporter:\n {ONE_STEP}; raise RuntimeError('boom')"
    result = trainer(code, sidecar.url, run, spool)
    assert result.returncode == 1 and "RuntimeError: boom" in result.stderr
    assert [(p["mean"], p["state"]) for p in sidecar.points(run, "a")] == [(7, "complete")]


@pytest.mark.parametrize(
    ("code", "clean"),
    [
        ("reporter = make(); STEP", True),
        ("reporter = make(); STEP; del reporter", True),
        ("reporter = make(); STEP; sys.exit(0)", True),
        ("reporter = make(); STEP; raise KeyboardInterrupt", True),
        ("reporter = make(); STEP; 1 / 0", False),
        ("sys.last_value = OSError('survived'); reporter = make(); STEP", True),
        ("with make() as reporter: STEP; sys.exit()", True),
        ("with make() as reporter: STEP; raise KeyboardInterrupt", True),
        ("with make() as reporter: STEP; sys.exit(3)", False),
        ("with make() as reporter: STEP; 1 / 0", False),
        ("reporter = make()\ntry: STEP; 1 / 0\nfinally: reporter.close()", False),
    ],
)
def test_only_a_normal_end_says_closed(stub, run, spool, code, clean):
    trainer(code.replace("STEP", ONE_STEP), stub.url, run, spool)
    assert [record["stats"] for record in stub.records] == [{"a": 7}]
    assert stub.said_closed == stub.accepted[-1].get("closed", False) == clean


@pytest.mark.parametrize("clean", [True, False])
def test_a_multiprocessing_child_delivers_at_exit(stub, run, spool, clean):
    if not clean and sys.version_info >= (3, 12):
        pytest.skip("this Python may handle a child's exception before its exit hooks run")
    code = f"""
        import multiprocessing
        def work():
            reporter = make(role="child"); {ONE_STEP}
            assert {clean}
        parent = make()
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start(); child.join()
    """
    assert trainer(code, stub.url, run, spool).returncode == 0
    assert [record["stats"] for record in stub.records] == [{"a": 7}]
    closed = [push["role"] for push in stub.accepted if push.get("closed")]
    assert closed == (["child", "trainer"] if clean else ["trainer"])


@pytest.mark.parametrize("child", ["pass", "reporter.log(0, {'a': 5}); reporter.close()"])
def test_a_forked_child_leaves_its_parents_records_alone(sidecar, run, spool, child):
    code = f"""
        reporter = make()
        reporter.log(0, {{"a": 1}})
        if not os.fork():
            {child}
            sys.exit(0)
        assert os.wait()[1] == 0
        reporter.end_step(0)
        reporter.close()
    """
    result = trainer(code, sidecar.url, run, spool)
    assert result.returncode == 0, result.stderr
    assert ("forked child" in result.stderr) == (child != "pass")
    assert [(p["sum"], p["count"], p["state"]) for p in sidecar.points(run, "a")] == [
        (1, 1, "complete")
    ]


def test_a_forked_child_neither_frees_nor_keeps_its_parents_lock(nowhere, run, spool):
    code = f"""
        import pathlib
        from rlvitals.reporting.files import Lock
        reporter = make(); {ONE_STEP}
        while not (found := list(pathlib.Path({str(spool)!r}).glob("*/[0-9]*/owner"))):
            time.sleep(0.01)
        (started, start), (done, finish) = os.pipe(), os.pipe()
        if not os.fork():
            os.close(finish); os.write(start, b"!"); os.read(done, 1); sys.exit(0)
        os.read(started, 1)
        assert not Lock(found[0]).held
        reporter.close()
        assert Lock(found[0]).held
    """
    result = trainer(code, nowhere, run, spool, patient=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "stats",
    [
        '{"a": 7, "bad": [], "b": {"sum": 1, "count": 2}}',
        'rlvitals.correct(x, x / 2, x, rule).stats.label({"task": x[:, 0]}, ids=["p", "q"])'
        " + rlvitals.policy_stats(x[0], x[1], x[0], advantages=x[0], cu_seqlens=[0, 1, 3])"
        " + rlvitals.group_advantages(x[0], [1, 1, 2]).stats",
    ],
    ids=["numbers", "tensors"],
)
def test_its_threads_import_nothing(new_stub, run, spool, stats):
    """A worker that is forked during an import would get half a module, for good."""
    answers = [None, (503, {}, {"Retry-After": "Sat, 01 Jan 2000 00:00:00 GMT"}), (200, b"<html>")]
    stub = new_stub(lambda push: answers.pop() if answers else accept(push))
    code = f"""
        import threading
        if {"x" in stats}:
            import torch
            x, rule = torch.ones(2, 3), rlvitals.Correction.preset("decoupled_k1_rs")
        def note(event, arguments):
            if event == "import" and threading.current_thread() is not threading.main_thread():
                print(arguments[0])
        sys.addaudithook(note)
        # The stub speaks no TLS, which fails only after a handshake has been prepared.
        secure = "https://localhost:{stub.port}"
        rlvitals.Reporter("other", secure, spool_dir={str(spool)!r})
        with make() as reporter:
            reporter.log(0, {stats})
            reporter.flush(60)
    """
    result = trainer(code, stub.url, run, spool, patient=False)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert stub.steps == [0]


def test_it_loads_no_heavy_library(stub, run, spool):
    code = f"""
        with make() as reporter: {ONE_STEP}
        print(*{{"torch", "numpy", "fastapi"}} & set(sys.modules))
    """
    assert trainer(code, stub.url, run, spool).stdout == "\n"
    assert len(stub.records) == 1


def test_calls_after_close_warn_once(new_reporter, stub, warned):
    reporter = new_reporter(stub.url)
    log_steps(reporter, [0])
    assert reporter.flush(30)
    reporter.close()
    assert reporter.flush(1)
    log_steps(reporter, [1, 2])
    reporter.close()
    assert not reporter.flush(1)
    assert [record["step"] for record in stub.records] == [0]
    assert len(warned()) == 1
