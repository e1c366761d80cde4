"""What the page and the commands say of each run, worked out once for both.

verdict   judges a run's health from its state and its alerts
summary   gathers what `/v1/runs` says of one run
story     tells an incident from its start to its cause

`comparison` sets several runs side by side. It reads their `curves`, and takes the best run from
`ranking`, the step at which they part from `parting`, and their configs' `differences`.
"""
