"""A chart shows the value that was reported, and says what is pooled, missing or rolled back."""

import pytest
from playwright.sync_api import expect

from tests.support.needs import eventually


def push(sidecar, run, stats_by_step, **fields):
    records = [{"step": n, "last": True, "stats": s} for n, s in stats_by_step.items()]
    sidecar.push(run, *records, **fields)


def test_a_zoomed_out_chart_quotes_the_real_step_and_keeps_a_constant_flat(tab, sidecar, run):
    def stats(step):
        logged = 4 + step % 9
        lr = {"sum": sum([1e-6] * logged), "count": logged}
        return {"a": 0.05 if step == 1999 else 0.002, "lr": lr, "bare": 0.7}

    push(sidecar, run, {step: stats(step) for step in range(2000)})
    tab.open(sidecar, run=run, smooth=5)
    card = tab.card("a")
    expect(card.locator(".readout")).to_have_text("0.05smoothed 0.0116 · n 1step 1,999")
    expect(card.locator(".note")).to_have_text("3 steps a point")
    sidecar.push(run, {"step": 2000, "stats": {"a": 0.002}})
    tab.page.reload()
    assert tab.traces("a", "unfinished")
    expect(card.locator(".readout")).to_have_text("0.05smoothed 0.0116 · n 1step 1,999")

    for scale in ("linear", "log"):
        tab.page.get_by_label("Log scale").set_checked(scale == "log")
        for name, value in (("lr", 1e-6), ("bare", 0.7)):
            eventually(lambda: tab.plot(name, "layout.yaxis.type") == scale)  # noqa: B023
            ends = tab.plot(name, "layout.yaxis.range")
            low, high = [10**end for end in ends] if scale == "log" else ends
            assert low < 0.9 * value < 1.1 * value < high < 10 * value


@pytest.mark.parametrize("view", [{}, {"log": 1}], ids=["linear", "log"])
def test_numbers_have_enough_digits_to_differ(tab, sidecar, run, view):
    stats = lambda n: {"ratio": 1 + n / 20000, "big": 123_456_800 + 10 * n, "near": 1.0002}  # noqa: E731
    push(sidecar, run, {step: stats(step) for step in range(5)})
    tab.open(sidecar, run=run, **view)
    for name, latest in (("ratio", "1.0002"), ("near", "1.0002"), ("big", "123,456,840")):
        expect(tab.card(name).locator(".readout b")).to_have_text(latest)
        values = tab.plot(name, "layout.yaxis.tickvals")
        ticks = tab.card(name).locator(".ytick text")
        labels = [float(text.replace(",", "")) for text in ticks.all_text_contents()]
        assert len(set(labels)) == len(labels) > 1
        assert labels == pytest.approx(values, rel=1e-12)
        assert ticks.first.bounding_box()["x"] > tab.card(name).bounding_box()["x"]


def test_missing_partial_unpooled_and_rolled_back_steps_each_say_so(tab, sidecar, run):
    push(sidecar, run, {step: {"a": 1, "trl/b": 2} for step in (0, 1, 2, 3, 10, 11, 12, 13, 14)})
    push(sidecar, run, {step: {"score": 3} for step in (0, 50, 100)}, role="eval")
    page = tab.open(sidecar, run=run)
    assert tab.traces("a") == [[1, 1, 1, 1, None, 1, 1, 1, 1, 1]]
    assert tab.traces("score") == [[3, 3, 3]]
    expect(tab.card("trl/b").locator(".note")).to_have_text("not pooled")
    expect(tab.card("trl/b").locator(".readout")).to_have_text("2step 14")
    for _ in range(6):
        tab.card("a").locator(".frame").press("ArrowLeft")
    expect(tab.card("a").locator(".readout")).to_have_text("–not reportedsteps 4–9")

    push(sidecar, run, {11: {"a": 5}}, attempt=1, world_size=2)
    tab.open(sidecar, run=run, **{"from": 11, "to": 13})
    expect(tab.card("a").locator(".note")).to_have_text("steps 12–13 rolled back")
    expect(tab.card("a").locator(".readout")).to_contain_text("ranks")
    page.get_by_label("from step").fill("12")
    page.keyboard.press("Enter")
    expect(tab.card("a").locator(".message")).to_contain_text("A rollback took away steps 12–13")


def test_compared_runs_are_pooled_alike_and_marked_in_their_own_colours(tab, sidecar, run):
    zigzag = lambda count: {step: {"a": step % 2} for step in range(count)}  # noqa: E731
    push(sidecar, f"{run}-long", zigzag(2400))
    push(sidecar, f"{run}-short", zigzag(40) | {40: {"b": {"sum": "NaN", "count": 1}}})
    tab.open(sidecar, run=[f"{run}-long", f"{run}-short"])
    assert tab.traces("a") == [[0.5] * 600, [0.5] * 10]
    expect(tab.card("a").locator(".readout b")).to_have_text(["1", "1"])
    long, short = tab.plot("a", "data.filter(t => t.name == 'mean').map(t => t.line.color)")
    [mark] = eventually(lambda: tab.plot("a", "(layout.shapes ?? []).map(s => s.line.color)"))
    assert mark[:7] == short[:7] != long[:7]
