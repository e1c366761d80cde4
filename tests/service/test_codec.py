"""The stored form of readings gives back every bit, whole or in part."""

import zlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlvitals.histogram import Histogram
from rlvitals.readings import Readings
from rlvitals.summary import Summary
from rlvitals_service.intake import codec

EDGES = [0.0, -0.0, 1.0, -7.0, 2.0**31 - 1, 2.0**31, -(2.0**31), 1e300, 5e-324]
NUMBERS = st.sampled_from(EDGES) | st.floats()
OPTIONAL = st.none() | NUMBERS
COUNTS = st.sampled_from([0, 1, 2, 2**64 - 1])
SUMMARIES = (
    st.builds(Summary, COUNTS, NUMBERS, OPTIONAL, OPTIONAL, OPTIONAL, COUNTS, COUNTS, OPTIONAL)
    | st.builds(Summary, COUNTS, NUMBERS, OPTIONAL, OPTIONAL, OPTIONAL)
    | st.builds(lambda x, m2: Summary(1, x, m2, x, x), NUMBERS, st.sampled_from([0.0, -0.0, None]))
    | st.just(Summary(1, 0.0, 0.0, -0.0, 0.0))
)
HISTOGRAMS = {"seq_mean_k3": Histogram([-3, 1], [5, 6], [1, 1], upper=0.5)}
bits = msgspec.msgpack.encode  # Unlike `==`, it tells 0.0 from -0.0 and 1 from 1.0.


def before_format_0005(readings):
    return zlib.compress(bits(readings))


def many(count=70):
    """Every third metric has so many slices that they fill several groups."""
    stats = {}
    for n in range(count):
        by = {"task": {str(v): Summary(v, n + v / 7) for v in range(400)}} if n % 3 == 1 else None
        stats[f"metric/{n}"] = Summary(n, n / 3, by=by)
    return Readings(stats, HISTOGRAMS)


@settings(max_examples=40)
@given(st.lists(SUMMARIES, min_size=5, max_size=20))
def test_every_summary_comes_back_bit_for_bit(summaries):
    readings = Readings({f"{n:0250}": summary for n, summary in enumerate(summaries)})
    assert bits(codec.decode(codec.encode(readings))) == bits(readings)


@pytest.mark.parametrize("encode", [codec.encode, before_format_0005, bits])
def test_each_part_is_the_same_in_every_form(encode):
    readings = many()
    data = encode(readings)
    unsliced = {name: Summary(each.count, each.sum) for name, each in readings.stats.items()}
    assert codec.decode(data) == readings
    assert list(codec.decode_each(data)) == list(readings.stats.items())
    assert codec.decode_unsliced(data) == unsliced
    assert codec.decode_detail(data) == Readings({}, HISTOGRAMS)
    for name, summary in readings.stats.items():
        assert codec.decode_metric(data, name, with_slices=True) == summary
        assert codec.decode_metric(data, name, with_slices=False) == unsliced[name]
    assert codec.decode_metric(data, "metric/", with_slices=True) is None


def test_damage_is_noticed_but_only_by_a_read_of_the_metrics_beside_it():
    data, value = codec.encode(many()), bits(41 / 3)
    assert data.count(value) == 1
    damaged = data.replace(value, bits(41 / 7))
    assert codec.decode_metric(damaged, "metric/2", with_slices=False) == Summary(2, 2 / 3)
    with pytest.raises(msgspec.DecodeError, match="checksum"):
        codec.decode_metric(damaged, "metric/41", with_slices=False)
    with pytest.raises(msgspec.DecodeError, match="checksum"):
        codec.decode(damaged)
