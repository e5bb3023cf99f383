"""Tokenizers that return a model's ids together with each word's character offsets."""

import whyserve_explainers  # noqa: F401  The import makes Numba's disk cache optional.
