from playwright.sync_api import expect

from tests.support.browser import Tab

HTML = '<b>x</b><img src="nowhere">'


def train(sidecar, run, reward, falls_at=None, **fields):
    records = [
        {"step": n, "last": True, "stats": {"reward": reward * (n < (falls_at or 99))}}
        for n in range(40)
    ]
    sidecar.push(run, *records, **fields)


def test_ten_runs_fit_on_a_screen_and_stay_across_links(tab, sidecar, run):
    names = [f"{run}-{n}" for n in range(10)]
    for n, name in enumerate(names[:9]):
        train(sidecar, name, 0.5 + n / 100, config={"lr": 1e-6, "output_dir": name})
    train(sidecar, names[9], 0.5, 25, config={"lr": HTML, "output_dir": "x"}, started=1)
    sidecar.push(names[9], started=1, error="KeyError: 3")
    tab.expected.append("status of 404")
    view = {"run": ["deleted", *names], "from": ["3"], "smooth": ["5"], "log": ["1"]}
    page = tab.open(sidecar, **view)
    panel = page.get_by_label("Comparison")
    expect(panel.locator(".verdict")).to_contain_text(f"Critical10 runs{names[9]}: It raised")
    expect(panel).to_contain_text("There is no run named deleted.")
    expect(panel).to_contain_text(f"{names[8]} is best so far by reward: 0.58")
    expect(panel).to_contain_text(f"{names[9]} parts from {names[0]} near step 25, in reward")
    expect(panel.locator("tbody tr").last).to_contain_text(HTML)
    assert panel.bounding_box()["height"] < 500
    assert len(set(tab.traces("reward", axis="line.color"))) == 10

    tab.card("reward").get_by_role("link").click()
    page.get_by_label("Run shown").select_option(names[9])
    page.get_by_role("link", name="Config", exact=True).click()
    expect(page.get_by_role("heading", name=f"Config of {names[9]}")).to_be_visible()
    differing = page.locator("[data-key=differences] tbody tr").filter(visible=True)
    expect(differing).to_have_text(["lr" + 9 * "1e-06" + HTML])
    page.get_by_label("Search settings").fill("output ")
    expect(differing).to_have_text(["output_dir" + "".join(names[:9]) + "x"])
    page.get_by_role("link", name="Metrics", exact=True).click()
    assert tab.address == view | {"of": [names[9]]}
    assert page.locator('[src="nowhere"]').count() == 0


def test_a_run_is_added_by_touch_or_keys_and_a_relaunch_shows_its_change(browser, sidecar, run):
    a, b, c = (f"{run}-{name}" for name in "abc")
    for name in (a, b, c):
        train(sidecar, name, 0.5, config={"lr": 1e-4, "beta": 0.1}, attempt=1)
    sidecar.step(a, 30, {"reward": 0.5}, config={"lr": 1e-6, "beta": 0.1}, attempt=2)
    with browser.new_context(viewport={"width": 390, "height": 800}, has_touch=True) as context:
        tab = Tab(context.new_page())
        page = tab.open(sidecar, run=a, config=1)
        relaunch = page.locator("section.config", has_text="Relaunch from step 30")
        expect(relaunch.locator("td")).to_have_text(["lr", "0.0001", "1e-06"])
        button, offered = page.get_by_role("button", name="Compare with"), page.locator("dialog a")
        button.tap()
        offered.filter(has_text=b).tap()
        expect(page.locator(".comparison tbody tr")).to_have_count(2)

        button.press("Enter")
        page.keyboard.type(run)
        expect(offered.locator("span").first).to_have_text(c)
        expect(offered).to_have_count(1)
        page.keyboard.press("ArrowDown")
        assert tab.address["run"] == [a, b]
        page.keyboard.press("Enter")
        expect(page.locator(".comparison tbody tr")).to_have_count(3)
        assert (page.evaluate("document.documentElement.scrollWidth"), tab.errors) == (390, [])
