"""An alert's evidence is its own: its step, its launch, its criterion and its direction."""

import csv
import io
import math

import pytest
from playwright.sync_api import expect

from tests.support.needs import eventually

LONG_ID = "data/train  two spaces/" + 40 * "long/" + "#17 "


def share(rejected, count=1000):
    return {"sum": rejected, "count": count}


def record(step, is_bad, launch):
    """The slice `long` loses 90% of its tokens to token_ratio, whose band is 0.8 to 2."""
    rejected = 450 if is_bad else 0
    slices = {"long": share(rejected, 500), "short": share(20, 500)}
    # Bin -64 starts at 2^-8, bin -59 at 13/2048, and bin 0 at 1.
    ratios = {"bins": [-64, 0], "tokens": [1000 - rejected, rejected], "sequences": [1, 1]}
    k3s = {"bins": [-64, -59, -16], "tokens": [880, 100, 20], "sequences": [7, 2, 1]}
    return {
        "step": step,
        "last": True,
        "stats": {
            "rejection_fraction": share(rejected + 20) | {"by": {"task": slices}},
            "rejection_fraction/seq_mean_k3": share(20),
            "rejection_fraction/token_ratio": share(rejected),
            "approxkl": 0.001 + step / 1e6,
            "reward": {"sum": 5, "count": 10, "by": {"env": {"math": share(5, 10)}}},
        },
        "histograms": {
            "seq_mean_k3": k3s | {"upper": 0.1},
            "token_ratio": ratios | {"lower": 0.8, "upper": 2},
        },
        "worst": [{"id": launch + LONG_ID, "k3": 0.5, "tokens": 9, "rejected": 9}],
    }


def fault_and_rollback(sidecar, run):
    """A fault at steps 50 to 59. Long after it, the same process goes back to step 45."""
    sidecar.push(run, *(record(s, 50 <= s < 60, "old") for s in range(150)), started=1000.0)
    [alert] = sidecar.alerts(run=run)
    sidecar.push(run, *(record(s, False, "new") for s in range(45, 70)), started=1000.0)
    assert sidecar.alerts(run=run)[0]["window"]["earlier"]
    return alert


def test_an_old_alert_shows_its_own_step_and_launch_in_every_card(tab, sidecar, run):
    alert = fault_and_rollback(sidecar, run)
    tab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page = tab.open(sidecar, run=run, alert=alert["id"])

    first = page.locator(".evidence > .card").first
    expect(first.locator("h3")).to_have_text("By task")
    expect(first).to_be_in_viewport()
    expect(first.locator(".entry.suspect b")).to_have_text("90%")
    expect(first.locator(".where")).to_have_text(f"step {alert['step']}")
    # Steps 10 to 119 are drawn, with the recovery, beside what the relaunch did instead.
    own, relaunch = tab.traces("Mask rate")
    assert own[:90] == 40 * [0.02] + 10 * [0.47] + 40 * [0.02]
    assert relaunch == 25 * [0.02]
    expect(tab.card("Mask rate").locator(".entry b")).to_have_text(["47%", "2%"])

    tab.card("What if")
    expect(page.get_by_label("Criterion", exact=True)).to_have_value("token_ratio")
    expect(page.locator(".in-force")).to_contain_text("0.8 to 2, which rejected 45% of tokens")
    expect(tab.card("What if").locator("output b")).to_have_text(["2", "45%", "50%"])

    worst = tab.card("Worst sequences")
    worst.get_by_role("button", name="Copy").first.click()
    expect(worst.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "old" + LONG_ID

    tab.card("By criterion")
    tab.card("approxkl")
    tab.card("Worst sequences")  # The last card is an empty one, which hides once it is near.
    titles = ["By task", "Mask rate", "approxkl", "By criterion", "What if", "Worst sequences"]
    expect(page.locator(".evidence h3:visible")).to_have_text(titles)
    expect(page.locator(".card .badge:text-is('earlier launch'):visible")).to_have_count(6)

    link = page.get_by_role("link", name="CSV").get_attribute("href")
    rows = csv.DictReader(io.StringIO(sidecar.request("GET", f"/{link}").data.decode()))
    assert [float(row["mean"]) for row in rows if row["metric"] == "rejection_fraction"] == own

    page.set_viewport_size({"width": 390, "height": 800})
    tab.card("Worst sequences")
    expect(worst.locator("tbody tr").first.locator("td").last).to_be_in_viewport(ratio=1)
    assert worst.locator(".scroll").evaluate("box => box.scrollWidth <= box.clientWidth")


def test_what_if_answers_the_threshold_or_rate_that_was_asked(tab, sidecar, run):
    sidecar.push(run, record(0, False, "old"))
    view = {"run": run, "metric": "rejection_fraction", "threshold": 0.00665}
    page = tab.open(sidecar, **view)
    card = tab.card("What if")
    answer, problem = card.locator("output b"), card.get_by_role("alert")
    # 100 tokens lie from 13/2048 to 14/2048, and 20 above that.
    estimate = (20 + 100 * (14 - 0.00665 * 2048)) / 1000
    expect(answer).to_have_text(["0.00665", f"≈{100 * estimate:.3g}%", "≈17.6%"])
    expect(card.locator("output")).to_contain_text("(2% to 12%)")
    expect(page.get_by_label("Threshold to try")).to_have_value("0.00665")

    def type_into(label, text):
        page.get_by_label(label).fill(text)
        page.get_by_label(label).press("Enter")

    type_into("Rate to reject", "7")
    expect(answer.first).to_have_text(f"≈{13.5 / 2048:.6g}")
    assert (tab.address["rate"], "threshold" in tab.address) == (["0.07"], False)
    type_into("Threshold to try", "lots")
    expect(problem).to_have_text("“lots” is not a number.")

    page.get_by_label("Criterion", exact=True).select_option("token_ratio")
    expect(card.locator("output")).to_contain_text("keeps 0.5 to 2")
    plot = card.locator(".js-plotly-plot")
    in_force = "({layout}) => layout.shapes.filter(s => s.name == 'in force').map(s => s.x0)"
    ends = [math.log10(math.log(2)), math.log10(-math.log(0.8))]
    eventually(lambda: plot.evaluate(in_force) == pytest.approx(ends))
    assert {"1.01", "1.1", "2"} <= set(plot.evaluate("({layout}) => layout.xaxis.ticktext"))
    tab.expected.append("422")
    type_into("Threshold to try", "0.8")
    expect(problem).to_contain_text("Give its upper bound, from 1 up.")


def push_rewards(sidecar, run, ranks, reward_of):
    for rank in range(ranks):
        stats = [{"reward": {"sum": reward_of(rank, step), "count": 100}} for step in range(8)]
        records = [{"step": step, "last": True, "stats": each} for step, each in enumerate(stats)]
        sidecar.push(run, *records, rank=rank, world_size=ranks)


def test_the_heatmap_shows_low_rewards_and_nans_among_128_ranks(tab, sidecar, run):
    def reward_of(rank, step):
        return "NaN" if (rank, step) == (77, 7) else 10 if rank == 5 else 80

    push_rewards(sidecar, run, 128, reward_of)
    [alert] = [each for each in sidecar.alerts(run=run) if each["rule"] == "nonfinite"]
    page = tab.open(sidecar, run=run, alert=alert["id"])
    crosses = "data.filter(t => t.name == 'crosses').map(t => [t.x, t.y])"
    assert tab.plot("By rank", crosses) == [[[7], ["rank 77"]]]
    expect(tab.card("By rank").locator(".where")).to_contain_text("rank 77")
    # The suspect's marks lie beside its row, and its name is on the axis.
    marks = "layout.shapes.filter(s => s.name == 'suspect').map(s => [s.xanchor, s.x0 > 0, s.y0])"
    assert tab.plot("By rank", marks) == [[0, False, 76.5], [1, True, 76.5]]
    assert "rank 77" in tab.plot("By rank", "layout.yaxis.tickvals")

    tab.open(sidecar, run=run, metric="reward", to=6)
    hot = page.evaluate("getComputedStyle(document.body).getPropertyValue('--heat-2').trim()")
    assert tab.plot("By rank", "[data[0].zmin, data[0].colorscale[0][1]]") == [0.1, hot + "ff"]
    expect(tab.card("By rank").locator(".where")).to_contain_text("lowest: rank 5, 0.1")


def test_the_heatmap_says_why_compacted_steps_have_no_ranks(tab, sidecar, run):
    records = [{"step": s, "last": True, "merged": s < 5, "stats": {"k3": 0.001}} for s in range(8)]
    sidecar.push(run, *records)
    page = tab.open(sidecar, run=run, metric="k3")
    expect(tab.card("By rank").locator(".note")).to_have_text("steps 0–4 merged")
    assert tab.plot("By rank", "data[0].y") == ["rank 0"]
    page.get_by_label("to step").fill("4")
    page.get_by_label("to step").press("Enter")
    expect(tab.card("By rank").locator(".message")).to_contain_text("keep_rank_steps")
