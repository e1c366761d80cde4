from tests.support.browser import chromium


def test_the_page_charts_a_step_that_arrives_while_it_is_open(new_sidecar):
    sidecar = new_sidecar().start()
    stats = {"rejection_fraction": 0.1, "k3": 0.2, "approxkl": 0.3, "clipfrac": 0.4}
    with chromium() as browser:
        page = browser.new_page()
        page.goto(sidecar.url)
        page.get_by_text("No runs yet.").wait_for()
        sidecar.step("r", 1, stats)
        drawn = "[...document.querySelectorAll('.js-plotly-plot')].map(c => c.data[0].y).join()"
        page.wait_for_function(f"{drawn} == '0.1,0.2,0.3,0.4'")
