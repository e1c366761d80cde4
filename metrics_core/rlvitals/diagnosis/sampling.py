"""Sampling settings that one side applies and the other does not."""

import numpy as np

from rlvitals.diagnosis import plots
from rlvitals.diagnosis.results import CauseFinding, EvidencePlot, PlotSeries
from rlvitals.diagnosis.tokens import Array, LogOddsGap, SlopeFit, TokenTable

GapRepair = tuple[CauseFinding, LogOddsGap]
"""A finding, and the gap that it leaves unexplained."""

SIGNIFICANT = 5.0  # In standard errors. A run is tested at every step, so this is strict.
# `settings` tells by these words which of its two readings a finding has.
RAW_LOGPROBS = "the trainer applies it, and the sampler reports log-probs from before it"
SHARPER = "a sharper distribution"
_LEAST_TOKENS = 30
_PRIOR_FOR_COOLING = 4.0  # In nats of evidence: temperatures below 1 are far more common.
# Unsure positions have both rarer tokens and more rivals, which flattens the slope by about this
# factor when the entropy is not there to hold the rivals fixed.
_FLATTENING = 1.08
_PROCESSED_LOGPROBS = (
    'vLLM needs `logprobs_mode="processed_logprobs"` (`--logprobs-mode` for a server, '
    "`actor_rollout_ref.rollout.logprobs_mode` in verl), and SGLang needs "
    "`SGLANG_RETURN_ORIGINAL_LOGPROB` unset."
)
_NO_TRUNCATION = (
    "`top_p=1.0`, `top_k=0` and `min_p=None` in TRL, or `actor_rollout_ref.rollout.top_p=1` "
    "and `actor_rollout_ref.rollout.top_k=-1` in verl. vLLM takes its defaults from the model's "
    "`generation_config.json` unless it has `--generation-config vllm`."
)


def _rivals_entropy(tokens: TokenTable) -> list[Array]:
    """The entropy among all tokens but the sampled one, as a control, if it is known."""
    known = np.isfinite(tokens.entropy)
    if known.mean() < 0.9:
        return []
    rest = -np.expm1(tokens.p)
    rivals = ((tokens.entropy + (1 - rest) * tokens.p) / rest + np.log(rest)).clip(0, 12)
    return [np.where(known, rivals, rivals[known].mean())]


def temperature(tokens: TokenTable, gap: LogOddsGap, is_truncated: bool) -> GapRepair | None:
    """If the sampler's logits are `b` times the trainer's, then

        sampler's log-odds = b * trainer's log-odds + (b - 1) * entropy among the rivals,

    nearly. So `d` is linear in the mean log-odds, with the slope `2 (1 - b) / (1 + b)`.
    """
    # Truncation bends the line for likely tokens, and only moves it for the others.
    tested = gap.where(gap.log_odds < 0) if is_truncated else gap
    if len(tested.d) < _LEAST_TOKENS:
        return None
    controls = _rivals_entropy(tested.tokens)
    fit = SlopeFit.of(tested, tested.log_odds, *controls)
    noise = float(fit.residual.var())
    if (
        abs(fit.score) < SIGNIFICANT
        or abs(fit.slope) < 0.02
        or abs(fit.correlation) < (0.3 if noise < 0.1 and not is_truncated else 0.5)
        # A sampler draws the tokens that its own errors favour, which tilts the line upwards.
        or 0 < fit.slope < 3 * noise / fit.variance
        or (is_truncated and fit.slope > -0.06)
    ):
        return None
    if not controls and is_truncated:
        tested, fit = gap, SlopeFit.of(gap, gap.log_odds)
    slope = float(np.clip(fit.slope * (1 if controls else _FLATTENING), -1.9, 1.9))
    sharpness = (2 - slope) / (2 + slope)

    # The sum of x is the log-likelihood ratio of "drawn from the trainer's distribution" to "drawn
    # from the reported one", once the share that the engine's own noise takes is added back.
    noise_in_x = (fit.residual * np.expm1(tested.tokens.q)).clip(-1, 1)
    own_noise = float(np.square(noise_in_x).sum()) / 2 if controls else 0.0
    evidence = float(tokens.x.clip(-5, 5).sum()) + own_noise
    is_raw = evidence > (_PRIOR_FOR_COOLING if sharpness > 1 else -_PRIOR_FOR_COOLING)
    estimate = sharpness if is_raw else 1 / sharpness
    if is_raw:
        reading = RAW_LOGPROBS
        fix = (
            f"Make the sampler report the distribution that it samples from. {_PROCESSED_LOGPROBS}"
        )
    else:
        reading = "the sampler applies it, and the trainer does not"
        fix = (
            "Divide the trainer's logits by the sampler's temperature, or sample at the "
            "trainer's. TRL's `temperature` and verl's `actor_rollout_ref.rollout.temperature` "
            "set both sides, so look for an override of the sampler's alone, such as TRL's "
            "`generation_kwargs` or a custom rollout."
        )
    if abs(evidence) < _PRIOR_FOR_COOLING:
        reading += f" (or, less likely, the reverse at {1 / estimate:.2f})"
    plot = plots.whole_gap("The gap is linear in the log-odds", gap)
    ends = np.array([tested.log_odds.min(), tested.log_odds.max()])
    line = plots.series("Fit", ends, tested.d.mean() + fit.slope * (ends - tested.log_odds.mean()))
    plot.series.append(PlotSeries(line.name, line.x, line.y, "line"))
    finding = CauseFinding(
        "temperature",
        f"The gap fits a temperature of {estimate:.2f}: {reading}. It is linear in the tokens' "
        f"log-odds (slope {fit.slope:.2f}, correlation {fit.correlation:.2f}), and rescaling "
        f"removes {tested.share_removed(fit.residual):.0%} of it. If both sides apply a "
        "temperature, this is their ratio.",
        fix,
        plot,
        estimate=round(estimate, 3),
    )
    return finding, tested.repaired(fit.residual, abs(slope) * (0.3 if controls else 1.0))


def truncated_sampling(tokens: TokenTable) -> CauseFinding | None:
    """`e^x` averages 1 for a sampler that can draw every token, and else the mass that it kept."""
    excess = np.expm1(np.minimum(tokens.x, 3))
    gained = float(np.maximum(excess, 0).mean())
    missing = -float(excess.mean())
    lost = gained + missing
    # Where models differ a lot, the rare tokens that restore the mean of 1 may not have been drawn.
    most_gained = lost * (0.6 if gained < 0.04 else 0.3)
    # Top-k cuts much at a few positions, which inflates the standard error. Noise has two like
    # sides, so the side that truncation leaves alone gives a second measure of it.
    score = missing / tokens.standard_error(excess)
    noise = np.sqrt(2 * np.square(np.maximum(excess, 0)).mean() / len(excess))
    is_significant = score >= SIGNIFICANT or (score >= 3.5 and missing >= 2 * SIGNIFICANT * noise)
    if missing < 0.002 or gained > most_gained or not is_significant:
        return None
    # Top-p keeps just over its mass wherever the distribution is wide, so x piles up at a floor.
    wide = tokens.x[tokens.q < -3]
    low, middle = np.quantile(wide, [0.1, 0.5]) if len(wide) >= _LEAST_TOKENS else (-1.0, 0.0)
    top_p = round(float(np.exp(middle)), 2) if middle - low < -middle / 5 else None
    floor = f" The log-ratio has a floor that suggests a top-p of {top_p}." if top_p else ""
    points = plots.series("Tokens", tokens.p, tokens.x)
    return CauseFinding(
        "truncated_sampling",
        f"The sampler's log-prob is the higher one on {np.mean(tokens.x < 0):.0%} of tokens, and "
        f"the mean importance ratio is {1 - missing:.3f} where it should be 1. So the sampler cuts "
        f"off about {missing:.1%} of the probability, and renormalises the rest.{floor}",
        f"Turn off top-p, top-k and min-p for training rollouts: {_NO_TRUNCATION} To keep them, "
        "apply the same cut to the trainer's logits.",
        EvidencePlot(
            "scatter", "The gap is one-sided", "Trainer's log-prob", "Log-ratio", [points]
        ),
        estimate=top_p,
    )


def penalty(gap: LogOddsGap) -> GapRepair | None:
    gap = gap.where(np.isfinite(gap.tokens.seen))
    if len(gap.d) < _LEAST_TOKENS:
        return None
    seen = gap.tokens.seen > 0
    if min(seen.sum(), (~seen).sum()) < 8:
        return None
    fit = SlopeFit.of(gap, gap.tokens.seen, gap.log_odds, *_rivals_entropy(gap.tokens))
    noise = 1.48 * float(np.median(np.abs(fit.residual)))  # A robust standard deviation.
    on_seen, on_new = (float(np.median(gap.d[part])) for part in (seen, ~seen))
    if fit.score < SIGNIFICANT or fit.slope < max(0.08, noise):
        return None
    residual = gap.d - fit.slope * gap.tokens.seen
    residual -= residual.mean()
    parts = {"Occurred before": seen, "New": ~seen}
    finding = _penalty(
        f"The sampler gives lower odds to tokens that occurred before: the median gap in log-odds "
        f"is {on_seen:.2f} on those {seen.sum():,} tokens, and {on_new:.2f} on the others.",
        plots.by_log_odds("The gap is on repeated tokens", gap, parts),
    )
    return finding, gap.repaired(residual, 0.5 * fit.slope)


def banned_repeats(tokens: TokenTable) -> CauseFinding | None:
    """A penalty so strong that repeats are never drawn, which then looks like truncation."""
    late = tokens.seen[(tokens.position >= 16) & np.isfinite(tokens.seen)]
    if len(late) < 200 or late.mean() > 0.02:  # Text of any kind repeats far more of its tokens.
        return None
    return _penalty(
        f"Only {late.mean():.1%} of the tokens after the 16th occurred before, and the sampler's "
        f"log-probs are higher by {-tokens.x.mean():.2f} on average. It hardly ever draws a token "
        "twice, and gives that probability to the others.",
        plots.by_position("The gap as more tokens are ruled out", LogOddsGap.of(tokens)),
    )


def _penalty(evidence: str, plot: EvidencePlot) -> CauseFinding:
    fix = (
        "Turn off the sampler's penalties, which the trainer does not apply: "
        "`repetition_penalty=1.0` in TRL, and any presence or frequency penalty. In verl, look "
        "at a custom agent loop's `sampling_params`. vLLM takes its default from the model's "
        "`generation_config.json` unless it has `--generation-config vllm`."
    )
    return CauseFinding("penalty", evidence, fix, plot)


def unreported_sampling(tokens: TokenTable, sampler_agrees: bool) -> CauseFinding | None:
    """Tokens drawn from the trainer's distribution surprise it by its entropy, on average."""
    tokens = tokens.where(np.isfinite(tokens.p + tokens.entropy))
    if np.count_nonzero(tokens.entropy > 0.1) < 2 * _LEAST_TOKENS:
        return None
    excess = -tokens.p - tokens.entropy
    mean, entropy = float(excess.mean()), float(tokens.entropy.mean())
    score = abs(mean) / tokens.standard_error(excess)
    # Filtering by reward or length moves a response's total by under one standard deviation.
    per_response = abs(mean) / max(float(excess.std()), 1e-12) * float(tokens.lengths.mean()) ** 0.5
    if score < SIGNIFICANT or abs(mean) < 0.07 * entropy or per_response < 0.9:
        return None
    if mean > 0 and not sampler_agrees:
        return None  # Almost any fault makes tokens more surprising.
    return CauseFinding(
        "unreported_sampling",
        f"The tokens were drawn from {SHARPER if mean < 0 else 'a flatter distribution'} than "
        f"the log-probs describe. Their mean negative log-prob is {entropy + mean:.3g}, and should "
        f"equal the mean entropy, {entropy:.3g}: it is {score:.0f} standard errors away.",
        "Look for a temperature, top-p, top-k or min-p that the log-probs leave out. Sample "
        f"without them: {_NO_TRUNCATION} Also check that `entropy` has the same temperature as "
        "`logp`, and that these responses were not picked for their likelihood.",
        EvidencePlot(
            "scatter",
            "Each response's surprise should match its entropy",
            "Mean entropy",
            "Mean negative log-prob",
            _surprise_series(tokens),
        ),
    )


def _surprise_series(tokens: TokenTable) -> list[PlotSeries]:
    entropy, surprise = (tokens.sums(each) / tokens.lengths for each in (tokens.entropy, -tokens.p))
    ends = [0.0, float(entropy.max())]
    return [
        plots.series("Responses", entropy, surprise),
        PlotSeries("Expected", [*ends], ends, "line"),
    ]
