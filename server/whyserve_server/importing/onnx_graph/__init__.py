"""Converts an ONNX model to ordinary TensorFlow ops, by op type."""

from whyserve_server.importing.onnx_graph.conversion import ConvertedGraph, convert_onnx

__all__ = ["ConvertedGraph", "convert_onnx"]
