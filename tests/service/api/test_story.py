"""An incident as a story, from the API and from `rlvitals alerts show`."""

import shlex
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from markdown_it import MarkdownIt

from rlvitals_service.alerts.model import Alert
from rlvitals_service.overview.story import cause
from tests.service.alerts.test_mismatch import sample
from tests.support import incident
from tests.support.needs import eventually
from tests.support.responses import upload_body


def story_of(sidecar, alert):
    return sidecar.get(f"/v1/alerts/{alert['id']}/story")


def outline(story):
    return [(each["title"], each["step"]) for each in story["events"]]


def figures(story, metric):
    [row] = [each for each in story["metrics"] if each["metric"] == metric]
    return {
        p["label"]: f and f["mean"] for p, f in zip(story["periods"], row["figures"], strict=True)
    }


def spans(story):
    return {each["label"]: (each["first"], each["last"]) for each in story["periods"]}


def pooled(metric, steps, bad_from=None):
    stats = [incident.stats(step, bad_from)[metric] for step in steps]
    return pytest.approx(
        np.average([s["mean"] for s in stats], weights=[s["count"] for s in stats])
    )


def test_a_collapse_is_told_in_order_and_keeps_its_own_figures_after_a_rollback(sidecar, run):
    update, reward = incident.collapse(sidecar, run)[:2]
    story = story_of(sidecar, reward)
    assert story == story_of(sidecar, update)
    assert outline(story)[:3] == [
        ("relaunch", 40),
        ("approxkl", update["step"]),
        (reward["rule"], reward["step"]),
    ]
    assert story["events"][0]["notes"] == ["lr from 1e-06 to 0.0001"]
    assert (story["cause"]["certainty"], story["cause"]["name"]) == ("unknown", None)
    assert "approxkl most likely led to the rest" in story["cause"]["summary"]
    assert story["cause"]["summary"].endswith("soon after a relaunch that changed lr.")
    assert story["markdown"].count("Label sequences by task") == 1
    assert (story["last_good_step"], story["checkpoint"]) == (59, incident.CHECKPOINT)
    assert (story["first_step"], story["last_step"], story["rollouts"]) == (20, 89, None)
    assert (spans(story)["Before"], spans(story)["Latest"]) == ((50, 59), (80, 89))
    assert figures(story, "reward")["Before"] == pooled("reward", range(50, 60))
    assert figures(story, "reward")["Latest"] == pooled("reward", range(80, 90), 60)
    assert "Status: still firing." in story["markdown"]

    incident.cure(sidecar, run)
    story = story_of(sidecar, update)
    assert outline(story)[-1] == ("relaunch", 50)
    changes = ["lr from 0.0001 to 2e-06", "note from (not set) to <b>@team</b>"]
    assert story["events"][-1]["notes"] == changes
    step = update["step"]
    assert figures(story, "approxkl")["First alert"] == pooled("approxkl", [step], 60)
    assert figures(story, "approxkl")["Relaunched"] == pooled("approxkl", range(step, step + 10))
    assert {each["earlier"]["attempt"] for each in story["metrics"]} == {1}
    assert (story["last_step"], story["title"]) == (89, f"Ended: approxkl on {run} (trainer)")

    printed = sidecar.command("alerts", "show", update["id"])
    assert (printed.returncode, printed.stdout) == (0, story["markdown"])


def push_with_lr(sidecar, run, lr):
    """The updates grow at step 60. Rewards come only at odd steps."""

    def stats(step):
        found = incident.stats(step, 60) | {"lr": lr(step)}
        return {k: v for k, v in found.items() if v is not None and (k != "reward" or step % 2)}

    saved = [{"path": f"at-{step}", "step": step} for step in (58, 59)]
    records = ({"step": s, "last": True, "stats": stats(s)} for s in range(90))
    sidecar.push(run, *records, checkpoints=saved)
    return story_of(sidecar, sidecar.alerts(run=run)[0])


def test_a_jump_of_the_learning_rate_opens_the_story_and_spoils_its_own_step(sidecar, run):
    story = push_with_lr(sidecar, run, lambda step: 1e-4 if step >= 59 else 1e-6)
    assert outline(story)[0] == ("lr", 59)
    assert story["events"][0]["text"] == "The learning rate rose from 1e-06 to 0.0001."
    assert (story["cause"]["certainty"], story["checkpoint"]) == ("possible", "at-58")
    assert [each["metric"] for each in story["metrics"]][:3] == ["approxkl", "lr", "reward"]
    assert story["markdown"].count("lr is 100 times its usual level") == 1
    fired = spans(story)["First alert"][0]
    sampled = fired - 1 + fired % 2
    assert figures(story, "reward")["First alert"] == pooled("reward", [sampled], 60)


@pytest.mark.parametrize(
    "lr",
    [lambda step: 1e-6 * max(0, step - 56) or None, lambda step: 1e-4 if step > 62 else 1e-6],
    ids=["a warm-up", "a rise after the trouble"],
)
def test_other_changes_of_the_learning_rate_are_not_blamed(sidecar, run, lr):
    story = push_with_lr(sidecar, run, lr)
    assert (story["cause"]["certainty"], story["checkpoint"]) == ("unknown", "at-59")


def test_the_list_quotes_what_is_wrong_now_and_not_a_cause_that_has_passed(sidecar, run):
    def stats(step):
        return incident.stats(step, 60) | {"approxkl": 2 if step == 60 else 0.001}

    sidecar.push(run, *({"step": s, "last": True, "stats": stats(s)} for s in range(90)))
    update, reward = sidecar.alerts(run=run)
    [listed] = sidecar.get("/v1/runs", run=run)["runs"]
    assert (update["state"], listed["standing"]) == ("resolved", [update["id"], reward["id"]])
    assert (listed["alert"]["id"], listed["alert"]["others"]) == (reward["id"], 1)


def test_a_recovery_has_figures_from_after_it_and_no_cause_is_made_up(sidecar, run):
    def stats(step):
        return {"approxkl": incident.stats(step, 50 if step < 55 else None)["approxkl"]}

    sidecar.push(run, *({"step": s, "last": True, "stats": stats(s)} for s in range(100)))
    [alert] = sidecar.alerts(run=run)
    sidecar.push(run, *({"step": s, "last": True, "stats": stats(s)} for s in (99, 100)), attempt=1)
    story, recovered = story_of(sidecar, alert), alert["resolved_step"]
    assert outline(story) == [("approxkl", alert["step"])]  # That relaunch came long after.
    assert story["status"].endswith(f"recovered at step {recovered}.")
    after = range(recovered, recovered + 10)
    assert figures(story, "approxkl")["Recovered"] == pooled("approxkl", after)
    assert story["cause"]["summary"] == "Not established. The alert says what to check."
    assert "No checkpoint from before then is on record." in story["markdown"]


def test_a_diagnosed_cause_is_told_once_with_the_way_to_its_rollouts(sidecar, run):
    run, rng = f"-{run} it's", np.random.default_rng(0)
    for step in range(3):
        body = upload_body(run, step, sample(rng, temperature=0.7))
        sidecar.step(run, step, {"reward": 0.5})
        headers = {"content-type": "application/json"}
        assert sidecar.request("POST", "/v1/rollouts", body=body, headers=headers).status == 200
    [alert] = sidecar.alerts(run=run)
    story = story_of(sidecar, alert)
    assert (story["cause"]["certainty"], story["cause"]["name"]) == ("diagnosed", "temperature")
    assert story["markdown"].count("The gap fits a temperature of") == 1
    assert story["way_back"] == "No step is known to be good."
    link = parse_qs(urlsplit(story["rollouts"]["link"]).query)
    assert link == {"run": [run], "alert": [str(alert["id"])], "rollouts": ["1"]}
    assert (
        "Cause: temperature"
        in sidecar.command(*shlex.split(story["rollouts"]["command"])[1:]).stdout
    )


def alert_of(rule, step=50, **fields):
    fixed = {"run": "r", "role": "trainer", "attempt": 0, "metric": "k3", "severity": "warning"}
    unused = {"value": None, "baseline": None, "fired_at": 0, "message": ""}
    return Alert(rule=rule, step=step, first_step=step, **fixed, **unused, **fields)


@pytest.mark.parametrize(
    ("alerts", "certainty", "words"),
    [
        ([alert_of("k3"), alert_of("mismatch", cause="shift")], "diagnosed", "rollouts: shift."),
        ([alert_of("k3", cause="weights")], "possible", "Possibly weights."),
        ([alert_of("approxkl"), alert_of("k3", cause="weights")], "unknown", "may be a symptom"),
        ([alert_of("k3", suspects=[{"rank": "3"}])], "located", "rank 3, which says where"),
        ([alert_of("mask_rate", suspects=[{"criterion": "veto"}])], "unknown", "Not established."),
        ([alert_of("k3"), alert_of("reward", step=45)], "unknown", "although reward fired first"),
    ],
)
def test_a_cause_is_only_as_sure_as_its_evidence(alerts, certainty, words):
    found = cause.explain(alerts[0], alerts, changed_before=[])
    assert (found.certainty, words in found.summary) == (certainty, True)


def test_a_crash_is_told_with_its_last_steps_and_its_relaunch(sidecar, run):
    incident.launch(sidecar, run, range(30), config={"batch": 64})
    sidecar.push(run, error="OutOfMemoryError: CUDA out of memory")
    [alert] = eventually(lambda: sidecar.alerts(run=run))
    incident.launch(sidecar, run, range(25, 45), attempt=1, config={"batch": 32})
    eventually(lambda: sidecar.alerts(run=run)[0]["state"] == "resolved")
    story = story_of(sidecar, alert)
    assert outline(story) == [("silent", 29), ("relaunch", 25)]
    assert story["events"][1]["notes"] == ["batch from 64 to 32"]
    assert spans(story) == {"Last steps": (20, 29), "Relaunched": (30, 39)}


NAMES = [
    "*a* __b__ ~~c~~ `d`` <i>e</i> [f](g) ![h](i) &amp; \\",
    "@all #1 www.example.com http://example.com :x: $y$ a|b\n# \x1b[2Jz",
]


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text_in_the_markdown(sidecar, run, name):
    def record(step):
        stats = {name: {"count": 1, "sum": 1, "nonfinite": 5 * (step > 3)}}
        return {
            "step": step,
            "last": True,
            "stats": stats,
            "worst": [{"id": name, "k3": 1, "tokens": 1}],
        }

    run = f"{run} {name}"
    sidecar.push(run, *map(record, range(6)), checkpoints=[{"path": name, "step": 1}])
    [alert] = sidecar.alerts(run=run)
    story = story_of(sidecar, alert)
    markdown, shown = story["markdown"], name.replace("\n", " ").replace("\x1b", " ")
    assert all(line.isprintable() for line in markdown.split("\n"))

    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    lines = [each.children for each in blocks if each.type == "inline"]
    kinds = [token.type for line in lines for token in line]
    own_markup = {"strong_open", "strong_close", "link_open", "link_close"}
    assert set(kinds) == {"text", "code_inline"} | own_markup
    assert (kinds.count("strong_open"), kinds.count("link_open")) == (1, 1)
    assert sum(each.type == "heading_open" for each in blocks) == 5
    texts = ["".join(token.content for token in line) for line in lines]
    assert texts[0].endswith(f"{shown} (trainer)")
    assert shown in texts  # Its cell in the table.
    assert sum(shown in text for text in texts) == 5  # Also its message, checkpoint and sequence.
    prose = "".join(t.content for line in lines[:-1] for t in line if t.type == "text")
    assert not any(each in prose for each in ("@", "#", "www.", "://", ":x:", "$"))
    assert story["metrics"][0]["figures"][1]["text"] == "1, and 5 non-finite"


def test_an_unknown_alert_is_an_error_that_says_where_to_look(sidecar):
    done = sidecar.command("alerts", "show", 10**12)
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert "no such alert. `rlvitals alerts`" in done.stderr
