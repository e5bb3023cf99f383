"""The state of one text's explanation, shared by all methods."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from whyserve_explainers.local.explanation import Tokens
from whyserve_explainers.local.lrp.cnn import LrpOptions
from whyserve_explainers.local.perturbation import PerturbationRunner
from whyserve_server.classifier.model import PredictFunction
from whyserve_server.graph.signature import Signature
from whyserve_server.text.editing import EditableText
from whyserve_server.text.preprocessing import TextInput
from whyserve_server.text.runner import TextRunner

_VERIFICATION_PASS_COUNT = 2  # `verify` always runs two edited texts, so the searches' budget excludes them.


@dataclass(frozen=True)
class Options:
    """A request's validated TextOptions. `budget` is `max_forward_passes`."""

    target: int | None = None
    lrp: LrpOptions = field(default_factory=LrpOptions)
    sets: bool = True
    verify: bool = False
    budget: int = 1000
    below_confidence: float = math.inf
    only_classes: frozenset[int] = frozenset()
    signature: Signature | None = None
    """The model's signature with the request's `inputs` bound. None if the request has none."""

    def add_extra_inputs(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if self.signature is None:
            return inputs
        return self.signature.fill_inputs({alias: inputs[alias] for alias in self.signature.inputs})

    @property
    def has_filters(self) -> bool:
        return bool(self.only_classes) or self.below_confidence < math.inf

    def should_explain(self, class_index: int, confidence: float) -> bool:
        is_listed = not self.only_classes or class_index in self.only_classes
        return is_listed and confidence < self.below_confidence


class TextContext:
    """`tokens` has one entry per text, or is None if the tokenizer is unknown.

    `deadline` is a `time.monotonic()` value.
    """

    def __init__(
        self,
        runner: TextRunner,
        item: TextInput,
        options: Options,
        predict: PredictFunction,
        deadline: float | None,
    ) -> None:
        self.runner, self.item, self.options = runner, item, options
        self._predict, self._deadline = predict, deadline
        self.tokens = runner.tokenize_input(item)

    def replace_item(self, item: TextInput, options: Options) -> TextContext:
        return TextContext(self.runner, item, options, self._predict, self._deadline)

    @property
    def words(self) -> Tokens | EditableText:
        """Both types have `spans`, `unknown` and `truncated`. A single text's tokens are already computed."""
        return self.tokens[0] if self.tokens and len(self.tokens) == 1 else self.editable

    @cached_property
    def editable(self) -> EditableText:
        return EditableText(self.item, self.runner, self.tokens, self._predict)

    def get_read_ranges(self) -> list[slice]:
        return self.editable.read_ranges

    @cached_property
    def perturbations(self) -> PerturbationRunner:
        runner, editable, predict = self.runner, self.editable, self._predict
        return PerturbationRunner(
            lambda deleted: runner.predict_probabilities(editable.delete_words(deleted), predict),
            len(editable.spans),
            budget=self.options.budget - _VERIFICATION_PASS_COUNT * self.options.verify,
            deadline=self._deadline,
            seconds_per_row=runner.seconds_per_text,
        )

    @property
    def has_perturbations(self) -> bool:
        return "perturbations" in vars(self)
