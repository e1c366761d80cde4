"""A run that is relaunched with too high a learning rate, collapses, and is relaunched again."""

CHECKPOINT = "/ckpt/step  30/`best`_*"


def stats(step, bad_from=None):
    """The update grows at `bad_from`, and the reward falls six steps later."""
    since = -1 if bad_from is None else step - bad_from
    wobble = 1 + (step % 3 - 1) / 50
    count = 1000 * (1 + step % 2)  # So that a mean of the steps' means would be wrong.
    return {
        "approxkl": {"mean": (0.05 if since >= 0 else 0.001) * wobble, "count": count},
        "reward": {"mean": (0.1 if since >= 6 else 0.6) * wobble, "count": count},
        "entropy": {"mean": 0.5 * wobble, "count": count},
    }


def launch(sidecar, run, steps, bad_from=None, **sender):
    records = ({"step": step, "last": True, "stats": stats(step, bad_from)} for step in steps)
    sidecar.push(run, *records, **sender)
    return sidecar.alerts(run=run)


def collapse(sidecar, run):
    """Its alerts, which are still firing."""
    saved = [{"path": CHECKPOINT, "step": 30}]
    launch(sidecar, run, range(40), config={"lr": 1e-6, "output_dir": "a"}, checkpoints=saved)
    config = {"lr": 1e-4, "output_dir": "b"}
    return launch(sidecar, run, range(40, 90), bad_from=60, attempt=1, config=config)


def cure(sidecar, run):
    config = {"lr": 2e-6, "output_dir": "b", "note": "<b>@team</b>"}
    return launch(sidecar, run, range(50, 75), attempt=2, config=config)
