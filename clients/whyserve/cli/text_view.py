"""Prints a text explanation."""

from itertools import groupby

from rich.table import Table
from rich.text import Text

from whyserve import terminal
from whyserve.reports.text import Segment, TextView, TrialView

_POSITIVE_RGB, _NEGATIVE_RGB = (90, 160, 240), (245, 140, 60)
_MIN_SHADED_WEIGHT = 0.05  # A weaker shade looks white, which is glaring on a dark terminal.
_MAX_CLASS_COLUMNS = 6
# Plain-text markers, since a pipe drops styles. The first is that of `git diff --word-diff`.
_DELETED, _UNMEASURED = "[-{}-]", "[?{}?]"


def print_explanation(view: TextView, top: int = 10) -> None:
    response, console = view.response, terminal.create_console()
    console.print(_render_highlighted_text(view))
    console.print(
        Text.assemble(
            (terminal.sanitize_text(view.headline), "bold"),
            "  ",
            (terminal.sanitize_text(view.source), "dim"),
        )
    )
    if response.ngrams:
        console.print()
        console.print(_build_ngram_table(view, top))
        if hidden := len(response.ngrams) - len(view.select_ngrams(top)):
            terminal.print_line(f"and {hidden} weaker (see --top)", "dim")
        console.print()
    for heading, sentence in view.list_findings():
        console.print(
            Text.assemble((f"{heading}: ", "bold"), terminal.sanitize_text(sentence)), soft_wrap=True
        )
    for trial in view.list_trials():
        console.print(_render_trial(trial), soft_wrap=True)
    console.print()


def build_terminal_legend(view: TextView, top: int = 10) -> dict[str, str]:
    legend = view.build_legend(top)
    if view.response.HasField("verification"):
        legend[_DELETED.format("words")] = "deleted for that run"
    if view.has_unmeasured:
        legend[_UNMEASURED.format("words")] = "not measured; their attribution is unknown"
    return legend


def print_legend(legend: dict[str, str], *, stderr: bool = False) -> None:
    for term, meaning in legend.items():
        terminal.print_line(f"{term} = {meaning}", "dim", stderr=stderr)


def _render_highlighted_text(view: TextView) -> Text:
    line = Text()
    for unmeasured, segments in groupby(view.iter_segments(), key=lambda segment: segment.unmeasured):
        if unmeasured:
            words = "".join(segment.text for segment in segments)
            line.append(_UNMEASURED.format(terminal.sanitize_text(words)), "dim italic")
        else:
            line.append_tokens(
                (terminal.sanitize_text(segment.text), _get_style(segment)) for segment in segments
            )
    return line


def _render_trial(trial: TrialView) -> Text:
    line = Text.assemble((f"{trial.heading}: ", "bold"))
    if trial.segments:
        line.append("“")
        for segment, deleted in trial.segments:
            safe_text = terminal.sanitize_text(segment)
            line.append(_DELETED.format(safe_text) if deleted else safe_text, "red" * deleted)
        line.append("” ")
    return line.append(terminal.sanitize_text(trial.outcome))


def _get_style(segment: Segment) -> str:
    style = "underline " * segment.sufficient
    if abs(segment.weight) < _MIN_SHADED_WEIGHT:
        return style
    shade = (
        round(255 + (channel - 255) * abs(segment.weight))
        for channel in (_POSITIVE_RGB if segment.weight > 0 else _NEGATIVE_RGB)
    )
    return f"{style}black on rgb({','.join(map(str, shade))})"


def _build_ngram_table(view: TextView, top: int) -> Table:
    response = view.response
    # A terminal has room for only the most probable classes; the HTML page and the JSON hold all.
    ranked_classes = sorted(
        range(len(response.classes)),
        key=lambda index: (index != response.target_class, -response.prediction.probabilities[index]),
    )
    class_indices = sorted(ranked_classes[:_MAX_CLASS_COLUMNS]) if view.has_class_columns else []
    rows: list[list[str | Text]] = [
        [
            view.format_ngram(ngram),
            Text(f"{ngram.relevance:+.3f}", "blue" if ngram.relevance > 0 else "dark_orange"),
            *(f"{ngram.contributions[index]:+.2f}" for index in class_indices),
            view.describe_role(ngram),
        ]
        for ngram in view.select_ngrams(top)
    ]
    headers = [
        "N-gram",
        f"Score for {view.target}",
        *(response.classes[index] for index in class_indices),
        "",
    ]
    return terminal.build_table(headers, rows, right_aligned=range(1, len(class_indices) + 2))
