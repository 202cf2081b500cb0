"""The site in a real browser, from disk and from a server of the test's own."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from made_up import made_up, store

from steering.evals.commands.report import report

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no Chromium is installed")

MARKUP = """</script></title><i x="'">{{7*7}}&amp;</i>"""
PROMPT = f"😀 {MARKUP} lives in Oslo. {'Long' * 40}\n" + "More.\n" * 30
PAGES = ("index", "history", "tradeoffs", "examples", "runs", "runs/1", "runs/6")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, start = tmp_path_factory.mktemp("browser"), PROMPT.index("Oslo")
    point = {"strength": 1, "settings": {}, "effect": {"value": 0.5, "n": 8}, "kl": 0.1, "perplexity": 30, "best": True}
    for day, right in ((1, 38), (2, 38), (3, 8)):
        scores = {"vanilla": {MARKUP: np.arange(40) >= 35}, MARKUP: {MARKUP: np.arange(40) < right}}
        for place, model in enumerate(("a-model-with-a-long-name-135M-Instruct", "<i>b")):
            results = made_up(scores, [MARKUP], model, f"2026-03-0{day}", tradeoffs={MARKUP: {MARKUP: [point]}})
            store(results, folder / "runs" / f"{day}<i>{place}", PROMPT, (start, start + 4))
    report([folder / "runs"], folder / "project", title=MARKUP)
    return folder / "project"


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module", params=["disk", "server"])
def address(request, site):
    if request.param == "disk":
        yield site.as_uri()
        return
    # Under a path, as GitHub Pages serves a project.
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{site.name}"
        server.shutdown()


@pytest.fixture
def page(browser, address):
    """At a phone's width. It must log nothing, and ask for nothing outside the site."""
    page, faults = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith(f"{address}/") or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


SMALLEST_TEXT = """() => Math.min(...[...document.querySelectorAll("main *")]
    .filter((each) => each.checkVisibility() && each.textContent.trim() && !each.children.length)
    .map((each) => parseFloat(getComputedStyle(each).fontSize) * (each.getScreenCTM?.().a ?? 1)))"""


def test_every_page_fits_a_phone_and_keeps_users_text_as_text(page, address, site):
    for name in PAGES:
        page.goto(f"{address}/{name}.html")
        page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, name
        assert page.evaluate(SMALLEST_TEXT) >= 11, name
        assert MARKUP in page.title() and MARKUP in page.text_content("main") and not page.locator("i").count(), name
        for link in page.evaluate("[...document.querySelectorAll('a')].map((each) => each.getAttribute('href'))"):
            assert ((site / name).parent / link.partition("#")[0]).is_file(), link


def tab_to(page, selector):
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.locator(f"{selector}:focus").count():
            return page.evaluate("getComputedStyle(document.activeElement).outlineStyle")
    pytest.fail(f"the keyboard does not reach {selector}")


def test_the_keyboard_leads_from_a_fall_to_the_examples_that_flipped(page, address):
    expect, cards = playwright.expect, page.locator("article")
    page.goto(f"{address}/history.html")
    tab_to(page, "svg a")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text("2026-03-03")
    assert tab_to(page, "a[href*='show=worse']") == "solid"
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("0 better, 30 worse and 10 unchanged.")
    assert cards.first.locator(".prompt").text_content() == PROMPT and not page.locator("i").count()
    assert cards.first.locator("mark").text_content() == "Oslo"
    assert cards.first.locator("dd").all_text_contents() == ["Oslo", "Oslo", "Rome"]

    tab_to(page, "#set")
    page.keyboard.press("Home")
    expect(page.get_by_role("status")).to_have_text("8 better, 5 worse and 27 unchanged.")
    expect(cards).to_have_count(5)
    tab_to(page, "#show")
    page.keyboard.press("End")
    expect(cards).to_have_count(25)
    tab_to(page, "#more")
    page.keyboard.press("Enter")
    expect(cards).to_have_count(40)
    page.fill("#search", "no such words")
    expect(cards).to_have_count(0)
    page.reload()
    expect(page.locator("#search")).to_have_value("no such words")
