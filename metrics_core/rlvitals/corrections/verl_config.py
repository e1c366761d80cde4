"""verl's rollout-correction settings, as arguments for `Weights` and `Reject`."""

from collections.abc import Mapping
from typing import Any

RATIO_CRITERIA = {"token_k1": "token_ratio", "seq_sum_k1": "seq_ratio", "seq_mean_k1": "geo_ratio"}

_TOKEN = {"rollout_is": "token", "rollout_is_threshold": 2.0}
_SEQUENCE = {"rollout_is": "sequence", "rollout_is_threshold": 2.0}
_ICEPOP = {"rollout_is": "token", "rollout_is_threshold": "0.5_5.0"}
_GEO = {"rollout_rs": "seq_mean_k1", "rollout_rs_threshold": "0.999_1.001"}
_K3 = {"rollout_rs": "seq_mean_k3", "rollout_rs_threshold": 0.01}
_PRODUCT = {"rollout_rs": "seq_sum_k1", "rollout_rs_threshold": "0.5_2.0"}

PRESETS: dict[str, Mapping[str, Any]] = {
    "disabled": {},
    "decoupled_token_is": _TOKEN,
    "decoupled_seq_is": _SEQUENCE,
    "decoupled_seq_is_rs": _SEQUENCE | _PRODUCT,
    "decoupled_token_icepop": _ICEPOP,
    "decoupled_geo_rs": _GEO,
    "decoupled_geo_rs_token_tis": _GEO | _TOKEN,
    "decoupled_geo_rs_seq_tis": _GEO | _SEQUENCE,
    "decoupled_k3_rs": _K3,
    "decoupled_k3_rs_token_tis": _K3 | _TOKEN,
    "decoupled_k3_rs_seq_tis": _K3 | _SEQUENCE,
    "bypass_ppo_clip": {},
    "bypass_ppo_clip_geo_rs": _GEO,
    "bypass_ppo_clip_k3_rs": _K3,
    "bypass_pg_is": _SEQUENCE,
    "bypass_pg_token_icepop": _ICEPOP,
    "bypass_pg_geo_rs": _GEO,
    "bypass_pg_geo_rs_token_tis": _GEO | _TOKEN,
    "bypass_pg_geo_rs_seq_tis": _GEO | _SEQUENCE,
    "bypass_pg_k3_rs": _K3,
}


def weights(config: Mapping[str, Any]) -> dict[str, Any] | None:
    level, threshold = config.get("rollout_is"), config.get("rollout_is_threshold", 2.0)
    if level is None or threshold is None:
        return None
    lower, upper = _band("rollout_is_threshold", threshold)
    return {
        "level": level,
        "upper": upper,
        "lower": lower,
        "mode": "truncate" if lower is None else "zero",
        "normalize": bool(config.get("rollout_is_batch_normalize")),
    }


def rejects(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    names = list(dict.fromkeys(_items(config.get("rollout_rs"))))
    thresholds = _items(config.get("rollout_rs_threshold"))
    if len(thresholds) == 1:
        thresholds *= len(names)
    if names and len(thresholds) != len(names):
        raise ValueError(
            f"rollout_rs names {len(names)} criteria but rollout_rs_threshold has "
            f"{len(thresholds)} values. Give one for all, or one each, separated by commas."
        )
    return [_reject(name, threshold) for name, threshold in zip(names, thresholds, strict=False)]


def _reject(name: str, threshold: str) -> dict[str, Any]:
    lower, upper = _band("rollout_rs_threshold", threshold)
    if name not in RATIO_CRITERIA or lower is None:
        return {"criterion": RATIO_CRITERIA.get(name, name), "upper": upper, "lower": lower}
    # verl applies the band to e^k1, which is 1/ρ.
    return {"criterion": RATIO_CRITERIA[name], "upper": 1 / lower, "lower": 1 / upper}


def _items(value: Any) -> list[str]:
    return [] if value is None else [item.strip() for item in str(value).split(",") if item.strip()]


def _band(key: str, threshold: Any) -> tuple[float | None, float]:
    try:
        bounds = [float(part) for part in str(threshold).split("_")]
    except ValueError:
        bounds = []
    if len(bounds) not in (1, 2) or not 0 < bounds[0] <= bounds[-1]:
        raise ValueError(
            f'{key} is {threshold!r}. Give a positive number, or "lower_upper" such as "0.5_2.0".'
        )
    return bounds[0] if len(bounds) == 2 else None, bounds[-1]
