"""What the page and the commands say of each run, worked out once for both.

    verdict   judges a run's health from its state and its alerts
    latest    names the list's columns, and reads each metric's latest value
    summary   gathers what `/v1/runs` says of one run
    index     remembers enough of every run to choose a page of them
    query     filters, searches and sorts the index
    story     tells an incident from its start to its cause

`comparison` sets several runs side by side. It reads their `curves`, and takes the best run from
`ranking`, the step at which they part from `parting`, and their configs' `differences`.

A *column* is a field of a run, a metric or a config key. docs/runs.md has their names.
"""
