"""Opens the console in Chromium."""

from contextlib import contextmanager

from playwright.sync_api import expect

from tests.support.browser import chromium

MARKUP = "<img src=x onerror=alert(1)></script><b>bold</b>"

expect.set_options(timeout=60_000)


@contextmanager
def console(url):
    """Fails if a script raises, breaks the page's security policy, or asks for anything from elsewhere."""
    faults = []
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        page.on("request", lambda sent: sent.url.removeprefix("blob:").startswith(url) or faults.append(sent.url))
        page.goto(url)
        yield page
    assert not faults


def total(page, label):
    return page.locator("#totals div").filter(has=page.get_by_text(label, exact=True)).locator("dd")


def row(page, id_):
    return page.locator("#rows tr").filter(has=page.get_by_text(id_, exact=True))


def assert_fits(page):
    """At a laptop's width and at a phone's, nothing needs scrolling sideways, and no figure of the table is cut."""
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 900})
        parts = page.locator("html, .card, .scroller, .stages, tr, :is(th, td):not(.ids)")
        cut = "all => all.filter(each => each.scrollWidth > each.clientWidth + 1).map(each => each.outerHTML)"
        assert [html[:200] for html in parts.evaluate_all(cut)] == []


def enter(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")
