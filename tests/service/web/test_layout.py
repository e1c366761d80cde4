"""Every view fits a phone, even with long names."""

from playwright.sync_api import expect

from tests.support import incident
from tests.support.browser import Tab

# The page, or any table in it, that is wider than its place.
TOO_WIDE = """[...document.querySelectorAll('html, .scroll, .tabs')]
  .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.textContent)"""


def test_no_tab_scrolls_sideways_and_legends_keep_what_differs(browser, sidecar, run):
    names = [f"{run}_qwen2.5-32b_lr{n}e-6_bs512_seed{n}" for n in range(3)]
    incident.collapse(sidecar, names[0])
    stats = {"reward": 0.5, "seconds/generate": 10, "seconds/step": 12}
    for name in names[1:]:
        for rank in range(2):
            config = {"actor_rollout_ref.model.path": f"/models/{name}"}
            sidecar.step(name, 0, stats, rank=rank, world_size=2, config=config)
    with browser.new_context(viewport={"width": 360, "height": 2400}) as context:
        tab = Tab(context.new_page())
        page = tab.open(sidecar, run=names)
        labels = tab.card("reward").locator(".label")
        expect(labels).to_have_text([f"…lr{n}e-6…seed{n}" for n in range(3)])
        expect(labels.first).to_have_attribute("title", names[0])
        expect(page.locator(".comparison td:first-child")).to_have_text(names)
        for name, content in [
            ("Incident", ".narrative"),
            ("Config", ".config"),
            ("Time", ".phases"),
        ]:
            page.locator(".tabs").get_by_role("link", name=name).click()
            if name == "Time":
                page.locator(".timed").last.scroll_into_view_if_needed()
            expect(page.locator(f"{content} td").first).to_be_visible()
            assert page.evaluate(TOO_WIDE) == []
        assert tab.errors == []
