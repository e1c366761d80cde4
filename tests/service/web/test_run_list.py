"""The list of runs."""

import pytest
from playwright.sync_api import expect

from tests.support.needs import eventually
from tests.support.sidecar import Sidecar

NAN = {"sum": 0, "count": 0, "nonfinite": 4}
STEM = "qwen2.5-7b-instruct-grpo-math-long-context-sweep-seed"
MARKUP = "<img src=x>"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Sixty runs. The oldest died, one has a warning, and in one only the reward goes on."""
    sidecar = Sidecar(tmp_path_factory.mktemp("fleet"), "--step-timeout", 3600).start()
    for seed in range(60):
        name, stats = f"{STEM}{seed}", {"reward": seed / 100, "k3": 0.002}
        config = {"seed": seed, "note": MARKUP}
        tags = [MARKUP] if seed > 57 else []
        sidecar.step(name, 19, stats, started=1, config=config, tags=tags)
    sidecar.push(f"{STEM}0", started=1, error="OOM")
    sidecar.step(f"{STEM}30", 20, {"k3": NAN}, started=1)
    sidecar.step(f"{STEM}59", 499, {"reward": 0.05}, started=1)
    sidecar.alerts()
    yield sidecar
    sidecar.stop()


def seeds(*numbers):
    return [f"{STEM}{number}" for number in numbers]


def test_trouble_comes_first_and_the_list_sorts_filters_and_gains_columns(tab, fleet):
    page = tab.open(fleet)
    names = page.locator("a.name")
    expect(names).to_have_text(seeds(0, 30, *range(59, 30, -1), *range(29, 10, -1)))
    expect(page).to_have_title("(2) rlvitals")
    assert names.first.evaluate("name => name.scrollWidth <= name.parentNode.clientWidth")
    stopped = page.locator("li.run").nth(2)
    expect(stopped.locator(".trend")).to_have_text(["0.05", "0.002 old: step 19"])

    page.get_by_role("button", name="reward").click()
    expect(names.first).to_have_text(seeds(58))
    page.get_by_role("button", name="Next").click()
    expect(names).to_have_count(10)
    page.get_by_role("button", name=MARKUP).wait_for()
    page.get_by_role("button", name=MARKUP).click()
    expect(names).to_have_text(seeds(58, 59))
    page.get_by_role("button", name="Columns").click()
    page.get_by_label("note", exact=True).check()
    page.get_by_role("checkbox", name="k3", exact=True).uncheck()
    page.reload()
    expect(page.locator(".setting")).to_have_text([MARKUP] * 2)
    assert tab.address == {
        "sort": ["-reward"],
        "tag": [MARKUP],
        "column": ["reward", "config.note"],
    }

    search = page.get_by_label("Search runs")
    search.fill("rewrd>0")
    expect(page.locator(".run-notes")).to_have_text("No run has 'rewrd'. Try 'reward'.")
    page.get_by_role("button", name="Show all").click()
    search.press_sequentially("qwen seed42 ")
    expect(names).to_have_text(seeds(42))
    search.fill("")
    page.get_by_role("button", name="1 warning").click()
    expect(names).to_have_text(seeds(30))


def test_on_a_phone_the_position_and_the_ticks_outlast_a_visit_to_a_run(browser, fleet):
    size = {"width": 390, "height": 800}
    with browser.new_context(viewport=size, has_touch=True, is_mobile=True) as context:
        page = context.new_page()
        page.goto(f"{fleet.url}/?sort=run")
        boxes = [page.get_by_label(f"Compare {name}", exact=True) for name in seeds(19, 20)]
        for box in boxes:
            box.tap()
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        for go_back in (page.go_back, page.locator(".brand").tap):
            link = page.get_by_role("link", name=seeds(20)[0], exact=True)
            link.evaluate("link => link.scrollIntoView({block: 'center'})")
            position = page.evaluate("scrollY")
            link.tap()
            expect(page.locator(".verdict")).to_be_visible()
            go_back()
            expect(boxes[1]).to_be_checked()
            eventually(lambda at=position: page.evaluate("scrollY") == at > 1000)
        page.get_by_role("button", name="Compare", exact=True).tap()
        assert page.evaluate("location.search") == f"?run={STEM}19&run={STEM}20"
