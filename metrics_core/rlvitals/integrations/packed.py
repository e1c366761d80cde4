"""The statistics of one packed micro-batch, from the tensors that a trainer's loss used."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from rlvitals.readings import Readings
from rlvitals.stats import Stats, nbytes, read
from rlvitals.tensors.engine.labels import Labels
from rlvitals.tensors.engine.layouts import Offsets
from rlvitals.tensors.measure import measure
from rlvitals.tensors.mismatch import mismatch_stats, rejection_stats
from rlvitals.tensors.policy import policy_stats


@dataclass
class Packed:
    """Every tensor has a value per token. What is None is not reported.

    Attributes:
        mask: Before rejection.
        kept: After it. Drift, entropy, loss and weights are over these tokens.
        advantages: Give them only if the loss clips each token's own ratio, as PPO does.
        clipped: Otherwise, the trainer's own verdict on where its clip binds.
        mismatch: The trainer's log-probs and the sampler's.
        whole: False if `cu_seqlens` does not mark out whole sequences.
    """

    cu_seqlens: Offsets | None
    whole: bool
    mask: Tensor
    logp: Tensor
    old_logp: Tensor
    loss: Tensor | None
    clip: tuple[float, float]
    entropy: Tensor | None = None
    ref_logp: Tensor | None = None
    kept: Tensor | None = None
    advantages: Tensor | None = None
    clipped: Tensor | None = None
    weights: Tensor | None = None
    mismatch: tuple[Tensor, Tensor] | None = None

    def stats(self) -> Stats:
        trained = self.mask if self.kept is None else self.kept
        stats = policy_stats(
            self.logp,
            self.old_logp,
            trained,
            advantages=self.advantages,
            clip=self.clip,
            entropy=self.entropy,
            ref_logp=self.ref_logp,
            cu_seqlens=self.cu_seqlens,
        )
        values = {} if self.loss is None else {"policy_loss": self.loss}
        if self.clipped is not None:
            values["clipfrac"] = self.clipped
        if self.weights is not None:
            values |= {"is_weight": self.weights, "zero_weight_fraction": self.weights == 0}
        stats += measure(values, trained, cu_seqlens=self.cu_seqlens)
        if self.mismatch:
            stats += mismatch_stats(*self.mismatch, self.mask, cu_seqlens=self.cu_seqlens)
        if self.kept is not None:
            stats += rejection_stats(self.mask, self.kept, cu_seqlens=self.cu_seqlens)
        return stats if self.whole else Stats(_TokensOnly(stats))


class _TokensOnly(NamedTuple):
    """Drops all that is said of sequences, such as their lengths: a shard would pass for one."""

    stats: Stats
    sequences: None = None

    @property
    def nbytes(self) -> int:
        return nbytes(self.stats)

    def read(self, labels: Labels | None = None) -> Readings:
        summaries = read(self.stats).stats
        names = summaries.keys() - {"seq_rejection_fraction"}
        return Readings({name: replace(summaries[name], by=None) for name in sorted(names)})
