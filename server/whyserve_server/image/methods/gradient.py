"""Gradient times activation at a feature map, with the rules of AttnLRP (Achtibat et al., 2024)."""

from dataclasses import replace

import numpy as np

from whyserve.v1 import audit_pb2
from whyserve_server.classifier.runner import ModelOutputs, Outputs
from whyserve_server.image.methods.base import ImageMethod


class GradientTimesActivation(ImageMethod):
    """Computes the prediction and the map in one forward and one partial backward pass."""

    proto_value = audit_pb2.HEAT_MAP_METHOD_GRADIENT

    def explain(
        self, pixels: np.ndarray, target_class: int | None, outputs: Outputs
    ) -> tuple[np.ndarray, ModelOutputs]:
        class_pass = self.runner.model.relevance.get_class_pass(self.runner.preprocessor)
        outputs = replace(outputs, tensors=(*outputs.tensors, class_pass.relevance.name))
        targets = np.array([-1 if target_class is None else target_class], np.int32)
        result = self.runner.run(pixels, outputs, feeds={class_pass.target: targets})
        return class_pass.to_maps(result.tensors[-1], self.runner.preprocessor), result
