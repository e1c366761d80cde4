import json
import math
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import urllib3

from tests.support.needs import PATIENCE
from tests.support.responses import response, upload_body


def post(sidecar, body):
    return sidecar.request("POST", "/v1/rollouts", body=body)


def upload(sidecar, run, step, responses, **fields):
    reply = post(sidecar, upload_body(run, step, responses, **fields))
    assert reply.status == 200, reply.data
    return reply.json()


def ids(sidecar, run, query=""):
    return "".join(
        each["id"] for each in sidecar.get(f"/v1/rollouts?run={run}&{query}")["rollouts"]
    )


def test_a_response_is_shown_token_by_token(sidecar, run):
    sent = response(
        logp=np.float32([-1.5, np.nan, -2]),
        rollout_logp=np.float32([-2, -1, -9]),
        mask=np.array([True, True, False]),
        pieces=["a", "b", "c"],
        rewards={"format": 1, "answer": 0.5},
    )
    upload(sidecar, run, 7, [sent], role="driver")
    page = sidecar.get("/v1/rollouts", run=run)
    (shown,) = page["rollouts"]
    assert (page["role"], page["steps"], page["next"]) == ("driver", [7], None)
    assert (shown["logp"], shown["mask"]) == ([-1.5, None, -2], [True, True, False])
    assert (shown["tokens"], shown["length"], shown["reward"]) == (2, 3, 1.5)
    assert (shown["pieces"], shown["token_ids"]) == (["a", "b", "c"], None)
    assert shown["k3"] == pytest.approx(math.exp(0.5) - 1 - 0.5)
    # No push has come yet.
    assert sidecar.get("/v1/runs", run=run)["runs"][0]["run"] == run
    assert sidecar.get("/v1/rollouts", run=run, role="trainer")["rollouts"] == []


def test_rollouts_are_filtered_and_sorted(sidecar, run):
    a = response(id="a", shift=0.1, rewards={"reward": 1}, labels={"env": "x=1"}, group=0)
    b = response(id="b", shift=0.3, rewards={"reward": 0}, reasons=("worst_k3",), loops=True)
    c = response(id="c", rollout_logp=None, labels={"env": "x=1"})
    upload(sidecar, run, 1, [a, b], world_size=2)
    upload(sidecar, run, 2, [c], rank=1, world_size=2)
    expected = {
        "": "cab",
        "order=k3": "bac",
        "order=reward_high": "abc",
        "order=reward_low": "bac",
        "to=1": "ab",
        "from=2": "c",
        "slice=env=x=1": "ca",
        "slice=env=x=1&slice=rank=0": "a",
        "reason=worst_k3": "b",
        "group=0": "a",
        "loops=true": "b",
        "offset=1&limit=1": "a",
    }
    assert {query: ids(sidecar, run, query) for query in expected} == expected
    page = sidecar.get("/v1/rollouts", run=run, to=1, limit=1)
    assert (page["steps"], page["total"], page["next"]) == ([1, 2], 2, 1)
    assert page["slices"] == {"env": ["x=1"], "rank": ["0"]}
    refused = sidecar.request("GET", f"/v1/rollouts?run={run}&slice=env")
    assert (refused.status, refused.json()["field"]) == (422, "slice")
    assert sidecar.request("GET", "/v1/rollouts?run=no-such-run").status == 404


def test_a_page_of_long_responses_ends_early(sidecar, run):
    upload(sidecar, run, 1, [response(32_000, id=str(n)) for n in range(10)])
    page = sidecar.get("/v1/rollouts", run=run)
    assert (len(page["rollouts"]), page["next"]) == (8, 8)
    assert ids(sidecar, run, "offset=8") == "89"
    brief = sidecar.get("/v1/rollouts", run=run, tokens="false")["rollouts"]
    assert [(each["tokens"], each["logp"]) for each in brief] == [(32_000, None)] * 10


@pytest.mark.parametrize(
    ("change", "response_change", "field", "words"),
    [
        ({}, {"rollout_logp": "AAAAAA=="}, "responses[0].rollout_logp", "one value for each token"),
        ({}, {"logp": [-1.0]}, "responses[0].logp", "/docs describes"),
        ({}, {"labels": {"rank": "1"}}, "responses[0].labels.rank", "another name"),
        ({"responses": []}, {}, "responses", "at least one"),
        ({"rank": 1}, {}, "rank", "world_size"),
        ({"role": "a\0"}, {}, "role", "Remove it"),
    ],
)
def test_a_bad_upload_names_the_field_and_stores_nothing(
    sidecar, run, change, response_change, field, words
):
    body = json.loads(upload_body(run, 1, [response()]))
    body["responses"][0] |= response_change
    reply = post(sidecar, json.dumps(body | change))
    assert (reply.status, reply.json()["field"]) == (422, field)
    assert words in reply.json()["error"]
    assert sidecar.request("GET", f"/v1/runs?run={run}").status == 404


def test_an_oversized_upload_is_refused_before_its_body_is_sent(sidecar):
    with socket.create_connection(("127.0.0.1", sidecar.port), PATIENCE) as connection:
        head = b"POST /v1/rollouts HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        connection.sendall(head % 2**30)
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
    assert post(sidecar, b"\xff not JSON").status == 400


def test_a_flood_of_rollouts_costs_no_statistic(sidecar, run):
    long = [response(32_000)] * 8
    with ThreadPoolExecutor(12) as pool:
        flood = [pool.submit(post, sidecar, upload_body(run, step, long)) for step in range(12)]
        for step in range(20):
            sidecar.step(run, step, {"a": step})
    statuses = [each.result().status for each in flood]
    assert {200} <= set(statuses) <= {200, 503}
    assert sidecar.get("/v1/rollouts", run=run, limit=0)["total"] == 8 * statuses.count(200)
    assert [point["mean"] for point in sidecar.points(run, "a")] == list(range(20))


def test_the_diagnosis_is_of_the_current_launch_unless_steps_are_named(sidecar, run):
    sidecar.step(run, 0, {"a": 1})
    empty = sidecar.get("/v1/diagnosis", run=run)
    assert (empty["cause"], empty["findings"], "rv.Rollouts" in empty["hint"]) == (None, [], True)

    healthy = [response(200, seed=seed) for seed in range(16)]
    shifted = [response(200, seed=seed) for seed in range(16)]
    noise = np.random.default_rng(0).normal(0, 0.005, (16, 200))
    for good, bad, error in zip(healthy, shifted, noise, strict=True):
        good.logp = good.logp + error
        bad.logp = np.roll(good.logp, 1)
    for started, steps, sample in ((1, range(1, 6), shifted), (2, [3], healthy)):
        for step in steps:
            upload(sidecar, run, step, sample, role="driver", started=started)
            sidecar.step(run, step, {"a": 1}, role="driver", started=started)

    def diagnosed(**query):
        found = sidecar.get("/v1/diagnosis", run=run, **query)
        assert found["cause"] == found["findings"][0]["cause"]
        return [found[name] for name in ("cause", "role", "first_step", "last_step", "responses")]

    assert diagnosed() == ["none", "driver", 3, 3, 16]
    assert diagnosed(to=2) == ["shift", "driver", 1, 2, 32]
    assert "driver" in sidecar.get("/v1/diagnosis", run=run, role="trainer")["hint"]


def test_the_event_stream_tells_of_an_upload(sidecar, run):
    with urllib3.PoolManager(timeout=PATIENCE) as http:
        events = http.request("GET", f"{sidecar.url}/v1/events?run={run}", preload_content=False)
        upload(sidecar, run, 4, [response()])
        event = next(chunk for chunk in events.read_chunked() if b"event: rollouts" in chunk)
        events.close()
    assert b'"role":"trainer","first":4,"last":4' in event
