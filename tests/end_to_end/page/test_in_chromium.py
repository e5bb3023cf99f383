"""User flows on the page, in Chromium against a real server."""

import io
import re
import subprocess
import sys
from itertools import product

import pytest
from PIL import Image
from playwright.sync_api import expect

import whyserve
from tests.support import tiny_model
from tests.support.servers import build_environment, link_models, run_process, serve_in_process, wait_until
from whyserve.text_data import from_texts

PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
expect.set_options(timeout=30_000)


def submit_text(page, text):
    page.get_by_role("textbox", name="Text", exact=True).fill(text)
    page.keyboard.press("Enter")


def locate_word(page, text):
    return page.locator(".sentence").get_by_role("button", name=text, exact=True)


def format_headline(names, version, text):
    probabilities = tiny_model.compute_probabilities(version, text)
    return (
        f"{names.classes[probabilities.argmax()]} ({probabilities.max():.1%}) {names.model} version {version}"
    )


def create_photo():
    buffer = io.BytesIO()
    Image.fromarray(tiny_model.generate_images(1)[0]).save(buffer, "PNG")
    return buffer.getvalue()


def test_deleting_and_restoring_a_word_updates_both_versions(visit, page_server, names):
    page, text = visit(page_server.url), f"😀 not a good film {names.markup}"

    def assert_predictions_for(remaining_text):
        expect(page.locator("h2")).to_contain_text(
            [format_headline(names, version, remaining_text) for version in (2, 1)]
        )
        assert page.locator(".sentence").all_text_contents() == [text, text]

    page.get_by_label("Compare with").select_option("1")
    submit_text(page, text)
    assert_predictions_for(text)
    left, right = (card.bounding_box() for card in page.locator("#results section").all())
    assert left["y"] == right["y"] and left["x"] < right["x"]

    locate_word(page, "good").last.click()
    assert_predictions_for(text.replace("good", ""))
    assert page.locator("del").all_text_contents() == ["good", "good"]
    assert (
        f"{tiny_model.compute_probabilities(2, text).max():.1%}"
        in page.locator(".edit-status").first.inner_text()
    )
    locate_word(page, "not").first.click()
    assert_predictions_for(text.replace("good", "").replace("not", ""))
    locate_word(page, "good").first.click()
    assert_predictions_for(text.replace("not", ""))
    page.get_by_role("button", name="Restore all words").click()
    assert_predictions_for(text)


@pytest.mark.slow
def test_keyboard_navigation(visit, page_server, names):
    page = visit(page_server.url)
    expect(page.locator("#results")).to_contain_text("Type a text")

    def move_focus_to(selector):
        for _ in range(12):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab does not reach {selector}")

    move_focus_to("#text")
    page.keyboard.type("very dull plot\n")
    expect(locate_word(page, "very")).to_be_visible()
    move_focus_to("[data-span]")
    for keys, remaining_text in (("ArrowRight", "Enter"), "very plot"), (("Space",), "very dull plot"):
        for key in keys:
            page.keyboard.press(key)
        expect(page.locator("h2")).to_contain_text(format_headline(names, 2, remaining_text))
        expect(locate_word(page, "dull")).to_be_focused()
        expect(page.locator("#announcement")).to_contain_text(format_headline(names, 2, remaining_text))


@pytest.mark.slow
def test_the_last_word_can_be_deleted_and_restored_on_a_phone_in_dark_mode(visit, page_server, names):
    page = visit(page_server.url, color_scheme="dark", **PHONE)
    assert max(Image.open(io.BytesIO(page.screenshot())).convert("RGB").getpixel((2, 300))) < 60
    submit_text(page, long := "w" * 200)
    locate_word(page, long).tap()
    expect(page.get_by_role("alert")).to_contain_text("Restore the words")
    page.get_by_role("button", name="Restore all words").tap()
    expect(page.locator("h2")).to_contain_text(format_headline(names, 2, long))


@pytest.mark.slow
def test_a_dropped_photo_is_explained_and_another_file_is_refused(visit, page_server, names):
    with whyserve.Client(page_server.address) as client:
        label = client.explain_image("squares", create_photo()).prediction.label
    page = visit(page_server.url, **PHONE)
    expect(page.locator("#text")).to_be_visible()
    dropped = page.evaluate_handle(
        """([bytes, name]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], name));
            return transfer;
        }""",
        [list(create_photo()), names.markup],
    )
    page.dispatch_event("main", "drop", {"dataTransfer": dropped})
    expect(page.locator("h2")).to_contain_text(label)
    expect(page.locator("#photo-name")).to_have_text(names.markup)
    page.wait_for_selector("img[alt*='Attribution'], img[alt*='No region']")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]

    page.get_by_label("Class to explain").select_option(index=4)
    expect(page.locator("figcaption").last).to_have_text(
        f"Attribution for {names.markup}3, by gradient × activation"
    )
    page.set_input_files("#photo", {"name": "a.png", "mimeType": "image/png", "buffer": b"words"})
    expect(page.get_by_role("alert")).to_contain_text("not an image")
    expect(page.locator("h2")).to_have_count(0)


@pytest.mark.slow
def test_words_of_a_pair_are_deleted_from_their_own_text(visit, tmp_path):
    from tests.support.transformer_models import export_all

    export_all(tmp_path / "all")
    root = link_models(tmp_path / "root", tmp_path / "all/towers")
    with serve_in_process(root, http_port=0) as server, whyserve.Client(server.address) as client:
        page = visit(server.url)
        submit_text(page, "a good film")
        expect(page.get_by_role("alert")).to_contain_text("takes two texts")
        page.get_by_label("Second text").fill("not a bad film")
        page.keyboard.press("Enter")
        locate_word(page, "bad").click()
        expect(page.locator("del")).to_have_text("bad")
        expected = client.explain_text("towers", "a good film", text_pair="not a  film").prediction
        displayed = float(page.locator(".meter").first.inner_text().rstrip("%"))
        assert displayed == pytest.approx(100 * max(expected.probabilities), abs=0.051)


@pytest.mark.slow
def test_stored_audits_and_comparisons_open(visit, page_root, names):
    texts = [f"{' '.join(words)} {names.markup}" for words in product(tiny_model.TOKENS[2:8], repeat=3)]
    with serve_in_process(page_root, http_port=0, job_nice=0) as server:
        page = visit(server.url, "?audits", **PHONE)
        expect(page.locator("main")).to_contain_text("No audit is stored yet")
        with whyserve.Client(server.address, timeout=300) as client:
            client.compare_versions(names.model, 1, 2, from_texts(texts, name=names.markup))
            audit = client.audit("squares", tiny_model.generate_images(300))
        page.reload()
        expect(page.locator(".stored")).to_have_count(4)
        for link, title in (
            (f"Comparison of {names.model}", f"{names.model}: version 1 compared with version 2"),
            (f"Audit of {names.model}, version 1", f"Audit of {names.model}, version 1"),
            ("Audit of squares", "Audit of squares, version 1"),
        ):
            if "audit=" in page.url:
                page.go_back()
            page.get_by_role("link", name=link).click()
            expect(page.locator("h1")).to_have_text(title)
            assert names.markup in page.locator("#audits-view").inner_text()
            assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]

        page.reload()
        page.locator("a.premise").first.click()
        expect(page.locator(".feature:target")).to_be_in_viewport()
        assert page.locator(".rule").count() == len(audit.rules)
        with page.expect_download() as saved:
            page.get_by_role("link", name="Save as a file").click()
        assert saved.value.path().read_text(encoding="utf-8") == audit.html()


@pytest.mark.slow
def test_it_asks_for_a_token_and_for_one_with_more_rights(visit, page_root, names, tmp_path):
    (access := tmp_path / "access.toml").write_text(
        f'[[caller]]\nname = "reader"\ntoken = "{"r" * 16}"\n'
        f'[[caller]]\nname = "auditor"\ntoken = "{"a" * 16}"\nrights = ["jobs"]\n'
    )
    with serve_in_process(page_root, http_port=0, access_file=access) as server:
        page = visit(server.url)

        def submit_token(prompt, token):
            expect(page.get_by_role("alert")).to_contain_text(prompt)
            page.keyboard.type(f"{token}\n")

        submit_token("needs a token", "wrong")
        submit_token("does not know that token", "r" * 16)
        submit_text(page, "good")
        expect(page.locator("h2")).to_contain_text(format_headline(names, 2, "good"))
        page.get_by_role("link", name="Audits").click()
        submit_token("lacks the permission `jobs`", "a" * 16)
        expect(page.locator("h1")).to_have_text("Stored audits")
        page.get_by_role("button", name="Forget token").click()
        expect(page.get_by_role("alert")).to_contain_text("needs a token")


@pytest.mark.slow
def test_errors_give_the_next_step(visit, page_server, names):
    page = visit(page_server.url)
    submit_text(page, "good")
    expect(locate_word(page, "good")).to_be_visible()
    page.context.set_offline(True)
    submit_text(page, "bad")
    expect(page.get_by_role("alert")).to_contain_text("The server does not respond")
    expect(page.locator("h2")).to_have_count(0)
    page.context.set_offline(False)
    page.get_by_role("button", name="Try again").click()
    expect(page.locator("h2")).to_contain_text(format_headline(names, 2, "bad"))

    page.locator("#model").select_option("broken")
    expect(page.locator("#model-problem")).to_contain_text("cannot be used")
    page.goto(f"{page_server.url}/?audit={'0' * 32}/{'0' * 24}")
    expect(page.get_by_role("alert")).to_contain_text("Run it again")


@pytest.mark.slow
def test_a_late_response_does_not_replace_a_newer_one(visit, page_server, names):
    page, held = visit(page_server.url), []
    page.route(re.compile("/text"), lambda route: held.append(route), times=1)
    submit_text(page, "good")
    expect(page.locator("#results")).to_contain_text("Explaining")
    finished = []
    for event in ("requestfinished", "requestfailed"):
        page.on(event, lambda request: "good" in request.post_data and finished.append(request))
    submit_text(page, "bad")
    expect(locate_word(page, "bad")).to_be_visible()
    held[0].continue_()
    wait_until(lambda: page.evaluate("true") and finished)  # `evaluate` lets Playwright dispatch events.
    expect(page.locator("h2")).to_contain_text(format_headline(names, 2, "bad"))


@pytest.mark.slow
def test_the_demo_serves_the_page(visit, tmp_path):
    command, log = [sys.executable, "-m", "whyserve.cli", "demo", "--page"], tmp_path / "log"
    with run_process(
        command, log, env=build_environment(access_file=tmp_path / "absent"), stdin=subprocess.DEVNULL
    ) as demo:
        wait_until(lambda: "under Audits" in log.read_text() or demo.poll() is not None, 300)
        page = visit(re.findall(r"Open (http://127\.0\.0\.1:\d+)/", log.read_text())[0])
        submit_text(page, "The service was slow, but the food was great.")
        locate_word(page, "great").click()
        expect(page.locator(".edit-status")).to_contain_text("Prediction flipped")
        page.get_by_role("link", name="Audits").click()
        page.get_by_role("link", name="Audit of sentiment").click()
        expect(page.locator("h1")).to_have_text("Audit of sentiment, version 1")
    assert demo.returncode == 0
