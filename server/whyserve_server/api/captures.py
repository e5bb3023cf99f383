"""Attaches to a sampled call what the recorder needs. The pipeline submits it if the call succeeds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from whyserve.v1.audit_pb2 import ExplainImageRequest, ExplainImageResponse
from whyserve_server.api.app import App
from whyserve_server.api.call import Call
from whyserve_server.api.explanation_json import serialize_explanation
from whyserve_server.classifier.model import Classifier
from whyserve_server.serving.predicting.examples import get_model_spec
from whyserve_server.usecases.explain_text.result import ExplainedText
from whyserve_server.usecases.explain_text.service import TextResult
from whyserve_server.usecases.recording.captures import ImageCapture, TextCapture
from whyserve_server.usecases.recording.tensor_captures import RpcCapture


def capture_texts(
    call: Call, results: Sequence[TextResult], extra_inputs: Mapping[str, str], message_bytes: int
) -> None:
    """A text that failed has no prediction, and gets no record."""
    rows = {
        index: result._replace(get_read_ranges=None)  # It refers to the call and all its intermediate data.
        for index, result in enumerate(results)
        if isinstance(result, ExplainedText)
    }
    call.capture = TextCapture(rows, dict(extra_inputs), serialize_explanation, message_bytes)


def make_image_callback(
    call: Call, request: ExplainImageRequest
) -> Callable[[ExplainImageResponse, Classifier], None] | None:
    """Return the `on_response` argument of `ImageService.explain`."""

    def capture_image(response: ExplainImageResponse, model: Classifier) -> None:
        call.capture = ImageCapture(request, response, model, serialize_explanation)

    return capture_image if call.is_recorded else None


def capture_rpc(app: App, call: Call, method: str, request: Any, request_bytes: int, reply: bytes) -> None:
    name = get_model_spec(method, request).name
    call.capture = RpcCapture(
        method, name, request, request_bytes, reply, app.registry.latest_runnable.get(name)
    )
