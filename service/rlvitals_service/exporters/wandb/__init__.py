"""The export to Weights & Biases.

`exporter` finds the runs with something to write, and gives each a `job` on its own thread. A job
drives a `run` export, which turns the store's log into rows (`progress`) and writes them (`sdk`).
"""
