"""The system's Chromium, headless."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Debian's chromium")


@contextmanager
def chromium():
    """Gives Playwright's `Browser`. While it is open, this thread cannot call `asyncio.run`."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        yield browser
