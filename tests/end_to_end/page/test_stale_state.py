"""The page explains the current text, photo and class, in Chromium against a real server."""

import re

import pytest
from playwright.sync_api import expect

from tests.end_to_end.page.test_in_chromium import create_photo, locate_word, submit_text
from tests.support import tiny_model
from tests.support.servers import serve_in_process

IMAGE_CONFIG = "classes = {}\n[image]\npixels = [0, 1]\n"


def write_version_config(version_directory, config):
    (version_directory / "assets.extra").mkdir()
    (version_directory / "assets.extra/whyserve.toml").write_text(config)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The two versions of `reordered` and of `squares` list their classes in different orders."""
    root = tmp_path_factory.mktemp("stale_state")
    tiny_model.publish_version(root / "first", 1)
    for version, classes in (1, '["no", "yes", "maybe"]'), (2, '["yes", "maybe", "no"]'):
        tiny_model.publish_version(root / "reordered", version)
        config = tiny_model.CONFIG.replace('["no", "yes", "maybe"]', classes)
        write_version_config(root / f"reordered/{version}", config)
        (root / f"reordered/{version}/assets.extra/vocab.txt").write_text("\n".join(tiny_model.TOKENS))
    (root / "reordered/whyserve.toml").unlink()
    for version, classes in (2, ["b", "c", "d", "a"]), (1, ["d", "a", "b", "c"]):
        tiny_model.publish_image_model(root / "squares")
        write_version_config(root / "squares/1", IMAGE_CONFIG.format(classes))
        (root / "squares/1").rename(root / f"squares/{version}")
    (root / "squares/whyserve.toml").unlink()
    with serve_in_process(root, http_port=0) as running:
        yield running


def upload_photo(page):
    page.set_input_files("#photo", {"name": "a.png", "mimeType": "image/png", "buffer": create_photo()})


def intercept_next_request(page, pattern):
    routes = []
    page.route(re.compile(pattern), lambda route: routes.append(route), times=1)
    return routes


def test_each_version_explains_the_class_with_the_selected_name(visit, server):
    page = visit(server.url)
    page.locator("#model").select_option("reordered")
    page.get_by_label("Compare with").select_option("1")
    page.get_by_label("Class to explain").select_option(label="no")
    submit_text(page, "a good film")
    expect(page.locator("p:has(.key) bdi")).to_have_text(["class “no”"] * 2)

    page.locator("#model").select_option("squares")
    page.get_by_label("Compare with").select_option("1")
    upload_photo(page)
    page.get_by_label("Class to explain").select_option(label="a")
    expect(page.locator("figcaption b")).to_have_text(["a", "a"])


def test_the_previous_result_is_removed_while_a_new_input_loads(visit, server):
    page = visit(server.url)
    submit_text(page, "a good film")
    expect(locate_word(page, "good")).to_be_visible()
    routes = intercept_next_request(page, "/text")
    submit_text(page, "very dull plot")
    expect(page.locator("#results")).to_have_text("Explaining …")
    page.locator("#results").click()
    routes[0].continue_()
    expect(page.locator(".sentence")).to_have_text("very dull plot")
    expect(page.locator("del")).to_have_count(0)

    page.locator("#model").select_option("squares")
    upload_photo(page)
    expect(page.locator("h2")).to_contain_text("squares")
    routes = intercept_next_request(page, "/image")
    upload_photo(page)
    expect(page.locator("#results")).to_have_text("Explaining …")
    page.locator("#results").click()
    routes[0].continue_()
    expect(page.locator("h2")).to_contain_text("squares")


def test_a_changed_selection_explains_the_text_in_the_box(visit, server):
    page = visit(server.url)
    submit_text(page, "a good film")
    locate_word(page, "good").click()
    expect(page.locator("del")).to_have_text("good")
    selections = ("#model", "reordered"), ("#version", "1"), ("#target", "no")
    for (selector, value), text in zip(selections, ("very dull plot", "not fun", "bad film"), strict=True):
        page.locator("#text").fill(text)
        page.locator(selector).select_option(value)
        expect(page.locator(".sentence")).to_have_text(text)
        expect(page.locator("del")).to_have_count(0)
    page.locator("#text").fill("")
    page.locator("#model").select_option("first")
    expect(page.locator("#results")).to_contain_text("Type a text")


def test_deleting_a_word_leaves_unread_words_unread(visit, server):
    page, filler = visit(server.url), "a " * (tiny_model.LENGTH - 1)
    submit_text(page, text := f"good {filler}bad dull")
    locate_word(page, "good").click()
    expect(page.locator("del")).to_have_text("good")
    expect(page.locator(".sentence")).to_have_text(text)
    expect(locate_word(page, "bad")).to_have_count(0)
    expect(page.locator("h2")).to_contain_text(f"({tiny_model.compute_probabilities(1, filler).max():.1%})")
