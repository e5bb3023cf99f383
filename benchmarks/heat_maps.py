"""`ExplainImage` on photos: its cost in forward passes, and a deletion test against Grad-CAM.

python -m benchmarks.heat_maps [MODEL...]
python -m benchmarks.heat_maps --occlusion    # Occlusion beside the gradient. Writes out/occlusion.html.

`WHYSERVE_PRETRAINED` names a model root that holds `flowers` and `flowers_vit`. Calls go to a real server.
"""

import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from scipy import stats

import whyserve
from benchmarks.harness import PRETRAINED, format_markdown_table
from tests.support.servers import SHARED, link_models, run_server, serve_in_process
from whyserve.reports.image import page
from whyserve.v1.audit_pb2 import ExplainImageRequest, HeatMapMethod
from whyserve_server.classifier.runner import ModelRunner
from whyserve_server.graph.elementwise import skip_reshapes
from whyserve_server.graph.feature_maps import FeatureMapCandidates, flatten_cells
from whyserve_server.image.methods.table import explain_pixels
from whyserve_server.image.model import ImageModel, require_image_model
from whyserve_server.image.preprocessing import create_image_preprocessor
from whyserve_server.serving.loading import load_model

PHOTOS_PER_CLASS = {"flowers": 30, "flowers_vit": 24}
DELETED_FRACTIONS = (0.1, 0.2, 0.35, 0.5, 0.7)
GREY = np.float32(127.5)


def build_grad_cam(model: ImageModel) -> Callable[[dict[str, np.ndarray], int], np.ndarray]:
    """Return Grad-CAM (Selvaraju et al., 2017) of a class's logit.

    It uses the last convolution's activations or, for a ViT, the last attention's normalised input.
    """
    graph = model.graph
    assert graph
    shapes = FeatureMapCandidates(graph).read_shapes({})
    source, geometry = (
        list(shapes)[-1],
        model.relevance.get_class_pass(create_image_preprocessor(model)).geometry,
    )
    assert geometry
    if len(shapes[source]) == 2:
        consumer_counts = Counter(
            tensor for op in graph.ops if graph.is_data_dependent(op.outputs[0]) for tensor in op.inputs
        )
        streams = set(shapes)
        # The last tensor beside the residual stream that queries, keys and values are all made from.
        source = [
            tensor
            for op in graph.ops
            if consumer_counts[tensor := op.outputs[0]] >= 3
            and graph.is_data_dependent(tensor)
            and tensor not in streams
        ][-1]
    end = skip_reshapes(graph, graph.output)
    with graph.servable.graph.as_default():
        target = tf.compat.v1.placeholder(tf.int32, ())
        logit = (end.op.inputs[0] if end.op.type == "Softmax" else end)[:, target]
        gradients, activations = (
            tf.gather(flatten_cells(tensor, geometry.channels_first), geometry.cell_indices, axis=1)
            for tensor in (tf.gradients(logit, source)[0], source)
        )
        cam = tf.nn.relu(tf.reduce_sum(tf.reduce_mean(gradients, (1, 2), keepdims=True) * activations, -1))
    return lambda inputs, target_class: graph.run(cam, graph.build_feeds(inputs) | {target: target_class})[0]


def delete_top_pixels(pixels: np.ndarray, heat_map: np.ndarray) -> np.ndarray:
    """Return one copy of the photo per entry of `DELETED_FRACTIONS`, with that fraction of pixels grey."""
    smooth = tf.image.resize(heat_map[..., None], pixels.shape[:2]).numpy().ravel()
    order = np.lexsort((np.random.default_rng(0).random(smooth.size), -smooth))  # Breaks ties randomly.
    rank = np.argsort(order).reshape(*pixels.shape[:2], 1) / smooth.size
    return np.stack([np.where(rank < fraction, GREY, pixels) for fraction in DELETED_FRACTIONS])


def measure_model(name: str, root: Path, client: whyserve.Client) -> list[str]:
    model = require_image_model(load_model(name, 1, root / name / "1"))
    preprocessor, grad_cam = create_image_preprocessor(model).with_file_reader(10**8), build_grad_cam(model)
    directories = sorted((SHARED / "data/photos/flowers/test").iterdir())
    files = [
        file for directory in directories for file in sorted(directory.iterdir())[: PHOTOS_PER_CLASS[name]]
    ]
    remaining_probabilities, seconds, generator = (
        defaultdict(list),
        defaultdict(list),
        np.random.default_rng(0),
    )

    def time_call(key: str, function: Callable, *arguments: object) -> object:
        start = time.perf_counter()
        result = function(*arguments)
        seconds[key].append(time.perf_counter() - start)
        return result

    for file in files:
        pixels = preprocessor.to_pixels([content := file.read_bytes()])
        time_call("pass", model.predict, inputs := preprocessor.build_inputs(pixels))
        time_call("map", explain_pixels, ModelRunner(model, preprocessor), pixels, None)
        response = time_call("call", client.explain_image, name, content)
        pixel_map, target_class = response.heat_map, response.target_class
        maps = {
            "ours": np.reshape(pixel_map.values, (pixel_map.height, pixel_map.width)),
            "peer": grad_cam(inputs, target_class),
        }
        for key, heat_map in (maps | {"random": generator.random(maps["ours"].shape)}).items():
            output = model.predict(preprocessor.build_inputs(delete_top_pixels(pixels[0], heat_map)))
            remaining_probabilities[key].append(
                model.scoring.to_probabilities(output)[:, target_class].mean()
            )
    gain = np.subtract(remaining_probabilities["peer"], remaining_probabilities["ours"])
    return [
        *(f"`{name}`", str(len(files)), f"{1000 * np.median(seconds['pass']):.0f} ms"),
        *(f"{np.median(np.divide(seconds[key], seconds['pass'])):.2f}" for key in ("map", "call")),
        *(f"{np.mean(remaining_probabilities[key]):.3f}" for key in ("ours", "peer", "random")),
        f"{gain.mean():+.3f} ± {1.96 * gain.std(ddof=1) / len(gain) ** 0.5:.3f}",
    ]


def measure_occlusion(name: str = "flowers", photos_per_class: int = 2) -> None:
    """Costs are the CPU time of the whole call in this process, interleaved between the methods."""
    files = [
        file
        for directory in sorted((SHARED / "data/photos/flowers/test").iterdir())
        for file in sorted(directory.iterdir())[:photos_per_class]
    ]
    seconds, remaining_probabilities, responses = defaultdict(list), defaultdict(list), {}
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as model_root:
        link_models(Path(model_root), PRETRAINED / name)
        with serve_in_process(model_root) as server:
            model = require_image_model(server.app.registry.get_classifier(name, None, None))
            preprocessor = create_image_preprocessor(model).with_file_reader(10**8)
            for file in files:
                maps = {}
                for method in ("gradient", "occlusion"):
                    request = ExplainImageRequest(
                        model=model.spec, image=file.read_bytes(), with_picture=True
                    )
                    request.heat_map_method = HeatMapMethod.Value(f"HEAT_MAP_METHOD_{method.upper()}")
                    start_time = time.process_time()
                    response = responses[f"{file.name}, {method}"] = server.app.images.explain(request, None)
                    seconds[method].append(time.process_time() - start_time)
                    maps[method] = np.reshape(response.heat_map.values, (response.heat_map.height, -1))
                (pixels,) = preprocessor.to_pixels([request.image])
                for method, heat_map in (
                    maps | {"random": generator.random(maps["occlusion"].shape)}
                ).items():
                    output = model.predict(preprocessor.build_inputs(delete_top_pixels(pixels, heat_map)))
                    probabilities = model.scoring.to_probabilities(output)[:, response.target_class]
                    remaining_probabilities[method].append(probabilities.mean())
    Path("out").mkdir(exist_ok=True)
    Path("out/occlusion.html").write_text(page(responses), encoding="utf-8")
    rows = []
    for method, values in remaining_probabilities.items():
        gain = np.subtract(remaining_probabilities["random"], values)
        rows.append(
            [
                method,
                f"{1000 * np.median(seconds[method]):.0f} ms" if method in seconds else "",
                f"{np.mean(values):.3f}",
                f"{gain.mean():+.3f} ± {stats.t.ppf(0.975, len(gain) - 1) * stats.sem(gain):.3f}",
            ]
        )
    print(format_markdown_table(["Map", "CPU time", "Remaining probability", "Gain over random"], rows))


def main(names: list[str]) -> None:
    root, rows = PRETRAINED, []
    for name in names or PHOTOS_PER_CLASS:
        with tempfile.TemporaryDirectory() as model_root:
            link_models(Path(model_root), root / name)
            with (
                run_server(model_root, workers=1) as server,
                whyserve.Client(server.address, timeout=300) as client,
            ):
                rows.append(measure_model(name, root, client))
    costs = ["One pass", "Heat map, in passes", "Whole call, in passes"]
    print(format_markdown_table(["Model", "Photos", *costs, "whyserve", "Grad-CAM", "Random", "Gain"], rows))


if __name__ == "__main__":
    if sys.argv[1:] == ["--occlusion"]:
        measure_occlusion()
    else:
        main(sys.argv[1:])
