"""The text of families with very many samples.

prometheus-client builds an object for each sample, and then the whole text at once. So here it only
writes each family's heading. A sample's line is the same in Prometheus' format and in OpenMetrics.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from rlvitals_service.spill import SpillBuffers

TextEncoder = Callable[[Collector], bytes]
"""One of prometheus-client's `generate_latest` functions."""

_BYTES_IN_MEMORY = 2**23
_OPENMETRICS_END = b"# EOF\n"


@dataclass(frozen=True, eq=False)
class Family(Collector):
    """A gauge or, if its `name` ends in `_total`, a counter. It is collected without samples."""

    name: str
    documentation: str

    def collect(self) -> list[Metric]:
        kind = CounterMetricFamily if self.name.endswith("_total") else GaugeMetricFamily
        return [kind(self.name, self.documentation)]


class Exposition:
    """Takes samples in any order. Both formats demand that each family's lines stand together."""

    def __init__(self) -> None:
        self._lines = SpillBuffers[Family](_BYTES_IN_MEMORY)

    def add(self, family: Family, labels: str, value: float) -> None:
        """`labels` is the result of `format_labels`."""
        number = floatToGoString(value)  # type: ignore[no-untyped-call]
        self._lines.append(family, f"{family.name}{{{labels}}} {number}\n".encode())

    def text(self, families: Iterable[Family], encode: TextEncoder) -> Iterator[bytes]:
        """Those of these families that have samples. The rest of the scrape is to follow."""
        for family in families:
            if self._lines.size(family):
                yield encode(family).removesuffix(_OPENMETRICS_END)
                yield from self._lines.pieces([family])


def format_labels(**labels: str) -> str:
    """What stands between a sample's braces."""
    return ",".join([f'{name}="{_escaped(value)}"' for name, value in sorted(labels.items())])


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
