"""The product's own deadlines, stretched for tests whose outcome must not depend on speed."""

from tests.support.needs import PATIENCE

_PIPELINE, _WANDB = "rlvitals.reporting.pipeline", "rlvitals_service.exporters.wandb.exporter"

REPORTER = {
    f"{_PIPELINE}.SIDECAR_PATIENCE_SECONDS": PATIENCE,
    f"{_PIPELINE}.LOCAL_PATIENCE_SECONDS": PATIENCE,
    # Left on, the first timer could send a step apart from its end, and the second add a request.
    f"{_PIPELINE}.LINGER_SECONDS": 3600,
    "rlvitals.reporting.uploader.HEARTBEAT_SECONDS": 3600,
}
# Apart from those, because setting these loads NumPy.
ROLLOUTS = {
    "rlvitals.reporting.rollout_pipeline.LONGEST_WAIT_SECONDS": PATIENCE,
    "rlvitals.reporting.rollout_uploader.PATIENCE_SECONDS": PATIENCE,
}
WANDB = {
    f"{_WANDB}._DRAIN_SECONDS": PATIENCE,
    f"{_WANDB}._FINISH_SECONDS": PATIENCE,
    "rlvitals_service.sidecar._FINISH_SECONDS": PATIENCE,
}


def stretch(monkeypatch, deadlines):
    """Set the deadlines, given by dotted name, in this process."""
    for name, seconds in deadlines.items():
        monkeypatch.setattr(name, seconds)


def stretching(deadlines):
    """Code that does the same in another process, and fails if a deadline has been renamed."""
    return "".join(
        f"import {name.rpartition('.')[0]}; {name}; {name} = {seconds}\n"
        for name, seconds in deadlines.items()
    )
