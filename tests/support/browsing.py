"""Chromium, and using Flower's pages in it as an operator does."""

from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import system_program
from tests.support.waiting import PATIENCE

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 700}

# What is wrong with a page's layout: a control that is off the screen, or a name that is broken into short pieces.
_LAYOUT_FAULTS = """() => {
  const shown = (selector) => [...document.querySelectorAll(selector)].filter((each) => each.checkVisibility());
  const isOff = (each) => each.getBoundingClientRect().right > innerWidth || each.getBoundingClientRect().left < 0;
  const lines = (each) => each.getBoundingClientRect().height / parseFloat(getComputedStyle(each).lineHeight);
  const isShredded = (each) => lines(each) > 1.5 && each.textContent.length / lines(each) < 10;
  return [
    ...shown("#fleet :is(button, a, input, select, .badge)").filter(isOff),
    ...shown("#fleet :is(.fleet-name, .fleet-id)").filter(isShredded),
  ].map((each) => each.outerHTML);
}"""


@pytest.fixture(scope="module")
def browser():
    program = system_program("chromium")
    assert program, "Install Debian's chromium."
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@contextmanager
def new_page(browser, *ports, **options):
    """No script may fail, break the page's policy, or ask another host than those on these ports."""
    with browser.new_context(viewport=LAPTOP, **options) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: urlsplit(request.url).port in ports or faults.append(request.url))
        yield page
        assert not faults


@contextmanager
def opened(browser, flower):
    """The Fleet tab, reached by its link from an address that has the login in it."""
    with new_page(browser, flower.port) as page:
        page.goto(f"{flower.url}/broker".replace("//", f"//{flower.login or 'no:login'}@"))
        page.get_by_role("link", name="Fleet").click()
        yield page


def row(page, panel, key):
    return page.locator(f'#{panel} [data-key="{key}"]').first


def look_again(page):
    """As on coming back to its window, the page refreshes without waiting for its timer."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def begin(place, label):
    """Presses a button, and returns its dialog."""
    place.get_by_role("button", name=label).click()
    return place.page.get_by_role("dialog")


def press(place, label, reason=None, then=None):
    dialog = begin(place, label)
    if reason:
        dialog.get_by_label("Reason").fill(reason)
    dialog.get_by_role("button", name=then or label).click()
    dialog.wait_for(state="hidden")


def last_toast(page):
    return page.locator("#toast-container .toast").last


def layout_faults(page):
    """On a laptop and on a phone."""
    faults = page.evaluate(_LAYOUT_FAULTS)
    page.set_viewport_size(PHONE)
    faults += page.evaluate(_LAYOUT_FAULTS)
    page.set_viewport_size(LAPTOP)
    return faults
