"""Localizes concepts, which are linear combinations of a feature layer's units, in an image."""

import numpy as np

from whyserve_server.classifier.feature_layer import FeatureLayer
from whyserve_server.classifier.runner import Outputs
from whyserve_server.image.model import ImageRunner


def compute_concept_maps(
    runner: ImageRunner,
    layer: FeatureLayer,
    pixels: np.ndarray,
    weights: np.ndarray,
    cells: np.ndarray | None = None,
) -> np.ndarray:
    """Return the contributions to `activations @ weights.T`, as [rows, concepts, map height, map width].

    Unless the layer is the mean of a feature map with a verified geometry, each concept costs one more pass.

    Args:
        runner: Runs the model.
        layer: The feature layer.
        pixels: [rows, height, width, channels].
        weights: [concepts, units].
        cells: The layer's `ModelOutputs.cells` for `pixels`, if already computed.
    """
    if geometry := runner.model.get_geometry(layer, runner.preprocessor):
        if cells is None:
            cells = runner.run(pixels, Outputs(probabilities=False, layer=layer.name, cells=True)).cells
        return geometry.resample_cells(np.moveaxis(cells @ weights.T, -1, 1) / cells.shape[1])
    concept_pass = runner.model.relevance.get_concept_pass(layer.tensor, runner.preprocessor)
    outputs = Outputs(probabilities=False, tensors=(concept_pass.relevance.name,))
    results = (runner.run(pixels, outputs, feeds={concept_pass.target: concept}) for concept in weights)
    return np.stack([concept_pass.to_maps(result.tensors[0], runner.preprocessor) for result in results], 1)
