"""The names in a file from no known trainer, and what the other tables take from them."""

import re
from dataclasses import replace

from rlvitals import catalog
from rlvitals.dialects.dialect import Converted, Dialect

# Earlier versions of TRL leave out `/mean`. The names that are excluded are DPO's.
_REWARD_FUNCTION = (
    r"rewards/(?!(?:chosen|rejected|margins|accuracies)$)(.+(?=/mean$)|[^/]+$)(?:/mean)?"
)
TRANSFORMERS_COPIES: dict[str, str | Converted] = {
    r"grad[_ ]norm": "grad_norm",
    "lr": "lr",
    r"learning[_ ]rate": "lr",
    _REWARD_FUNCTION: r"reward/\1",
    rf"eval[/_]{_REWARD_FUNCTION}": r"eval:reward/\1",
}

# Its names are kept, and the catalog's are taken as they are.
PLAIN = Dialect(
    "",
    {name: name for name in catalog.METRICS if name not in catalog.FORMERLY_CUSTOM},
    signature="",
    eval_prefix=r"(eval|val|validation)[/_]",
    copies={name: name for name in catalog.FORMERLY_CUSTOM} | TRANSFORMERS_COPIES,
)


def rewritten(dialect: Dialect, signature: str) -> Dialect:
    """A trainer's names in a table that a script wrote, which may have `_` or `.` for `/`."""
    copies = {
        re.sub(r"(?<!\^)/", "[/_.]", pattern): target
        for pattern, target in {**dialect.catalog_names, **dialect.copies}.items()
        if "/" in pattern
    }
    return replace(PLAIN, signature=signature, copies=copies)
