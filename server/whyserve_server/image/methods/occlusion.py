"""Occlusion: forward passes only, so it supports every image model."""

import numpy as np

from whyserve.v1 import audit_pb2
from whyserve_explainers.local.image_occlusion import (
    build_masks,
    compute_occlusion_map,
    generate_occluded_images,
)
from whyserve_server.classifier.log_odds import LogitReader, compute_class_log_odds
from whyserve_server.classifier.runner import ModelOutputs, Outputs
from whyserve_server.image.methods.base import ImageMethod


class Occlusion(ImageMethod):
    """Costs up to 101 forward passes per image, on the local copy if there is one."""

    proto_value = audit_pb2.HEAT_MAP_METHOD_OCCLUSION

    def explain(
        self, pixels: np.ndarray, target_class: int | None, outputs: Outputs
    ) -> tuple[np.ndarray, ModelOutputs]:
        runner, result = self.runner, self.runner.run(pixels, outputs)
        targets = (
            runner.model.scoring.predict_classes(result.probabilities).tolist()
            if target_class is None
            else [target_class] * len(pixels)
        )
        maps = [self._compute_map(image, target) for image, target in zip(pixels, targets, strict=True)]
        return np.stack(maps), result

    def _compute_map(self, image: np.ndarray, target_class: int) -> np.ndarray:
        """Read the logits where the graph shows them, since probabilities saturate."""
        runner, model, scoring = self.runner, self.runner.model, self.runner.model.scoring
        reader = LogitReader(model.graph, scoring) if model.graph else None
        masks, outputs = build_masks(*image.shape[:2]), []
        batches = runner.preprocessor.plan_batches(masks, np.arange(len(masks)))
        for batch in generate_occluded_images(image, (masks[indices] for indices in batches)):
            self.require_active()
            if model.graph and reader:
                values = model.graph.run(reader.top, runner.build_feeds(batch))
            else:
                values = runner.predict(model.signature.fill_inputs(runner.build_inputs(batch)))
            outputs.append(values.reshape(-1, scoring.output_count)[: len(batch)])  # A fixed batch has more.
        are_logits = reader.has_logits if reader else scoring.activation == "logits"
        log_odds = compute_class_log_odds(
            np.concatenate(outputs), scoring, target_class, are_logits=are_logits
        )
        return compute_occlusion_map(masks, log_odds)
