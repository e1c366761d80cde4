"""The Time tab."""

from playwright.sync_api import expect

NAME = "<img src=x onerror=alert(1)>"


def test_it_stacks_the_phases_and_follows_the_run(tab, sidecar, run):
    def push(step):
        for rank, generate in enumerate([10, 20]):
            stats = {"seconds/generate": generate, f"seconds/{NAME}": 4, "seconds/step": 25}
            stats["response_length"] = {"sum": 1000, "count": 4}
            sidecar.step(run, step, stats, rank=rank, world_size=2)

    push(0)
    page = tab.open(sidecar, run=run)
    page.get_by_role("link", name="Time", exact=True).click()
    assert tab.plot("Seconds per step", "data.map(t => t.y)") == [[15], [4], [6]]
    assert tab.plot("Tokens per second", "data[0].y") == [80]
    rows = tab.card("Phases").locator("tbody tr")
    expect(rows.nth(0).locator("td")).to_have_text(
        ["generate", "15 s", "60%", "rank 1: 20 s, others 10 s"]
    )
    expect(rows.nth(1)).to_contain_text(NAME)
    push(1)
    expect(tab.card("Seconds per step").locator(".where")).to_have_text("step 1")
