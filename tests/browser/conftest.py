import os

import pytest

from benchmarks.browser import chromium, find_chromium


@pytest.fixture(scope="module")
def browser():
    if find_chromium() is None:
        refuse = pytest.fail if os.environ.get("FLOWLIB_REQUIRE_BROWSER") else pytest.skip
        refuse("Chromium is not on PATH. Install it to run the browser tests.")
    with chromium() as running:
        yield running
