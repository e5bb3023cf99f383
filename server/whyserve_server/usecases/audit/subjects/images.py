"""An image model on a data set. Rows are streamed, so memory does not grow with their activations."""

from contextlib import suppress

import numpy as np
from scipy.ndimage import gaussian_filter

from whyserve.v1 import audit_pb2
from whyserve_explainers.audits.audit import RuleAudit
from whyserve_explainers.features.concepts import Concept
from whyserve_explainers.features.inputs import SplitModel
from whyserve_explainers.findings.errors import Mistake
from whyserve_server.classifier.feature_layer import FeatureLayer
from whyserve_server.classifier.model import Classifier
from whyserve_server.classifier.runner import ModelOutputs, Outputs
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.image.model import require_image_model
from whyserve_server.image.thumbnails import build_pixel_map
from whyserve_server.jobs.batches import map_batches
from whyserve_server.modality.image import ImageModality
from whyserve_server.modality.table import create_modality
from whyserve_server.runtime.settings import Settings
from whyserve_server.store.datasets import StoredDataset
from whyserve_server.usecases.audit.subjects.base import AuditSubject

_PHOTO_SIDE = 64  # Larger images are seldom aligned, which correlation maps require.
_NARROW_LAYER_UNITS = 32  # Up to this width, single units are meaningful and their rules are short.
_BACKBONE_UNITS = 256  # With this many pooled channels, no single one matters at any image size.
_BLUR_SIGMA = 0.08  # As a fraction of a map's side. Centres a crop on a region, not on one outlier cell.


class ImageSubject(AuditSubject[ImageModality]):
    layer: FeatureLayer

    @staticmethod
    def complete_options(
        options: audit_pb2.AuditOptions, model: Classifier, dataset: StoredDataset, settings: Settings
    ) -> None:
        if options.neutral:
            raise InvalidInput(
                "BAD_OPTION", f"`neutral` requires a text model, and `{model.name}` is not one."
            )
        layer = require_image_model(model).get_layer(options.layer)
        modality = create_modality(model, dataset, options.image, settings)
        assert isinstance(modality, ImageModality)
        is_photo = min(modality.preprocessor.shape[:2]) > _PHOTO_SIDE
        is_backbone = layer.pooled_cells is not None and layer.unit_count >= _BACKBONE_UNITS
        if is_backbone or (is_photo and layer.unit_count > _NARROW_LAYER_UNITS):
            options.features = options.features or audit_pb2.FEATURE_KIND_CONCEPTS
        options.layer, options.features = layer.name, options.features or audit_pb2.FEATURE_KIND_UNITS
        if not options.HasField("reliance"):
            options.reliance = options.method == audit_pb2.RULE_METHOD_ROBUST

    def _load_model(self) -> SplitModel:
        def run_forward(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            outputs = self._run_rows(rows)
            return outputs.activations, self.view.predict_classes(outputs.probabilities)

        def run_with_feature_maps(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            outputs = self._run_rows(rows, cells=True)
            feature_maps = self.modality.arrange_cells(self.layer, outputs.cells)
            return outputs.activations, self.view.predict_classes(outputs.probabilities), feature_maps

        return SplitModel(
            self.view.build_head(self.layer),
            self.layer.activation,
            self._compute_activations,
            run_forward,
            None if self.layer.pooled_cells is None else run_with_feature_maps,
        )

    def render_mistake(self, mistake: Mistake) -> audit_pb2.Mistake:
        rows, heat_map = np.array([mistake.row]), None
        with suppress(UnusableModel):  # The graph has no gradient.
            (heat_map,) = self.modality.compute_heat_maps(self.data.inputs[rows], mistake.predicted)
        return audit_pb2.Mistake(
            image=self.render_rows(rows)[0],
            confidence=float(self._run_rows(rows).probabilities[0, mistake.predicted]),
            heat_map=build_pixel_map(heat_map),
        )

    def render_rules(self, rules: RuleAudit) -> audit_pb2.Audit:
        height, width = self.data.inputs.shape[1:3]
        findings = audit_pb2.Audit(
            image_handling=self.modality.image_handling,
            image_height=height,
            image_width=width,
            rules=[audit_pb2.Rule() for _ in rules.ruleset.rules],
            quality=audit_pb2.Quality(
                map_distance=rules.average_image_metric("map_distance"),
                sample_fidelity=rules.average_image_metric("sample_fidelity"),
            ),
        )
        for index, images in rules.rule_images.items():
            rule = audit_pb2.Rule(
                map=build_pixel_map(images.map),
                samples=self.modality.render_pixels(images.samples),
                sample_fidelity=images.sample_fidelity,
                map_distance=images.map_distance,
            )
            findings.rules[index].CopyFrom(rule)
        for feature in rules.features:
            if concept := feature.concept:
                centres = locate_concept(self.modality, self.layer, concept)
                findings.features.add(most_on=self.modality.render_rows(concept.rows, centres))
            else:
                findings.features.add(
                    correlation=build_pixel_map(feature.correlation),
                    most_on=self.render_rows(feature.most_on),
                    most_off=self.render_rows(feature.most_off),
                )
        return findings

    def _run_rows(self, rows: np.ndarray, *, cells: bool = False) -> ModelOutputs:
        outputs = Outputs(layer=self.layer.name, cells=cells)
        return map_batches(self._model_ref, self._job.dataset.info.id, rows, outputs)


def locate_concept(modality: ImageModality, layer: FeatureLayer, concept: Concept) -> np.ndarray | None:
    """Return the crop centres [concept.rows, 2] from 0 to 1, or None without a geometry or a gradient."""
    if (geometry := modality.get_geometry(layer)) and concept.positions is not None:
        return geometry.convert_positions(concept.positions)
    try:
        maps = modality.compute_concept_maps(
            layer, modality.rows[np.array(concept.rows)], concept.weights[None]
        )
    except UnusableModel:
        return None
    shape = np.array(maps.shape[2:])
    peaks = [gaussian_filter(values, _BLUR_SIGMA * shape).argmax() for (values,) in maps]
    return (np.stack(np.unravel_index(peaks, maps.shape[2:]), axis=1) + 0.5) / shape
