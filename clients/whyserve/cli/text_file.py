"""`whyserve text --file`: explains texts in batches, and summarizes the deciding n-grams by class."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

import typer
from grpc import StatusCode
from rich.progress import Progress

from whyserve import terminal
from whyserve.calls.jobs import TRAFFIC_CAUSE, is_traffic
from whyserve.cli.text_view import print_legend
from whyserve.client import Client
from whyserve.columns import reject_options
from whyserve.errors import DeadlineExceeded, InvalidArgument
from whyserve.reports.html import render_template
from whyserve.reports.probabilities import format_probability
from whyserve.reports.text import PADDING, TextView, build_page_legend, build_set_legend
from whyserve.text_files import Row, TextFileError, read_rows
from whyserve.v1 import text_pb2

BATCH_TEXTS = 64
BATCH_CHARS = 200_000
HTML_TEXTS = 200
# Above this many distinct n-grams in a class, the rarer half is evicted, so that memory stays bounded.
MAX_COUNTED_NGRAMS = 200_000


def explain_file(
    client: Client,
    model: str,
    path: Path,
    *,
    column: str | None,
    options: dict[str, Any],
    top: int,
    html: Path | None,
    as_json: bool,
) -> None:
    """With `as_json`, each row gives one line, in order, and the summary goes to standard error."""
    summary = FileSummary()
    views: list[TextView] = []
    with ExitStack() as stack:
        if is_traffic(str(path)):
            reject_options({"text_column": column}, TRAFFIC_CAUSE)
            rows, options = _read_traffic_rows(client, model, str(path)), options | {"record": False}
        else:
            rows = read_rows(stack.enter_context(_open_with_progress(path)), path.name, text_column=column)
        for row, result in _explain_rows(client, model, rows, options):
            if result.HasField("error"):
                summary.failed += 1
                terminal.print_line(f"Error: line {row.line}: {result.error.message}", stderr=True)
            else:
                summary.add_explanation(result.explanation)
                if html and len(views) < HTML_TEXTS:
                    views.append(TextView(row.text, result.explanation))
            if as_json:
                terminal.print_json(result if result.HasField("error") else result.explanation)
    if not (summary.total or summary.failed):
        raise InvalidArgument(f"{path} holds no texts.", "BAD_DATA")
    _print_summary(summary, top, stderr=as_json)
    if html and views:
        legend = dict(build_page_legend(views)) | summary.build_legend(top)
        page = render_template("text_file.html", views=views, legend=legend.items(), summary=summary, top=top)
        html.write_text(page, encoding="utf-8")
        terminal.print_line(f"Wrote {html}", stderr=True)
    if summary.failed:
        raise typer.Exit(1)


class ClassSummary:
    """Counts texts: an n-gram that occurs twice in a text counts once."""

    def __init__(self) -> None:
        self.texts = self.explained = self._empty_set_count = 0
        self._baseline_sum = self._probability_sum = 0.0
        self._sufficient: Counter[str] = Counter()
        self._necessary: Counter[str] = Counter()
        self._either: Counter[str] = Counter()

    def add_explanation(self, response: text_pb2.ExplainTextResponse) -> None:
        self.texts += 1
        self.explained += response.HasField("sufficient_set")
        if baseline := response.sufficient_set.baseline_probabilities:
            self._empty_set_count += 1
            self._baseline_sum += baseline[response.prediction.class_index]
            self._probability_sum += response.prediction.probabilities[response.prediction.class_index]
        sufficient = {_normalize_ngram(ngram) for ngram in response.ngrams if ngram.sufficient}
        necessary = {_normalize_ngram(ngram) for ngram in response.ngrams if ngram.necessary}
        self._sufficient.update(sufficient)
        self._necessary.update(necessary)
        self._either.update(sufficient | necessary)
        if len(self._either) > MAX_COUNTED_NGRAMS:
            for name, _ in self._either.most_common()[MAX_COUNTED_NGRAMS // 2 :]:
                del self._either[name], self._sufficient[name], self._necessary[name]

    @property
    def description(self) -> str:
        parts = [_format_text_count(self.texts)]
        if self.explained < self.texts:
            parts.append(f"{self.texts - self.explained:,} with no sets")
        if count := self._empty_set_count:
            baseline = format_probability(self._baseline_sum / count)
            probability = format_probability(self._probability_sum / count)
            parts.append(
                f"{count:,} with an empty sufficient set (the decision stands without the supporting "
                f"n-grams, which move the mean probability from {baseline} to {probability})"
            )
        return ", ".join(parts)

    def list_top_ngrams(self, count: int) -> list[tuple[str, int, int]]:
        """Return (n-gram, texts where it is sufficient, texts where it is necessary), most frequent first."""
        names = sorted(self._either, key=lambda name: (-self._either[name], -self._necessary[name], name))
        return [(name, self._sufficient[name], self._necessary[name]) for name in names[:count]]


class FileSummary:
    def __init__(self) -> None:
        self._classes: defaultdict[str, ClassSummary] = defaultdict(ClassSummary)
        self.total = self.failed = 0
        self.source = ""
        self._method = text_pb2.TEXT_METHOD_UNSPECIFIED

    def add_explanation(self, response: text_pb2.ExplainTextResponse) -> None:
        prediction = response.prediction
        is_off = prediction.HasField("label_is_on") and not prediction.label_is_on
        self._classes["not " * is_off + prediction.label].add_explanation(response)
        self.total += 1
        self.source = f" by {response.model.name} version {response.model.version}"
        if response.explained:
            self._method = response.method

    def build_legend(self, top: int) -> dict[str, str]:
        names = {name for counts in self._classes.values() for name, _, _ in counts.list_top_ngrams(top)}
        if not names:
            return {}
        return build_set_legend(self._method, with_padding=PADDING in names) | {
            "counts": "how many texts of that predicted class have the n-gram as sufficient, or necessary"
        }

    @property
    def headline(self) -> str:
        return (
            f"{_format_text_count(self.total)} classified{self.source}"
            + f"; {self.failed:,} failed" * bool(self.failed)
        )

    @property
    def classes(self) -> list[tuple[str, ClassSummary]]:
        """The most often predicted first."""
        return sorted(self._classes.items(), key=lambda item: (-item[1].texts, item[0]))


def _normalize_ngram(ngram: text_pb2.NGram) -> str:
    return " ".join(TextView.format_ngram(ngram).lower().split())


def _format_text_count(count: int) -> str:
    return "1 text" if count == 1 else f"{count:,} texts"


def _print_summary(summary: FileSummary, top: int, *, stderr: bool) -> None:
    console = terminal.create_console(stderr=stderr)
    terminal.print_line(summary.headline, stderr=stderr)
    for label, counts in summary.classes:
        console.print()
        terminal.print_line(f"{label}: {counts.description}", "bold", stderr=stderr)
        if rows := [
            [name, f"{sufficient_count:,}", f"{necessary_count:,}"]
            for name, sufficient_count, necessary_count in counts.list_top_ngrams(top)
        ]:
            console.print(
                terminal.build_table(["N-gram", "Sufficient in", "Necessary in"], rows, right_aligned=(1, 2))
            )
    console.print()
    print_legend(summary.build_legend(top), stderr=stderr)


def _read_traffic_rows(client: Client, model: str, period: str) -> Iterator[Row]:
    for number, record in enumerate(client.sample_records(model, period=period, include_labelled=True), 1):
        if record.image or record.HasField("text_pair") or record.inputs:
            raise InvalidArgument(
                f"--file takes single texts, but request {record.request_id} has an image, a second text or "
                "other inputs. Use `whyserve records --explain`.",
                "BAD_DATA",
            )
        yield Row(number, record.text)


def _explain_rows(
    client: Client, model: str, rows: Iterable[Row], options: dict[str, Any]
) -> Iterator[tuple[Row, text_pb2.TextResult]]:
    """Texts that a batch's deadline skipped or truncated are resent, so that each gets a full deadline."""
    for pending_rows in _iter_batches(rows):
        batch_size = len(pending_rows)
        while pending_rows:
            try:
                results = client.explain_texts(
                    model, [row.text for row in pending_rows[:batch_size]], **options
                )
            except DeadlineExceeded as error:
                if batch_size > 1:
                    batch_size = 1
                    continue
                if not options.get("version"):  # No text has succeeded yet, so the rest would time out too.
                    raise
                code = StatusCode.DEADLINE_EXCEEDED.value[0]
                results = [
                    text_pb2.TextResult(error={"code": code, "reason": error.reason, "message": str(error)})
                ]
            for result in results[:1] + list(takewhile(_is_within_deadline, results[1:])):
                if result.HasField("explanation"):
                    # Pins the version, in case a new one is deployed during the run.
                    options = options | {"version": result.explanation.model.version}
                yield pending_rows.pop(0), result


def _is_within_deadline(result: text_pb2.TextResult) -> bool:
    return result.error.reason != "DEADLINE_EXCEEDED" and not result.explanation.spent.out_of_time


def _iter_batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    char_count = 0
    try:
        for row in rows:
            if batch and (len(batch) == BATCH_TEXTS or char_count + len(row.text) > BATCH_CHARS):
                yield batch
                batch, char_count = [], 0
            batch.append(row)
            char_count += len(row.text)
    except TextFileError as error:
        raise InvalidArgument(str(error), "BAD_DATA") from None
    if batch:
        yield batch


@contextmanager
def _open_with_progress(path: Path) -> Iterator[IO[bytes]]:
    """The bar follows the bytes read, so the file is read only once. `-` is standard input."""
    console = terminal.create_console(stderr=True)
    if str(path) == "-":
        yield sys.stdin.buffer
    elif not (console.is_terminal and path.is_file()):
        with path.open("rb") as file:
            yield file
    else:
        bar = Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty())
        with bar, bar.open(path, "rb", description="Explaining") as tracked:
            yield tracked
