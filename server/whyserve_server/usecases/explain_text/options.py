"""Validates a request's TextOptions against the model, and selects the method."""

import json
import math
from collections.abc import Mapping, Set

from whyserve.v1 import text_pb2
from whyserve_explainers.local.lrp.cnn import LrpOptions
from whyserve_explainers.local.lrp.head import Ratio
from whyserve_server.classifier.class_lookup import resolve_class_index
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.graph.signature import Signature
from whyserve_server.text.context import Options
from whyserve_server.text.methods.base import TextMethod
from whyserve_server.text.methods.table import METHODS
from whyserve_server.text.model import TextModel

MAX_VALUE_CHARS = 100_000  # Equal to the default limit for a text.
FORWARD_PASSES = range(8, 100_001)


_DEFAULTS = Options()


def read_options(
    requested: text_pb2.TextOptions, model: TextModel, values: Mapping[str, str], has_pair: bool
) -> tuple[TextMethod, Options]:
    """Raises InvalidInput for invalid options. `values` is the request's `inputs` map."""
    preprocessor, fields = (
        model.runner.preprocessor,
        {field.name: value for field, value in requested.ListFields()},
    )
    if not (fields or values or has_pair or preprocessor.signature.unfed or preprocessor.needs_pair):
        return model.get_default_method(), _DEFAULTS
    if has_pair and not (preprocessor.needs_pair or preprocessor.pair_tokenizer):
        raise InvalidInput("PAIR_MISMATCH", f"`{model.name}` takes one text; got a pair.")
    if preprocessor.needs_pair and not has_pair:
        raise InvalidInput(
            "PAIR_MISMATCH", f"`{model.name}` takes two texts; got one. Set `text_pair` (--pair)."
        )
    for name, enum in ("method", text_pb2.TextMethod), ("ratio", text_pb2.LrpRatio):
        if fields.get(name, 0) not in enum.values():
            raise InvalidInput("BAD_OPTION", f"`{name}` must be one of {enum.values()}; got {fields[name]}.")
    method = _select_method(requested.method, fields.keys(), model, is_single_text=not (values or has_pair))
    uses_epsilon = requested.ratio == text_pb2.LRP_RATIO_EPSILON
    if "epsilon" in fields and not (uses_epsilon and 0 < requested.epsilon < math.inf):
        raise InvalidInput(
            "BAD_OPTION",
            "`epsilon` must be finite and above 0, and requires the ratio LRP_RATIO_EPSILON; "
            f"got {requested.epsilon:g} with {text_pb2.LrpRatio.Name(requested.ratio)}.",
        )
    if (budget := fields.get("max_forward_passes", Options.budget)) not in FORWARD_PASSES:
        raise InvalidInput(
            "BAD_OPTION", f"`max_forward_passes` must be from 8 to {FORWARD_PASSES[-1]}; got {budget}."
        )
    if not 0 <= requested.below_confidence <= 1:
        raise InvalidInput(
            "BAD_OPTION", f"`below_confidence` must be from 0 to 1; got {requested.below_confidence:g}."
        )

    if requested.verify and fields.get("sets") is False:
        raise InvalidInput(
            "BAD_OPTION", "`verify` checks the sets, so it requires `sets` to be true; got false."
        )

    classes = model.scoring.classes
    target = (
        resolve_class_index(requested.target_label, classes)
        if "target_label" in fields
        else fields.get("target_class")
    )
    if target is not None and not 0 <= target < len(classes):
        raise InvalidInput("BAD_CLASS", f"`target_class` must be from 0 to {len(classes) - 1}; got {target}.")
    ratio = Ratio.SIGNED if uses_epsilon or requested.ratio == text_pb2.LRP_RATIO_ZERO else Ratio.ABSOLUTE
    epsilon = fields.get("epsilon", 0.01) if uses_epsilon else 0.0
    return method, Options(
        target=target,
        lrp=LrpOptions(ratio, epsilon, requested.greedy_search, requested.even_word_split),
        sets=fields.get("sets", True),
        signature=_bind_extra_inputs(values, model),
        verify=requested.verify,
        budget=budget,
        below_confidence=fields.get("below_confidence", math.inf),
        only_classes=frozenset(
            resolve_class_index(name, classes, "only_classes") for name in requested.only_classes
        ),
    )


def _select_method(
    requested_method: int, fields: Set[str], model: TextModel, *, is_single_text: bool
) -> TextMethod:
    """Return the requested method, or the one whose specific options are set, or the model's default."""
    name = text_pb2.TextMethod.Name(requested_method).removeprefix("TEXT_METHOD_").lower()
    matching = [
        method_class
        for method_class in METHODS
        if method_class.name == name or fields & method_class.specific_options
    ]
    if len(matching) > 1:
        owner = next(method_class for method_class in matching if method_class.name != name)
        listed = ", ".join(f"`{option}`" for option in sorted(owner.specific_options))
        raise InvalidInput("BAD_OPTION", f"{listed} are for {owner.name.upper()} only; got method `{name}`.")
    if not matching:
        return model.get_default_method(is_single_text=is_single_text)
    if isinstance(method := model.get_method(matching[0]), str):
        message = model.add_import_advice(f"Use {' or '.join(model.methods)}. {method}")
        raise UnusableModel(matching[0].unsupported_error.reason, message)
    if not (is_single_text or matching[0].supports_extra_inputs):
        raise InvalidInput(
            "BAD_OPTION", f"{matching[0].name.upper()} supports neither `text_pair` nor `inputs`."
        )
    return method


def _bind_extra_inputs(values: Mapping[str, str], model: TextModel) -> Signature | None:
    signature = model.runner.preprocessor.signature
    extra_inputs = sorted(signature.specs.keys() - signature.inputs.keys())
    if unknown_names := values.keys() - extra_inputs:
        raise InvalidInput(
            "BAD_INPUT",
            f"The keys of `inputs` must be among {extra_inputs}; got {min(unknown_names)[:100]!r}.",
        )
    try:
        signature = signature.with_values(
            {alias: _parse_input_value(alias, text, signature) for alias, text in values.items()}
        )
    except ValueError as error:
        raise InvalidInput("BAD_INPUT", f"The input {error}") from error
    if signature.unfed:
        raise model.create_missing_inputs_error(signature)
    return signature if values else None


def _parse_input_value(alias: str, text: str, signature: Signature) -> object:
    if len(text) > MAX_VALUE_CHARS:
        raise ValueError(f"`{alias}` has {len(text):,} characters; the limit is {MAX_VALUE_CHARS:,}.")
    if signature.specs[alias].dtype == object:
        return text
    try:
        return json.loads(f"[{text.lower()}]")
    except ValueError, RecursionError:
        raise ValueError(f"`{alias}` takes numbers, such as 0.5 or 1,2,3.") from None
