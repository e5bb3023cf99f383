"""The image commands, and their reports in a browser."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.support.image_models import load_digit_images

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def patched_file(tmp_path_factory):
    images, labels = load_digit_images(patched=True)
    path = tmp_path_factory.mktemp("data") / "patched.npz"
    np.savez(path, x=images, y=labels)
    return path


@pytest.fixture(scope="module")
def open_page():
    """Loads a file in Chromium, and checks that it requests nothing else and that every image loads."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    def load_page(path):
        page, requests = browser.new_page(viewport={"width": 1100, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield load_page
        browser.close()


def test_audit_prints_rules_or_one_line_of_json(whyserve, dataset):
    status, out, _ = whyserve("audit", "digits", "--data", dataset.id)
    assert status == 0 and "IF " in out and "No shortcut detected" in out
    _, out, _ = whyserve("audit", "digits", "--data", dataset.id, "--json")
    (line,) = out.splitlines()
    result = json.loads(line)
    assert result["cached"] is True and result["budget_reached"] is False
    assert result["quality"].keys() >= {
        "fidelity",
        "holdout_fidelity",
        "off_data_fidelity",
        "accuracy",
        "coverage",
    }


def test_the_gate(whyserve, patched_file):
    def run_audit(*arguments):
        status, _, err = whyserve("audit", "planted", "--data", patched_file, *arguments)
        return status, err

    assert run_audit("--version", 1, "--fail-on-shortcut", "--min-fidelity", 0.5)[0] == 0
    status, err = run_audit("--version", 2, "--fail-on-shortcut", "--method", "cred")
    assert status == 3 and "Shortcut detected for class eight" in err
    assert run_audit("--version", 1, "--min-fidelity", 0.9999)[0] == 3
    assert run_audit("--version", 1, "--min-off-data-fidelity", 0.9999)[0] == 3
    assert run_audit("--version", 7, "--min-fidelity", 0.5)[0] == 1


def test_image_continues_after_an_invalid_file(whyserve, dataset, tmp_path):
    images, _ = load_digit_images()
    Image.fromarray(images[4]).save(tmp_path / "a.png")
    np.save(tmp_path / "b.npy", images[6])
    (tmp_path / "c.png").write_text("no")
    files = [tmp_path / name for name in ("a.png", "c.png", "b.npy")]
    status, out, err = whyserve("image", "digits", *files, "--data", dataset.id)
    assert status == 1 and "c.png" in err
    assert "a.png: four" in out and "b.npy: six" in out and "THEN six" in out


def test_models_datasets_and_jobs_are_listed(whyserve, client, dataset):
    client.audit("digits", dataset)
    assert "no hidden layer" in " ".join(whyserve("models")[1].split())
    assert dataset.id in whyserve("datasets")[1]
    assert client.list_jobs()[0].id in whyserve("jobs")[1]


def test_the_audit_report_shows_every_rule_and_keeps_names_as_text(
    whyserve, client, dataset, open_page, tmp_path, hostile_name
):
    _, out, _ = whyserve("audit", "hostile", "--data", dataset.id, "--report", tmp_path / "audit.html")
    assert "\x1b" not in out
    audit, page = client.audit("hostile", dataset), open_page(tmp_path / "audit.html")
    assert page.title() == "Audit of hostile, version 1" and page.locator("script").count() == 0
    assert page.locator("#class-0 h3").text_content() == hostile_name
    assert f"{audit.quality.holdout_fidelity:.1%}" in page.locator("#summary").inner_text()
    assert page.locator(".rule").count() == len(audit.rules)
    assert page.locator(".rule .weak").count() == sum(rule.weak for rule in audit.rules)
    assert page.locator(".premise", has_text="≤").count() == sum(
        not p.on for rule in audit.rules for p in rule.premises
    )
    page.locator(".premise").first.click()
    assert page.locator(".feature:target").count() == 1

    (tmp_path / "notebook.html").write_text(audit._repr_html_(), encoding="utf-8-sig")
    frame = open_page(tmp_path / "notebook.html").frame_locator("iframe")
    assert frame.locator("h1").inner_text() == "Audit of hostile, version 1"


def test_the_comparison_report_warns_of_the_new_shortcut(whyserve, patched_file, open_page, tmp_path):
    _, out, _ = whyserve(
        "compare", "planted", 1, 2, "--data", patched_file, "--report", tmp_path / "compare.html"
    )
    assert "new shortcut for class eight" in out
    assert (
        "Shortcut in version 2: eight"
        in open_page(tmp_path / "compare.html").locator(".alarm h3").all_inner_texts()
    )


def test_the_demo_explains_text_and_writes_a_report(tmp_path, open_page):
    process = subprocess.run(
        [sys.executable, "-m", "whyserve.cli", "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "Sufficient:" in process.stdout and "whyserve serve --models" in process.stdout
    assert "Request post-1" in process.stdout and "Drift detected" in process.stdout
    assert (tmp_path / "whyserve-demo-drift.html").is_file()
    assert open_page(tmp_path / "whyserve-demo-text.html").locator(".line mark").count() >= 10
    assert open_page(tmp_path / "whyserve-demo.html").locator(".rule").count() >= 10
