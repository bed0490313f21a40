import os
import shutil
from importlib.util import find_spec
from itertools import count

import pytest

from eventpregel import EventLog
from eventpregel.viewer import render
from tests.viewer import scenes
from tests.viewer.browser import FLAGS, Viewer
from tests.viewer.firefox import firefox_page


def missing(what):
    if os.environ.get("EVENTPREGEL_REQUIRE_ALL"):
        pytest.fail(f"{what} is not installed, and EVENTPREGEL_REQUIRE_ALL is set.")
    pytest.skip(f"{what} is not installed.")


# Playwright keeps an event loop running in this thread, so it must stop before other tests start.
@pytest.fixture(scope="package")
def tab():
    chromium = shutil.which("chromium") or missing("chromium")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("playwright")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        context = browser.new_context(offline=True, permissions=["clipboard-read"])
        context.set_default_timeout(20_000)
        yield context.new_page()
        browser.close()


def opener(tab, folder):
    numbers = count()

    def show(html, fragment="", width=1280, reuse=False):
        """With `reuse`, a page that is already open only follows the link, which is far cheaper."""
        if tab.viewport_size != (size := {"width": width, "height": 720}):
            tab.set_viewport_size(size)
        if reuse and getattr(tab, "shown", None) is html:
            Viewer(tab).open(f"{fragment or 'view=threads'}&visit={next(numbers)}")
        else:
            path = folder / f"{next(numbers)}.html"
            path.write_text(html, encoding="utf-8")
            tab.goto(f"{path.as_uri()}#{fragment}")
            tab.wait_for_selector("#notice:not([aria-busy])", state="attached")
        tab.shown = html if reuse else None
        return Viewer(tab)

    return show


@pytest.fixture
def viewer(tab, tmp_path):
    """Opens pages, and fails the test if one logs an error or asks for anything but itself."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error.stack),
        "console": lambda message: faults.append(message.text),
        "dialog": lambda dialog: (faults.append("a dialog"), dialog.dismiss()),
        "request": lambda sent: sent.url.startswith(tmp_path.as_uri()) or faults.append(sent.url),
    }
    for name, listener in listeners.items():
        tab.on(name, listener)
    tab.emulate_media(color_scheme="light")
    yield opener(tab, tmp_path)
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert faults == []


@pytest.fixture
def firefox_viewer(tmp_path):
    firefox = shutil.which("firefox-esr") or missing("firefox-esr")
    find_spec("websockets") or missing("websockets")
    with firefox_page(firefox, tmp_path / "profile") as page:
        yield opener(page, tmp_path)
    assert page.faults == []


@pytest.fixture
def log():
    with EventLog() as log:
        yield log


@pytest.fixture(scope="package")
def full_log():
    with EventLog() as log:
        yield scenes.everything(log)


@pytest.fixture(scope="package")
def full_page(full_log):
    return render(full_log, source="agent.db")
