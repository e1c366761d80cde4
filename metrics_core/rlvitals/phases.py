"""The names of a step's phases. A phase's time is the metric `seconds/PHASE`."""

import re
from functools import lru_cache

SECONDS_PREFIX = "seconds/"
STEP_SECONDS = "seconds/step"
"""The whole step, of which every other phase is a part."""

USUAL_ORDER = (
    *("wait", "generate", "reward", "logprobs", "reference", "teacher", "values", "advantages"),
    *("update_critic", "update", "sync_weights", "save", "checkpoint", "evaluate"),
)
"""The phases that the integrations report, in the order in which a step goes through them."""

_OCCASIONAL = re.compile(
    r"(?<![a-z])(sav(e|ing)|checkpoint(s|ing)?|ckpt|eval(uate|uation)?|val(idate|idation)?|testing)"
    r"(?![a-z])",
    re.IGNORECASE,
)


@lru_cache(maxsize=1024)
def is_occasional(phase: str) -> bool:
    """Whether its name says that it saves or evaluates, which only some steps do."""
    return bool(_OCCASIONAL.search(phase))
