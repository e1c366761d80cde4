import numpy as np
from playwright.sync_api import expect

from rlvitals.rollouts import Response
from rlvitals.rollouts.packing import ROUTE
from tests.service.web.test_evidence import HTML, break_rank_2
from tests.support.responses import upload_body


def send(sidecar, run, step, responses, **sender):
    reply = sidecar.request("POST", ROUTE, body=upload_body(run, step, responses, **sender))
    assert reply.status == 200, reply.data


def response(logp=(-1.0,), **fields):
    logp = np.array(logp, np.float32)
    defaults = {"rollout_logp": logp - 0.01, "mask": np.ones(len(logp), bool)}
    return Response(logp=logp, **defaults | fields)


def off_by_one_token():
    rows = -np.random.default_rng(0).exponential(size=(16, 81))
    return [response(row[1:], rollout_logp=row[:-1], index=i) for i, row in enumerate(rows)]


def test_an_alert_leads_to_the_diagnosis_of_its_steps_and_suspect(tab, sidecar, run):
    break_rank_2(sidecar, run)
    send(sidecar, run, 29, [response()], rank=2, world_size=4)
    send(sidecar, run, 30, [response()], rank=0, world_size=4)
    send(sidecar, run, 30, off_by_one_token(), rank=2, world_size=4)
    [alert] = [each for each in sidecar.alerts(run=run) if each["rule"] == "mask_rate"]
    page = tab.open(sidecar, run=run)
    page.locator(f'.alert[data-key="{alert["id"]}"]').get_by_role("link", name="Rollouts").click()

    finding = page.locator(".finding").first
    expect(finding.locator("h2")).to_have_text("shift")
    expect(finding.locator("h3")).to_have_text("Diagnosis · 16 random responses · step 30 · rank 2")
    reply = sidecar.get("/v1/diagnosis", run=run, slice="rank=2", **{"from": 30})
    drawn = finding.locator(".js-plotly-plot").evaluate("plot => plot.data.map(trace => trace.y)")
    assert drawn == [series["y"] for series in reply["findings"][0]["plot"]["series"]]

    expect(page.locator(".help")).to_contain_text("RLVITALS_TEXT=1")
    expect(page.locator(".tokens").first.locator("span")).to_have_count(80)
    page.get_by_label("Slice").select_option(label="All slices")
    expect(page.locator(".listing h2")).to_have_text("16 of 17 responses")
    page.get_by_role("button", name="Show more").click()
    expect(page.locator(".response")).to_have_count(17)


def test_filters_and_a_group_are_held_in_the_address(tab, sidecar, run):
    sidecar.step(run, 0, {"a": 1})
    page = tab.open(sidecar, run=run)
    page.get_by_role("link", name="Rollouts").click()
    expect(page.locator(".help")).to_contain_text("rv.Rollouts(")

    def answer(text, task, group, reason, reward):
        fields = {"labels": {"task": task}, "group": group, "rewards": {"reward": reward}}
        return response(pieces=[text], reasons=(reason,), **fields)

    texts = page.locator(".tokens")
    send(sidecar, run, 0, [answer("old", "math", 0, "random", 0)])
    expect(texts).to_have_text(["old"])
    answers = [("wrong", "math", 0, "random", 0), ("right", "math", 0, "group", 1)]
    send(sidecar, run, 5, [answer(*each) for each in [*answers, ("def", "code", 1, "random", 0)]])
    expect(page.get_by_label("Latest step")).to_be_enabled()
    expect(texts).to_have_text(["old"])  # A new step does not replace what is being read.

    page.get_by_label("Latest step").click()
    page.get_by_label("Slice").select_option(label="task math")
    page.get_by_label("Reason").select_option("random")
    page.reload()
    expect(texts).to_have_text(["wrong"])
    page.get_by_role("link", name="Compare its group").click()
    page.reload()
    expect(texts).to_have_text(["right", "wrong"])
    assert len({box.bounding_box()["y"] for box in texts.all()}) == 1
    page.go_back()
    expect(texts).to_have_text(["wrong"])

    tab.open(sidecar, run=run, rollouts=1, group="5.0.1")
    page.get_by_role("link", name="Show the groups that were kept whole").click()
    expect(texts).to_have_text(["right"])

    tab.open(sidecar, run=run, rollouts=1, to=4, **{"from": 3})
    page.get_by_role("link", name="Show the nearest, step 5").click()
    expect(texts).to_have_count(3)


def test_tokens_are_coloured_marked_and_plain_text(tab, sidecar, run):
    pieces = [HTML, "\u202eevil", "\x1b[2J", " tool", " nan"]
    marked = response(
        [-2.0, -0.5, -1.0, -9.0, np.nan],
        rollout_logp=np.array([-0.5, -0.7, -1.0, 0.0, -1.0]),
        mask=np.array([True, True, True, False, True]),
        kept=np.array([False, True, True, False, True]),
        pieces=pieces,
        prompt=HTML + "\u2066",
        labels={HTML: HTML},
        id=HTML,
    )
    send(sidecar, run, 0, [marked])
    page = tab.open(sidecar, run=run, rollouts=1)
    tokens = page.locator(".tokens span")
    expect(tokens).to_have_text([HTML, "⟨U+202E⟩evil", "⟨U+001B⟩[2J", "tool", "nan"])
    expect(tokens).to_have_class(
        ["lower level-4 rejected", "higher level-2", "", "environment", "nonfinite"]
    )
    expect(page.locator(".prompt p")).to_have_text(HTML + "⟨U+2066⟩")
    tokens.first.hover()
    expect(page.locator(".tooltip td:nth-child(2)")).to_have_text(["-2", "-0.5", "-1.5"])
    assert page.locator('[src="nowhere"], [href="nowhere"], b:text-is("x")').count() == 0


def test_a_long_response_colours_only_what_is_near_and_goes_to_its_widest_gap(tab, sidecar, run):
    long = response([-1.0] * 32_000, pieces=[f" {index}" for index in range(32_000)])
    long.rollout_logp[25_000] = -4.0
    send(sidecar, run, 0, [long])
    page = tab.open(sidecar, run=run, rollouts=1)
    page.locator(".tokens").press("w")
    expect(page.locator(".tokens .higher")).to_have_text("25000")
    expect(page.locator(".tokens .higher")).to_be_in_viewport()
    expect(page.locator(".tooltip")).to_contain_text("token 25,001 of 32,000")
    assert page.locator(".tokens span").count() < 8000
