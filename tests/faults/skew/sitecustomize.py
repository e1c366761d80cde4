"""On PYTHONPATH, this moves a process's wall clock by the seconds written in `$CLOCK_SKEW_FILE`."""

import os
import time

_true_time = time.time
_skew = os.open(os.environ["CLOCK_SKEW_FILE"], os.O_RDONLY)
time.time = lambda: _true_time() + float(os.pread(_skew, 16, 0))
