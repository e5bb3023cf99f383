"""All heat-map methods, in order of preference."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from whyserve.v1 import audit_pb2
from whyserve_server.classifier.runner import ModelOutputs, Outputs
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.image.methods.base import ImageMethod
from whyserve_server.image.methods.gradient import GradientTimesActivation
from whyserve_server.image.methods.occlusion import Occlusion
from whyserve_server.image.model import ImageRunner

METHODS: tuple[type[ImageMethod], ...] = (GradientTimesActivation, Occlusion)


@dataclass(frozen=True)
class HeatMap:
    """`values` is [height, width], or None if no method gave a map. `notes` say why a method was not used."""

    values: np.ndarray | None
    method: audit_pb2.HeatMapMethod
    notes: list[str]


def explain_pixels(
    runner: ImageRunner,
    pixels: np.ndarray,
    target_class: int | None,
    outputs: Outputs = Outputs(),  # noqa: B008 (it is immutable)
    *,
    method: int = audit_pb2.HEAT_MAP_METHOD_UNSPECIFIED,
    require_active: Callable[[], None] = lambda: None,
) -> tuple[HeatMap, ModelOutputs]:
    """Return the heat map of `pixels` [1, height, width, channels], and `outputs`.

    Unless `method` selects one, each method is tried until one gives a finite map that is not all 0.
    """
    candidates = [entry for entry in METHODS if not method or entry.proto_value == method]
    if not candidates:
        raise InvalidInput("BAD_OPTION", f"`heat_map_method` must be a value of HeatMapMethod; got {method}.")
    notes = []
    for method_class in candidates:
        try:
            (values,), result = method_class(runner, require_active).explain(pixels, target_class, outputs)
        except UnusableModel as error:
            if method_class is candidates[-1]:
                raise
            notes.append(error.message)
            continue
        if (is_finite := np.isfinite(values).all()) and values.any():
            return HeatMap(values, method_class.proto_value, notes), result
        name = audit_pb2.HeatMapMethod.Name(method_class.proto_value).removeprefix("HEAT_MAP_METHOD_").lower()
        cause = "all 0, as for a uniform image or a saturated output" if is_finite else "not finite"
        notes.append(f"The {name} method gives no heat map: its attributions are {cause}.")
    return HeatMap(None, audit_pb2.HEAT_MAP_METHOD_UNSPECIFIED, notes), result
