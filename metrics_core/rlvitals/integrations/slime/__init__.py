"""Watch slime: `--custom-megatron-init-path rlvitals.integrations.slime.init`.

slime's custom loss hook would be the obvious seam, but any `--loss-type` other than `policy_loss`
makes slime run a forward pass for the old log-probs that it can otherwise skip.
"""

from rlvitals.integrations.slime.manager import log_evaluation, log_rewards
from rlvitals.integrations.slime.worker import init

__all__ = ["init", "log_evaluation", "log_rewards"]
