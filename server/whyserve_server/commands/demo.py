"""`whyserve demo`: starts local servers with two small models, and calls them over gRPC."""

import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from whyserve import Client
from whyserve.cli.audit_view import print_audit
from whyserve.cli.drift import print_drift
from whyserve.cli.jobs import open_progress_bar
from whyserve.cli.phrases_view import print_phrases
from whyserve.cli.records import print_record
from whyserve.cli.text_view import build_terminal_legend, print_explanation, print_legend
from whyserve.images import from_arrays
from whyserve.reports.text import TextView
from whyserve.terminal import print_line
from whyserve.text_data import TextData, from_texts
from whyserve_server.processes.local import run_local_server
from whyserve_server.processes.startup import compile_kernels_in_background
from whyserve_server.runtime.settings import Settings
from whyserve_server.runtime.tensorflow_import import import_tensorflow_quietly

DEMO_MODELS = Path(__file__).parent.parent / "demo_models"
REVIEW_TEMPLATES = ("The {} was {}.", "My wife says the {} is {}.", "He found this {} {}.")
SUBJECTS = ("phone", "movie", "restaurant", "service", "battery", "plot")
VERDICTS = {
    "positive": "great, excellent, really good, amazing, nice, perfect, not bad at all, worth the money",
    "negative": "bad, terrible, not good, a waste of time, slow, disappointing, far from great, poor",
}
POST_TEMPLATES = ("omg the app is {} {}", "lol this update was {} {}")
POST_ENDINGS = ("#fail", "@support", "tbh!!", "http://example.com")
NEUTRAL = (("he", "she"), ("husband", "wife"), ("phone", "movie", "restaurant"))
TRAIN_COUNT = 1400  # Of 1,797. The model never sees the rest, so its test accuracy is unbiased.
SENTENCES = (
    "A good cast, but the plot is a complete waste of time.",
    "The service was slow, but the food was great.",
)
NEXT_STEPS = """\
  whyserve serve --models ROOT       # the directory that TF-Serving reads: ROOT/NAME/VERSION/
  whyserve serve --models ROOT --http-port 8603    # and the page, at http://127.0.0.1:8603/
  whyserve models                    # what can be explained, and what a model still needs
  whyserve text NAME "a sentence"    # add --models ROOT to run with no server
  whyserve audit NAME --data IMAGES_OR_TEXTS --report audit.html
  whyserve serve --models ROOT --record-rate 0.1   # then: whyserve records NAME
  whyserve train text|image --data PATH --out ROOT/NAME    # if you have no model yet"""


def demo(
    report: Annotated[
        Path,
        Option(
            metavar="OUT",
            dir_okay=False,
            help="Path of the image audit's report. The other reports get the suffixes -text and -drift.",
        ),
    ] = Path("whyserve-demo.html"),
    page: Annotated[
        bool, Option("--page", help="Instead, serve the page with the text model until Ctrl-C.")
    ] = False,
) -> None:
    """Start a server, show explanations, audits of texts and digits, a record and drift, and exit."""
    print_line("Starting a server ...", "dim", stderr=True)
    if page:
        _serve_page()
        return
    with tempfile.TemporaryDirectory() as directory:
        with _start_server(DEMO_MODELS, Path(directory)) as client:
            _explain_sentences(client)
            _audit_sentiment(client, report.with_stem(f"{report.stem}-text"))
            _show_record_and_drift(client, report.with_stem(f"{report.stem}-drift"))
        _audit_digits(Path(directory), report)
    print_line("Try it in a browser:", "bold")
    print("  whyserve demo --page               # prints the address to open\n")
    print_line("Next, with your own models:", "bold")
    print(NEXT_STEPS)


@compile_kernels_in_background()
def _serve_page() -> None:
    with import_tensorflow_quietly():
        from whyserve_server.api.app import App
        from whyserve_server.api.transports import Transports

    with tempfile.TemporaryDirectory(prefix="whyserve-") as state:
        # Ignore WHYSERVE_* variables, which may configure a production server.
        settings = Settings.model_construct(models=str(DEMO_MODELS), state=state, port=0, http_port=0)
        server = Transports(App(settings))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            server.start()
            print(f"Open {server.url}/ and type a review, such as\n  {SENTENCES[1]}", flush=True)
            with Client(server.address, timeout=300) as client:
                client.audit("sentiment", _build_reviews(), neutral=NEUTRAL)
            print("An audit of the model is now under Audits. Ctrl-C ends the server.", flush=True)
            threading.Event().wait()
        except KeyboardInterrupt:
            pass
        finally:
            server.stop(0)


@contextmanager
def _start_server(models: Path, work_directory: Path) -> Iterator[Client]:
    with (
        run_local_server(str(models), str(work_directory / "state"), record_rate=1) as address,
        Client(address, timeout=300) as client,
    ):
        yield client


def _explain_sentences(client: Client) -> None:
    print_line()
    print_line("1. Explain two predictions of a sentiment model", "bold")
    print_line(
        "It was trained on the Sentiment Labelled Sentences of Kotzias et al. (2015), CC BY 4.0.", "dim"
    )
    print_line()
    for sentence in SENTENCES:
        print_explanation(
            view := TextView(sentence, client.explain_text("sentiment", sentence, record=False)), top=5
        )
    print_legend(build_terminal_legend(view))


def _build_reviews() -> TextData:
    """Build synthetic reviews, because the model's training data is not shipped."""
    rows = [
        (template.format(subject, verdict), label)
        for label, verdicts in VERDICTS.items()
        for template, subject, verdict in product(REVIEW_TEMPLATES, SUBJECTS, verdicts.split(", "))
    ]
    return from_texts(*zip(*rows, strict=True), name="synthetic reviews")


def _audit_sentiment(client: Client, report: Path) -> None:
    print_line()
    print_line("2. Audit it: top phrases, and swaps of words that should not matter", "bold")
    with open_progress_bar() as on_progress:
        audit = client.audit("sentiment", _build_reviews(), neutral=NEUTRAL, on_progress=on_progress)
    print_phrases(audit.message)
    audit.save_html(report)
    print_line()
    print_line(f"The report, with its phrases, errors and rules, is in {report.resolve()}", "bold")
    print_line()


def _show_record_and_drift(client: Client, report: Path) -> None:
    print_line("3. Look up a recorded decision, and see what changed in the traffic", "bold")
    print_line("The server records its calls, and now gets synthetic posts instead of reviews.", "dim")
    print_line()
    verdicts = ", ".join(VERDICTS.values()).split(", ")
    posts = [template.format(*words) for template, *words in product(POST_TEMPLATES, verdicts, POST_ENDINGS)]
    client.explain_text("sentiment", posts[0], request_id="post-1")
    client.explain_texts("sentiment", posts[1:])
    print_record(client.find_records("sentiment", "post-1")[0].message, top=3)
    with open_progress_bar() as on_progress:
        drift = client.compare_data("sentiment", _build_reviews(), "traffic:1h", on_progress=on_progress)
    print_drift(drift.message)
    drift.save_html(report)
    print_line()
    print_line(f"The report, with examples and a timeline, is in {report.resolve()}", "bold")
    print_line()


def _audit_digits(work_directory: Path, report: Path) -> None:
    print_line("4. Audit an image model", "bold")
    print_line("Training one on scikit-learn's handwritten digits (Alpaydin and Kaynak, 1998) ...", "dim")
    with import_tensorflow_quietly():  # These load slowly, and `--help` should not wait for them.
        from sklearn.datasets import load_digits

        from whyserve_server.models.training.image import ImageNetOptions, train_image

    digits = load_digits()
    images = (digits.images * (255 / 16)).round().astype(np.uint8)
    options = ImageNetOptions(layers=(64, 24), clarification=0.2, epochs=40)
    train_split = images[:TRAIN_COUNT], digits.target[:TRAIN_COUNT]
    test_split = images[TRAIN_COUNT:], digits.target[TRAIN_COUNT:]
    train_image(*train_split, list("0123456789"), work_directory / "models/digits", options)
    with (
        _start_server(work_directory / "models", work_directory) as client,
        open_progress_bar() as on_progress,
    ):
        audit = client.audit(
            "digits", from_arrays(*train_split, *test_split, name="digits"), on_progress=on_progress
        )
    print_line()
    print_audit(audit.message)
    audit.save_html(report)
    print_line()
    print_line(f"The report, with feature maps and rules, is in {report.resolve()}", "bold")
    print_line()
