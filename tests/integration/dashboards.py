"""`dashboard` as a real process, and its page in a real browser."""

import signal
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import expect

expect.set_options(timeout=60_000)


@contextmanager
def serving(*folders):
    """Yields the page's address."""
    command = [sys.executable, "-m", "prime_rl.entrypoints.dashboard", *folders, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(word for word in server.stdout.readline().split() if word.startswith("http://127.0.0.1:"))
        finally:
            server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.communicate()[1] and server.returncode == 0


@contextmanager
def watched_page(browser):
    """One that may raise no error, and fetch nothing from another machine."""
    with browser.new_page() as page:
        errors, fetched = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: fetched.append(request.url))
        yield page
    assert not errors and all(each.startswith("http://127.0.0.1:") for each in fetched)


def search(page, text):
    page.get_by_role("searchbox").fill(text)
    page.keyboard.press("Enter")
