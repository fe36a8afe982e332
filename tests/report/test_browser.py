import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.evaluation.simulation import Cohort, Method
from tests.report.pages import AWKWARD_NAMES, comparison_report, run_report

pytestmark = pytest.mark.slow

OFFLINE = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
ATTACK = "<script>alert(1)</script>"
# The width that an A4 page leaves between its margins, in CSS pixels.
PRINTED_WIDTH = 680
CUT_OFF_TEXT = """[...document.querySelectorAll('svg text')].filter(text => {
    const inner = text.getBoundingClientRect(), outer = text.closest('svg').getBoundingClientRect();
    return inner.left < outer.left - 1 || inner.right > outer.right + 1 || inner.bottom > outer.bottom + 1;
}).map(text => text.textContent)"""
WIDE_TABLES = (
    "[...document.querySelectorAll('table')].filter(t => t.offsetWidth > t.parentNode.offsetWidth).length"
)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "these tests need Chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture(scope="module", params=["run", "comparison"])
def report(request, tmp_path_factory):
    path, cohort = (
        tmp_path_factory.mktemp("report"),
        Cohort(0, shares=[0.2] * 5, names=[*AWKWARD_NAMES, ATTACK]),
    )
    if request.param == "run":
        return run_report(path, cohort.train(Method(bias=1)))
    return comparison_report(path, cohort)[1]


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1000, "height": 700}, offline=True)
    yield page
    page.close()


def test_the_page_loads_nothing_else_and_runs_nothing(page, report):
    requests, events = [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda happened: events.append(happened))
    page.goto(report.as_uri())
    assert requests == [report.as_uri()] and not events
    assert page.locator("script").count() == 0


def test_the_finding_is_on_the_first_screen_and_names_are_whole(page, report):
    page.goto(report.as_uri())
    box = page.locator(".verdict").bounding_box()
    assert box["y"] + box["height"] < 700
    assert {*AWKWARD_NAMES, ATTACK} <= set(page.locator("tbody th").all_inner_texts())
    assert set(AWKWARD_NAMES) <= set(page.locator("svg text").all_text_contents())
    assert page.evaluate(CUT_OFF_TEXT) == []


def test_the_page_fits_a_phone_and_a_sheet_of_paper(page, report):
    page.goto(report.as_uri())
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.emulate_media(media="print")
    page.set_viewport_size({"width": PRINTED_WIDTH, "height": 1000})
    assert page.evaluate(WIDE_TABLES) == 0
    assert 2 <= page.pdf(format="A4").count(b"/Type /Page\n") <= 8
