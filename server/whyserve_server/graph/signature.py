"""The signature that whyserve calls: its data inputs, its constant inputs and its one output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class InputSpec:
    """Strings have dtype object. `shape` includes the batch axis; None marks an unknown size or rank."""

    dtype: np.dtype
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True)
class RowConstant:
    """A constant input repeated for each row of a batch. A None in `shape` takes the data's size."""

    value: np.ndarray
    shape: tuple[int | None, ...]

    def broadcast_to_batch(self, data: np.ndarray) -> np.ndarray:
        sizes = [size or [*data.shape, 1, 1, 1][axis + 1] for axis, size in enumerate(self.shape)]
        return np.full((len(data), *sizes), self.value, self.value.dtype)


@dataclass(frozen=True)
class Signature:
    """`constants` has no batch dimension. `other_outputs` has the dtype of each output besides `output`.

    `specs` describes all inputs, and `inputs` the data inputs. `unfed` inputs hold a placeholder value.
    """

    name: str
    output: str
    inputs: dict[str, InputSpec]
    constants: dict[str, np.ndarray]
    row_constants: dict[str, RowConstant]
    other_outputs: dict[str, np.dtype]
    specs: dict[str, InputSpec]
    unfed: frozenset[str] = field(default_factory=frozenset)

    @property
    def fixed_batch_size(self) -> int | None:
        """The required batch size, or None if any is accepted."""
        return next((spec.shape[0] for spec in self.inputs.values() if spec.shape and spec.shape[0]), None)

    def with_values(self, values: Mapping[str, Any]) -> Signature:
        """Return a copy with constant `values` by alias. Raises ValueError for a wrong dtype or shape."""
        converted = {
            alias: _convert_value(alias, value, self.specs[alias]) for alias, value in values.items()
        }
        fed = self.constants | self.row_constants | converted
        return replace(
            self,
            inputs={alias: spec for alias, spec in self.inputs.items() if alias not in fed},
            constants={alias: value for alias, value in fed.items() if isinstance(value, np.ndarray)},
            row_constants={alias: value for alias, value in fed.items() if isinstance(value, RowConstant)},
            unfed=self.unfed - values.keys(),
        )

    def with_placeholders(self, aliases: Sequence[str]) -> Signature:
        blanks = {alias: "" if self.specs[alias].dtype.kind == "O" else 0 for alias in aliases}
        return replace(self.with_values(blanks), unfed=frozenset(aliases))

    def fill_inputs(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the data `inputs` together with every constant input from `[feeds]`."""
        completed = {**self.constants, **inputs}
        for alias, constant in self.row_constants.items():
            if alias not in inputs:
                completed[alias] = constant.broadcast_to_batch(
                    max(map(inputs.__getitem__, self.inputs), key=np.ndim)
                )
        return completed


def _convert_value(alias: str, raw_value: Any, spec: InputSpec) -> np.ndarray | RowConstant:
    """Convert a number, string or nested list to the dtype and shape of `spec`."""
    entries = np.array(raw_value, object)
    allowed_types = (str,) if spec.dtype == object else (bool, int, float)
    requirement = f"`{alias}` takes {'text' if spec.dtype == object else spec.dtype} of shape {spec.shape}"
    if not entries.size or not all(isinstance(entry, allowed_types) for entry in entries.flat):
        raise ValueError(f"{requirement}.")
    if spec.dtype == object:
        value = np.array([entry.encode() for entry in entries.flat], object).reshape(entries.shape)
    else:
        with np.errstate(all="ignore"):
            value = entries.astype(np.float64).astype(spec.dtype)
        if not (np.isfinite(value).all() and (spec.dtype.kind == "f" or (value == entries).all())):
            raise ValueError(f"{requirement}, which cannot hold this value.")
    if spec.shape is None:
        return value
    is_per_row = spec.shape[:1] == (None,) and (len(spec.shape) > 1 or value.size == 1)
    shape = spec.shape[1:] if is_per_row else spec.shape
    while value.ndim > len(shape) and len(value) == 1:
        value = value.reshape(value.shape[1:])
    value_shape = (None,) * (len(shape) - value.ndim) + value.shape
    if value.ndim > len(shape) or any(a and b and a != b for a, b in zip(shape, value_shape, strict=True)):
        raise ValueError(f"{requirement}, and the value has shape {entries.shape}.")
    shape = tuple(a or b for a, b in zip(shape, value_shape, strict=True))
    return (
        RowConstant(value, shape) if is_per_row else np.full([size or 1 for size in shape], value, spec.dtype)
    )
