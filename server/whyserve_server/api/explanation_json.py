"""Serializes an explanation to the same JSON that `--json` prints for the gRPC response."""

import math
from typing import Any

import numpy as np
import orjson
from google.rpc import code_pb2

from whyserve.json_encoding import to_dict
from whyserve.v1 import audit_pb2
from whyserve_explainers.local.explanation import Explanation as Scores
from whyserve_server.errors import ServiceError
from whyserve_server.text.editing import join_texts
from whyserve_server.usecases.explain_text.result import ExplainedText
from whyserve_server.usecases.predict.adapter import Explanation


def serialize_explanation(explanation: Explanation) -> bytes:
    """Bypass protobuf's JSON printer, which takes 20 times as long as explaining a text."""
    if isinstance(explanation, ExplainedText):
        document = _build_text_document(explanation)
    elif isinstance(explanation, ServiceError):
        code, message = code_pb2.Code.Value(explanation.code), explanation.message.encode(errors="replace")
        document = {"error": {"code": code, "reason": explanation.reason, "message": message.decode()}}
    else:
        document = _build_image_document(explanation)
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def _build_image_document(response: audit_pb2.ExplainImageResponse) -> dict[str, Any]:
    values = np.array(response.heat_map.values, np.float32)
    if not len(values):
        return to_dict(response)
    response.heat_map.ClearField("values")
    document = to_dict(response)
    document["heat_map"]["values"] = values
    return document


def _build_text_document(result: ExplainedText) -> dict[str, Any]:
    model, decision, scores = result.model, result.verdict, result.explanation
    prediction = {
        "class_index": decision.class_index,
        "label": decision.label,
        "probabilities": np.ascontiguousarray(result.probabilities, np.float32),
    }
    if decision.label_is_on is not None:
        prediction["label_is_on"] = decision.label_is_on
    document = {
        "model": {"name": model.name, "version": str(model.version)},
        "method": f"TEXT_METHOD_{result.method.upper()}",
        "truncated": result.truncated,
        "prediction": prediction,
        "ngrams": _build_ngram_documents(result, scores) if scores else [],
        "words": _build_word_documents(result, scores) if scores else [],
        "classes": model.scoring.classes,
        "target_class": result.target,
        "explained": scores is not None,
        "notes": result.notes,
    }
    if scores and scores.sufficient_size >= 0:
        document["sufficient_set"] = {
            "size": scores.sufficient_size,
            "relevance": np.float32(scores.sufficient_relevance),
            "minimal": scores.is_minimal,
            "proved_smallest": scores.is_smallest,
            "baseline_probabilities": scores.baseline_probabilities,
        }
    if result.spent is not None:
        document["spent"] = to_dict(result.spent)
    if result.verification is not None:
        document["verification"] = to_dict(result.verification)
    return document


def _build_ngram_documents(result: ExplainedText, scores: Scores) -> list[dict[str, Any]]:
    text, ngrams = join_texts(result.item), scores.ngrams
    rows = zip(ngrams.tolist(), ngrams["relevance"], np.ascontiguousarray(scores.contributions), strict=True)
    spans = [
        {
            "text": text[start:end],
            "start": start,
            "end": end,
            "relevance": relevance,
            "contributions": contributions,
            "sufficient": sufficient,
            "necessary": necessary,
            "padding": padding,
            "top_class": top_class,
            "in_pair": False,
        }
        for (start, end, _, top_class, sufficient, necessary, padding), relevance, contributions in rows
    ]
    return _adjust_pair_offsets(spans, result)


def _build_word_documents(result: ExplainedText, scores: Scores) -> list[dict[str, Any]]:
    text = join_texts(result.item)
    spans = [
        {
            "text": text[start:end],
            "start": start,
            "end": end,
            "relevance": 0.0 if (unmeasured := math.isnan(relevance)) else relevance,
            "unknown": unknown,
            "unmeasured": unmeasured,
            "in_pair": False,
        }
        for (start, end), relevance, unknown in zip(
            result.spans.tolist(), scores.word_relevance, result.unknown.tolist(), strict=True
        )
    ]
    return _adjust_pair_offsets(spans, result)


def _adjust_pair_offsets(spans: list[dict[str, Any]], result: ExplainedText) -> list[dict[str, Any]]:
    """Make offsets in a pair's second text relative to the start of that text."""
    if not isinstance(result.item, str):
        shift = len(result.item[0]) + 1
        for span in spans:
            if span["start"] >= shift:
                span.update(start=span["start"] - shift, end=span["end"] - shift, in_pair=True)
    return spans
