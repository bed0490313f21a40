"""An installed Firefox, driven over WebDriver BiDi, with the few methods of Playwright's page that
the checks use. Playwright itself drives only its own build of Firefox reliably.
"""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from itertools import count

# All of Firefox's own traffic is off before it first starts, and no name is looked up in any case.
_OFF = """
    app.normandy.enabled app.update.auto app.update.enabled browser.discovery.enabled
    browser.newtab.preload browser.newtabpage.enabled browser.region.update.enabled
    browser.safebrowsing.blockedURIs.enabled browser.safebrowsing.downloads.enabled
    browser.safebrowsing.malware.enabled browser.safebrowsing.phishing.enabled browser.search.update
    browser.topsites.contile.enabled browser.urlbar.quicksuggest.enabled
    datareporting.healthreport.uploadEnabled datareporting.policy.dataSubmissionEnabled
    datareporting.usage.uploadEnabled dom.ipc.processPrelaunch.enabled dom.push.connection.enabled
    extensions.blocklist.enabled extensions.getAddons.cache.enabled extensions.update.enabled
    extensions.systemAddon.update.enabled identity.fxaccounts.enabled media.gmp-provider.enabled
    media.gmp-manager.updateEnabled network.captive-portal-service.enabled
    network.connectivity-service.enabled toolkit.telemetry.enabled toolkit.telemetry.unified
"""
_PREFERENCES = {
    **dict.fromkeys(_OFF.split(), False),
    "browser.region.network.url": "",
    "browser.safebrowsing.provider.mozilla.updateURL": "",
    "browser.startup.homepage_override.mstone": "ignore",
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "telemetry.fog.test.localhost_port": -1,
    "toolkit.telemetry.server": "data:,",
}
_KEYS = {
    "Enter": "\ue006",
    "Shift": "\ue008",
    "Escape": "\ue00c",
    "Home": "\ue011",
    "ArrowLeft": "\ue012",
    "ArrowRight": "\ue014",
    "ArrowDown": "\ue015",
}
_CENTRE = """(selector) => {
  const element = document.querySelector(selector);
  element.scrollIntoView({block: "nearest"});
  const {x, y, width, height} = element.getBoundingClientRect();
  return {x: Math.round(x + width / 2), y: Math.round(y + height / 2)};
}"""
_SET = """([selector, value]) => {
  const control = document.querySelector(selector);
  control.focus();
  control.value = value;
  for (const kind of ["input", "change"]) control.dispatchEvent(new Event(kind));
}"""


def _until(find):
    for _ in range(600):
        if found := find():
            return found
        time.sleep(0.1)
    raise TimeoutError("Firefox did not get there in a minute.")


@contextmanager
def firefox_page(program, profile):
    from websockets.sync.client import connect

    profile.mkdir()
    lines = (f"user_pref({json.dumps(pair)[1:-1]});" for pair in _PREFERENCES.items())
    (profile / "user.js").write_text("\n".join(lines))
    # Without the first, a release of Firefox ignores the preference for remote settings.
    offline = {"MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1", "MOZ_CRASHREPORTER_DISABLE": "1"}
    words = [
        program,
        "--headless",
        "--profile",
        profile,
        "--remote-debugging-port=0",
        "about:blank",
    ]
    with subprocess.Popen(words, env={**os.environ, **offline, "HOME": str(profile)}) as process:
        try:
            note = profile / "WebDriverBiDiServer.json"
            port = json.loads(_until(lambda: note.exists() and note.read_text()))["ws_port"]
            with connect(f"ws://127.0.0.1:{port}/session", proxy=None, max_size=None) as socket:
                yield Page(socket)
        finally:
            process.terminate()


class Page:
    viewport_size = None

    def __init__(self, socket):
        self._socket, self._ids, self.faults, self.keyboard = socket, count(), [], self
        self._send("session.new", capabilities={})
        self._send("session.subscribe", events=["log.entryAdded"])
        self._context = self._send("browsingContext.getTree")["contexts"][0]["context"]

    def _send(self, method, **params):
        self._socket.send(json.dumps({"id": next(self._ids), "method": method, "params": params}))
        while (reply := json.loads(self._socket.recv(timeout=60)))["type"] == "event":
            self.faults.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]

    def _act(self, kind, actions):
        sources = [{"type": kind, "id": kind, "actions": actions}]
        self._send("input.performActions", context=self._context, actions=sources)

    def goto(self, url):
        # The old page may be about to update its address, which Firefox would report as the end of
        # this navigation, before the new page has loaded.
        self.evaluate("() => { history.replaceState = () => {}; }")
        self._send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def set_viewport_size(self, size):
        self.viewport_size = size
        self._send("browsingContext.setViewport", context=self._context, viewport=size)

    def evaluate(self, function, argument=None):
        call = f"Promise.resolve(({function})({json.dumps(argument)})).then(JSON.stringify)"
        target = {"context": self._context}
        done = self._send("script.evaluate", expression=call, target=target, awaitPromise=True)
        assert done["type"] == "success", done["exceptionDetails"]["text"]
        return json.loads(done["result"].get("value", "null"))

    def wait_for_selector(self, selector, state):
        _until(lambda: self.evaluate("(s) => Boolean(document.querySelector(s))", selector))

    def wait_for_url(self, pattern, wait_until):
        _until(lambda: self.evaluate("() => location.href").endswith(pattern.lstrip("*")))

    def click(self, selector):
        self.wait_for_selector(selector, "attached")
        press = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._act("pointer", [{"type": "pointerMove", **self.evaluate(_CENTRE, selector)}, *press])

    def press(self, chord):
        keys = [_KEYS.get(name, name) for name in chord.split("+")]
        downs = [{"type": "keyDown", "value": key} for key in keys]
        self._act("key", downs + [{"type": "keyUp", "value": key} for key in reversed(keys)])

    def fill(self, selector, value):
        self.evaluate(_SET, [selector, value])

    select_option = fill
