import csv
import time

import pytest
from playwright.sync_api import expect

from tests.support.needs import eventually


def push(sidecar, run, stats, first=0, **fields):
    records = [{"step": n, "last": True, "stats": s} for n, s in enumerate(stats, first)]
    sidecar.push(run, *records, **fields)


def test_a_drag_zooms_every_chart_and_a_pushed_step_keeps_the_zoom(tab, sidecar, run):
    push(sidecar, run, [{"a": step, "b": 1} for step in range(20)])
    page = tab.open(sidecar, run=run)
    tab.wait_for_lines("a", list(range(20)))
    sidecar.step(run, 20, {"a": 20, "b": 1})
    tab.wait_for_lines("a", list(range(21)))

    box = tab.card("a").locator(".nsewdrag").bounding_box()
    at = lambda step: (box["x"] + box["width"] * (step + 0.5) / 21, box["y"] + 40)  # noqa: E731
    page.mouse.move(*at(5))
    expect(tab.card("b").locator(".readout")).to_contain_text("step 5")
    page.mouse.down()
    page.mouse.move(*at(8), steps=3)
    page.mouse.up()
    tab.wait_for_lines("b", [1] * 4)
    assert (tab.address["from"], tab.address["to"]) == (["5"], ["8"])

    sidecar.step(run, 21, {"a": 21})
    sidecar.step(run, 6, {"a": 8})  # A late record, which pools with the 6 that is there.
    expect(page.locator(".verdict dl")).to_contain_text("Step21")
    tab.wait_for_lines("a", [5, 7, 7, 8])
    assert tab.plot("a", "layout.xaxis.range") == [4.5, 8.5]
    page.clock.set_fixed_time(time.time() + 1)  # However late, the second click makes a pair.
    page.mouse.dblclick(*at(10))
    eventually(lambda: len(tab.traces("b")[0]) == 21)


def test_smoothing_weighs_by_count_and_leaves_undefined_and_derived_values(tab, sidecar, run):
    parts = [{"mean": 1, "count": 9}, {"mean": 11, "count": 1}]
    weights = [{"mean": 1, "count": 4, "m2": m2} for m2 in (0, 4, 12)]
    weights.append({"mean": 0, "count": 4, "m2": 0})
    parts += [{"sum": "NaN", "count": 3}, {"mean": 5, "count": 10}]
    push(sidecar, run, [{"a": a, "is_weight": w} for a, w in zip(parts, weights, strict=True)])
    tab.open(sidecar, run=run, smooth=5, **{"from": 1})
    # (9 + 11) / 10, though step 0 is out of view, then (20 + 50) / 20.
    assert tab.traces("a") == [[2, None, 3.5]]
    assert tab.traces("a", "nonfinite", "x") == [[2]]
    # 1 / (1 + variance), and 0 / 0 when every weight is zero.
    assert tab.traces("effective_sample_size") == [[0.5, 0.25, None]]
    expect(tab.card("effective_sample_size").locator(".readout b")).to_have_text("–")


def test_zooming_out_keeps_a_spike_and_only_charts_in_view_load(tab, sidecar, run):
    push(sidecar, run, [{"a": 50 if step == 777 else 1} for step in range(2000)])
    sidecar.step(run, 2000, {f"z{index:03}": 1 for index in range(300)})
    tab.open(sidecar, run=run)
    [line], [band] = tab.traces("a"), tab.traces("a", "extremes")
    assert (max(line) < 50, max(filter(None, band))) == (True, 50)
    assert not [url for url in tab.requests if "metric=z299" in url]
    assert tab.traces("z299") == [[1]]


def test_a_small_constant_is_not_drawn_at_zero(tab, sidecar, run):
    push(sidecar, run, [{"lr": 1e-6}] * 3)
    tab.open(sidecar, run=run)
    low, high = tab.plot("lr", "layout.yaxis.range")
    assert low == 0 < 1e-6 <= high < 2e-6


def test_rollbacks_unfinished_steps_and_every_role_are_shown(tab, sidecar, run):
    push(sidecar, run, [{"a": 1}] * 5)
    push(sidecar, run, [{"a": 2}], first=3, attempt=1, world_size=2)
    push(sidecar, run, [{"reward": 0.5}], role="driver")
    push(sidecar, run, [{"accuracy": 0.7}], role="eval")
    page = tab.open(sidecar, run=run)
    assert tab.traces("a") == [[1, 1, 1, 2]]
    assert tab.traces("a", "unfinished", "x") == [[3]]
    assert tab.plot("a", "layout.shapes.map(shape => shape.name)") == ["resumed 3"]
    assert (tab.traces("reward"), tab.traces("accuracy")) == ([[0.5]], [[0.7]])
    expect(page.locator("h2")).to_have_text(["Vitals", "Other", "Role eval"])


def test_the_address_holds_the_view_and_the_download_follows_it(tab, sidecar, run):
    stat = {"mean": 4, "count": 10, "m2": 10, "mean_sum": 6, "batches": 2}
    push(sidecar, run, [{"alpha": stat, "beta": 1}] * 6)
    page = tab.open(sidecar, run=run)
    for label in ("Log scale", "Spread", "Mean of means"):
        page.get_by_label(label).check()
    page.get_by_label("Search metrics").fill("alp")
    page.get_by_label("to step").fill("1")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Dark theme").click()
    page.reload()
    expect(page.locator("h3")).to_have_text(["alpha"])
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    assert tab.plot("alpha", "layout.yaxis.type") == "log"
    assert tab.traces("alpha", "naive") == [[3, 3]]
    assert tab.traces("alpha", "spread") == [[5, 5, 3, 3, None]]

    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    with download.value.path().open(encoding="utf-8-sig") as file:
        assert {row["step"] for row in csv.DictReader(file)} == {"0", "1"}
    page.go_back()
    tab.wait_for_lines("alpha", [4] * 6)


def test_runs_chosen_on_the_front_page_are_compared(tab, sidecar, run):
    for name, level in ((f"{run}-a", 0.001), (f"{run}-b", 0.002)):
        push(sidecar, name, [{"k3": level}] * 2)
    page = tab.open(sidecar, search=run)
    expect(page.locator(".trend b")).to_have_text(["0.002", "0.001"])
    for box in page.get_by_role("checkbox").all():
        box.check()
    page.get_by_role("button", name="Compare").click()
    tab.wait_for_lines("k3", [0.002] * 2, [0.001] * 2)
    page.get_by_label(f"Remove {run}-b").click()
    tab.wait_for_lines("k3", [0.001] * 2)
    page.get_by_role("button", name="Compare with").click()
    page.get_by_role("dialog").get_by_text(f"{run}-b").click()
    tab.wait_for_lines("k3", [0.001] * 2, [0.002] * 2)


def test_the_keyboard_finds_reads_and_zooms_a_chart(tab, sidecar, run):
    push(sidecar, run, [{"alpha": 10 * step, "beta": 1} for step in range(9)])
    page = tab.open(sidecar, run=run)
    tab.traces("alpha")
    page.keyboard.type("/alpha")
    expect(page.locator("h3")).to_have_text(["alpha"])
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.locator(".frame:focus").count():
            break
    for _ in range(5):  # The first puts the cursor on the last step.
        page.keyboard.press("ArrowLeft")
    expect(tab.card("alpha").locator(".readout b")).to_have_text("40")
    for key, steps in (("+", range(2, 7)), ("Shift+ArrowRight", range(3, 8)), ("0", range(9))):
        page.keyboard.press(key)
        tab.wait_for_lines("alpha", [10 * step for step in steps])


@pytest.mark.parametrize("view", [{}, {"metric": "k3"}], ids=["metrics", "evidence"])
def test_a_phone_needs_no_sideways_scrolling(tab, sidecar, run, view):
    push(sidecar, run + "x" * 100, [{"k3": 0.001, "y" * 200: 1}] * 3)
    tab.page.set_viewport_size({"width": 360, "height": 740})
    page = tab.open(sidecar, run=run + "x" * 100, **view)
    tab.traces("k3")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
