"""Conversion rules by op type. Importing a module registers its rules."""

from whyserve_server.importing.onnx_graph.registry import RULES
from whyserve_server.importing.onnx_graph.rules import (
    creation,
    elementwise,
    indexing,
    linear,
    normalization,
    recurrent,
    reductions,
    reshaping,
    resizing,
    windows,
)

__all__ = [
    "RULES",
    "creation",
    "elementwise",
    "indexing",
    "linear",
    "normalization",
    "recurrent",
    "reductions",
    "reshaping",
    "resizing",
    "windows",
]
