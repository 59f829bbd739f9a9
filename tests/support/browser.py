"""Debian's headless Chromium, in a namespace with no network, driven over its debugging pipe."""

import base64
import contextlib
import itertools
import json
import subprocess
import tempfile
from pathlib import Path

from harness import base_variables

CHROMIUM = Path("/usr/bin/chromium-headless-shell")
DESKTOP, PHONE = 1280, 360
# It reads commands from descriptor 3 and answers on 4. In the namespace we are root, for whom
# Chromium has no sandbox.
_START = 'exec "$@" --no-sandbox --disable-gpu --remote-debugging-pipe 3<&0 4>&1 </dev/null >&2'


class Browser:
    def __init__(self, process):
        self._process, self._numbers, self._unread = process, itertools.count(1), b""
        self._session, self._events = {}, []
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Log"):
            self._call(f"{domain}.enable")

    def open(self, path, width=DESKTOP, obey_policy=True):
        """Without the page's content security policy, only its escaping protects it."""
        self._call("Page.setBypassCSP", enabled=not obey_policy)
        self.resize(width)
        self._events.clear()
        self._call("Page.navigate", url=Path(path).as_uri())
        while not self._seen("Page.loadEventFired"):
            self._receive()

    def resize(self, width):
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self._call("Emulation.setDeviceMetricsOverride", **screen)

    def evaluate(self, expression):
        answer = self._call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression="e.innerText"):
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map(e => {expression})")

    @property
    def requests(self):
        """All that the page has asked for, but for the data that it holds itself."""
        urls = (event["request"]["url"] for event in self._seen("Network.requestWillBeSent"))
        return [url for url in urls if not url.startswith("data:")]

    @property
    def complaints(self):
        return [event["entry"]["text"] for event in self._seen("Log.entryAdded")]

    def screenshot(self, top=0, height=None):
        """A PNG."""
        width, whole = self.evaluate("[innerWidth, document.documentElement.scrollHeight]")
        clip = {"x": 0, "y": top, "width": width, "height": height or whole - top, "scale": 1}
        answer = self._call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return base64.b64decode(answer["data"])

    def _seen(self, method):
        return [event["params"] for event in self._events if event["method"] == method]

    def _call(self, method, **parameters):
        message = {"id": next(self._numbers), "method": method, "params": parameters}
        self._process.stdin.write(json.dumps({**message, **self._session}).encode() + b"\0")
        self._process.stdin.flush()
        while (answer := self._receive()).get("id") != message["id"]:
            pass
        assert "result" in answer, answer
        return answer["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1(1 << 20)
            assert more, "Chromium has ended"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        if "method" in (message := json.loads(text)):
            self._events.append(message)
        return message


@contextlib.contextmanager
def chromium():
    with tempfile.TemporaryDirectory() as home:
        # All its processes end with the first one of the namespace.
        isolated = "unshare", "-Urn", "--pid", "--mount-proc", "--kill-child"
        # The machine's own D-Bus is left alone.
        buses = {
            f"DBUS_{bus}_BUS_ADDRESS": f"unix:path={home}/bus" for bus in ("SYSTEM", "SESSION")
        }
        with subprocess.Popen(
            [*isolated, "sh", "-c", _START, "sh", CHROMIUM, f"--user-data-dir={home}"],
            env={**base_variables(), **buses, "HOME": home},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as process:
            try:
                yield Browser(process)
            finally:
                # It exits when its pipe is closed.
                process.stdin.close()
                try:
                    process.wait(10)
                finally:
                    process.kill()
