import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from hypothesis import given
from hypothesis import strategies as st

from whyserve.json_encoding import to_dict
from whyserve.v1 import text_pb2
from whyserve_explainers.local.explanation import NGRAM, Explanation
from whyserve_explainers.network.decision import Decision
from whyserve_server.api.explanation_json import serialize_explanation
from whyserve_server.api.grpc import wire
from whyserve_server.classifier.scoring import ClassDecision
from whyserve_server.usecases.explain_text.result import ExplainedText


@given(
    text=st.text(min_size=1).map(lambda text: text * 9),
    seed=st.integers(0, 999),
    classes=st.sampled_from([2, 6, 200]),
)
def test_the_bytes_and_the_json_are_what_protobuf_would_make(text, seed, classes):
    random = np.random.default_rng(seed)
    spans = np.sort(random.integers(0, len(text) + 1, (5, 2))).astype(np.int32)
    ngrams, ids = np.zeros(5, NGRAM), random.integers(0, 3, 5).astype(np.int32)
    ngrams["start"], ngrams["end"] = spans.T
    ngrams["relevance"], ngrams["top_class"] = random.normal(size=5), random.integers(classes, size=5)
    for flag in ("sufficient", "necessary", "padding"):
        ngrams[flag] = random.random(5) < 0.5
    contributions, words = random.normal(size=(5, classes)).astype("f4"), random.normal(size=5).astype("f4")

    words[3] = np.nan

    shared = {"classes": [f"class {index}" for index in range(classes)], "truncated": True, "notes": [text]}
    shared |= {"spent": text_pb2.Spending(batches=2), "verification": {"kept": {"text": text}}}
    expected = text_pb2.ExplainTextResponse(
        model={"name": "m", "version": 7},
        method=text_pb2.TEXT_METHOD_LRP,
        prediction={
            "class_index": 1,
            "label": text * 50,
            "label_is_on": False,
            "probabilities": contributions[0],
        },
        sufficient_set={"size": 3, "relevance": 0.5, "minimal": True, "proved_smallest": True},
        target_class=1,
        explained=True,
        **shared,
    )
    for index, (start, end) in enumerate(spans.tolist()):
        fields = dict(zip(NGRAM.names, ngrams[index].tolist(), strict=True))
        expected.ngrams.add(text=text[start:end], contributions=contributions[index], **fields)
        expected.words.add(
            text=text[start:end],
            start=start,
            end=end,
            relevance=np.nan_to_num(words[index]),
            unknown=bool(ids[index] == 1),
            unmeasured=index == 3,
        )
    model = SimpleNamespace(name="m", version=7, scoring=SimpleNamespace(classes=tuple(expected.classes)))
    result = ExplainedText(
        *(
            model,
            "lrp",
            text,
            True,
            ClassDecision(1, text * 50, False, Decision(1)),
            contributions[0],
            1,
            spans,
            ids == 1,
        ),
        explanation := Explanation(ngrams, contributions, words, 3, 0.5, True, True),
        *((text,), expected.spent, expected.verification),
    )
    encoded = wire.encode_response(result)
    assert text_pb2.ExplainTextResponse.FromString(encoded) == expected
    numbers = Counter(field.field_number for field in UnknownFieldSet(Empty.FromString(encoded)))
    for field in expected.DESCRIPTOR.fields:
        # Every field is written, and no message in two parts, which some parsers do not merge.
        assert numbers[field.number] == (len(getattr(expected, field.name)) if field.is_repeated else 1)
    known = {*NGRAM.names, "text", "contributions", "unknown", "unmeasured", "in_pair"}
    assert {*text_pb2.NGram.DESCRIPTOR.fields_by_name, *text_pb2.Word.DESCRIPTOR.fields_by_name} == known
    batch = text_pb2.BatchExplainTextResponse.FromString(wire.encode_batch_item(encoded) * 2)
    assert [result.explanation for result in batch.results] == [expected, expected]
    baseline = explanation._replace(sufficient_size=0, baseline_probabilities=contributions[1])
    empty_set_result = result._replace(explanation=baseline)
    response = text_pb2.ExplainTextResponse.FromString(wire.encode_response(empty_set_result))
    printed_set = json.loads(serialize_explanation(empty_set_result), parse_float=np.float32)[
        "sufficient_set"
    ]
    assert response.sufficient_set.baseline_probabilities == contributions[1].tolist()
    assert np.array_equal(printed_set["baseline_probabilities"], contributions[1])
    for item in (text, (text[: len(text) // 2], text[len(text) // 2 + 1 :])):
        item_result = result._replace(item=item)
        printed = to_dict(text_pb2.ExplainTextResponse.FromString(wire.encode_response(item_result)))
        # Both write the shortest digits of a float32, and may round a last 5 differently.
        assert json.loads(serialize_explanation(item_result), parse_float=np.float32) == json.loads(
            json.dumps(printed), parse_float=np.float32
        )
