"""The cases of the tuning set and the test set, which differ in model and in fault strengths."""

from benchmarks.mismatch.settings import BF16, FP32, Case, Checkpoint, SamplerSettings

MODELS = {"tune": "HuggingFaceTB/SmolLM2-135M-Instruct", "test": "distilbert/distilgpt2"}
MIXTURE_OF_EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
HEALTHY_EXPERTS = Case("healthy-experts", ("none",), SamplerSettings())

STRENGTHS = {
    "tune": {
        "low_temperatures": (0.6, 0.3),
        "temperatures": (0.7, 0.9, 0.95),
        "top_p": (0.9, 0.95),
        "top_k": 50,
        "min_p": 0.05,
        "repetition_penalties": (1.2, 1.05),
        "presence_penalty": 1.0,
        "window": 44,
        "max_position": 42,
        "bits": (4, 6),
        "learning_rates": (1e-5, 3e-6),
    },
    "test": {
        "low_temperatures": (0.7, 0.4),
        "temperatures": (0.6, 0.85, 1.1),
        "top_p": (0.8, 0.97),
        "top_k": 20,
        "min_p": 0.02,
        "repetition_penalties": (1.3, 1.1),
        "presence_penalty": 0.6,
        "window": 36,
        "max_position": 38,
        "bits": (4, 5),
        "learning_rates": (2e-5, 8e-6),
    },
}


def transformers_cases(strengths: dict) -> list[Case]:
    """Healthy batches, each fault alone, and pairs. Both sides use bfloat16 unless a case says."""
    cases = []

    def add(name, causes, trainer=BF16, scale=1.0, bugs="", second=None, **sampler):
        settings = SamplerSettings(**sampler)
        causes, bugs = tuple(causes.split()), tuple(bugs.split())
        cases.append(Case(name, causes, settings, trainer, scale, bugs, second))

    strong, middle, slight = strengths["temperatures"]
    top_p = strengths["top_p"][0]
    penalty = strengths["repetition_penalties"][0]
    quantised = Checkpoint(bits=strengths["bits"][0])

    add("healthy-bf16", "none")
    add("healthy-bf16-again", "none", draw=1)
    add("healthy-bf16-sampler", "none", FP32)
    add("healthy-fp32", "none", FP32, checkpoint=FP32)
    add("healthy-turns", "none", turns=3)
    for low in strengths["low_temperatures"]:
        add(f"healthy-temperature-{low}", "none", scale=low, temperature=low)

    add("identical", "identical", bugs="identical")
    add("probabilities", "not_logprobs", bugs="probabilities")
    add("negated", "not_logprobs", bugs="negated", draw=1)
    add("shift-left", "shift", bugs="shift_left")
    add("shift-right", "shift", bugs="shift_right", draw=1)
    add("shift-turns", "shift", bugs="shift_right", turns=3)
    add("order-shuffled", "order", bugs="shuffled")
    add("order-interleaved", "order", bugs="interleaved", draw=1)
    add("retokenised", "retokenised", bugs="encoded_again")
    add("retokenised-whitespace", "retokenised", bugs="whitespace_collapsed", draw=1)
    add("filler-zero", "filler", bugs="environment_zero", turns=3)
    add("filler-sentinel", "filler", bugs="environment_sentinel", turns=3)
    add("filler-padding", "filler", bugs="padding_in_mask")
    add("last-token", "last_token", bugs="end_token")
    add("last-token-turns", "last_token", bugs="end_token_in_turns", turns=3)

    for value in (strong, middle, slight):
        add(f"temperature-unscaled-{value}", "temperature", temperature=value)
    for value in (strong, middle):
        raw = {"temperature": value, "raw_logprobs": True}
        add(f"temperature-raw-{value}", "temperature", scale=value, **raw)
        add(f"unreported-temperature-{value}", "unreported_sampling", **raw)
    add("unreported-top-p", "unreported_sampling", top_p=top_p, raw_logprobs=True)
    for value in strengths["top_p"]:
        add(f"top-p-{value}", "truncated_sampling", top_p=value)
    add("top-k", "truncated_sampling", FP32, top_k=strengths["top_k"])
    add("min-p", "truncated_sampling", min_p=strengths["min_p"])
    for value in strengths["repetition_penalties"]:
        add(f"repetition-penalty-{value}", "penalty", repetition_penalty=value)
    add("presence-penalty", "penalty", presence_penalty=strengths["presence_penalty"])
    add("position-window", "position", window=strengths["window"])
    add("position-ids", "position", max_position=strengths["max_position"])
    add("prompt-system", "prompt", differs_in="system")
    add("prompt-template", "prompt", differs_in="template")
    add("prompt-later-turn", "prompt", differs_in="environment", turns=3)
    for bits in strengths["bits"]:
        add(f"quantised-{bits}", "weights", checkpoint=Checkpoint(bits=bits))
    add("quantised-one-sampler", "weights", second=SamplerSettings(quantised))
    for draw, rate in enumerate(strengths["learning_rates"]):
        add(f"stale-{rate}", "weights", Checkpoint("float32", learning_rate=rate), draw=draw)

    add("shift+temperature", "shift temperature", bugs="shift_left", temperature=strong)
    add("order+top-p", "order truncated_sampling", bugs="shuffled", top_p=top_p)
    add("last-token+penalty", "last_token penalty", bugs="end_token", repetition_penalty=penalty)
    add("negated+quantised", "not_logprobs weights", bugs="negated", checkpoint=quantised)
    add("temperature+top-p", "temperature truncated_sampling", temperature=strong, top_p=top_p)
    add("temperature+quantised", "temperature weights", temperature=strong, checkpoint=quantised)
    add("penalty+prompt", "penalty prompt", repetition_penalty=penalty, differs_in="system")
    add(
        "filler+temperature",
        "filler temperature",
        bugs="environment_zero",
        turns=3,
        temperature=middle,
    )
    return cases


def llama_cpp_cases(strengths: dict) -> list[Case]:
    """A real engine beside a float32 trainer."""

    def case(name, cause, scale=1.0, checkpoint=FP32, **sampler):
        settings = SamplerSettings(checkpoint, "llama.cpp", **sampler)
        return Case(f"llama-{name}", (cause,), settings, FP32, scale)

    strong, middle, _ = strengths["temperatures"]
    return [
        case("healthy", "none", raw_logprobs=True),
        case("defaults", "unreported_sampling", engine_defaults=True, raw_logprobs=True),
        case("temperature-raw", "temperature", strong, temperature=strong, raw_logprobs=True),
        case("temperature-unscaled", "temperature", temperature=middle),
        case("top-p", "truncated_sampling", top_p=strengths["top_p"][0]),
        case("penalty", "penalty", repetition_penalty=strengths["repetition_penalties"][0]),
        case("quantised", "weights", checkpoint=Checkpoint("float32", bits=4), raw_logprobs=True),
    ]
