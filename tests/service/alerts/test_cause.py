"""What an alert blames."""

import pytest


def _with_k3(watched, rate, k3):
    stats = watched.masked(rate)
    tokens = stats["rejection_fraction"]
    return stats | {
        "k3": {"mean": k3, "count": tokens["count"]},
        "rejection_fraction/seq_mean_k3": tokens,
        "rejection_fraction/veto": {"sum": 0, "count": tokens["count"]},
    }


def test_a_bad_rank_is_named_with_its_criterion_and_its_k3(watched, store):
    watched.steps(30, lambda _: _with_k3(watched, 0.02, 0.001), ranks=4)
    for rank in range(4):
        stats = _with_k3(watched, *((0.95, 0.04) if rank == 3 else (0.02, 0.001)))
        worst = [{"id": f"sample-{rank}", "k3": rank, "tokens": 5}]
        store.push(
            {"step": 30, "last": True, "stats": stats, "worst": worst}, rank=rank, world_size=4
        )
    alert = next(each for each in watched.alerts() if each.rule == "mask_rate")
    assert alert.suspects == [{"rank": "3"}, {"criterion": "seq_mean_k3"}]
    assert (alert.worst[0].id, alert.worst[0].rank) == ("sample-3", 3)
    for words in ("at step 30, usually", "Rank 3 accounts", "through seq_mean_k3", "40 times"):
        assert words in alert.message
    assert alert.message.endswith("Check that its sampler gets new weights.")


def test_a_bad_node_is_named_rank_by_rank(watched):
    watched.steps(20, lambda _: watched.masked(0.02, 32), ranks=32)
    watched.steps(1, lambda rank: watched.masked(0.9 if rank // 4 == 2 else 0.02, 32), ranks=32)
    [alert] = watched.alerts()
    assert sorted(int(each["rank"]) for each in alert.suspects) == [8, 9, 10, 11]


@pytest.mark.parametrize("ranks", [2, 8, 64])
def test_a_rise_on_every_rank_blames_none(watched, ranks):
    watched.steps(20, lambda _: watched.masked(0.02, 512 // ranks), ranks=ranks)
    watched.steps(1, lambda _: watched.masked(0.25, 512 // ranks), ranks=ranks)
    [alert] = watched.alerts()
    assert (alert.suspects, "everywhere" in alert.message) == ([], True)


@pytest.mark.parametrize("label", ["task", "response_length"])
def test_the_slice_that_rose_is_named_and_not_the_one_that_is_always_high(watched, store, label):
    for step in range(31):
        rates = {"a": 0.02, "b": 0.2, "c": 0.6 if step == 30 else 0.02}
        records = [
            {"step": step, "last": True, "slice": {label: value}, "stats": watched.masked(rate)}
            for value, rate in rates.items()
        ]
        store.push(*records)
    assert [alert.suspects for alert in watched.alerts()] == [[{label: "c"}]]


def test_the_driver_s_mask_rate_is_read_with_the_trainer_s_drift(watched, store):
    for step in range(31):
        store.step(step, {"approxkl": 0.1 if step == 30 else 0.002})
        store.step(step, watched.masked(0.5 if step == 30 else 0.02), role="driver")
    alert = next(each for each in watched.alerts() if each.rule == "mask_rate")
    assert (alert.role, "learning rate" in alert.message) == ("driver", True)
    assert len({each.incident for each in watched.notifications}) == 1
