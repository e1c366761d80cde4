"""The statistics of `correct(shards=...)`, which pool over the ranks to those of the whole batch.

Each rank counts its own tokens. The first rank alone counts the sequences, each as a whole.
"""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from torch import Tensor

from rlvitals.readings import Readings
from rlvitals.tensors.engine.breakdown import to_readings
from rlvitals.tensors.engine.grid import Grid
from rlvitals.tensors.engine.labels import Labels
from rlvitals.tensors.engine.measurements import by_plane
from rlvitals.tensors.engine.metrics.correction import CompiledCorrection
from rlvitals.tensors.engine.metrics.correction_stats import CorrectionStats
from rlvitals.tensors.engine.rows import Partition, RowSummaries, SequenceTable, fraction


class ShardCorrectionStats(CorrectionStats):
    """One rank's part of the statistics.

    Args:
        outputs: The kernel's, for this rank's tokens.
        whole_outputs: The kernel's, with a row for each whole sequence.
        counts_sequences: Whether this is the rank that counts them.
    """

    def __init__(
        self,
        correction: CompiledCorrection,
        grid: Grid,
        outputs: Tensor,
        results: Mapping[str, Tensor],
        whole_outputs: Tensor,
        counts_sequences: bool,
    ) -> None:
        by_sequence = whole_outputs.transpose(0, 1)  # So that micro-batches join end to end.
        super().__init__(correction, grid, outputs, {**results, "whole_outputs": by_sequence})
        self._counts_sequences = counts_sequences

    @property
    def kind(self) -> Hashable:
        return super().kind, self._counts_sequences

    def readings(
        self,
        table: SequenceTable,
        labels: Sequence[Labels],
        more_slices: Mapping[str, Partition] | None = None,
    ) -> Readings:
        whole = self._whole(table)
        metrics, whole_metrics = self.metrics(table), super().metrics(whole)
        readings = to_readings(metrics, table.batches, labels, whole_metrics, more_slices)
        if not self._counts_sequences:
            readings.worst = []
        readings.histograms = self.histograms(table, whole if self._counts_sequences else None)
        return readings

    def metrics(self, table: SequenceTable) -> dict[str, RowSummaries]:
        if self._counts_sequences:
            sequences = super().metrics(self._whole(table))["seq_rejection_fraction"]
        else:
            nothing = np.zeros_like(table.counts["mask"])
            sequences = fraction(nothing, nothing)
        return super().metrics(table) | {"seq_rejection_fraction": sequences}

    def _whole(self, table: SequenceTable) -> SequenceTable:
        """The table of the whole sequences. Its variances mean nothing."""
        outputs = table.extras["whole_outputs"].reshape(-1, len(self.kernel.layout.outputs)).T
        with np.errstate(over="ignore", invalid="ignore"):
            values, counts = by_plane(self.kernel, outputs)
        return table._replace(values=values, counts=counts)
