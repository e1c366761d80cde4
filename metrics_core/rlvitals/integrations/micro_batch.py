"""The token metrics of every trainer, defined once.

An integration fills a `MicroBatch` with the tensors that its trainer used, and decides nothing
else. Which tokens a metric covers is settled here, so that it means the same in each trainer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from rlvitals.catalog import LAG_LABEL
from rlvitals.readings import Readings
from rlvitals.stats import PartOfStats, Stats
from rlvitals.summary import Summary
from rlvitals.tensors.correction import weight_stats
from rlvitals.tensors.engine.layouts import Offsets
from rlvitals.tensors.measure import measure
from rlvitals.tensors.mismatch import mismatch_stats, rejection_stats
from rlvitals.tensors.policy import policy_stats


@dataclass(kw_only=True, slots=True)
class MicroBatch:
    """The tensors of one micro-batch. A metric whose inputs are None is not reported.

    Tensors have a value per token: padded `[sequences, tokens]`, or packed with `cu_seqlens`. Those
    from `kept` to `clipped_dual` may also be `[sequences, 1]`, which gives every token its
    sequence's value.

    Mismatch, rejection and weights cover all of `mask`, as in `rlvitals.correct`. Drift, clipping,
    entropy and the loss cover the tokens that rejection kept, since only those are trained on.

    Attributes:
        mask: Non-zero where a token counts, before rejection.
        cu_seqlens: For packed tensors, 0 and then each sequence's end.
        whole_sequences: False if the rows are shards of sequences, or their ends are unknown.
        slices: Labels for the sequences, as in `Stats.label`.
        logp: The log-probs of the policy that is being updated.
        old_logp: Those that the loss takes for the old policy's. `logp` needs them.
        ref_logp: The reference policy's.
        rollout_logp: The sampler's.
        recomputed_logp: The trainer's, to compare with the sampler's. By default `old_logp`.
        lag: The trainer's policy version less the sampler's, as in `mismatch_stats`.
        entropy: The policy's entropy at each token.
        clip: PPO's band is `[1 - clip[0], 1 + clip[1]]`.
        level: `sequence` if the loss clips each sequence's ratio, as GSPO does. A shard does not
            know that ratio, so without `whole_sequences` only the trainer's own flags are reported.
        dual_clip: The cap on the ratio where the advantage is negative, if the loss has one.
        kept: Non-zero for the tokens that rejection left.
        weights: The importance weights, also of the tokens that were then rejected.
        weight_truncated: Non-zero where a bound changed the weight.
        loss: The policy loss with its weights, without any KL or entropy term.
        advantages: Give them only if `clip`, `level` and `dual_clip` describe the loss's clip.
        clipped: For any other clip, the trainer's own flags of where it binds.
        clipped_low: Where it binds from below, if the trainer tells the sides apart.
        clipped_high: Where it binds from above, likewise.
        clipped_dual: Where the dual clip binds, likewise.
    """

    mask: Tensor
    cu_seqlens: Offsets | None = None
    whole_sequences: bool = True
    slices: Mapping[str, Any] | None = None

    logp: Tensor | None = None
    old_logp: Tensor | None = None
    ref_logp: Tensor | None = None
    rollout_logp: Tensor | None = None
    recomputed_logp: Tensor | None = None
    lag: Tensor | Sequence[float] | float | None = None
    entropy: Tensor | None = None
    clip: tuple[float, float] = (0.2, 0.2)
    level: str = "token"
    dual_clip: float | None = None

    kept: Tensor | None = None
    weights: Tensor | None = None
    weight_truncated: Tensor | None = None
    loss: Tensor | None = None
    advantages: Tensor | None = None
    clipped: Tensor | None = None
    clipped_low: Tensor | None = None
    clipped_high: Tensor | None = None
    clipped_dual: Tensor | None = None

    def keep_only(self, kept: Tensor) -> None:
        """Reject the tokens at which `kept` is zero, besides those that are rejected already."""
        self.kept = kept if self.kept is None else (self.kept != 0) & (kept != 0)

    def split_clipped(self, ratio: Tensor) -> None:
        """Tell the sides of `clipped` apart, by the ratio that a PPO-style loss clipped."""
        if self.clipped is not None:
            binds, is_high = self.clipped != 0, ratio > 1
            self.clipped_high, self.clipped_low = binds & is_high, binds & ~is_high

    def stats(self) -> Stats:
        """Measure the micro-batch, without waiting for the device."""
        stats = self._correction_stats() + self._update_stats()
        if self.slices:
            stats = stats.label(self.slices)
        if self.whole_sequences:
            return stats
        return Stats(PartOfStats(stats, _token_metrics_only, self.level))

    def _correction_stats(self) -> Stats:
        stats, offsets = Stats(), self.cu_seqlens
        trainer_logp = self.old_logp if self.recomputed_logp is None else self.recomputed_logp
        if trainer_logp is not None and self.rollout_logp is not None:
            stats += mismatch_stats(
                trainer_logp, self.rollout_logp, self.mask, lag=self.lag, cu_seqlens=offsets
            )
        if self.kept is not None:
            stats += rejection_stats(self.mask, self._per_token(self.kept), cu_seqlens=offsets)
        if self.weights is not None:
            stats += weight_stats(self._per_token(self.weights), self.mask, cu_seqlens=offsets)
        return stats + self._measure(self.mask, weight_truncated_fraction=self.weight_truncated)

    def _update_stats(self) -> Stats:
        if self.logp is None or self.old_logp is None:
            return self._measure(self.mask, entropy=self.entropy)
        trained = self.mask if self.kept is None else (self.mask != 0) & (self.kept != 0)
        advantages = self.advantages if self.whole_sequences or self.level == "token" else None
        drift = policy_stats(
            self.logp,
            self.old_logp,
            trained,
            advantages=None if advantages is None else self._per_token(advantages),
            clip=self.clip,
            level=self.level,
            dual_clip=None if advantages is None else self.dual_clip,
            entropy=self.entropy,
            ref_logp=self.ref_logp,
            cu_seqlens=self.cu_seqlens,
        )
        return drift + self._measure(
            trained,
            policy_loss=self.loss,
            clipfrac=self.clipped,
            clipfrac_low=self.clipped_low,
            clipfrac_high=self.clipped_high,
            clipfrac_dual=self.clipped_dual,
        )

    def _measure(self, mask: Tensor, **values: Tensor | None) -> Stats:
        given = {name: self._per_token(each) for name, each in values.items() if each is not None}
        return measure(given, mask, cu_seqlens=self.cu_seqlens) if given else Stats()

    def _per_token(self, value: Tensor) -> Tensor:
        return value.expand_as(self.mask) if value.shape[1:] == (1,) else value


def _token_metrics_only(readings: Readings, level: str) -> Readings:
    """Drop all that is said of sequences, such as their lengths: a shard would pass for one."""
    names = readings.stats.keys() - {"seq_rejection_fraction"}
    if level == "sequence":
        names.discard("ratio_outside_fraction")
    return Readings({name: _by_lag_only(readings.stats[name]) for name in sorted(names)})


def _by_lag_only(summary: Summary) -> Summary:
    """A lag holds for each token, however the sequences are cut."""
    by_lag = (summary.by or {}).get(LAG_LABEL)
    return replace(summary, by={LAG_LABEL: by_lag} if by_lag else None)
