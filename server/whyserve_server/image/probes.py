"""Probes a non-text model with synthetic inputs, to find whether it takes images and in what range."""

import math

import numpy as np

from whyserve_server.errors import UnusableModel
from whyserve_server.graph.elementwise import RESHAPES
from whyserve_server.graph.inlined import WEIGHTED, InlinedGraph
from whyserve_server.graph.signature import Signature

_DEFAULT_SIZE = 96  # Large enough for a backbone that halves its input five times.
_PROBE_COUNT = 4  # Two faint and two bright.
_ARITHMETIC = {"Mul", "RealDiv", "Add", "AddV2", "Sub"}
_PREPROCESSING = RESHAPES | _ARITHMETIC | {"ResizeBilinear", "ResizeNearestNeighbor"}


def generate_probe_images(signature: Signature, size: tuple[int, int] | None = None) -> dict[str, np.ndarray]:
    """Return asymmetric noise, which reveals flips. Rows alternate between the ranges 0-1 and 0-255.

    `size` is the height and width, if the signature leaves both free.
    """
    generator, inputs = np.random.default_rng(0), {}
    for alias, spec in signature.inputs.items():
        if spec.shape is None or len(spec.shape) < 2:
            raise UnusableModel(
                "UNKNOWN_INPUT", f"`{alias}`, of shape {spec.shape}, takes neither texts nor images."
            )
        free_sizes = iter(size if size and spec.shape[1:].count(None) == 2 else ())
        rows = spec.shape[0] or _PROBE_COUNT
        sizes = [length or next(free_sizes, _DEFAULT_SIZE) for length in spec.shape[1:]]
        noise = generator.random((rows, math.prod(sizes))) * np.linspace(0.2, 1, math.prod(sizes))
        max_values = np.resize([1, 255] if spec.dtype.kind == "f" else [255], (rows, 1))
        inputs[alias] = (noise * max_values).reshape(rows, *sizes).astype(spec.dtype)
    return inputs


def split_probe_batch(signature: Signature, batch: dict[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    """Return two batches of the smallest size, which start with the first and the second row of `batch`."""
    rows = signature.fixed_batch_size or 1
    return [{alias: np.roll(tensor, -row, 0)[:rows] for alias, tensor in batch.items()} for row in range(2)]


def describe_ambiguous_input(signature: Signature, graph: InlinedGraph) -> str:
    """For a model without `[image]` keys, return why its input may not be an image, or "" if it must be."""
    alias, spec = max(signature.inputs.items(), key=lambda item: len(item[1].shape or ()))
    sizes = (spec.shape or ())[1:]
    if len(sizes) == 3 and {sizes[0], sizes[2]} & {1, 3, 4}:
        layer = next((op for op in graph.ops if op.type == "Conv2D"), None)
        # Kim's CNN takes word vectors as a one-channel image, and its kernels span each whole vector.
        if layer is None or graph.run(layer.inputs[1]).shape[1] != sizes[1]:
            return ""
    elif len(sizes) == 2 and sizes[0] == sizes[1] and sizes[0]:
        layer = next(
            (op for op in graph.ops if op.type.startswith(WEIGHTED) and graph.get_data_inputs(op)), None
        )
        layer_input = graph.run(layer.inputs[0]) if layer else None
        if (
            layer_input is not None
            and layer_input.size >= sizes[0] ** 2
            and layer_input.shape[-1] != sizes[1]
        ):
            return ""
    elif spec.dtype == np.uint8 or sizes == (28 * 28,):  # No common word vector has MNIST's size.
        return ""
    return (
        f"`{alias}` takes numbers of shape {spec.shape}, not text or token ids. If they are word vectors, "
        "export the model with its embedding. If they are pixels, add to whyserve.toml:\n"
        "[image]\npixels = [0, 1]"
    )


def has_rescaling(graph: InlinedGraph) -> bool:
    """Return whether the graph scales 0 to 255 down to a few units before its first layer."""
    tensor = start = next(iter(graph.inputs.values()))
    for op in graph.ops:
        if any(source is tensor for source in graph.get_data_inputs(op)) and op.type not in (
            "Shape",
            "ShapeN",
        ):
            if op.type not in _PREPROCESSING:
                break
            tensor = op.outputs[0]
    example = graph.run(start)
    black, white = (graph.run(tensor, {start: np.full_like(example, value)}) for value in (0, 255))
    # Scaling to [0, 1] gives a span of 1, and standardising a few times that.
    return bool(0.5 < np.abs(white - black).max() < 12)
