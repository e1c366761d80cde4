"""Finding the recorded setting that confirms a finding.

A wrong quotation would send the reader to change the wrong setting. So a setting is quoted only if
it is the training sampler's own, nothing overrides it, and its value fits what was measured.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from rlvitals.configs import CUT_KEY, Scalar
from rlvitals.diagnosis import sampling
from rlvitals.diagnosis.pipeline import CONFINED
from rlvitals.diagnosis.results import CauseFinding, Diagnosis

Config = Mapping[str, Scalar]

# What stands before a sampling setting's name, where it is the training sampler's. Any other
# prefix may be an evaluation's, a judge's or a teacher's.
_OVERRIDES = ("generation_kwargs.",)
_SAMPLER_PREFIXES = (
    "actor_rollout_ref.rollout.",
    "gconfig.",
    "policy.generation.",
    "rollout.",
    "rollout_",
    "sampler.",
    "sampler_",
    "sampling.",
    "sampling_",
    "sampling_params.",
    "generation.",
)
_TRAINER_TEMPERATURES = ("actor.temperature", "trainer.temperature")
# verl's agent loop samples with a penalty of 1, whatever this says.
_UNUSED = ("actor_rollout_ref.rollout.repetition_penalty",)
_TEMPERATURE_TOLERANCE = 0.07  # Relative.
_TOP_P_TOLERANCE = 0.03
_HIGHEST_TOP_P = 0.998  # A higher one cuts less than the check can find.
_HIGHEST_TOP_K = 1000


class _Setting(NamedTuple):
    key: str
    value: float


def with_settings(diagnosis: Diagnosis, configs: Sequence[Config]) -> Diagnosis:
    """Quote in each finding the settings that confirm it.

    Args:
        configs: That of each launch that the responses may be from. They must all agree.
    """
    findings = []
    for finding in diagnosis.findings:
        found = [_confirming(finding, config) for config in configs]
        if found and found[0] and all(each == found[0] for each in found):
            quoted = " and ".join(f"`{key}={json.dumps(value)}`" for key, value in found[0].items())
            evidence = f"{finding.evidence} The run's config has {quoted}."
            finding = msgspec.structs.replace(finding, evidence=evidence, settings=found[0])
        findings.append(finding)
    return msgspec.structs.replace(diagnosis, findings=findings)


def _confirming(finding: CauseFinding, config: Config) -> dict[str, float]:
    # A setting of the whole run can't explain a fault in some of its responses.
    if finding.evidence.startswith(CONFINED) or config.get(CUT_KEY):
        return {}
    # Such a sampler's log-probs show neither its cuts nor its penalties.
    is_raw = _logprobs_mode(config).startswith("raw")
    if finding.cause == "temperature":
        return dict(_temperature(finding, config))
    if finding.cause == "truncated_sampling" and not is_raw:
        return dict(_cuts(config, finding.estimate))
    if finding.cause == "unreported_sampling" and sampling.SHARPER in finding.evidence:
        return {} if _logprobs_mode(config).startswith("processed") else dict(_cuts(config, None))
    if finding.cause == "penalty" and not is_raw:
        neutral = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
        penalties = [(_of_sampler(config, name), off) for name, off in neutral.items()]
        return dict(each for each, off in penalties if each and each.value > off)
    return {}


def _temperature(finding: CauseFinding, config: Config) -> list[_Setting]:
    sampler, estimate = _of_sampler(config, "temperature"), finding.estimate
    if not (sampler and estimate and sampler.value > 0):
        return []
    # An override leaves the trainer with the plain setting.
    overridden = ("temperature",) if sampler.key.startswith(_OVERRIDES) else ()
    others = (_number(config, key) for key in (*_TRAINER_TEMPERATURES, *overridden))
    trainer = next((each for each in others if each and each.value > 0), None)

    def fits(value: float) -> bool:
        tolerance = min(_TEMPERATURE_TOLERANCE, 0.4 * abs(math.log(estimate)))
        return abs(math.log(value / estimate)) <= tolerance

    if sampling.RAW_LOGPROBS in finding.evidence:
        is_processed = _logprobs_mode(config).startswith("processed")
        applied = trainer or sampler
        return [applied] if fits(applied.value) and fits(sampler.value) and not is_processed else []
    if trainer:
        return [sampler, trainer] if fits(sampler.value / trainer.value) else []
    return [sampler] if fits(sampler.value) else []


def _cuts(config: Config, measured_top_p: float | None) -> list[_Setting]:
    top_p, top_k, min_p = (_of_sampler(config, name) for name in ("top_p", "top_k", "min_p"))
    cuts = [top_p] if top_p and 0 < top_p.value <= _HIGHEST_TOP_P else []
    if measured_top_p is not None:
        return [each for each in cuts if abs(each.value - measured_top_p) <= _TOP_P_TOLERANCE]
    cuts += [top_k] if top_k and 0 < top_k.value <= _HIGHEST_TOP_K else []
    return cuts + ([min_p] if min_p and min_p.value > 0 else [])


def _of_sampler(config: Config, name: str) -> _Setting | None:
    """The value that the training sampler uses. None if there is none, or several disagree."""
    for prefixes in (_OVERRIDES, _SAMPLER_PREFIXES, ("",)):
        if keys := [prefix + name for prefix in prefixes if prefix + name in config]:
            agree = all(config[key] == config[keys[0]] for key in keys)
            return _number(config, keys[0]) if agree and keys[0] not in _UNUSED else None
    return None


def _number(config: Config, key: str) -> _Setting | None:
    value = config.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return _Setting(key, value)


def _logprobs_mode(config: Config) -> str:
    keys = (f"{prefix}logprobs_mode" for prefix in (*_SAMPLER_PREFIXES, ""))
    return next((str(config[key]) for key in keys if key in config), "")
