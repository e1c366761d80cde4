"""A live update must not take away what the user is pressing, has focused or has selected."""

import pytest
from playwright.sync_api import expect

from tests.support.needs import eventually

NAN = {"sum": "NaN", "count": 1}


def press(page, target):
    target.hover()
    page.mouse.down()


def test_a_click_outlasts_a_redraw_of_its_link(tab, sidecar, run):
    sidecar.step(run, 0, {"a": 1})
    page = tab.open(sidecar, search=run)
    press(page, page.get_by_role("link", name=run))
    sidecar.push(run, {"step": 1, "last": True, "stats": {"a": 1}}, closed=True)
    expect(page.locator(".about small")).to_contain_text("finished")
    page.mouse.up()
    assert tab.address == {"run": [run]}


@pytest.mark.parametrize("slips", [False, True], ids=["still", "slid off"])
def test_a_click_goes_to_its_own_alert_when_another_takes_its_place(tab, sidecar, run, slips):
    sidecar.step(run, 0, {"a": NAN}, role="eval")
    page = tab.open(sidecar, run=run)
    sidecar.step(run, 0, {"b": NAN})
    _, second = sidecar.alerts(run=run)
    expect(page.locator(".alert")).to_have_count(2)
    sidecar.step(run, 0, {"c": NAN}, role="driver")
    expect(page.locator(".alert")).to_have_count(3)

    press(page, page.get_by_role("button", name="Acknowledge").nth(1))
    sidecar.step(run, 0, {"a": 1}, role="eval", attempt=1)  # The first goes, and the rest move up.
    expect(page.get_by_text("1 more alert")).to_be_visible()
    if slips:
        page.mouse.move(5, 5)
    page.mouse.up()
    page.get_by_role("button", name="Mute 24 h").first.click()
    expect(page.locator(".alert").first).to_contain_text("muted until")
    expected = [] if slips else [second["id"]]
    eventually(lambda: [a["id"] for a in sidecar.alerts(run=run) if a["acknowledged"]] == expected)


def test_focus_stays_on_a_run_that_changes_place(tab, sidecar, run):
    for name in ("old", "new"):
        sidecar.step(f"{run}-{name}", 0, {"a": 1})
    page = tab.open(sidecar, search=run)
    box = page.get_by_label(f"Compare {run}-old")
    box.focus()
    sidecar.push(f"{run}-new", closed=True)
    expect(page.locator("a.name")).to_have_text([f"{run}-old", f"{run}-new"])
    expect(box).to_be_focused()


def test_focus_passes_to_the_next_button_when_its_own_goes(tab, sidecar, run):
    sidecar.step(run, 0, {"a": NAN})
    page = tab.open(sidecar, run=run)
    page.get_by_role("button", name="Acknowledge").press("Enter")
    expect(page.get_by_role("button", name="Mute 24 h")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Unmute")).to_be_focused()


def test_a_selection_follows_its_row(tab, sidecar, run):
    def report(step, name):
        worst = [{"id": name, "k3": step + 1, "tokens": 9}]
        sidecar.push(run, {"step": step, "last": True, "stats": {"k3": 0.001}, "worst": worst})

    report(0, "bad")
    page = tab.open(sidecar, run=run, metric="k3")
    samples = tab.card("Worst sequences").locator("td:first-child")
    samples.select_text()
    report(1, "worse")
    expect(samples).to_have_text(["worse", "bad"])
    assert page.evaluate("getSelection().toString()").strip() == "bad"
