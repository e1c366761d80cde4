"""Where an alert puts a change, and that its advice claims only what was checked."""

import random

import numpy as np
import pytest

from rlvitals_service.alerts.comparison import Comparison, PartStats
from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.evidence import Moments
from rlvitals_service.store import compaction

ONSET = 20


def stat(values):
    values = np.asarray(values, dtype=float).ravel()
    m2 = values.var() * values.size
    return {"sum": values.sum(), "count": values.size, "m2": m2, "max": values.max()}


def gap_stats(x):
    """From the log-ratios of some tokens."""
    return {"k3": stat(np.expm1(x) - x), "abs_log_ratio": stat(np.abs(x))}


def push_slices(store, step, label, stats_by_value, **fields):
    records = [
        {"step": step, "last": True, "slice": {label: str(value)}, "stats": stats}
        for value, stats in stats_by_value.items()
    ]
    store.push(*records, **fields)


def first_words(watched, rule):
    """The message and suspects of a rule's first alert, as it fired."""
    watched.alerts()
    return next(a for each in watched.notifications for a in each.alerts if a.rule == rule)


@pytest.mark.parametrize(
    ("ranks", "bad", "words"),
    [
        (8, range(5), "Ranks 0 to 4 account"),
        (8, range(1, 8), "Ranks 1 to 7 account"),
        (32, range(8, 24), "Ranks 8 to 23 account"),
        (130, range(8, 24), "Ranks 8 to 23 account"),
        (16, [1, 3, 5, 7, 9, 11, 13], "Ranks 1, 3, 5, 7, 9, 11 and 13 account"),
    ],
)
def test_every_bad_rank_is_named_even_in_a_majority(watched, ranks, bad, words):
    watched.steps(ONSET, lambda _: watched.masked(0.02, 64), ranks=ranks)
    watched.steps(1, lambda rank: watched.masked(0.7 if rank in bad else 0.02, 64), ranks=ranks)
    alert = first_words(watched, "mask_rate")
    assert sorted(int(each["rank"]) for each in alert.suspects) == list(bad)
    assert words in alert.message


def test_a_mildly_bad_rank_is_named_beside_a_very_bad_one(watched):
    for count, levels in ((ONSET, {}), (1, {0: 2.0, 2: 0.02})):
        watched.steps(count, lambda rank, k3=levels: {"k3": k3.get(rank, 0.001)}, ranks=4)
    assert first_words(watched, "k3").suspects == [{"rank": "0"}, {"rank": "2"}]


@pytest.mark.parametrize("label", ["data_source", "response_length"])
def test_one_rank_for_all_samplers_cannot_tell(watched, store, label):
    for step in range(ONSET + 1):
        rate = 0.3 if step == ONSET else 0.02
        push_slices(store, step, label, {value: watched.masked(rate) for value in "ab"})
    message = first_words(watched, "mask_rate").message
    assert "Can't tell where the rise is: one rank" in message
    assert "Label sequences by sampler" in message


@pytest.mark.parametrize("other", [0.02, 1.6])
def test_a_fault_from_the_launch_is_everywhere_only_if_both_samplers_have_it(watched, store, other):
    """The first step is ten times past the limit, so the alert has no other step to go on."""
    rng = np.random.default_rng(0)
    gaps = {"a": rng.normal(0, other, 20_000), "b": rng.normal(0, 1.6, 20_000)}
    push_slices(store, 1, "sampler", {name: gap_stats(x) for name, x in gaps.items()})
    alert = first_words(watched, "k3")
    assert ("everywhere" in alert.message) == (other > 1)
    assert {"sampler": "a"} not in alert.suspects


def test_compacted_steps_cannot_tell(watched, store):
    for count, bad in ((ONSET, 0.02), (1, 0.9), (70, 0.02)):
        watched.steps(count, lambda rank, bad=bad: watched.masked(bad if rank else 0.02), ranks=2)
    while compaction.compact(store.database, keep=10):
        pass
    alert = first_words(watched, "mask_rate")
    assert alert.suspects == []
    assert (
        "Can't tell where the rise is: these steps' values by rank were compacted" in alert.message
    )


def test_k3_is_not_called_steady_without_a_baseline(watched):
    watched.steps(4, lambda _: watched.masked(0.95) | {"k3": 3108})
    alert = first_words(watched, "mask_rate")
    assert "has not risen" not in alert.message
    assert "Check that the samplers" in alert.message


def test_k3_is_called_steady_when_it_is(watched):
    for count, rate in ((ONSET, 0.02), (1, 0.3)):
        watched.steps(count, lambda _, rate=rate: watched.masked(rate) | {"k3": 0.001}, ranks=2)
    assert "k3 has not risen" in first_words(watched, "mask_rate").message


@pytest.mark.parametrize(
    ("outliers", "words"),
    [(1, "One token of 131,072 accounts for 100% of"), (5, "A few tokens of 131,072 account")],
)
def test_a_few_tokens_are_called_that_and_blame_no_rank(watched, store, outliers, words):
    rng = np.random.default_rng(0)
    for step in range(ONSET + 1):
        x = rng.normal(0, 0.04, (4, 32768))
        if step == ONSET:
            x[2, :outliers] = 10
        for rank in range(4):
            store.step(step, gap_stats(x[rank]), rank=rank, world_size=4)
    alert = first_words(watched, "k3")
    assert alert.suspects == []
    assert words in alert.message
    assert "The other tokens are as usual" in alert.message
    assert "weights" not in alert.message


@pytest.mark.parametrize("seed", range(6))
def test_heavy_tails_everywhere_blame_no_task(watched, store, seed):
    rng = np.random.default_rng(seed)
    for step in range(ONSET + 3):
        scale = 0.04 * (rng.lognormal(0.5, 1.0, (64, 1)) if step >= ONSET else 1)
        x, tasks = scale * rng.normal(size=(64, 100)), rng.integers(3, size=64)
        push_slices(store, step, "task", {task: gap_stats(x[tasks == task]) for task in range(3)})
    assert {str(alert.suspects) for alert in watched.alerts()} == {"[]"}


@pytest.mark.parametrize(
    ("label", "bad", "words"),
    [
        ("update", [3], "updates per batch"),
        ("lag", [5, 6, 7], "sync weights more often"),
        ("policy_staleness", [5, 6, 7], "sync weights more often"),
        ("sampler", [2], "that sampler's weights"),
        ("turn", [1], "how that turn is joined"),
        ("task", [4], "chat template"),
        ("lag", [0], "A lag of 0 is not stale"),
        ("update", [0], "chat template"),
        ("turn", [0], "chat template"),
        ("version", [2], "that policy version"),
        ("weightVersion", [2], "that policy version"),
        ("prompt_version", [2], "chat template"),
        ("unit_conversion", [2], "chat template"),
    ],
)
def test_advice_fits_the_label(watched, store, label, bad, words):
    for step in range(ONSET + 1):
        levels = [0.3 if step == ONSET and value in bad else 0.001 for value in range(8)]
        push_slices(store, step, label, {n: {"k3": k3} for n, k3 in enumerate(levels)})
    alert = first_words(watched, "k3")
    assert sorted(each[label] for each in alert.suspects) == [str(value) for value in bad]
    assert words in alert.message


def test_rollouts_that_move_to_an_always_high_lag_are_blamed_on_it(watched, store):
    for step in range(ONSET + 3):
        stale = 9000 if step >= ONSET else 100
        parts = {"0": (0.001, 10000 - stale), "4+": (0.02, stale)}
        stats = {lag: {"k3": {"mean": k3, "count": n}} for lag, (k3, n) in parts.items()}
        push_slices(store, step, "lag", stats)
    assert first_words(watched, "k3").suspects == [{"lag": "4+"}]


@pytest.mark.parametrize("growth", [0.15, 0.4, 1.0])
def test_the_first_notification_names_the_version_that_rollouts_stay_on(watched, store, growth):
    rng = np.random.default_rng(1)
    for step in range(50):
        versions = np.where(np.arange(256) < 64, min(step, 38), step)
        scale = 0.04 * np.sqrt(1 + growth * (step - versions))[:, None]
        x = scale * rng.normal(size=(256, 50))
        lost = (np.expm1(x) - x).mean(axis=1) > 0.0012
        stats = {
            version: gap_stats(x[versions == version])
            | {
                "rejection_fraction": stat(np.repeat(lost[versions == version], 50)),
                "seq_rejection_fraction": stat(lost[versions == version]),
            }
            for version in np.unique(versions)
        }
        push_slices(store, step, "version", stats)
    watched.alerts()
    lead = watched.notifications[0].alerts[0]
    assert lead.suspects == [{"version": "38"}]
    assert "that policy version" in lead.message


def test_a_fault_past_token_40_names_long_responses(watched, store):
    rng = np.random.default_rng(0)
    for step in range(ONSET + 1):
        stats = {}
        for bucket, length in {"8-15": 12, "16-31": 24, "32-63": 50, "64-127": 100}.items():
            x = rng.normal(0, 0.04, (32, length))
            x[:, 40:] *= 10 if step == ONSET else 1
            stats[bucket] = gap_stats(x)
        push_slices(store, step, "response_length", stats)
    message = first_words(watched, "k3").message
    assert "Responses of 32-63 and 64-127 tokens account" in message
    assert "sliding window" in message


def test_a_gap_that_is_not_split_by_length_goes_by_the_split_of_k3(watched, store):
    rng = np.random.default_rng(0)
    for step in range(ONSET + 3):
        short, long = rng.normal(0, 0.04, (32, 24)), rng.normal(0, 0.04, (32, 100))
        long[:, 40:] *= 20 if step >= ONSET else 1
        gap = stat(np.abs(np.concatenate([short, long], axis=1)))
        store.push({"step": step, "stats": {"abs_log_ratio": gap}})
        stats = {"16-31": {"k3": gap_stats(short)["k3"]}, "64-127": {"k3": gap_stats(long)["k3"]}}
        push_slices(store, step, "response_length", stats)
    [alert] = [each for each in watched.alerts() if each.rule == "abs_log_ratio"]
    assert "Responses of 64-127 tokens account" in alert.message


def test_the_first_update_which_cannot_clip_does_not_make_suspects_of_the_others(watched, store):
    for step in range(ONSET + 1):
        clipped = 3000 if step == ONSET else 200
        stats = {n: {"clipfrac": {"sum": clipped if n else 0, "count": 10000}} for n in range(3)}
        push_slices(store, step, "update", stats)
    assert first_words(watched, "clipfrac").suspects == []


@pytest.mark.parametrize(("lr", "is_blamed"), [(1e-5, True), (1e-6, False)])
def test_lr_is_said_to_have_risen_only_if_it_has(watched, lr, is_blamed):
    watched.steps(ONSET, lambda _: {"approxkl": 0.002, "lr": 1e-6})
    watched.steps(1, lambda _: {"approxkl": 0.1, "lr": lr})
    message = first_words(watched, "approxkl").message
    assert ("lr is 10 times its usual level" in message) == is_blamed


def test_one_token_that_recurs_is_one_alert(watched, store):
    x = np.random.default_rng(0).normal(0, 0.04, 131072)
    healthy, spiked = gap_stats(x), gap_stats(np.append(x[1:], 10))
    for step in range(1, 130):
        store.step(step, healthy if step % 40 else spiked)
    [alert] = watched.alerts()
    assert "One token of 131,072" in alert.message
    assert alert.recurrences == 2


@pytest.mark.parametrize("scale", ["log", "share", "linear"])
def test_absurd_values_never_stop_a_comparison(scale):
    """An error in it would cost the alert."""
    rng = random.Random(0)
    numbers = [0.0, 5e-324, 1e-200, 1e-3, 1.0, 1e160, 1.7e308, -1.0, -1.7e308]

    def part():
        steps = {
            step: Moments(rng.choice([1, 1e4]), rng.choice(numbers), abs(rng.choice(numbers)))
            for step in range(rng.randint(1, 3))
        }
        return PartStats(steps, rng.choices(numbers, k=rng.randint(0, 3)), rng.choice([0.1, 50]))

    for _ in range(400):
        parts = {str(name): part() for name in range(rng.randint(2, 4))}
        detector = Detector(scale, falling=rng.random() < 0.3)
        comparison = Comparison(detector, parts, rng.choice(numbers), rng.choice([None, 3.0]))
        assert comparison.is_spread() in (True, False)
        suspects = comparison.suspects("rank")
        assert suspects is None or 0.5 <= suspects.share <= 1
