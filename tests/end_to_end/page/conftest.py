import json
import shutil
from types import SimpleNamespace

import pytest

from tests.support import tiny_model
from tests.support.servers import serve_in_process
from tests.support.tools import require_program

MARKUP = """<img src=x onerror="document.title='run'">"""


@pytest.fixture(scope="session")
def names():
    return SimpleNamespace(
        markup=MARKUP, model=f"{MARKUP}&a=%41#?", classes=[f"{MARKUP}no", "</main>yes", "{{ 7 * 7 }}"]
    )


@pytest.fixture(scope="session")
def page_root(tiny_root, tmp_path_factory, names):
    """A text model in two versions and an image model, with markup in their names, and a broken one."""
    root = tmp_path_factory.mktemp("page_root")
    shutil.copytree(tiny_root / "tiny", root / names.model)
    config = tiny_model.CONFIG.replace('["no", "yes", "maybe"]', json.dumps(names.classes))
    (root / names.model / "whyserve.toml").write_text(config)
    tiny_model.publish_image_model(root / "squares")
    classes = json.dumps([f"{MARKUP}{index}" for index in range(4)])
    (root / "squares/whyserve.toml").write_text(f"classes = {classes}\n[image]\npixels = [0, 1]\n")
    (root / "broken/1").mkdir(parents=True)
    (root / "broken/1/saved_model.pb").write_bytes(b"no graph")
    return root


@pytest.fixture(scope="session")
def page_server(page_root):
    """It records only the calls that force a record."""
    with serve_in_process(page_root, http_port=0, job_nice=0, record_rate=1e-12) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = require_program("chromium")
    with sync_playwright() as playwright:
        yield (launched := playwright.chromium.launch(executable_path=chromium))
        launched.close()


@pytest.fixture
def visit(browser):
    """Opens a server's page. Teardown asserts that no markup ran and no request went to another host."""
    pages, errors = [], []

    def open_page(url, query="", **options):
        page = browser.new_page(**options)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        page.on(
            "request",
            lambda request: request.url.startswith((url, "data:", "blob:")) or errors.append(request.url),
        )
        page.on("request", lambda request: request.url.endswith("/x") and errors.append(request.url))
        page.goto(f"{url}/{query}")
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        assert page.evaluate("[...document.images].every(image => image.src.startsWith('data:'))")
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
        page.close()
    assert errors == []
