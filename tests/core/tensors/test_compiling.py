"""`RLVITALS_COMPILE=1`. Graphs are traced and counted here; the benchmark generates their code."""

import pytest
import torch

import rlvitals as rv
from rlvitals.stats import read
from rlvitals.tensors.engine import compiling, reduction
from tests.core.tensors.test_harmless import assert_close

CRITERIA = {"token_k3": 0.1, "seq_mean_k3": 0.05, "veto": 0.9, "seq_mean_kl": 0.5}
RULE = rv.Correction(rv.Weights("token", 1.2), [rv.Reject(*each) for each in CRITERIA.items()])


@pytest.fixture
def compile_with(monkeypatch):
    def use(backend, real=torch.compile):
        monkeypatch.setenv("RLVITALS_COMPILE", "1")
        monkeypatch.setattr(reduction, "COMPILE_FROM", 0)
        monkeypatch.setattr(
            torch, "compile", lambda f, options, **rest: real(f, backend=backend, **rest)
        )

    yield use
    compiling.compiled.cache_clear()


def corrected(shape):
    noise, kl, share = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    logp = 1.2 * noise - 0.6
    logp[0, 0] = torch.nan
    return rv.correct(logp, 0 * noise, share < 0.8, RULE, token_kl=kl)


def test_one_graph_serves_every_shape_with_the_same_results(compile_with):
    shapes, graphs = [(8, 8), (3, 50), (1, 9), (17, 5), (2, 5000)], []
    expected = [corrected(shape) for shape in shapes]
    compile_with(lambda graph, inputs: graphs.append(graph) or graph)
    for shape, eager in zip(shapes, expected, strict=True):
        fixed = corrected(shape)
        torch.testing.assert_close((fixed.weights, fixed.mask), (eager.weights, eager.mask))
        assert_close(fixed.stats, eager.stats)
        assert read(fixed.stats).histograms == read(eager.stats).histograms
    assert len(graphs) == 1


def test_a_broken_compiler_costs_one_warning(compile_with):
    def broken(graph, inputs):
        raise OSError("no C++ compiler")

    expected = corrected((4, 6)).stats.summaries()
    compile_with(broken)
    with pytest.warns(UserWarning, match="runs eagerly") as caught:
        assert [corrected((4, 6)).stats.summaries() for _ in range(2)] == [expected] * 2
    assert sum("runs eagerly" in str(each.message) for each in caught) == 1
