"""Names that people's own training scripts often use, and that can mean only one thing."""

from dataclasses import replace

from rlvitals.dialects.plain import PLAIN


def _mean_of(quantity: str) -> str:
    return f"(?:avg|mean|average)[_ ](?:{quantity})|(?:{quantity})[_ ](?:avg|mean)"


_LENGTH = "(?:response|completion)[_ ]len(?:gth)?"
_COPIES = {
    _mean_of("reward"): "reward",
    _mean_of("entropy"): "entropy",
    f"{_mean_of(_LENGTH)}|(?:response|completion)[_ ]len": "response_length",
    f"(?:eval|val|validation)[/_](?:{_mean_of('reward')})": "eval:reward",
}
SCRIPTS = replace(PLAIN, signature=f"^(train/)?({'|'.join(_COPIES)})$", copies=_COPIES)
