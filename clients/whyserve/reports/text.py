"""The view model of a text explanation, for the terminal and the HTML page."""

import copy
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from whyserve.reports.html import render_template
from whyserve.reports.probabilities import format_probability
from whyserve.v1 import model_pb2, text_pb2


@dataclass(frozen=True)
class MethodWording:
    """The strings that depend on the method. `ablation` is how it removes n-grams to test a set."""

    name: str
    ablation: str
    scores: str
    measures_each_class: bool = True


_LOG_ODDS = "log-odds that the words add to the class; +0.7 doubles its odds"
_RELEVANCE = (
    "an n-gram's fraction of the class's relevance, minus its mean fraction in other classes; no unit"
)
_METHODS: dict[int, MethodWording] = {
    text_pb2.TEXT_METHOD_LRP: MethodWording("LRP", "ablated inside the model", _RELEVANCE),
    text_pb2.TEXT_METHOD_GUIDED: MethodWording("guided deletion", "deleted from the text", _LOG_ODDS, False),
    text_pb2.TEXT_METHOD_DELETION: MethodWording("deletion", "deleted from the text", _LOG_ODDS),
}
PADDING = "(padding)"
PAIR_SEPARATOR = "  ‖  "
_MAX_CLASSES = 5
_MAX_QUOTED_NGRAMS = 5
_TRIAL_HEADINGS = {"kept": "Words kept", "deleted": "Words deleted", "smallest_flip": "Smallest flip"}


def build_set_legend(method: int, *, with_padding: bool) -> dict[str, str]:
    """Return the definition of each set under `method`, by the term that the output uses."""
    ablation = _METHODS[method].ablation
    legend = {
        "sufficient": f"the prediction holds with all other supporting n-grams {ablation}",
        "necessary": f"the prediction flips with this n-gram alone {ablation}",
    }
    if with_padding:
        legend[PADDING] = "the padding tokens that fill a text to the model's input length"
    return legend


@dataclass(frozen=True)
class Segment:
    """A span of the text. `weight` is its attribution divided by the largest magnitude: -1 to 1."""

    text: str
    weight: float = 0.0
    sufficient: bool = False
    unmeasured: bool = False
    is_word: bool = False


@dataclass(frozen=True)
class TrialView:
    """One trial of `verify`. `segments` are (text, is deleted) pairs that cover the caller's text."""

    heading: str
    segments: list[tuple[str, bool]]
    outcome: str


@dataclass(frozen=True)
class TextView:
    text: str
    response: text_pb2.ExplainTextResponse

    @classmethod
    def from_response(cls, text: str, pair: str | None, response: text_pb2.ExplainTextResponse) -> TextView:
        """Join a text pair with `PAIR_SEPARATOR`, and shift the second text's offsets to match."""
        if pair is None:
            return cls(text, response)
        shifted, shift = copy.deepcopy(response), len(text + PAIR_SEPARATOR)
        spans: list[text_pb2.Word | text_pb2.NGram] = [*shifted.words, *shifted.ngrams]
        for span in spans:
            span.start, span.end = span.start + shift * span.in_pair, span.end + shift * span.in_pair
        return cls(text + PAIR_SEPARATOR + pair, shifted)

    @property
    def headline(self) -> str:
        return describe_prediction(self.response.prediction)

    @property
    def source(self) -> str:
        response = self.response
        source = f"{response.model.name} version {response.model.version}"
        return f"{source}, explained by {_METHODS[response.method].name}" if response.explained else source

    @property
    def target(self) -> str:
        return self.response.classes[self.response.target_class]

    @property
    def has_class_columns(self) -> bool:
        """With two exclusive classes, one's attribution is the negative of the other's."""
        has_more = len(self.response.classes) > 2 or self.response.prediction.HasField("label_is_on")
        return has_more and _METHODS[self.response.method].measures_each_class

    @property
    def has_unmeasured(self) -> bool:
        return any(word.unmeasured for word in self.response.words)

    def build_legend(self, limit: int = sys.maxsize) -> dict[str, str]:
        """Return the definition of each term that appears when `limit` n-grams are shown."""
        response, ngrams = self.response, self.select_ngrams(limit)
        legend = {"scores": _METHODS[response.method].scores} if ngrams else {}
        if ngrams and self.has_class_columns:
            legend["class columns"] = "the n-gram's contribution to each class"
        if response.HasField("sufficient_set") or any(ngram.padding or ngram.necessary for ngram in ngrams):
            legend |= build_set_legend(response.method, with_padding=any(ngram.padding for ngram in ngrams))
        if any(word.in_pair for word in response.words):
            legend[PAIR_SEPARATOR.strip()] = (
                "between the two texts of a pair; ² marks an n-gram of the second"
            )
        if response.HasField("verification"):
            legend["words kept"] = "a rerun with all supporting words deleted except the sufficient set"
            legend["words deleted"] = "a rerun with the sufficient and necessary words deleted"
            legend["smallest flip"] = "the fewest words found whose deletion flips the prediction"
        return legend

    def iter_segments(self) -> Iterator[Segment]:
        """Yield segments that cover the text, split at the words that the model read."""
        largest = max((abs(word.relevance) for word in self.response.words), default=0.0) or 1.0
        sufficient = [(ngram.start, ngram.end) for ngram in self.response.ngrams if ngram.sufficient]
        position, after_unmeasured = 0, False
        for word in self.response.words:
            if word.start < position:  # Several words can come from one character.
                continue
            yield Segment(self.text[position : word.start], unmeasured=after_unmeasured and word.unmeasured)
            member = any(start <= word.start < end for start, end in sufficient)
            weight = word.relevance / largest
            yield Segment(self.text[word.start : word.end], weight, member, word.unmeasured, is_word=True)
            position, after_unmeasured = word.end, word.unmeasured
        yield Segment(self.text[position:])

    def select_ngrams(self, limit: int = sys.maxsize) -> list[text_pb2.NGram]:
        """Return the `limit` n-grams of largest absolute relevance, and every member of a set."""
        ngrams = self.response.ngrams
        strongest = set(sorted(range(len(ngrams)), key=lambda index: -abs(ngrams[index].relevance))[:limit])
        return [
            ngram for index, ngram in enumerate(ngrams) if index in strongest or self.describe_role(ngram)
        ]

    @staticmethod
    def format_ngram(ngram: text_pb2.NGram) -> str:
        return PADDING if ngram.padding else ngram.text + " ²" * ngram.in_pair

    @staticmethod
    def describe_role(ngram: text_pb2.NGram) -> str:
        return ", ".join(["sufficient"] * ngram.sufficient + ["necessary"] * ngram.necessary)

    def list_findings(self) -> Iterator[tuple[str, str]]:
        """Yield (heading, sentence) for the sets, the cost and the notes."""
        response = self.response
        if response.HasField("sufficient_set"):
            yield "Sufficient", self._describe_sufficient_set()
        if response.HasField("sufficient_set") or any(ngram.necessary for ngram in response.ngrams):
            necessary = self._format_quoted(ngram for ngram in response.ngrams if ngram.necessary)
            if necessary and response.sufficient_set.baseline_probabilities:
                necessary += " (tested alone, with the other supporting n-grams left in)"
            yield "Necessary", necessary or "none"
        if response.HasField("spent"):
            suffix = "; the search was cut short" if response.spent.cut_short else ""
            yield "Cost", f"{response.spent.forward_passes} forward passes{suffix}"
        if not response.explained and not response.notes:
            yield "Note", "Not explained: the prediction did not pass the filters."
        for note in response.notes:
            yield "Note", note

    def list_trials(self) -> Iterator[TrialView]:
        verification = self.response.verification
        for field, heading in _TRIAL_HEADINGS.items():
            if verification.HasField(field):
                trial = getattr(verification, field)
                yield TrialView(heading, self._split_by_deletion(trial), _describe_outcome(trial))
            elif self.response.HasField("verification"):
                yield TrialView(heading, [], "none was found")

    def _split_by_deletion(self, trial: text_pb2.Trial) -> list[tuple[str, bool]]:
        """Deleted words separated only by whitespace form one segment."""
        is_deleted, end = [False] * len(self.text), None
        for index in sorted(trial.deleted_words):
            word = self.response.words[index]
            start = end if end is not None and self.text[end : word.start].isspace() else word.start
            is_deleted[start : word.end] = [True] * (word.end - start)
            end = word.end
        characters = list(zip(self.text, is_deleted, strict=True))
        for start, stop in reversed(self._find_unread_ranges()):
            characters[start:stop] = [(character, False) for character in " … "]
        runs = groupby(characters, key=lambda pair: pair[1])
        return [("".join(character for character, _ in run), deleted) for deleted, run in runs]

    def _find_unread_ranges(self) -> list[tuple[int, int]]:
        """Return the ranges of a truncated text that contain words which the model did not read."""
        if not self.response.truncated:
            return []
        offsets = [0]
        for in_pair, group in groupby(self.response.words, key=lambda word: word.in_pair):
            words = list(group)
            if in_pair:
                separator = self.text.find(PAIR_SEPARATOR, offsets[-1])
                offsets += [separator, separator + len(PAIR_SEPARATOR)]
            offsets += [words[0].start, words[-1].end]
        ranges = zip(offsets[::2], [*offsets[1::2], len(self.text)], strict=True)
        return [(start, stop) for start, stop in ranges if any(map(str.isalnum, self.text[start:stop]))]

    def _describe_sufficient_set(self) -> str:
        sufficient_set = self.response.sufficient_set
        if not sufficient_set.size:
            return self._describe_empty_set()
        members = self._format_quoted(ngram for ngram in self.response.ngrams if ngram.sufficient)
        if sufficient_set.proved_smallest:
            return f"{members} (no smaller set is enough)"
        return f"{members} (no member can be dropped)" if sufficient_set.minimal else members

    def _describe_empty_set(self) -> str:
        response = self.response
        prediction, baseline = response.prediction, response.sufficient_set.baseline_probabilities
        side = -1 if prediction.HasField("label_is_on") and not prediction.label_is_on else 1
        supporting = [ngram for ngram in response.ngrams[::side] if side * ngram.relevance > 0]
        if response.method != text_pb2.TEXT_METHOD_LRP:  # A phrase there only repeats its words.
            word_spans = {(word.start, word.end) for word in response.words}
            supporting = [ngram for ngram in supporting if (ngram.start, ngram.end) in word_spans]
        if not (baseline and supporting):
            return "the empty set"
        probability = format_probability(baseline[prediction.class_index])
        names = self._format_quoted(supporting[:_MAX_QUOTED_NGRAMS])
        if len(supporting) > _MAX_QUOTED_NGRAMS:
            names += f" and {len(supporting) - _MAX_QUOTED_NGRAMS} more"
        return (
            f"the empty set. With {names} {_METHODS[response.method].ablation}, the prediction is still "
            f"{'not ' * (side < 0)}{prediction.label} ({probability})"
        )

    def _format_quoted(self, ngrams: Iterable[text_pb2.NGram]) -> str:
        return ", ".join(
            self.format_ngram(ngram) if ngram.padding else f"“{self.format_ngram(ngram)}”" for ngram in ngrams
        )


def _describe_outcome(trial: text_pb2.Trial) -> str:
    if not trial.HasField("prediction"):
        return "gets no prediction from the model"
    decision = "unchanged" if trial.same_decision else "flipped"
    return f"gives {describe_prediction(trial.prediction)}, {decision}"


def describe_prediction(prediction: model_pb2.Prediction) -> str:
    off = prediction.HasField("label_is_on") and not prediction.label_is_on
    return f"{'not ' * off}{prediction.label} ({prediction.probabilities[prediction.class_index]:.1%})"


def select_top_classes(prediction: model_pb2.Prediction, *others: int) -> list[int]:
    """Return the indices of the most probable classes, followed by any of `others` not among them."""
    probabilities = prediction.probabilities
    highest = sorted(range(len(probabilities)), key=lambda index: -probabilities[index])[:_MAX_CLASSES]
    return list(dict.fromkeys([*highest, *others]))


def build_page_legend(views: Iterable[TextView]) -> list[tuple[str, str]]:
    """Return the distinct (term, definition) pairs of `views`."""
    return list(dict.fromkeys(entry for view in views for entry in view.build_legend().items()))


def render_text_page(views: list[TextView]) -> str:
    return render_template("text.html", views=views, legend=build_page_legend(views))
