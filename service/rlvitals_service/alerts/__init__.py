"""Alerts on closed steps and on a run's liveness.

A closed step goes one way, through these stages:

1. Detect. Each of the `rules` looks at the step, usually with one of the `detectors`. No I/O.
2. Explain. A rule that fires reads `evidence` from a `snapshot`, to find `suspects` and advise.
3. The `lifecycle` raises and resolves alerts, groups them into incidents, and says whom to tell.
4. The `runner` commits all of that in one short transaction, with the notifications for `notify`.

Rollouts come through the same `feed`. They are diagnosed in `blocks`, and `naming` turns the
`causes` that they show into the `mismatch` alert, and into the cause of other alerts.

`pipeline` joins the first three, for both the runner and the `backtest`.
"""
