"""Imports a .keras file that was saved under any backend. The reference is Keras, run eagerly."""

import os
from pathlib import Path

import numpy as np
import tensorflow as tf

from whyserve.model_directory import hash_file
from whyserve_server.importing.probes import create_image_probes
from whyserve_server.importing.sources.base import Conversion, ImportContext, ReferenceBatch, Source
from whyserve_server.importing.sources.companion_files import CompanionFiles
from whyserve_server.importing.sources.tensor_reference import TensorReference, count_classes


class KerasSource(Source):
    description = "a .keras file"

    def matches(self, source: str) -> bool:
        return source.endswith(".keras") and os.path.isfile(source)

    def convert(self, context: ImportContext) -> Conversion:
        os.environ["KERAS_BACKEND"] = "tensorflow"  # Read when Keras is imported. It overrides keras.json.
        from whyserve_server.importing.keras_graph.export import KerasGraph
        from whyserve_server.importing.keras_graph.loading import load_keras_file, upcast_mixed_precision

        path, companions = Path(context.options.source), CompanionFiles(context)
        context.report_progress("Reading the Keras file")
        model = load_keras_file(path)
        is_upcast = upcast_mixed_precision(model)
        graph = KerasGraph(model)
        reference = TensorReference(graph.predict_eagerly)
        reference.notes += ["Its mixed-precision layers now compute in float32."] * is_upcast
        context.report_progress("Running the source")
        batches = reference.create_batches(graph.input_specs, has_float_ids=graph.has_embedding)
        context.report_progress("Writing the SavedModel")
        graph.save(context.version_directory)
        image_keys = graph.get_image_keys()
        reference.notes += companions.write_config(
            {"image": image_keys} if image_keys else {}, count_classes(batches[0], companions.config.output)
        )
        # With the user's own [image] keys, files are meant to be read differently.
        if graph.resizing and "pixels" in image_keys and not companions.config.image.model_fields_set:
            (alias,) = graph.input_specs
            for probe in create_image_probes(context.scratch_directory, [])[:2]:
                images = (tf.io.decode_image(file.read_bytes(), channels=3) for file in probe.image_paths)
                pixels = np.array([graph.resizing(tf.cast(image, tf.float32)) for image in images])
                batches.append(
                    ReferenceBatch(probe.description, {alias: pixels}, image_paths=probe.image_paths)
                )
        return Conversion(batches, reference.notes, {"sha256": hash_file(path)}, reference.predict_outputs)
