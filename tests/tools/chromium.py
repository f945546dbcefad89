"""Drives headless Chromium by the DevTools protocol over pipes, so that no port is opened."""

import base64
import json
import os
import select
import shutil
import subprocess

import pytest

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"),
    "--remote-debugging-pipe",
]
# What the browser's own handling of a key needs.
_KEYS = {
    "ArrowDown": {"windowsVirtualKeyCode": 40},
    "Tab": {"windowsVirtualKeyCode": 9},
    "Enter": {"windowsVirtualKeyCode": 13, "text": "\r"},
}


class Chromium:
    def __init__(self, profile, width=1440, height=820):
        program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
        if program is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium: apt-get install chromium")
        flags = [*FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        # It reads commands from descriptor 3, and answers on 4.
        launch = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags]
        self._process = subprocess.Popen(launch, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._unread, self._count, self._session, self._events = b"", 0, {}, []
        target = self._send("Target.createTarget", url="about:blank")
        self._session = self._send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self._send(f"{domain}.enable")
        self.resize(width, height)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self._process:
            self._process.terminate()

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], 180)[0], "Chromium does not answer"
            more = self._process.stdout.read(1 << 20)
            assert more, "Chromium has quit"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        self._events.append(json.loads(message))
        return self._events[-1]

    def _send(self, method, **params):
        self._count += 1
        command = {"id": self._count, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        while (answer := self._receive()).get("id") != self._count:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def _seen(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    @property
    def errors(self):
        return self._seen("Runtime.exceptionThrown") + self._seen("Log.entryAdded")

    @property
    def requests(self):
        return [event["request"]["url"] for event in self._seen("Network.requestWillBeSent")]

    def resize(self, width, height):
        self._send("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def open(self, path):
        self._events.clear()
        self._send("Page.navigate", url=path.absolute().as_uri())
        while not self._seen("Page.loadEventFired"):
            self._receive()

    def evaluate(self, expression):
        answer = self._send("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, (answer, self.errors)
        return answer["result"].get("value")

    def text(self, selector):
        return self.evaluate(f"document.querySelector({json.dumps(selector)}).textContent")

    def settle(self):
        """Waits until the page has heard of scrolling and resizing, and has drawn what follows from them."""
        self.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def box(self, selector):
        return self.evaluate(f"document.querySelector({json.dumps(selector)}).getBoundingClientRect().toJSON()")

    def drag(self, start, *path):
        """Presses the mouse at (x, y), moves it along `path`, and lets go."""
        events = [("mousePressed", start), *(("mouseMoved", at) for at in path), ("mouseReleased", [start, *path][-1])]
        for kind, (x, y) in events:
            buttons = int(kind != "mouseReleased")
            self._send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", buttons=buttons, clickCount=1)

    def click(self, selector):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).scrollIntoView({{block: 'nearest'}})")
        box = self.box(selector)
        self.drag((box["right"] - 30, box["y"] + box["height"] / 2))

    def wheel(self, selector, pixels):
        box = self.box(selector)
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        self._send("Input.dispatchMouseEvent", type="mouseWheel", deltaX=0, deltaY=pixels, **place)

    def press(self, key):
        self._send("Input.dispatchKeyEvent", type="keyDown", key=key, **_KEYS.get(key, {}))

    def type(self, text):
        self._send("Input.insertText", text=text)

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self._send("Page.captureScreenshot", optimizeForSpeed=True)["data"]))
