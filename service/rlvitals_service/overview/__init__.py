"""What the page and the commands say of each run, worked out once for both.

verdict   judges a run's health from its state and its alerts
summary   gathers what `/v1/runs` says of one run
story     tells an incident from its start to its cause
"""
