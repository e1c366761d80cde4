"""A job that logs rollouts beside a statistic, in a process of its own."""

import subprocess
import sys

from tests.support.needs import PATIENCE
from tests.support.patience import REPORTER, ROLLOUTS, stretching

STEPS = 6

# One of each step's four responses loops.
_JOB = f"""
import sys
import numpy as np
import rlvitals as rv

tokens = np.arange(4 * 500).reshape(4, 500)
tokens[0] = 7
logp = -np.random.default_rng(0).random(tokens.shape)
with rv.Reporter(*sys.argv[1:3], spool_dir=sys.argv[3]) as reporter:
    for step in range({STEPS}):
        reporter.log(step, rv.Rollouts(logp, logp, np.ones_like(logp), tokens=tokens))
        reporter.log(step, {{"a": step}})
        reporter.end_step(step)
    assert reporter.flush(None)
"""


def run_keeping_every_statistic(sidecar, run, spool, python=sys.executable):
    """Run it, check that the sidecar has each step whole, and return what the job warned of."""
    code = stretching(REPORTER | ROLLOUTS) + _JOB
    command = [python, "-c", code, run, sidecar.url, spool]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    for metric, means in ("a", range(STEPS)), ("repetition_fraction", [0.25] * STEPS):
        shown = [(point["state"], point["mean"]) for point in sidecar.points(run, metric)]
        assert shown == [("complete", mean) for mean in means]
    return done.stderr
