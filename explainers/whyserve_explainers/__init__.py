"""Explanation, audit and pruning algorithms on NumPy arrays, with no TensorFlow dependency."""

from whyserve_explainers import kernel_cache

kernel_cache.patch_numba_cache()
