"""`/v1/time`, on pushed times and on each trainer's log."""

import json

import pytest


def by_name(reply, field="seconds"):
    return {phase["name"]: phase[field] for phase in reply["phases"]}


def test_phases_tokens_and_the_slowest_rank(sidecar, run):
    for rank, generate in enumerate([10, 12, 20]):
        for step in range(4):
            save = {"seconds/save": 8} if step == 3 else {}
            times = {"seconds/generate": generate, "seconds/update": 24 - generate} | save
            # Only every other step samples.
            lengths = {} if step % 2 else {"response_length": {"sum": 900, "count": 4}}
            stats = times | lengths | {"seconds/step": 25 + 8 * bool(save)}
            sidecar.step(run, step, stats, rank=rank, world_size=3)
    sidecar.step(run, 4, {"seconds/generate": 99}, rank=0, world_size=3)  # It is still open.
    reply = sidecar.get("/v1/time", run=run, points=2)
    assert by_name(reply) == {"generate": 14, "update": 10, "save": 2, None: 1}
    assert by_name(reply, "share")["generate"] == pytest.approx(14 / 27)
    assert by_name(reply, "slowest")["generate"] == {
        "rank": 2,
        "seconds": 20,
        "others_seconds": 11,
        "stands_out": True,
    }
    assert (reply["tokens"], reply["tokens_per_second"]) == ("response", 5400 / 108)
    assert [tuple(point.values()) for point in reply["points"]] == [
        (0, 1, 25, [14, 10, 0, 1], 2700 / 50),
        (2, 3, 29, [14, 10, 4, 1], 2700 / 58),
    ]
    assert sidecar.get("/v1/time", run=run, **{"from": 50})["points"] == []


def test_steps_that_reuse_a_batch_share_its_rate(sidecar, run):
    for step, (seconds, tokens) in enumerate([(1, 0), (3, 800), (1, 0), (4, 500), (1, 0)]):
        lengths = {"response_length": {"sum": tokens, "count": 8}} if tokens else {}
        sidecar.step(run, step, {"seconds/step": seconds} | lengths)
    reply = sidecar.get("/v1/time", run=run)
    assert [point["tokens_per_second"] for point in reply["points"]] == [None, 200, 200, 100, 100]
    assert reply["tokens_per_second"] == pytest.approx(1300 / 9)


def test_overlap_is_marked_and_a_bare_mean_length_gives_no_rate(sidecar, run):
    stats = {"seconds/a": 8, "seconds/b": 8, "seconds/step": 10, "response_length": 300}
    sidecar.step(run, 0, stats)
    reply = sidecar.get("/v1/time", run=run)
    assert (reply["seconds"], reply["overlapping"], reply["tokens_per_second"]) == (10, True, None)


VERL = {
    **{"timing_s/step": 50, "timing_s/gen": 30, "timing_s/generate_sequences": 28},
    **{"timing_s/update_actor": 15, "timing_s/testing": 100, "perf/total_num_tokens": 2900},
}
SLIME = {
    **{"rollout/raw_reward": 1, "perf/step_time": 50, "perf/train_wait_time": 30},
    **{"perf/rollout_time": 25, "perf/update_weights_time": 4, "perf/train_time": 20},
    **{"perf/log_probs_time": 5, "perf/actor_train_time": 14},
}
AREAL = {"ppo_actor/task_reward/avg": 1, "timeperf/rollout": 30, "timeperf/train_step": 15}


@pytest.mark.parametrize(
    ("logged", "phases", "rate"),
    [
        (VERL, {"generate": 30, "update": 15, "evaluate": 100, None: 0}, 20),
        (SLIME, {"wait": 30, "logprobs": 5, "update": 14, None: 1}, None),
        (AREAL, {"generate": 30, "update": 15}, None),
        ({"completions/mean_length": 100, "step_time": 7}, {None: 7}, None),
    ],
    ids=["verl", "slime", "areal", "trl"],
)
def test_an_imported_log_counts_no_time_twice(sidecar, run, tmp_path, logged, phases, rate):
    path = tmp_path / "log.jsonl"
    path.write_text("".join(json.dumps({"step": step} | logged) + "\n" for step in (1, 2)))
    assert sidecar.command("import", path, "--run", run).returncode == 0
    reply = sidecar.get("/v1/time", run=run)
    assert by_name(reply) == phases
    assert (reply["overlapping"], reply["tokens_per_second"]) == (False, rate)
