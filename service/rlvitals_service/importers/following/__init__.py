"""Following a file or folder that a trainer is still writing, for `rlvitals watch`.

`text_tail` and `event_tail` find what is new, and `stretches` gives it to the readers that an
import uses. `live_rows` turns their rows into pushes. `journal` stores those together with the
position, in one transaction, and `delivery` sends them from there. `watcher` joins these parts.
"""
