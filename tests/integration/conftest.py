"""What tests share: a browser and servers.

The servers stay at policy version 0: a test that updates weights starts its own.
"""

import shutil

import pytest

from tests.conftest import SMOLLM2
from tests.integration.servers import start_server


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    with start_server(tiny_model, dtype="float32") as server:
        yield server


@pytest.fixture(scope="session")
def smollm2_server():
    with start_server(SMOLLM2, env={"OMP_NUM_THREADS": "2"}) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    """For one module at a time, since Playwright holds the thread's event loop while it is open."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
