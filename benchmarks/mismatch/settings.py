"""The settings of a sampler and a trainer, which together make a case."""

import zlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Checkpoint:
    """Which version of the pretrained model one side holds."""

    dtype: str = "bfloat16"
    # Quantised to this many bits.
    bits: int | None = None
    # After three policy-gradient updates at this learning rate.
    learning_rate: float | None = None


FP32 = Checkpoint("float32")
BF16 = Checkpoint("bfloat16")


@dataclass(frozen=True)
class SamplerSettings:
    """How responses are drawn. Cases with equal settings share their responses."""

    checkpoint: Checkpoint = BF16
    engine: str = "transformers"
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    # Send llama.cpp none of the six settings above, so that it uses its own.
    engine_defaults: bool = False
    # Report the model's log-probs from before those settings were applied.
    raw_logprobs: bool = False
    # Attend only to this many tokens.
    window: int | None = None
    # Position ids stop growing here.
    max_position: int | None = None
    # What the sampler sees differently from the trainer: "system", "template" or "environment".
    differs_in: str | None = None
    turns: int = 1
    draw: int = 0

    @property
    def seed(self) -> int:
        return zlib.crc32(repr(self).encode())


@dataclass(frozen=True)
class Case:
    """One batch: its true causes, and how to make it."""

    name: str
    causes: tuple[str, ...]
    sampler: SamplerSettings
    trainer_checkpoint: Checkpoint = BF16
    trainer_temperature: float = 1.0
    # Names in `bugs.BEFORE_SCORING` and `bugs.AFTER_SCORING`.
    bugs: tuple[str, ...] = ()
    # Where set, the second half of the batch comes from this sampler.
    second_sampler: SamplerSettings | None = None

    @property
    def samplers(self) -> list[SamplerSettings]:
        return [self.sampler, self.second_sampler] if self.second_sampler else [self.sampler]
