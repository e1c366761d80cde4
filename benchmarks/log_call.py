"""Print the median microseconds of one library's logging call: `log_call.py NAME [URL]`."""

import os
import random
import sys
import time
from statistics import median


def logger(name, url=None):
    if name == "rlvitals":
        import rlvitals

        return rlvitals.Reporter("log-call", url, spool_dir="spool").log
    if name == "trackio":
        import trackio

        trackio.init(project="p", embed=False)
        return lambda step, values: trackio.log(values, step=step)
    import wandb

    run = wandb.init(mode="offline", settings=wandb.Settings(silent=True, console="off"))
    return lambda step, values: run.log(values, step=step)


log, times = logger(*sys.argv[1:]), []
for step in range(3000):
    values = {f"metric_{index}": random.random() for index in range(20)}
    began = time.perf_counter()
    log(step, values)
    times.append(time.perf_counter() - began)
    time.sleep(0.0005)  # A trainer does other work between calls.
os.write(1, f"\n{median(times) * 1e6}\n".encode())
