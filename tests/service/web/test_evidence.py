from playwright.sync_api import expect

from tests.support.needs import eventually

HTML = '<b>x</b><img src="nowhere"><a href="nowhere">&amp;'


def break_rank_2(sidecar, run):
    """Four ranks reject 2% of their tokens, until rank 2 rejects 80% at step 30."""
    for rank in range(4):
        records = []
        for step in range(31):
            rejected = 800 if (rank, step) == (2, 30) else 20
            by = {"1-64": {"sum": 0, "count": 200}, "65-128": {"sum": rejected, "count": 800}}
            rate = {"sum": rejected, "count": 1000, "by": {"response_length": by}}
            # The kept tokens score from 2^-8, and the rejected ones from 2^-2.
            counts = {"tokens": [1000 - rejected, rejected], "sequences": [1, 1]}
            records.append(
                {
                    "step": step,
                    "last": True,
                    "stats": {"rejection_fraction": rate, "rejection_fraction/seq_mean_k3": rate},
                    "histograms": {"seq_mean_k3": {"bins": [-64, -16], "upper": 0.1, **counts}},
                    "worst": [{"id": f"sample-{rank}", "k3": rejected / 1000, "tokens": 9}],
                }
            )
        sidecar.push(run, *records, rank=rank, world_size=4)


def test_an_alert_leads_to_its_suspect(tab, sidecar, run):
    page = tab.open(sidecar, search=run)
    break_rank_2(sidecar, run)
    page.get_by_role("link", name="Mask rate 2").click()
    [alert] = sidecar.alerts(run=run)
    assert tab.address == {"run": [run], "alert": [str(alert["id"])], "incident": ["1"]}
    page.locator(".tabs").get_by_role("link", name="Evidence").click()
    page.reload()  # As a notification's link does.
    expect(page.locator(".verdict strong")).to_have_text("Warning")
    expect(page.get_by_text("Suspect: rank 2")).to_be_visible()

    assert tab.plot("By rank", "data[0].z.map(row => row.at(-1))") == [0.02, 0.02, 0.8, 0.02]
    assert tab.plot("By rank", "layout.shapes.find(s => s.name == 'suspect').y0") == 1.5
    expect(tab.card("Worst sequences").locator("tr.suspect td").first).to_have_text("sample-2")
    assert tab.traces("By criterion")[0][-1] == 860 / 4000
    long_responses = tab.card("By length").locator("tbody tr").last.locator("td")
    expect(long_responses).to_have_text(["65-128", "3,200", "2.5%", "26.9%", ""])

    answer = tab.card("What if").locator("output b")
    expect(answer).to_have_text(["0.1", "21.5%", "50%"])
    page.get_by_label("Threshold slider").press("End")
    page.reload()
    tab.card("What if")
    expect(answer).to_have_text(["0.28125", "0%", "0%"])


def test_an_acknowledgement_is_undone_and_a_finished_run_shows_how_it_stood(tab, sidecar, run):
    for step in range(3):
        sidecar.step(run, step, {"rejection_fraction": {"sum": 900, "count": 1000}})
    page = tab.open(sidecar, run=run)
    for button in ("Acknowledge", "Undo ack"):
        page.get_by_role("button", name=button).click()
    expect(page.get_by_role("button", name="Acknowledge")).to_be_visible()
    assert [alert["acknowledged"] for alert in sidecar.alerts(run=run)] == [False]

    sidecar.push(run, closed=True)
    expect(page.locator(".alert")).to_contain_text("still firing when the run finished")
    expect(page.locator(".verdict strong")).to_have_text("Critical")
    expect(page.locator(".verdict p")).to_contain_text("It finished with 1 alert firing.")


def test_an_alert_is_acknowledged_and_muted_and_outlives_a_rollback(tab, sidecar, run):
    break_rank_2(sidecar, run)
    page = tab.open(sidecar, run=run)
    for button in ("Acknowledge", "Mute 24 h"):
        page.get_by_role("button", name=button).click()
    expect(page.locator(".alert")).to_contain_text("acknowledged · muted until")
    [alert] = sidecar.alerts(run=run)
    assert (alert["acknowledged"], alert["muted_until"] > alert["fired_at"]) == (True, True)

    sidecar.step(run, 30, {"rejection_fraction": {"sum": 20, "count": 1000}}, attempt=1)
    expect(page.locator(".verdict strong")).to_have_text("Healthy")
    page.get_by_text("1 resolved alert").click()
    expect(page.locator(".alert")).to_contain_text("undone by a rollback")
    page.locator(".alert").get_by_role("link", name="Evidence").click()
    eventually(lambda: tab.traces("Mask rate")[0][-1] == 860 / 4000)


def test_names_with_html_stay_text(tab, sidecar, run):
    name, worst = run + HTML, [{"id": HTML, "k3": 1, "tokens": 1}]
    stats = {HTML: {"sum": "NaN", "count": 1}, "k3": 0.001}
    for role in ("trainer", HTML):
        record = {"step": 0, "last": True, "stats": stats, "slice": {HTML: HTML}, "worst": worst}
        sidecar.push(name, record, role=role)
    sidecar.step(run, 0, {"k3": 0.001})

    def markup():
        return tab.page.locator('[src="nowhere"], [href="nowhere"], b:text-is("x")').count()

    page = tab.open(sidecar, search=run)
    expect(page.locator(".why a")).to_be_visible()
    assert markup() == 0
    page.get_by_role("link", name=name, exact=True).click()
    expect(page.locator("h1")).to_have_text(name)
    expect(page.locator("h3")).to_have_text(["k3", HTML, "k3", HTML])
    page.get_by_role("button", name="Compare with").click()
    page.get_by_role("dialog").get_by_text(run, exact=True).click()
    expect(page.locator(".readout").first).to_contain_text(HTML)
    assert markup() == 0
    tab.open(sidecar, run=name, metric="k3")
    expect(tab.card(f"By {HTML}").locator(".readout")).to_contain_text(HTML)
    expect(tab.card("Worst sequences").locator("td").first).to_have_text(HTML)
    assert markup() == 0
