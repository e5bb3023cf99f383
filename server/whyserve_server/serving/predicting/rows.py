"""A request's tensors as rows: their sizes, and subsets of them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from whyserve_server.serving.predicting.image_headers import count_decoded_pixels

type Shape = tuple[int, ...] | None
"""A declared shape. -1 marks a dynamic axis, and None an unknown rank."""

# Sizes are in tokens, or in what costs a typical model about as much. They only select what to measure.
_BYTES_PER_TOKEN, _IMAGE_VALUES_PER_TOKEN = 4, 1024


@dataclass(frozen=True)
class Rows:
    """`feeds` and `shapes` are keyed by tensor name. Without `batched_names`, the request is one row.

    `sizes` and `pixel_counts` have one entry per row, or a single entry for all rows.
    """

    feeds: Mapping[str, np.ndarray]
    shapes: Mapping[str, Shape]
    batched_names: Collection[str]
    count: int
    sizes: Sequence[int]
    pixel_counts: Sequence[int]

    def select_rows(self, indices: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: value[indices] if name in self.batched_names else value
            for name, value in self.feeds.items()
        }

    def get_size(self, index: int) -> int:
        return self.sizes[index % len(self.sizes)]

    def get_pixel_count(self, index: int) -> int:
        return self.pixel_counts[index % len(self.pixel_counts)]

    def sort_by_size(self) -> np.ndarray:
        """Return the row indices, largest first. A model pads the texts of a batch to the longest."""
        return np.argsort(-np.broadcast_to(self.sizes, self.count), kind="stable")

    def has_declared_shapes(self) -> bool:
        """Whether the signature fixes the size of a row."""
        return all(
            value.dtype != object and not self._get_dynamic_axes(name) for name, value in self.feeds.items()
        )

    def truncate_row(self, index: int, fraction: float) -> dict[str, np.ndarray]:
        """Return the feeds of one row, with its strings and dynamic axes reduced to `fraction`."""
        feeds = self.select_rows([index])
        for name, value in feeds.items() if fraction < 1 else ():
            # The shortest axes are kept, as they are likely channels.
            longest = max(value.shape, default=0)
            axes = [axis for axis in self._get_dynamic_axes(name) if value.shape[axis] > min(4, longest - 1)]
            if axes:
                scale = fraction ** (1 / len(axes))
                ends = (
                    math.ceil(size * scale) if axis in axes else size for axis, size in enumerate(value.shape)
                )
                feeds[name] = np.ascontiguousarray(value[tuple(map(slice, ends))])
            if value.dtype == object and feeds[name].size == value.size:
                strings = [string[: math.ceil(len(string) * fraction)] for string in value.flat]
                feeds[name] = np.array(strings, object).reshape(value.shape)
        return feeds

    def _get_dynamic_axes(self, name: str) -> list[int]:
        """Shapes are not checked, so an axis that differs from the declared one is dynamic too."""
        shape, declared = self.feeds[name].shape, self.shapes[name] or ()
        axes = range(name in self.batched_names, len(shape))
        return [axis for axis in axes if len(declared) != len(shape) or declared[axis] != shape[axis]]


def split_rows(
    feeds: Mapping[str, np.ndarray], shapes: Mapping[str, Shape], op_types: Collection[str]
) -> Rows:
    """Take the longest dynamic first axis as the batch axis. `op_types` are those of the signature."""
    lengths = {
        name: len(value)
        for name, value in feeds.items()
        if value.ndim and (shapes[name] or (-1,))[0] != len(value)
    }
    count = max(lengths.values(), default=1)
    batched_names = [name for name, length in lengths.items() if length == count]
    sizes, pixel_counts = [1], [0]
    for name, value in feeds.items():
        if not value.size:
            continue
        row_count = count if name in batched_names else 1
        if value.dtype != object:
            size = value.size // row_count // (_IMAGE_VALUES_PER_TOKEN if value.ndim > 3 else 1)
            sizes = [max(size, other) for other in sizes]
            continue
        strings = value.reshape(row_count, -1).tolist()
        pixels = [sum(count_decoded_pixels(string, op_types) for string in row) for row in strings]
        string_sizes = [
            3 * pixel_count // _IMAGE_VALUES_PER_TOKEN
            if pixel_count
            else len(row) + sum(map(len, row)) // _BYTES_PER_TOKEN
            for row, pixel_count in zip(strings, pixels, strict=True)
        ]
        sizes = [max(pair) for pair in _zip_broadcast(sizes, string_sizes)]
        pixel_counts = [sum(pair) for pair in _zip_broadcast(pixel_counts, pixels)]
    return Rows(feeds, shapes, batched_names, count, sizes, pixel_counts)


def _zip_broadcast(first: list[int], second: list[int]) -> zip[tuple[int, int]]:
    length = max(len(first), len(second))
    return zip(first * (length // len(first)), second * (length // len(second)), strict=True)
