"""The read routes, over real HTTP."""

import re

import pytest


def test_runs_say_where_each_role_stands(sidecar, run):
    sidecar.push(run, {"step": 4, "slice": {"env": "x"}, "stats": {"a": 1}}, world_size=2)
    sidecar.push(run, {"step": 9}, role="eval", closed=True)
    [found] = sidecar.get("/v1/runs", run=run)["runs"]
    trainer, evaluation = found["roles"]
    assert (found["state"], found["step"], evaluation["state"]) == ("running", 4, "finished")
    fields = ("ranks", "world_size", "metrics", "labels")
    assert [trainer[field] for field in fields] == [1, 2, ["a"], ["env"]]


def test_from_and_to_are_inclusive(sidecar, run):
    sidecar.push(run, *({"step": step, "stats": {"a": step}} for step in range(9)))
    assert [p["mean"] for p in sidecar.points(run, "a", **{"from": 2, "to": 4})] == [2, 3, 4]
    assert [p["mean"] for p in sidecar.points(run, "a", points=3)] == [1, 4, 7]


@pytest.mark.parametrize(
    ("query", "status", "field"),
    [
        ("metric=a", 422, "run"),
        ("run=absent&metric=a", 404, "run"),
        ("run=r&metric=a&points=0", 422, "points"),
        ("run=r&metric=a&from=x", 422, "from"),
        ("run=%00&metric=a", 422, "run"),
    ],
)
def test_a_bad_query_names_its_field(sidecar, query, status, field):
    reply = sidecar.request("GET", f"/v1/series?{query}")
    assert (reply.status, reply.json()["field"]) == (status, field)


def test_openapi_defines_every_type_that_it_uses(sidecar):
    document = sidecar.get("/openapi.json")
    used = set(re.findall(r"#/components/schemas/(\w+)", str(document)))
    assert {"Push", "Point", "Alert"} <= used <= set(document["components"]["schemas"])


def test_a_trainers_own_average_is_not_pooled(sidecar, run):
    sidecar.step(run, 1, {"trl/kl": 0.1, "k3": 0.1})
    pooled = [sidecar.get("/v1/series", run=run, metric=m)["pooled"] for m in ("trl/kl", "k3")]
    assert pooled == [False, True]
    assert sidecar.get("/v1/runs", run=run)["runs"][0]["roles"][0]["unpooled"] == ["trl/kl"]


def test_an_empty_series_names_the_role_that_has_the_metric(sidecar, run):
    sidecar.step(run, 1, {"k3": 0.1}, role="driver")
    assert "role=driver" in sidecar.get("/v1/series", run=run, metric="k3")["hint"]
    assert "hint" not in sidecar.get("/v1/series", run=run, metric="other")
    assert "hint" not in sidecar.get("/v1/series", run=run, metric="k3", role="driver", to=0)


def test_health_answers_head(sidecar):
    assert sidecar.request("HEAD", "/healthz").status == 200
