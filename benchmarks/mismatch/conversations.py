"""Prompts, the environment's turns, and the responses that a sampler fills in."""

import random
from dataclasses import dataclass, field

from benchmarks.mismatch.settings import SamplerSettings

GROUPS = 4
GROUP_SIZE = 4
# The least and the most tokens that a response may sample, over all of its turns.
TOKEN_LIMITS = (40, 56)

SYSTEM = "Be helpful."
OTHER_SYSTEM = "You are a terse tutor for children."
QUESTIONS = (
    "Why is the sky blue?",
    "Tell a story about a fox.",
    "How do I bake bread?",
    "Solve 3x + 5 = 20 step by step.",
    "Write a Python function to sort a list.",
    "What caused the fall of Rome?",
    "Plan a weekend in Lisbon.",
    "How does a vaccine work?",
    "Write a poem about rain.",
    "Compare cats and dogs as pets.",
    "Explain what inflation is.",
    "How can I sleep better?",
)
ENVIRONMENT_TURNS = (
    "Search found 3 pages. Go on.",
    "Error 404: no such file.",
    "Result: 17.5. Explain it.",
    "That is wrong. Try again.",
)


@dataclass
class Response:
    """One response as the trainer receives it, and what its sampler was shown."""

    group: int
    prompt: list[int]
    sampler_prompt: list[int]
    # The most tokens to sample in each turn.
    turn_limit: int
    # The environment's turns that are still to come, each as (the trainer's, the sampler's).
    replies: list[tuple[list[int], list[int]]]
    tokens: list[int] = field(default_factory=list)
    rollout_logp: list[float] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)

    def append(self, token: int, rollout_logp: float, in_mask: bool = True) -> None:
        self.tokens.append(token)
        self.rollout_logp.append(rollout_logp)
        self.mask.append(in_mask)


def render(tokenizer, system: str, question: str, plain: bool = False) -> str:
    """A prompt in the model's own template, or in a plain one."""
    if plain:
        return f"{system}\n### Instruction:\n{question}\n### Response:\n"
    if tokenizer.chat_template is None:
        return f"{system}\nQuestion: {question}\nAnswer:"
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def empty_responses(tokenizer, settings: SamplerSettings) -> list[Response]:
    """The requests of one batch: a few prompts, each of them several times."""
    rng = random.Random(settings.seed)

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    def reply() -> tuple[list[int], list[int]]:
        text = rng.choice(ENVIRONMENT_TURNS)
        # What the template puts between the system message and the model's next turn.
        recorded = render(tokenizer, SYSTEM, text).partition(SYSTEM)[2]
        shown = f"\n<tool>{text}</tool>\n" if settings.differs_in == "environment" else recorded
        return encode(recorded), encode(shown)

    system = OTHER_SYSTEM if settings.differs_in == "system" else SYSTEM
    return [
        Response(
            group,
            encode(render(tokenizer, SYSTEM, question)),
            encode(render(tokenizer, system, question, settings.differs_in == "template")),
            rng.randint(*TOKEN_LIMITS) // settings.turns,
            [reply() for _ in range(settings.turns - 1)],
        )
        for group, question in enumerate(rng.sample(QUESTIONS, GROUPS))
        for _ in range(GROUP_SIZE)
    ]
