"""Compiles the LRP kernels, which all models share, by explaining a one-filter CNN."""

import numpy as np

from whyserve_explainers.local.explanation import Tokens
from whyserve_explainers.local.lrp.cnn import LrpOptions, TextCnn
from whyserve_explainers.local.lrp.convolution import Branch
from whyserve_explainers.network.decision import Decision
from whyserve_explainers.network.dense import Dense


def compile_kernels() -> None:
    weights, ids = np.ones((1, 1), np.float32), np.zeros(1, np.int32)
    cnn = TextCnn([Branch(weights, weights[None], weights[0])], [Dense(weights, weights[0])], "sigmoid")
    tokens = Tokens(ids, 0, ids, np.array([[0, 1]], np.int32), ids > 0, False, 0)
    cnn.explain(tokens, cnn.predict(ids), Decision(0), 0, LrpOptions())


if __name__ == "__main__":
    compile_kernels()
