import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.helpers import require_resource


@pytest.fixture(scope="module")
def browser():
    executable_path = shutil.which("chromium") or shutil.which("google-chrome")
    require_resource(executable_path, "no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)
