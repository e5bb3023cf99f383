"""Text explanations and the list of models."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from whyserve.calls.base import BaseClient
from whyserve.errors import InvalidArgument
from whyserve.request_fields import build_message, build_model_spec, build_record_headers, parse_enum
from whyserve.text_files import TextFileError, read_frame_rows
from whyserve.text_files.columnar import convert_frame
from whyserve.text_files.labels import NO_COLUMN
from whyserve.v1 import model_pb2, text_pb2


class TextOptions(TypedDict, total=False):
    """The fields of the `TextOptions` message. `target` is a class index or a class name."""

    target: int | str | None
    method: Literal["lrp", "guided", "deletion"] | None
    ratio: Literal["absolute", "zero", "epsilon"] | None
    epsilon: float | None
    greedy_search: bool
    even_word_split: bool
    sets: bool | None
    verify: bool
    max_forward_passes: int | None
    below_confidence: float | None
    only_classes: Sequence[str] | None


class TextCalls(BaseClient):
    async def list_models(self, *, timeout: float | None = None) -> list[model_pb2.ModelInfo]:
        """Return every model, with the reason for any that cannot be used."""
        response = await self._call_rpc("ListModels", model_pb2.ListModelsRequest(), timeout)
        return list(response.models)

    async def explain_text(
        self,
        model: str,
        text: str,
        *,
        text_pair: str | None = None,
        inputs: Mapping[str, Any] | None = None,
        version: int | str | None = None,
        request_id: str | None = None,
        record: bool | None = None,
        timeout: float | None = None,
        **options: Unpack[TextOptions],
    ) -> text_pb2.ExplainTextResponse:
        """Return one text's prediction, with its word and n-gram attributions.

        Args:
            model: The model's name.
            text: The text to explain.
            text_pair: The second text, for a model that takes two.
            inputs: A text, a number or a list of numbers for each of the model's other inputs.
            version: A number or a TF-Serving label. Default: the newest.
            request_id: The call's id in the log and in its record. Default: a random one.
            record: On a server that records, True forces a record and False prevents it.
            timeout: The deadline in seconds. Default: the client's.
            **options: See `TextOptions`.
        """
        request = build_message(
            text_pb2.ExplainTextRequest,
            model=build_model_spec(model, version),
            text=text,
            text_pair=text_pair,
            inputs=_encode_inputs(inputs),
            options=_build_text_options(options),
        )
        return await self._call_rpc(
            "ExplainText", request, timeout, headers=build_record_headers(request_id, record)
        )

    async def explain_texts(
        self,
        model: str,
        texts: Iterable[str],
        *,
        text_pairs: Iterable[str] = (),
        inputs: Mapping[str, Any] | None = None,
        version: int | str | None = None,
        request_id: str | None = None,
        record: bool | None = None,
        timeout: float | None = None,
        **options: Unpack[TextOptions],
    ) -> list[text_pb2.TextResult]:
        """Explain a batch in one call, as `explain_text`. Each result has an `explanation` or an `error`."""
        if isinstance(texts, str) or isinstance(text_pairs, str):
            raise InvalidArgument("explain_texts takes a list. For one text, use explain_text.", "BAD_OPTION")
        request = build_message(
            text_pb2.BatchExplainTextRequest,
            model=build_model_spec(model, version),
            texts=_list_texts(texts),
            text_pairs=_list_texts(text_pairs),
            inputs=_encode_inputs(inputs),
            options=_build_text_options(options),
        )
        response = await self._call_rpc(
            "BatchExplainText", request, timeout, headers=build_record_headers(request_id, record)
        )
        return list(response.results)


def _list_texts(texts: Iterable[str]) -> list[str]:
    """Iterating over a DataFrame would give its column names, so its text column is read."""
    try:
        if table := convert_frame(texts):
            return [
                row.text for row in read_frame_rows(table, label_column=NO_COLUMN, split_column=NO_COLUMN)
            ]
    except TextFileError as error:
        cause = str(error).removesuffix(" Choose with --text-column.")
        raise InvalidArgument(f"{cause} Pass the column of texts itself.", "BAD_DATA") from None
    return list(texts)


def _encode_inputs(values: Mapping[str, Any] | None) -> dict[str, str] | None:
    if not values:
        return None
    return {
        name: value if isinstance(value, str) else json.dumps(value, default=lambda array: array.tolist())
        for name, value in values.items()
    }


def _build_text_options(options: TextOptions) -> text_pb2.TextOptions | None:
    if not options:
        return None
    fields: dict[str, object] = dict(options)
    target = fields.pop("target", None)
    fields["target_label" if isinstance(target, str) else "target_class"] = target
    fields["method"] = parse_enum(text_pb2.TextMethod, "TEXT_METHOD_", options.get("method"))
    fields["ratio"] = parse_enum(text_pb2.LrpRatio, "LRP_RATIO_", options.get("ratio"))
    if isinstance(fields.get("only_classes"), str):
        fields["only_classes"] = [fields["only_classes"]]
    return build_message(text_pb2.TextOptions, **fields)
