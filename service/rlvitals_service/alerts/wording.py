"""The words for what has become of an alert, shared by notifications, commands and the page."""

ENDINGS = {
    "rollback": "undone by a rollback",
    "disabled": "its rule was disabled",
    "unreported": "its metric is no longer sent",
    "relaunched": "ended by a relaunch",
    "finished": "still firing when the run finished",
    "stopped": "still firing when its role stopped",
    "superseded": "a newer alert of its rule took its place",
}
"""The words for each `Resolution` that is not a recovery."""

AT_END_OF_FILE = "unresolved where the file ends"
"""In place of "firing", for an alert in an imported file."""

REASONS = {
    "critical": "It has turned critical.",
    "worse": "It has got much worse since the last notification.",
    "suspect": "It has a new suspect.",
    "spread": "It has spread to another metric.",
    "cause": "Its rollouts show a cause that was not named before.",
}


def way_back(last_good_step: int | None, checkpoint: str | None) -> str:
    """Where a run can be resumed from. Empty if no step was good."""
    if last_good_step is None:
        return ""
    saved = f" Checkpoint from before the trouble: {checkpoint}" if checkpoint else ""
    return f"Last good step: {last_good_step}.{saved}"
