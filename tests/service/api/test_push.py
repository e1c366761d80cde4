"""The push route, over real HTTP."""

import gzip
import json
import re
import subprocess

import pytest

from tests.support.needs import ROOT, program


def test_means_pool_by_their_counts(sidecar, run):
    for rank, (mean, count) in enumerate([(1, 4), (3, 2)]):
        reply = sidecar.step(run, 1, {"a": {"mean": mean, "count": count}}, rank=rank, world_size=2)
    assert reply == {"accepted": 1, "duplicates": 0, "database": sidecar.push(run)["database"]}
    [point] = sidecar.points(run, "a")
    assert (point["mean"], point["mean_of_means"]) == (5 / 3, 2)


@pytest.mark.parametrize("total", ["Infinity", "-inf", "NaN", float("nan"), float("inf")])
def test_a_nonfinite_sum_is_counted_apart(sidecar, run, total):
    stats = [{"sum": total, "count": 4}, {"sum": 6, "count": 3}]
    sidecar.push(run, *({"step": 1, "last": True, "stats": {"g": stat}} for stat in stats))
    text = sidecar.request("GET", "/v1/series", fields={"run": run, "metric": "g"}).data
    [point] = json.loads(text, parse_constant=pytest.fail)["series"][0]["points"]
    assert (point["mean"], point["count"], point["nonfinite"]) == (2, 3, 4)


BAD_RECORDS = [
    ({}, "records[1].step"),
    ({"step": -1}, "records[1].step"),
    ({"step": 1.5}, "records[1].step"),
    ({"step": 2**63}, "records[1].step"),
    ({"step": 1, "last": "yes"}, "records[1].last"),
    ({"step": 1, "seq": 0}, "started"),
    ({"step": 1, "slice": {"rank": 1}}, "records[1].slice.rank"),
    ({"step": 1, "stats": {"": 1}}, "records[1].stats"),
    ({"step": 1, "stats": {"a\0": 1}}, "records[1].stats"),
    ({"step": 1, "stats": {"ok": 1, "kl": None}}, "records[1].stats.kl"),
    ({"step": 1, "stats": {"kl": "high"}}, "records[1].stats.kl"),
    ({"step": 1, "stats": {"kl": {"sum": 1}}}, "records[1].stats.kl.count"),
    ({"step": 1, "stats": {"kl": {"sum": 1, "count": -1}}}, "records[1].stats.kl.count"),
    ({"step": 1, "stats": {"kl": {"count": 2}}}, "records[1].stats.kl"),
    ({"step": 1, "stats": {"kl": {"sum": 1, "count": 0}}}, "records[1].stats.kl"),
    ({"step": 1, "stats": {"kl": {"sum": 1, "mean": 1, "count": 2}}}, "records[1].stats.kl"),
    ({"step": 1, "stats": {"kl": {"sum": 1, "count": 2, "m2": -1}}}, "records[1].stats.kl"),
    (
        {
            "step": 1,
            "stats": {"kl": {"sum": 4, "count": 4, "by": {"e": {"m": {"sum": 9, "count": 4}}}}},
        },
        "records[1].stats.kl",
    ),
]
BAD_PUSHES = [({"records": [{"step": 0}, record]}, field) for record, field in BAD_RECORDS] + [
    ({"rank": 2, "world_size": 2}, "rank"),
    ({"world_size": 0}, "world_size"),
    ({"records": None}, "records"),
    ({"role": "\ud800"}, "role"),
    ({"started": float("nan")}, "started"),
]


@pytest.mark.parametrize(("fields", "field"), BAD_PUSHES)
def test_a_bad_push_names_the_field_and_stores_nothing(sidecar, run, fields, field):
    body = json.dumps({"run": run, "records": [{"step": 0}]} | fields)
    reply = sidecar.request("POST", "/v1/push", body=body)
    assert (reply.status, reply.json()["field"]) == (422, field)
    assert run not in [each["run"] for each in sidecar.get("/v1/runs")["runs"]]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b"\x1f\x8bx"], ids=len)
def test_a_body_that_is_no_push_is_refused(sidecar, body):
    reply = sidecar.request("POST", "/v1/push", body=body)
    assert reply.status in (400, 422)
    assert reply.json()["field"] == "body"


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace('"step": 7', '"step": 7.0').encode(),
        lambda text: text.replace('"step": 7', '"step": 7, "from_the_future": [1]').encode(),
    ],
)
def test_ordinary_oddities_just_work(sidecar, run, encode):
    run += "/実験 1"
    push = {"run": run, "records": [{"step": 7, "stats": {"損失/α": 0.5}}]}
    reply = sidecar.request("POST", "/v1/push", body=encode(json.dumps(push, ensure_ascii=False)))
    assert reply.status == 200
    assert [(p["step"], p["mean"]) for p in sidecar.points(run, "損失/α")] == [(7, 0.5)]


def test_the_manual_s_curl_example_works(sidecar):
    program("curl")
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/http.md").read_text(), re.DOTALL)[1]
    script = script.replace("http://127.0.0.1:9747", sidecar.url)
    output = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, check=True)
    assert f'"mean":{5 / 3}' in output.stdout
