"""The node test cases that the ONNX project publishes."""

import copy
import importlib

import numpy as np
import pytest

pytest.importorskip("onnx")

from onnx import numpy_helper
from onnx.backend.test.case import node as node_cases

from whyserve_server.errors import UnusableModel
from whyserve_server.importing.onnx_graph import ConvertedGraph

pytestmark = pytest.mark.slow

MODULE_NAMES = """
    argmax batch_normalization clip concat constantofshape cumsum depthtospace div einsum expand flatten
    gatherelements gathernd gelu gemm groupnormalization hardsigmoid instance_normalization logsoftmax lrn
    matmul onehot pow prelu rangeop reducel2 reducemax rotaryembedding scatterelements scatternd shape
    spacetodepth split tile topk unsqueeze where
"""
MAX_CASE_COUNT = 5


@pytest.mark.parametrize("module_name", MODULE_NAMES.split())
def test_standard_cases(module_name):
    # Importing a module generates its cases. `collect_testcases` imports all, which takes far longer.
    first_index, converted_count = len(node_cases._NodeTestCases), 0
    importlib.import_module(f"{node_cases.__name__}.{module_name}")
    cases = [case for case in node_cases._NodeTestCases[first_index:] if "expanded" not in case.name]
    for case in cases[:: len(cases) // MAX_CASE_COUNT + 1]:
        model, ((x, *constants), expected_outputs) = copy.deepcopy(case.model), case.data_sets[0]
        for value, array in zip(model.graph.input[1:], constants, strict=True):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
        try:
            graph = ConvertedGraph(model)
        except UnusableModel:
            continue
        converted_count += 1
        outputs = graph({model.graph.input[0].name: x}).values()
        for output, expected in zip(outputs, expected_outputs, strict=True):
            tolerance = 2e-2 if expected.dtype.itemsize == 2 else 1e-4
            np.testing.assert_allclose(
                np.float64(output), np.float64(expected), tolerance, tolerance, err_msg=case.name, strict=True
            )
    assert converted_count
