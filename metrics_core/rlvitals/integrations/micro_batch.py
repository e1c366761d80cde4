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
from rlvitals.tensors.engine.grid import Grid
from rlvitals.tensors.engine.layouts import Offsets, Unpacked, unpack
from rlvitals.tensors.engine.measurements import run_kernel
from rlvitals.tensors.engine.metrics.mismatch import REJECTION
from rlvitals.tensors.engine.metrics.stacked import LogRatio, measure_log_ratios, measure_values
from rlvitals.tensors.mismatch import measure_mismatch
from rlvitals.tensors.policy import clip_bounds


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
        stats = self._unlabelled_stats()
        if self.slices:
            stats = stats.label(self.slices)
        if self.whole_sequences:
            return stats
        return Stats(PartOfStats(stats, _token_metrics_only, self.level))

    def _unlabelled_stats(self) -> Stats:
        grid = Grid(self._first_argument(), unpack("mask", self.mask), self.cu_seqlens)
        counted = trained = grid.mask
        stats = Stats()
        if self.kept is not None:
            kept = grid.spread(unpack("kept", self.kept))
            stats = Stats(run_kernel(REJECTION, grid, [kept]))
            trained = counted.logical_and(kept)

        given = [(counted, "is_weight", self.weights)]
        given.append((counted, "weight_truncated_fraction", self.weight_truncated))
        if self.logp is None or self.old_logp is None:
            given.append((counted, "entropy", self.entropy))
        else:
            given += [
                (trained, "entropy", self.entropy),
                (trained, "policy_loss", self.loss),
                (trained, "clipfrac", self.clipped),
                (trained, "clipfrac_low", self.clipped_low),
                (trained, "clipfrac_high", self.clipped_high),
                (trained, "clipfrac_dual", self.clipped_dual),
            ]
        values = {
            name: (tokens, grid.spread(unpack(name, value)))
            for tokens, name, value in given
            if value is not None
        }
        if self.weights is not None:
            values["zero_weight_fraction"] = counted, values["is_weight"][1] == 0
        return self._log_ratio_stats(grid, trained) + stats + measure_values(grid, values)

    def _first_argument(self) -> Unpacked:
        """The tensor that gives the layout and the device. The mask may be on the host."""
        for name in "logp", "old_logp", "recomputed_logp", "entropy", "weights":
            if (value := getattr(self, name)) is not None and value.shape == self.mask.shape:
                return unpack(name, value)
        return unpack("mask", self.mask)

    def _log_ratio_stats(self, grid: Grid, trained: Tensor) -> Stats:
        logp, old, reference, rollout, recomputed = [
            None if (value := getattr(self, name)) is None else grid.per_token(unpack(name, value))
            for name in ("logp", "old_logp", "ref_logp", "rollout_logp", "recomputed_logp")
        ]
        recomputed = old if recomputed is None else recomputed
        mismatch = None
        if recomputed is not None and rollout is not None:
            mismatch = LogRatio(grid.mask, recomputed, rollout)
        if logp is None or old is None:
            return Stats() if mismatch is None else measure_mismatch(grid, mismatch[1:], self.lag)

        advantages, dual_clip = None, None
        if self.advantages is not None and (self.whole_sequences or self.level == "token"):
            advantages, dual_clip = (
                grid.spread(unpack("advantages", self.advantages)),
                self.dual_clip,
            )
        return measure_log_ratios(
            grid,
            LogRatio(trained, logp, old),
            None if reference is None else LogRatio(trained, reference, logp),
            mismatch,
            advantages=advantages,
            bounds=clip_bounds(self.clip, self.level, dual_clip, advantages is not None),
            level=self.level,
            lag=self.lag,
        )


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
