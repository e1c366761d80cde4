"""Moving around the charts: by touch, by keys, with the boxes for steps, and by search."""

from playwright.sync_api import expect

from tests.support.browser import Tab


def push(sidecar, run, steps, stats):
    sidecar.push(run, *({"step": n, "last": True, "stats": stats(n)} for n in steps))


def test_a_finger_zooms_and_reads_a_step_and_long_names_stay_whole(browser, sidecar, run):
    names = [f"rewards/a_rather_long_name_of_a_reward_function_number_{n}" for n in (1, 2)]
    push(sidecar, run, range(100), lambda n: {"a": 10 * n} | dict.fromkeys(names, 1))
    phone = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
    with browser.new_context(**phone) as context:
        tab = Tab(context.new_page())
        page = tab.open(sidecar, run=run)
        tab.traces("a")

        def at(share):
            box = tab.card("a").locator(".nsewdrag").bounding_box()
            return {"x": box["x"] + box["width"] * share, "y": box["y"] + 40}

        screen = context.new_cdp_session(page)
        drag = [("touchStart", [at(0.205)]), *(("touchMove", [at(x)]) for x in (0.3, 0.4, 0.595))]
        for kind, points in [*drag, ("touchEnd", [])]:
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        tab.wait_for_lines("a", list(range(200, 600, 10)))
        for step in (30, 45, 45):
            page.touchscreen.tap(**at((step - 19.5) / 40))
            expect(tab.card("a").locator(".readout b")).to_have_text(str(10 * step))
        assert (tab.address["from"], tab.address["to"]) == (["20"], ["59"])
        tab.card("a").get_by_role("button", name="All steps").tap()
        tab.wait_for_lines("a", list(range(0, 1000, 10)))
        for name in names:
            assert tab.card(name).locator("h3").evaluate("h => h.scrollWidth <= h.clientWidth")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert tab.errors == []


def test_keys_move_by_one_step_and_stop_at_the_data(tab, sidecar, run):
    push(sidecar, run, range(100, 600), lambda n: {"a": n})
    page = tab.open(sidecar, run=run)
    tab.traces("a")
    tab.card("a").locator(".frame").focus()
    for key in ("ArrowLeft", "ArrowLeft", "-", "Shift+ArrowRight"):
        page.keyboard.press(key)
    expect(tab.card("a").locator(".readout b")).to_have_text("598")
    assert tab.address == {"run": [run]}
    tab.open(sidecar, run=run, **{"from": 250, "to": 550})
    tab.traces("a")
    tab.card("a").locator(".frame").press("-")
    tab.wait_for_lines("a", list(range(100, 600)))
    assert (tab.address["from"], tab.address["to"]) == (["100"], ["599"])


def test_typing_keeps_the_page_in_place_and_explains_a_wrong_range(tab, sidecar, run):
    push(sidecar, run, range(30), lambda n: {f"m/{index:02}": n for index in range(40)})
    page = tab.open(sidecar, run=run)
    tab.traces("m/25")
    scrolled, problem = page.evaluate("scrollY"), page.locator(".steps [role=alert]")

    def enter(name, text):
        box = page.get_by_label(f"{name} step").bounding_box()
        page.mouse.click(box["x"] + 20, box["y"] + 10)
        page.keyboard.press("Control+a")
        page.keyboard.type(f"{text}\n")

    for text in ("1e2", "-5"):
        enter("from", text)
        expect(problem).to_contain_text("whole number")
    enter("from", "20")
    enter("to", "10")
    expect(problem).to_contain_text("must not be after")
    assert tab.address == {"run": [run], "from": ["20"]}
    enter("to", "22")
    expect(problem).to_be_hidden()
    assert page.evaluate("scrollY") == scrolled > 500
    tab.wait_for_lines("m/25", [20, 21, 22])

    page.locator("summary", has_text="m/").click()
    page.get_by_label("Search metrics").fill("M 07 ")
    expect(page.get_by_role("heading", name="m/07")).to_be_visible()
    page.get_by_label("Search metrics").fill("<b>none ")
    expect(page.get_by_text("No metric matches “<b>none”.")).to_be_visible()
    tab.open(sidecar, run=run, **{"from": 20, "to": 10})
    expect(tab.card("m/00").locator(".message")).to_contain_text("after its end at step 10")
