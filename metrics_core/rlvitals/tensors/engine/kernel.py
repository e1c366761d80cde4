"""The declaration of a kernel: what it computes per token, and which metrics follow from that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rlvitals.tensors.engine.memory import MemoryLayout, Statistic
from rlvitals.tensors.engine.operators import Planes
from rlvitals.tensors.engine.rows import Array, RowSummaries, SequenceTable


@dataclass(eq=False)
class Kernel:
    """Planes are named here, in any order. Each holds one number per token.

    Attributes:
        name: The public call that runs it, for error messages. See `Labellable.source`.
        compute: `(slots, mask, *inputs, *constants) -> planes`, where `mask` is 0 or 1. It passes
            `out=slots[name]` when it computes a plane, and never changes its inputs.
        metrics: Turns the reduced planes into named metrics, on the host. Kernels with the same
            name and outputs must agree on it, because they are read as one table.
        values: Planes to summarise in full: sum, variance, minimum and maximum. They need the flag
            `valid`, and must be finite everywhere, and zero where `valid` is zero.
        flags: Planes of 0 and 1, whose ones are counted. They must be zero outside the mask.
        derived_maxima: Values that are a monotone or convex function of the value `x`, with that
            function. Such a value peaks where `x` is lowest or highest, so the host derives its
            maximum and the device skips that reduction.
        extra_outputs: Further planes, each with the one statistic, `sum` or `max`, that is needed.
        scratch: Planes for intermediate results, which are not reduced.
        aliases: Intermediates that use another plane's memory while that plane is idle.
    """

    name: str
    compute: Callable[..., Planes]
    metrics: Callable[[SequenceTable], dict[str, RowSummaries]]
    values: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    derived_maxima: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)
    extra_outputs: tuple[tuple[Statistic, str], ...] = ()
    scratch: tuple[str, ...] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    layout: MemoryLayout = field(init=False)

    def __post_init__(self) -> None:
        self.layout = MemoryLayout(
            self.values,
            self.derived_maxima,
            self.flags,
            self.extra_outputs,
            self.scratch,
            self.aliases,
        )
