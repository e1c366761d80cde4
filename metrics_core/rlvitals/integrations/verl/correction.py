"""What verl's rollout correction did. It runs in the driver, or in bypass mode in the workers."""

from rlvitals.catalog import CRITERION_PREFIX
from rlvitals.corrections.config import Correction
from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.integrations.patching import PatchedCall
from rlvitals.integrations.verl.origins import Origins
from rlvitals.readings import Readings
from rlvitals.stats import PartOfStats, Stats
from rlvitals.tensors.correction import correct

SETTINGS = "rollout_is", "rollout_is_threshold", "rollout_rs", "rollout_rs_threshold"


def read_correction(call: PatchedCall) -> MicroBatch:
    """Read a call of `compute_rollout_correction_and_rejection_mask`."""
    weighted, kept, _ = call.result
    return MicroBatch(
        mask=call["response_mask"],
        recomputed_logp=call["old_log_prob"],
        rollout_logp=call["rollout_log_prob"],
        kept=kept,
        weights=None if weighted is None else weighted.batch["rollout_is_weights"],
    )


def label_mismatch(batch: MicroBatch, origins: Origins, step: int) -> None:
    batch.slices, batch.lag = origins.mismatch_labels(), origins.lags(step)


def correction_detail(batch: MicroBatch, call: PatchedCall | None, origins: Origins) -> Stats:
    """What each of verl's thresholds did alone, the histograms of what-if, and the worst sequences.

    verl returns only the final mask and weights, so its settings are applied again to its inputs.

    Args:
        batch: Has been through `label_mismatch`.
        call: The call that corrected it, if one did.
    """
    assert batch.recomputed_logp is not None and batch.rollout_logp is not None
    correction = Correction.from_verl({name: call[name] for name in SETTINGS} if call else {})
    stats = correct(
        batch.recomputed_logp, batch.rollout_logp, batch.mask, correction, lag=batch.lag
    ).stats
    labelled = stats.label(batch.slices, ids=origins.ids)
    return Stats(PartOfStats(labelled, _detail_only, bool(correction.weights)))


def _detail_only(readings: Readings, has_weights: bool) -> Readings:
    """Leave the overall rates and the weights to the mask and weights that verl trains with."""
    summaries = {
        name: summary
        for name, summary in readings.stats.items()
        if name.startswith(CRITERION_PREFIX)
        or (has_weights and name == "weight_truncated_fraction")
    }
    return Readings(summaries, histograms=readings.histograms, worst=readings.worst)
