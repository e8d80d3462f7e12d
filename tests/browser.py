"""Opens a page in a real Chromium, driven through its DevTools pipe, and notes what the page does."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
needs_browser = pytest.mark.skipif(
    not CHROMIUM or sys.platform == "win32", reason="needs Chromium or Chrome on PATH, and a POSIX shell"
)
_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--remote-debugging-pipe",
)


@dataclass
class Visit:
    #: All that the page asked for, other than itself and data: URLs.
    requests: list[str] = field(default_factory=list)
    #: Console messages, uncaught exceptions, and the browser's own complaints about the page.
    errors: list[str] = field(default_factory=list)
    #: What the script gave.
    result: object = None


class Browser:
    def __init__(self, profile):
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # without it, Chromium refuses to run as root
        # Chromium reads commands from descriptor 3 and answers on 4.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh"]
        command = [*shell, CHROMIUM, *_FLAGS, *as_root, f"--user-data-dir={profile}"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._ids, self._unread, self._events = itertools.count(), b"", []

    def visit(self, path, script="null"):
        target = self._call("Target.createTarget", url="about:blank")["targetId"]
        session = self._call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        for domain in ("Page", "Network", "Log", "Runtime"):
            self._call(f"{domain}.enable", session)
        self._events.clear()
        self._call("Page.navigate", session, url=path.as_uri())
        while not any(event["method"] == "Page.loadEventFired" for event in self._events):
            self._receive()
        answer = self._call("Runtime.evaluate", session, expression=script, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in answer, answer

        visit = Visit(result=answer["result"].get("value"))
        for event in self._events:
            if event["method"] == "Network.requestWillBeSent":
                url = event["params"]["request"]["url"]
                visit.requests += [] if url == path.as_uri() or url.startswith("data:") else [url]
            elif event["method"] in ("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown"):
                visit.errors.append(json.dumps(event["params"]))
        self._call("Target.closeTarget", targetId=target)
        return visit

    def close(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=20)  # it quits when its pipe closes
        self._process.kill()

    def _call(self, method, session=None, **params):
        request = {"id": next(self._ids), "method": method, "params": params}
        self._process.stdin.write(json.dumps(request | ({"sessionId": session} if session else {})).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive()).get("id") != request["id"]:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            block = self._process.stdout.read1()
            assert block, "Chromium has quit"
            self._unread += block
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        if "method" in message:
            self._events.append(message)
        return message
