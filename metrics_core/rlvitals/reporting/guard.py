"""The `Guard`, which turns alerts into one decision that every rank shares."""

import sys
from collections.abc import Iterable
from typing import Any, Literal

from rlvitals import wire
from rlvitals.reporting.reporter import Reporter
from rlvitals.text import plain

Verdict = Literal["continue", "save", "stop"]

_SEVERITIES = ("info", "warning", "critical")


class Guard:
    """Says when a training loop should save or stop because of an alert. It does neither itself.

    It never acts on a muted alert, on a liveness alert, or while the sidecar can't be reached.

    Args:
        reporter: This rank's. It may be disabled.
        action: What an alert calls for: "save", or "stop", which means to save and then stop.
        severity: The least severity to act on: "info", "warning" or "critical".
        rules: The names of the rules to act on. By default, all.
        group: The `torch.distributed` group whose ranks must agree. By default all ranks, or only
            this process if there is no process group.
    """

    def __init__(
        self,
        reporter: Reporter,
        action: str = "stop",
        severity: str = "critical",
        rules: Iterable[str] | None = None,
        group: Any = None,
    ) -> None:
        if not isinstance(reporter, Reporter):
            raise TypeError(f"Guard takes a Reporter, not a {type(reporter).__name__}.")
        if action not in ("save", "stop"):
            raise ValueError(f'action is {action!r}. Give "save" or "stop".')
        if severity not in _SEVERITIES:
            raise ValueError(f"severity is {severity!r}. Give one of {', '.join(_SEVERITIES)}.")
        self._reporter, self._group = reporter, group
        self._stops = action == "stop"
        self._severities = _SEVERITIES[_SEVERITIES.index(severity) :]
        self._rules = None if rules is None else {rules} if isinstance(rules, str) else set(rules)
        self._handled_incidents: set[int] = set()

    def check(self) -> Verdict:
        """Return "continue", "save" or "stop", the same on every rank. "save" comes once for each
        incident.

        Every rank of the group must call it at the same point, as it is an all-reduce of one
        integer. It never waits for the sidecar.
        """
        alerts = list(filter(self._calls_for_action, self._reporter._alerts(current_only=True)))
        # Replies reach the ranks at different times, so one rank's alert is enough. The lowest bit
        # carries the action, so that even ranks with different settings agree.
        proposal = max((2 * alert.incident + self._stops for alert in alerts), default=0)
        incident, stops = divmod(self._highest(proposal), 2)
        if not incident:
            return "continue"
        if incident not in self._handled_incidents:
            alert = next((each for each in alerts if each.incident == incident), None)
            self._reporter._warnings.tell(_announcement(incident, alert, bool(stops)))
        self._handled_incidents.add(incident)
        return "stop" if stops else "save"

    def _calls_for_action(self, alert: wire.FiringAlert) -> bool:
        return (
            alert.severity in self._severities
            and not (alert.muted or alert.liveness)
            and (self._rules is None or alert.rule in self._rules)
            and (self._stops or alert.incident not in self._handled_incidents)
        )

    def _highest(self, proposal: int) -> int:
        """The highest of all ranks' proposals."""
        dist = distributed()
        if dist is None or dist.get_world_size(self._group) <= 1:  # It is -1 outside the group.
            return proposal
        # Such as "cpu:gloo,cuda:nccl". The host is best, as reading from it waits for no device.
        devices = [each.split(":")[0] for each in dist.get_backend_config(self._group).split(",")]
        torch, device = sys.modules["torch"], "cpu" if "cpu" in devices else devices[0]
        tensor = torch.tensor([proposal], dtype=torch.int64, device=device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return int(tensor.item())


def distributed() -> Any:
    """`torch.distributed`, if this process has a process group. It imports nothing."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def _announcement(incident: int, alert: wire.FiringAlert | None, stops: bool) -> str:
    """`alert` is None on a rank that no reply has brought it to yet."""
    action = "saving and stopping" if stops else "saving"
    if alert is None:
        return (
            f"{action}, for incident {incident}, which another rank has heard of. That rank's log "
            "and the run's page give the alert and the checkpoint to resume from."
        )
    text = f"{action}, for the {alert.severity} alert {alert.rule} at step {alert.step}. "
    text += f"{alert.message} "
    if alert.checkpoint:
        text += f"The last checkpoint from before the trouble began is {alert.checkpoint}."
    else:
        text += "No checkpoint from before the trouble began is known."
    return plain(text)
