"""An image classifier, with its feature layers and backward passes."""

import logging
import math
from dataclasses import dataclass, replace

from whyserve.v1 import dataset_pb2, model_pb2
from whyserve_server.classifier.config import ImageConfig
from whyserve_server.classifier.feature_layer import FeatureLayer, read_feature_layers, select_feature_layer
from whyserve_server.classifier.model import Classifier
from whyserve_server.classifier.runner import ModelRunner
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.graph.feature_maps import FeatureMapCandidates
from whyserve_server.image.decoding import GraphDecoder
from whyserve_server.image.feature_map_search import FeatureMapSearch
from whyserve_server.image.geometry import Geometry
from whyserve_server.image.preprocessing import ImageClassifier, ImagePreprocessor, create_image_preprocessor
from whyserve_server.image.probes import describe_ambiguous_input
from whyserve_server.image.relevance import RelevanceBuilder
from whyserve_server.runtime.settings import Settings
from whyserve_server.store.datasets import StoredDataset

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ImageModel(ImageClassifier):
    """`layers` has the highest first; if it is empty, `layer_error` gives the cause.

    `input_warning` is set if the input may not be an image. `relevance_builder` is None if `graph` is.
    """

    layers: list[FeatureLayer]
    layer_error: str
    input_warning: str
    relevance_builder: RelevanceBuilder | None

    @property
    def relevance(self) -> RelevanceBuilder:
        if self.relevance_builder is None:
            raise self.create_no_local_files_error()
        return self.relevance_builder

    @property
    def input_description(self) -> str:
        return self.input_warning or "It takes images, not text."

    def get_layer(self, name: str = "") -> FeatureLayer:
        """Return the named feature layer, or the one that feeds the output."""
        if self.graph is None:
            raise self.create_no_local_files_error()
        if not self.layers:
            raise UnusableModel(
                "NO_FEATURE_LAYER", f"`{self.name}`: {self.input_warning or self.layer_error}"
            )
        return select_feature_layer(name, self.layers, self.name)

    def get_geometry(self, layer: FeatureLayer, preprocessor: ImagePreprocessor) -> Geometry | None:
        """Return the image positions of `layer.pooled_cells`, or None if it has no verified ones."""
        if layer.pooled_cells is None:
            return None
        geometry = self.relevance.get_geometry(layer.pooled_cells.source, preprocessor)
        return geometry if geometry and geometry.channels_first == layer.pooled_cells.channels_first else None

    def create_preprocessor(
        self, dataset: StoredDataset, image: dataset_pb2.ImageSettings, settings: Settings
    ) -> ImagePreprocessor:
        """Return the preprocessor for `dataset`, or raise if its manifest does not match the model."""
        if dataset.info.holds_texts:
            raise InvalidInput("BAD_DATA", f"`{self.name}` takes images, and the data set holds texts.")
        preprocessor = create_image_preprocessor(self, image, dataset.shape)
        if dataset.shape:
            preprocessor.check_shape(dataset.shape, dataset.dtype)
            preprocessor.check_range(dataset.dtype, *dataset.manifest["value_range"])
            return preprocessor
        if len(dataset) * math.prod(preprocessor.shape) > settings.max_upload_bytes:
            raise InvalidInput(
                "UPLOAD_TOO_LARGE",
                f"At the model's input size, the images may hold at most {settings.max_upload_bytes:,} "
                f"values; {len(dataset):,} images hold {len(dataset) * math.prod(preprocessor.shape):,}.",
            )
        return preprocessor.with_file_reader(settings.max_image_pixels)

    def get_info(self) -> model_pb2.ModelInfo:
        info = super().get_info()
        if self.input_warning:
            info.problem = self.input_warning
        else:
            info.kind, info.note = model_pb2.MODEL_KIND_IMAGE, self.layer_error
            info.layers.extend(layer.to_message() for layer in self.layers)
        return info


type ImageRunner = ModelRunner[ImageModel, ImagePreprocessor]


def read_image_model(
    model: Classifier, decoder: GraphDecoder | None = None, *, warm: bool = True
) -> ImageModel:
    """Extract the feature layers of `model`. `decoder` is set if it takes files.

    Unless `warm`, the geometry is measured on first use, since a job may draw no maps.
    """
    graph = decoder.build_pixel_graph() if decoder else model.graph
    assert graph
    is_described = decoder or model.config.image != ImageConfig()
    input_warning = "" if is_described else describe_ambiguous_input(model.signature, graph)
    candidates = FeatureMapCandidates(graph)
    relevance = RelevanceBuilder(graph, model.scoring, FeatureMapSearch(graph, candidates))
    try:
        feature_maps = [tensor for tensor in candidates.read_shapes({}) if graph.is_learned(tensor)]
        layers, layer_error = read_feature_layers(graph, model.scoring, feature_maps), ""
    except UnusableModel as error:
        layers, layer_error = [], error.message
    except Exception as error:
        log.exception("reading feature layers failed")
        layers, layer_error = [], f"Reading its feature layers failed with {type(error).__name__}."
    image_model = ImageModel(
        **vars(replace(model, graph=graph)),
        layers=layers,
        layer_error=model.add_import_advice(layer_error),
        input_warning=input_warning,
        relevance_builder=relevance,
        decoder=decoder,
    )
    try:
        if warm and not input_warning:
            relevance.check_geometry(create_image_preprocessor(image_model))
    except UnusableModel, InvalidInput:
        pass  # A request may supply a missing pixel range or size, and gets any error that remains.
    except Exception:
        log.exception("measuring the feature map geometry failed")
    return image_model


def require_image_model(model: Classifier) -> ImageModel:
    if not isinstance(model, ImageModel):
        raise UnusableModel("NOT_AN_IMAGE_MODEL", f"`{model.name}`: {model.input_description}")
    return model
