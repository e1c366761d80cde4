"""The page says when it is out of date, keeps what it had, and catches up."""

import signal

import pytest
from playwright.sync_api import expect

from tests.support.needs import eventually
from tests.support.proxy import Proxy


@pytest.fixture
def proxy(sidecar):
    with Proxy(sidecar) as serving:
        yield serving


def hurry_until(page, condition):
    """Run the page's clock, so that no real timeout is waited for."""
    eventually(lambda: page.clock.run_for(500) or condition())


def hurry_until_connection_is(page, word):
    hurry_until(page, lambda: page.locator("#connection").inner_text() == word)


def test_a_stopped_sidecar_shows_in_view_over_the_last_good_charts(new_sidecar, tab):
    sidecar = new_sidecar().start()
    names = [f"m{index:02}" for index in range(12)]
    for step in range(3):
        sidecar.step("r", step, dict.fromkeys(names, step))
    tab.page.set_viewport_size({"width": 390, "height": 700})
    tab.page.clock.install()
    page = tab.open(sidecar, run="r")
    tab.wait_for_lines("m11", [0, 1, 2])
    expect(page.locator("#connection")).to_have_text("Live")
    expect(page.locator(".verdict")).not_to_be_in_viewport()

    sidecar.process.send_signal(signal.SIGSTOP)
    try:
        page.evaluate("dispatchEvent(new Event('popstate'))")  # The charts ask again, and hang.
        hurry_until_connection_is(page, "Offline")
        expect(page.locator("#signs")).to_have_text("Unknown")
        expect(page.locator("#problem")).to_contain_text("does not answer. What is shown is from")
        for each in ("#signs", "#problem"):
            expect(page.locator(each)).to_be_in_viewport(ratio=1)
        expect(tab.card("m11").get_by_text("Stale")).to_be_visible()
        expect(tab.card("m11").locator(".message")).to_be_hidden()
        assert tab.traces("m11") == [[0, 1, 2]]
        expect(tab.card("m02").locator(".message:visible, .pill:visible")).to_be_visible()
    finally:
        sidecar.process.send_signal(signal.SIGCONT)

    sidecar.step("r", 3, dict.fromkeys(names, 3))
    tab.wait_for_lines("m11", [0, 1, 2, 3])
    expect(page.locator("#signs")).to_have_text("Healthy")
    expect(tab.card("m11").get_by_text("Stale")).to_be_hidden()
    expect(page.locator("#problem")).to_be_hidden()


def test_charts_go_on_when_a_proxy_silently_drops_the_events(proxy, tab, sidecar, run):
    sidecar.step(run, 0, {"a": 1})
    page = tab.page
    page.clock.install()
    page.goto(f"{proxy.url}/?run={run}")
    tab.wait_for_lines("a", [1])
    expect(page.locator("#connection")).to_have_text("Live")

    proxy.drops_events = True
    hurry_until_connection_is(page, "Polling")
    for step in (1, 2):
        sidecar.step(run, step, {"a": 1})
        hurry_until(page, lambda: tab.traces("a") == [[1] * (step + 1)])  # noqa: B023
    expect(page.locator("#signs")).to_have_text("Healthy")

    proxy.drops_events = False
    hurry_until_connection_is(page, "Live")
