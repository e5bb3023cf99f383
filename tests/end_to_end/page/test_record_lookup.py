"""Looking up recorded decisions on the page, in Chromium."""

import pytest
from playwright.sync_api import expect

import whyserve
from tests.support import tiny_model

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


def test_a_decision_is_found_by_time_and_by_request_id(visit, page_server, names):
    text = f"a good film {names.markup}"
    with whyserve.Client(page_server.address, timeout=300) as client:
        # The filter leaves the record without an explanation.
        client.explain_text(names.model, text, version=1, request_id="id=1", record=True, below_confidence=0)
        client.explain_image("squares", tiny_model.generate_images(1)[0], request_id="photo", record=True)

    page = visit(page_server.url, viewport={"width": 360, "height": 700})
    results = page.locator("#record-results")
    page.get_by_role("link", name="Records").click()
    expect(page.get_by_label("Recorded model")).to_have_value(names.model)
    expect(results).to_contain_text(text)
    page.get_by_label("Period").fill("2001-01-01")
    page.keyboard.press("Enter")
    expect(results).to_contain_text("There are no matching records.")

    page.go_back()
    page.get_by_role("link", name="id=1").click()
    expect(results.locator(".sentence")).to_have_text(text)
    expect(results).to_contain_text(f"{names.model} version 1")
    expect(results).to_contain_text("The same version computed this one now.")

    page.get_by_label("Request id").fill("photo")
    page.keyboard.press("Enter")
    expect(results.get_by_role("alert")).to_contain_text("has no record with the request id 'photo'")
    page.get_by_label("Recorded model").select_option("squares")
    expect(results.locator("img")).to_have_count(2)
    page.reload()
    expect(results).to_contain_text("This explanation was sent with the prediction.")
