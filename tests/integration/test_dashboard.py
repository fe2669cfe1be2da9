"""The dashboard, clicked through in a real browser."""

import shutil

import pytest

from tests.conftest import cli
from tests.editing import saved, scaled, steady


@pytest.fixture(scope="module")
def site(recorded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    for day in range(1, 7):
        run = scaled(steady(recorded.record), "fsdp", memory=1.1 if day >= 4 else 1)
        run.started, run.environment.packages["deepspeed"] = f"2027-01-0{day}T00:00:00Z", "1.1" if day >= 4 else "1.0"
        if day == 6:
            run.cases[0].status, run.cases[0].reason = "crashed", "Planted."
        saved(run, folder / f"results/day {day}")
    run.scenario, run.description = "<script>document.title='run'</script>", '"><img src=x onerror=alert(1)>'
    saved(run, folder / "results/odd")
    cut = saved(run, folder / "results/cut") / "result.json"
    cut.write_bytes(cut.read_bytes()[:999])
    saved(run.model_copy(update={"version": 99}), folder / "results/newer")
    done = cli("dashboard", "results", "--out", "site", cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder / "site", done.stderr


def test_unreadable_results_are_named_and_skipped(site):
    folder, notices = site
    assert "cut/result.json is cut short" in notices
    assert "newer/result.json has format version 99" in notices
    assert len(list(folder.glob("runs/*.html"))) == 7


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.parametrize("width", [1280, 360])
def test_clicking_through(site, width):
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": width, "height": 800})
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((site[0] / "index.html").as_uri())
        assert page.title() == "History - shardbench"
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator(".chart:visible").count() == 8

        page.select_option("[name=scenario]", "tiny")
        page.select_option("[name=metric]", "peak memory")
        page.select_option("[name=backend]", "fsdp")
        chart = page.locator(".chart:visible")
        assert chart.locator("circle:visible").count() == 6
        assert chart.locator(".upgrade").text_content() == "deepspeed: 1.0 -> 1.1"
        page.check("[name=regressed]")
        assert page.locator(".run:visible").count() == 2

        assert "regressed +10.0%" in chart.locator("circle.regressed:visible").text_content()
        chart.locator("circle.regressed:visible").click()
        assert "started 2027-01-04" in page.inner_text("body")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.click("text=All runs")
        assert page.url.endswith("index.html")
        assert all(url.startswith("file:") for url in requests)
        browser.close()
