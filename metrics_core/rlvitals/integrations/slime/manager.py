"""slime's rollout manager, the only process that sees evaluations and the parts of a reward.

Both functions are log hooks of slime's. They return False, so that its own logging goes on.
"""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from rlvitals import dialects
from rlvitals.catalog import EVAL_ROLE
from rlvitals.integrations.own_log import read_log
from rlvitals.integrations.patching import HookWarnings
from rlvitals.reporting import identity
from rlvitals.reporting.reporter import Reporter
from rlvitals.tensors.measure import measure

_warnings = HookWarnings("slime")
_driver: Reporter | None = None


def log_evaluation(
    rollout_id: int, args: Namespace, data: Mapping[str, Any], extra_metrics: Any = None
) -> bool:
    """For `--custom-eval-rollout-log-function-path`. Reports each data set's mean reward."""
    # It is closed each time, because Ray may kill the manager without an exit hook.
    with _warnings.catching("reporting an evaluation"), _reporter(args, EVAL_ROLE) as reporter:
        means = {
            f"eval/{name}": float(sum(each["rewards"]) / len(each["rewards"]))
            for name, each in data.items()
        }
        reporter.log(rollout_id, read_log("slime", dialects.SLIME, means).evaluation)
        reporter.end_step(rollout_id)
    return False


def log_rewards(rollout_id: int, args: Namespace, samples: Sequence[Any], *_: Any) -> bool:
    """For `--custom-rollout-log-function-path`. Reports each number in rewards that are dicts."""
    global _driver
    with _warnings.catching("reporting reward components"):
        components: dict[str, list[float]] = {}
        for sample in samples:
            for key, value in sample.reward.items() if isinstance(sample.reward, dict) else ():
                if isinstance(value, Real) and key != args.reward_key:
                    components.setdefault(dialects.component_name(key), []).append(float(value))
        if components:
            _driver = _driver or _reporter(args, "driver")
            _driver.log(rollout_id, measure(components))
        if _driver:
            _driver.end_step(rollout_id)
            if rollout_id + 1 == args.num_rollout:
                _driver.close()
                _driver = None
    return False


def _reporter(args: Namespace, role: str) -> Reporter:
    """slime gives `--train-env-vars` to the training processes alone, so they are read here."""
    given = getattr(args, "train_env_vars", None) or {}

    def setting(name: str) -> str | None:
        return str(given.get(f"RLVITALS_{name}", "")).strip() or identity.setting(name)

    attempt = setting("ATTEMPT")
    return Reporter(
        setting("RUN") or args.wandb_group,
        setting("URL"),
        role=role,
        rank=0,
        world_size=1,
        attempt=int(attempt) if attempt else None,
        token=setting("TOKEN"),
        spool_dir=setting("SPOOL_DIR"),
    )
